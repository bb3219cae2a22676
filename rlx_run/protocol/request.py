"""What a client asks for, whichever API it spoke. Each request body turns itself into this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from rlx_run.errors import UsageError, log
from rlx_run.options.generation import CHAT_REPLY_TOKENS, GenerationOptions, TemplateOptions
from rlx_run.protocol.bodies import Json
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.text.chat.inputs import make_prompt
from rlx_run.text.chat.messages import clean_messages
from rlx_run.text.chat.oldest_turns import fitted
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.chat.rendering import chat_prompt
from rlx_run.text.reasoning import may_reason

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
THINK_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}  # in tokens; higher ones have no limit


class Choice(NamedTuple):
    prompt: Prompt
    options: GenerationOptions


@dataclass(frozen=True)
class NeutralRequest:
    options: Mapping[str, Any]  # by our names. One that the client left out is absent, or None
    messages: list[Json] | None = None
    prompts: Sequence[str | list[int]] = ()  # in place of messages
    system: str | None = None  # for messages that have none
    n: int = 1  # choices for each prompt
    drops_old_turns: bool = False  # if the context is full
    usual_max_tokens: int = CHAT_REPLY_TOKENS

    def choices(self, runner: LlamaBaseRunner, defaults: Mapping[str, Any]) -> list[Choice]:
        """`defaults` are the server's. The choices of a prompt get consecutive seeds."""
        options = self.generation_options(runner, defaults)
        if self.messages is None:
            prompts = [make_prompt(runner.tokenizer, one, options) for one in self.prompts]
        else:
            system = defaults.get("system") if self.system is None else self.system
            prompts = [self._chat_prompt(runner, options, system)]
            if self.options.get("think") and not may_reason(prompts[0], options):
                raise UsageError("reasoning was asked for, but this model does not reason")
        seeds = [
            None if options.seed is None else (options.seed + i) % 2**64 for i in range(self.n)
        ]
        return [Choice(prompt, replace(options, seed=seed)) for prompt in prompts for seed in seeds]

    def generation_options(
        self, runner: LlamaBaseRunner, defaults: Mapping[str, Any]
    ) -> GenerationOptions:
        given = {name: value for name, value in self.options.items() if value is not None}
        given = {name: value for name, value in defaults.items() if self._takes(name)} | given
        options = {"max_tokens": self.usual_max_tokens} | runner.with_recommended(given)
        # As in llama.cpp and vLLM, -1 is no limit, or any seed.
        for name, meant in (("max_tokens", runner.max_seq), ("top_k", None), ("seed", None)):
            if options.get(name) == -1:
                options[name] = meant
        if options.get("top_p") == 0:  # which means the likeliest token alone
            options |= {"top_p": None, "top_k": 1}
        if options.get("stop") in ("", [""]):
            del options["stop"]
        if (options.get("seed") or 0) < 0:  # OpenAI's seeds are signed.
            options["seed"] += 2**64
        checked = GenerationOptions.from_keywords(options)
        # Clients send these with every request, and greedy decoding would warn of them each time.
        unused: dict[str, Any] = dict.fromkeys(SAMPLING)
        return checked if checked.temperature else replace(checked, **unused)

    def _takes(self, default: str) -> bool:
        """A constraint takes only those of the server's defaults that cannot upset it."""
        if default in TemplateOptions.declarations():
            return self.messages is not None
        if self.options.get("choice"):
            return default in ("max_tokens", "seed")
        if default == "stop":
            return not (self.options.get("regex") or self.options.get("grammar"))
        return default != "system"

    def _chat_prompt(
        self, runner: LlamaBaseRunner, options: GenerationOptions, system: str | None
    ) -> Prompt:
        messages = clean_messages(self.messages or [])
        if system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        if not self.drops_old_turns:
            return chat_prompt(runner.tokenizer, messages, options)
        first = list(takewhile(lambda message: message["role"] == "system", messages))
        start, prompt = fitted(
            lambda turns: chat_prompt(runner.tokenizer, first + turns, options),
            messages[len(first) :],
            0,
            runner.max_length,
            options.max_tokens,
        )
        if start:
            log.warning(
                "the context is full: the model no longer sees the first %d messages", start
            )
        return replace(prompt, dropped_messages=start)


def effort_options(effort: Effort | None) -> dict[str, Any]:
    """OpenAI's word for how much a model should reason."""
    return {"think": effort != "none", "think_budget": THINK_BUDGETS.get(effort)} if effort else {}
