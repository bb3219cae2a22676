"""Token ids in, token ids out: scheduling, sampling, and the one loop."""
