"""Each option, declared once. Flags, settings, keywords and request fields derive from that."""
