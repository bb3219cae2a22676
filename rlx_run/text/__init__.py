"""Between text and token ids: tokenizers, chat templates, and the text of a reply."""
