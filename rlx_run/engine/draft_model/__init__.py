"""A small model that proposes the next tokens of a large one, and when that pays."""
