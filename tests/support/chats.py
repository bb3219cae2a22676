"""Conversations, and the prompts that they make."""

from rlx_run import load
from rlx_run.engine.sampling import Sampler
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.rendering import chat_prompt
from support import BONSAI, LLAMA2, LLAMA32

TOKENIZERS = {model: load(model).tokenizer for model in (BONSAI, LLAMA2, LLAMA32)}
TURNS = [("system", "S"), ("user", "é < 5 & it's"), ("assistant", "A"), ("user", "U")]
CONVERSATION = [{"role": role, "content": content} for role, content in TURNS]


def prompt_for(messages, model=BONSAI, **options):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return chat_prompt(TOKENIZERS[model], messages, GenerationOptions(**options))


WEATHER = {"name": "weather", "description": "é < 5 & it's", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {
    "type": "function",
    "function": {"name": "weather", "arguments": {"z": "é", "a": [1.5, None]}},
}


def script(monkeypatch, runner, text):
    """Has the model write this text, wherever a grammar lets it."""
    ids = runner.tokenizer.encode(text, special=True) + [min(runner.tokenizer.end_ids)] * 999

    def scripted(self, logits):
        logits = logits.copy()
        logits[ids[self._generated.total()]] += 1000
        return logits

    monkeypatch.setattr(Sampler, "penalized", scripted)
