"""The server's models: which there are, and which of them are in memory."""
