"""Every file format, read into one Checkpoint that uses GGUF's names and row order."""

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # that run, by their names in GGUF
