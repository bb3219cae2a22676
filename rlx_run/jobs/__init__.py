"""Whole tasks other than generating: describing, converting, scoring and timing a model."""
