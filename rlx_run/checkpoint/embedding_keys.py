"""The keys that say how a model embeds. GGUF itself has one only for the pooling."""

POOLING_TYPES = {"mean": 1, "first": 2, "last": 3, "rank": 4}  # llama.cpp's numbers
EMBEDDING_PREFIX = "rlx.embedding."
NORMALIZES, LOWERCASES, MOST_TOKENS, DIMENSIONS, DEFAULT_PROMPT, PROMPTS = (
    EMBEDDING_PREFIX + name
    for name in (
        "normalizes", "lowercases", "most_tokens", "dimensions", "default_prompt", "prompts.",
    )
)  # fmt: skip
# The matrices that follow the pooling, and the key that says which of them end in tanh.
DENSE_NAMES, DENSE_TANH = ("dense_2", "dense_3"), f"{EMBEDDING_PREFIX}dense_tanh"
