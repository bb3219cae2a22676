"""A small model or a draft block that proposes the next tokens, and when that pays."""
