"""Every file format, read into one Checkpoint that uses GGUF's names and row order."""
