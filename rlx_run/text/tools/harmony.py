"""The markers of Harmony, the format of gpt-oss. text/channels.py follows its messages."""

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN = "<|constrain|>"
NEXT_MESSAGE = f"{START}assistant"
# The rest of a header.
TO_THE_USER, TO_ITSELF = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}analysis{MESSAGE}"
