"""Schemas and grammars, and the masks that keep a reply within them."""
