"""Guesses of the next tokens, which one step can check together."""
