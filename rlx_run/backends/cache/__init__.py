"""The memory of sequences. The layers of one kind form a group, which the backend owns."""
