"""What a client asks for, whichever API it spoke. Each request body turns itself into this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from rlx_run.errors import log
from rlx_run.options.generation import CHAT_REPLY_TOKENS, GenerationOptions, TemplateOptions
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.picture_parts import is_result_with_pictures, with_notes
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.checks import check_ids
from rlx_run.text.chat.infill import RelatedFile, infill_prompt
from rlx_run.text.chat.inputs import make_prompt
from rlx_run.text.chat.messages import Messages, clean_messages
from rlx_run.text.chat.oldest_turns import fitted, longest_prompt, without_old_calls
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.chat.rendering import chat_prompt
from rlx_run.text.reasoning import may_reason
from rlx_run.text.tokenizer.base import Tokenizer

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Choice(NamedTuple):
    prompt: Prompt
    options: GenerationOptions


@dataclass(frozen=True)
class NeutralRequest:
    options: Mapping[str, Any]  # by our names. One that the client left out is absent, or None
    messages: list[Json] | None = None
    prompts: Sequence[str | list[int]] = ()  # in place of messages
    system: str | None = None  # for messages that have none
    related_files: Sequence[RelatedFile] = ()  # for a prompt that has a suffix
    earlier_ids: Sequence[int] = ()  # that go before the prompt
    n: int = 1  # choices for each prompt
    drops_old_turns: bool = False  # if the context is full
    usual_max_tokens: int = CHAT_REPLY_TOKENS

    def choices(self, runner: LlamaBaseRunner, defaults: Mapping[str, Any]) -> list[Choice]:
        """`defaults` are the server's. The choices of a prompt get consecutive seeds."""
        options = self.generation_options(runner, defaults)
        if self.messages is None:
            prompts = [self._plain_prompt(runner, one, options) for one in self.prompts]
        else:
            system = defaults.get("system") if self.system is None else self.system
            prompts = [self._chat_prompt(runner, options, system)]
            if self.options.get("think") and not may_reason(prompts[0], options):
                log.warning("this model does not reason, and answers at once")
        if self.earlier_ids:
            check_ids(self.earlier_ids, runner.config)
            ids = self.earlier_ids
            ids = without_pictures(ids, runner.tokenizer) if prompts[0].pictures else ids
            prompts = [replace(one, parts=[*ids, *one.parts]) for one in prompts]
        seeds = [
            None if options.seed is None else (options.seed + i) % 2**64 for i in range(self.n)
        ]
        return [Choice(prompt, replace(options, seed=seed)) for prompt in prompts for seed in seeds]

    def generation_options(
        self, runner: LlamaBaseRunner, defaults: Mapping[str, Any]
    ) -> GenerationOptions:
        given = {name: value for name, value in self.options.items() if value is not None}
        given = {name: value for name, value in defaults.items() if self._takes(name)} | given
        if variables := defaults.get("chat_template_kwargs") and given.get("chat_template_kwargs"):
            given["chat_template_kwargs"] = defaults["chat_template_kwargs"] | variables
        options = {"max_tokens": self.usual_max_tokens} | runner.with_recommended(given)
        # As in llama.cpp and vLLM, -1 is no limit, or any seed.
        for name, meant in (("max_tokens", runner.max_seq), ("top_k", None), ("seed", None)):
            if options.get(name) == -1:
                options[name] = meant
        if options.get("top_p") == 0:  # which means the likeliest token alone
            options |= {"top_p": None, "top_k": 1}
        if options.get("stop") in ("", [""]):
            del options["stop"]
        if isinstance(seed := options.get("seed"), int) and seed < 0:  # OpenAI's seeds are signed.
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

    def _plain_prompt(
        self, runner: LlamaBaseRunner, given: str | list[int], options: GenerationOptions
    ) -> Prompt:
        if self.related_files and isinstance(given, str):
            return infill_prompt(runner.tokenizer, given, options.suffix or "", self.related_files)
        return make_prompt(runner.tokenizer, given, options)

    def _chat_prompt(
        self, runner: LlamaBaseRunner, options: GenerationOptions, system: str | None
    ) -> Prompt:
        given = self.messages or []
        messages = clean_messages(
            [
                with_notes(one, runner.seeing.is_possible) if is_result_with_pictures(one) else one
                for one in given
            ]
        )
        if system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        if not self.drops_old_turns:
            return chat_prompt(runner.tokenizer, messages, options)
        first = list(takewhile(lambda message: message["role"] == "system", messages))
        turns, limits = messages[len(first) :], (runner.max_length, options.max_tokens)

        def render(turns: Messages) -> Prompt:
            return chat_prompt(runner.tokenizer, first + turns, options)

        start, prompt = fitted(render, turns, 0, *limits)
        if start:
            log.warning(
                "the context is full: the model no longer sees the first %d messages", start
            )
        calls = 0
        if turns and turns[-1]["role"] != "user" and not prompt.fits(longest_prompt(*limits)):
            calls, prompt = without_old_calls(render, turns[start:], *limits)
        if calls:
            log.warning("the context is full: %d old calls and results are left out", calls)
        return replace(prompt, dropped_messages=start + calls)


def without_pictures(ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Ids cannot carry a picture from one request to the next, and its tokens are noise alone."""
    picture_id = tokenizer.control_ids[tokenizer.image_encoder().TOKEN]
    return [token for token in ids if token != picture_id]


def effort_options(effort: Effort | None) -> dict[str, Any]:
    """OpenAI's word for how much a model should reason."""
    return {"think": effort != "none", "reasoning_effort": effort_level(effort)} if effort else {}


def effort_level(effort: str | None) -> str | None:
    return {"none": None, "xhigh": "high", "max": "high"}.get(effort or "none", effort)
