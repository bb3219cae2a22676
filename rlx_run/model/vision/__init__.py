"""Encoders, which turn a picture into vectors that a language model reads as tokens."""
