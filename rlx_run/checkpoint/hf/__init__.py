"""Hugging Face folders, translated to the keys and tensor names of GGUF."""
