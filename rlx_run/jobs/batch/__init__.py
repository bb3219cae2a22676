"""A file of prompts in, and a file of records out."""
