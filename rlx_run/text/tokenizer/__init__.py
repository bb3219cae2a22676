"""Between plain text and token ids."""
