"""OpenAI's requests and responses, apart from any server."""
