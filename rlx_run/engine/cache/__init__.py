"""Keeps what prompts have computed, in memory and on disk, for later ones that start alike."""
