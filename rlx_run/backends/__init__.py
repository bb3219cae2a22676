"""Backends run a model's operations, and own its weights and its sequences' memory."""
