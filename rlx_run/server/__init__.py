"""The HTTP server: OpenAI's routes, plain ones for curl, and a chat page."""
