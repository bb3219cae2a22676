"""Makes the token ids that a model is given, from ids, raw text or a conversation."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.options.generation import NEED_A_TEMPLATE, GenerationOptions
from rlx_run.text.chat.control_guard import guarded, unguarded
from rlx_run.text.chat.fitting import render_whole
from rlx_run.text.chat.messages import Turn, clean_messages, with_short_ids
from rlx_run.text.chat.omissions import Messages
from rlx_run.text.chat.truncation import truncated
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools.described import own_form, with_tools_as_text
from rlx_run.text.tools.formats import FORMS, MISTRAL_OPEN, Form, form_taught_by

PromptInput = str | Sequence[int] | Sequence[Turn]

EXACTLY_COUNTED_CHARACTERS = 200_000
SLICE_CHARACTERS = 16_384
CONTINUE_HERE = "\ufdd1 "  # a noncharacter, and a space that shows whether the template trims
THINK_TAGS = ("<think>", "</think>")


@dataclass(frozen=True)
class Prompt:
    tokenizer: Tokenizer
    text: str | None  # unless it was given as ids
    parts: Sequence[str | int]  # text that is yet to be encoded, and ids
    is_chat: bool = False
    tool_form: Form | None = None  # that its template teaches the model
    truncated_tokens: int = 0
    dropped_messages: int = 0  # the oldest ones, which did not fit the context

    @cached_property
    def ids(self) -> list[int]:
        ids = self.tokenizer.encode_parts(self.parts)
        return ids if self.text is None else self.tokenizer.with_bos(ids)

    def fits(self, limit: int) -> bool:
        return not self.far_past(limit) and len(self.ids) <= limit

    def far_past(self, limit: int) -> int | None:
        """About how many tokens it has, if the start of a huge text already has too many."""
        size = sum(len(part) if isinstance(part, str) else 1 for part in self.parts)
        if self.text is None or size <= max(limit, EXACTLY_COUNTED_CHARACTERS):
            return None
        count = seen = 0
        for part in self.parts:
            for at in range(0, len(part) if isinstance(part, str) else 1, SLICE_CHARACTERS):
                some = part[at : at + SLICE_CHARACTERS] if isinstance(part, str) else part
                count += len(self.tokenizer.encode_parts([some]))
                seen += len(some) if isinstance(some, str) else 1
                if count > 1.1 * limit + 100:  # each cut may have added a token or two
                    return count * size // seen
        return None


def make_prompt(
    tokenizer: Tokenizer,
    given: PromptInput,
    options: GenerationOptions,
    max_seq: int | None = None,
    special: bool = True,
) -> Prompt:
    """`max_seq` is for `--truncate`. `special` says whether raw text may spell control tokens."""
    if options.truncate and max_seq:
        make = partial(make_prompt, tokenizer, options=options, special=special)
        return truncated(make, given, options, max_seq)
    if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
        return chat_prompt(tokenizer, given, options)  # type: ignore[arg-type]
    if flags := options.changed(*NEED_A_TEMPLATE):
        raise UsageError(
            Message("{} needs a chat template, and this prompt goes through none", flags[0])
        )
    if isinstance(given, str):
        return Prompt(tokenizer, given, tokenizer.split(given, special))
    return Prompt(tokenizer, None, token_ids(given))


def user_prompt(
    tokenizer: Tokenizer,
    given: PromptInput,
    options: GenerationOptions,
    system: str | None = None,
    raw: bool = False,
    max_seq: int | None = None,
) -> Prompt:
    """As on the command line: text is a user's turn if there is a template, and stays text."""
    if isinstance(given, str) and not raw:
        if not given:
            raise UsageError("the prompt is empty")
        if not (
            tokenizer.chat_template
            or options.changed("chat_template", "tools")
            or system is not None
        ):
            return make_prompt(tokenizer, given, options, max_seq, special=False)
        given = [{"role": "user", "content": given}]
    if system is not None:
        messages = clean_messages(given)  # type: ignore[arg-type]
        if messages[0]["role"] == "system":
            raise RlxError(
                Message("these messages have a system message already; leave out {system}")
            )
        given = [{"role": "system", "content": system}, *messages]
    return make_prompt(tokenizer, given, options, max_seq)


def token_ids(given: Any) -> list[int]:
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, bytes) else [None]
    kinds: set[type] = set(map(type, ids))
    if bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
        raise UsageError(f"expected a list of token ids, not {given!r:.60}")
    return [int(i) for i in ids]  # type: ignore[arg-type]


