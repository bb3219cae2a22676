"""Scores a model's answers against the right ones."""
