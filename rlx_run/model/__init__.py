"""What a model computes: its configuration, and its forward pass as a list of operations."""
