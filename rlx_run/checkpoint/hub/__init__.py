"""Downloads from the Hugging Face hub, and the cache that holds them."""