def chat_prompt(
    tokenizer: Tokenizer, messages: Sequence[Turn], options: GenerationOptions
) -> Prompt:
    """Only the template yields control tokens. What a message spells stays text."""
    from rlx_run.text.chat import template

    source, cleaned = _template_source(tokenizer, options), clean_messages(messages)
    cleaned = _with_its_end_marked(cleaned, options)
    tool_form, tools = form_taught_by(source), options.tools if options.functions else ()
    if options.describe_tools and not tool_form:
        tool_form = own_form(tokenizer)
        cleaned, tools = with_tools_as_text(cleaned, tools, tool_form, options.must_call), ()
    elif tool_form and FORMS[tool_form].opening == MISTRAL_OPEN:
        cleaned = with_short_ids(cleaned)
    if options.functions and not (tool_form or options.must_call):
        raise UsageError(Message("this chat template ignores tools; leave out {no_describe_tools}"))
    think = options.think
    if think is None and options.choice and options.think_budget is None:
        think = False
    settings = {
        "add_generation_prompt": not options.continue_final_message,
        "tools": guarded(tools, tokenizer.control_ids) if tools else None,
        **tokenizer.named_tokens(),
        **({} if think is None else {"enable_thinking": think}),
    }

    def render(turns: Messages) -> str:
        turns = guarded(turns, tokenizer.control_ids)
        return template.render(source, options.date, messages=turns, **settings)

    def calls_as_text(turns: Messages) -> Messages:
        return with_tools_as_text(turns, (), tool_form or own_form(tokenizer), False)

    turns = cleaned
    if "messages" not in source:
        render(turns)  # a template that is broken says so first
        raise RlxError("the chat template never reads `messages`, and so would lose the prompt")
    rendered = render_whole(turns, render, source, calls_as_text)
    if options.continue_final_message:
        rendered = _up_to_the_mark(rendered, turns)
    elif think is False and rendered.rstrip().endswith(THINK_TAGS[0]):  # it always opens one
        rendered = f"{rendered.rstrip()}\n\n{THINK_TAGS[1]}\n\n"
    parts = [unguarded(p) if isinstance(p, str) else p for p in tokenizer.split(rendered, True)]
    return Prompt(tokenizer, unguarded(rendered), parts, True, tool_form)


def _template_source(tokenizer: Tokenizer, options: GenerationOptions) -> str:
    from rlx_run.text.chat import template

    source = (options.functions and tokenizer.tool_template) or tokenizer.chat_template
    if not source and tokenizer.implied_template in template.BUILT_IN:
        source = template.read_template(tokenizer.implied_template)
    if options.chat_template:
        source = template.read_template(options.chat_template, bool(options.functions))
        needed = template.BUILT_IN.get(options.chat_template.lower())
        if needed and tokenizer.id_of(needed) is None:
            log.warning("this model has no %s token; the chat template may not suit it", needed)
    if not source:
        raise RlxError(
            Message(
                "this model has no chat template, which messages and {system} need; name one "
                "with {chat_template} (a file, {})",
                ", ".join(template.BUILT_IN),
            )
        )
    for name, variable in (
        ("think", "enable_thinking|<think>"),
        ("date", "strftime_now|date_string"),
    ):
        if (flags := options.changed(name)) and not re.search(variable, source):
            log.warning(Message("{} has no effect on this chat template", flags[0]))
    return source


def _with_its_end_marked(messages: Messages, options: GenerationOptions) -> Messages:
    *earlier, last = messages
    is_open = last["role"] == "assistant" and "tool_calls" not in last
    if not options.continue_final_message:
        if last["role"] == "assistant":
            log.warning(
                Message(
                    "the last message is the assistant's, and the reply is a new one after "
                    "it; to go "
                    "on with it, pass {continue_final_message}"
                )
            )
        return messages
    if not is_open:
        raise UsageError(
            Message(
                "{continue_final_message} needs a last message of the assistant's, with no tool "
                "call"
            )
        )
    if options.is_bound:
        log.warning(
            Message(
                "the constraint applies to the new text alone, not to what "
                "{continue_final_message} follows"
            )
        )
    return [*earlier, last | {"content": last["content"] + CONTINUE_HERE}]


def _up_to_the_mark(rendered: str, turns: Messages) -> str:
    before, mark, after = rendered.rpartition(CONTINUE_HERE[0])
    if not mark or rendered.count(mark) < turns[-1]["content"].count(mark):
        raise RlxError("the chat template leaves out the last message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()
