"""The request and response bodies of each API, apart from any server."""
