"""The runner that every family shares, and its builder."""
