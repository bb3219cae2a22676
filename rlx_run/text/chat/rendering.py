"""Renders a conversation, with its tools, as a prompt."""

import re
from collections.abc import Sequence
from typing import Any

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.control_guard import guarded, unguarded
from rlx_run.text.chat.described_tools import with_tools_as_text
from rlx_run.text.chat.fitting import render_whole
from rlx_run.text.chat.messages import Messages, Turn, clean_messages
from rlx_run.text.chat.picture_marks import PictureMarks
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools.formats import format_taught_by, format_trained_on

CONTINUE_HERE = "\ufdd1 "  # a noncharacter, and a space that shows whether the template trims
OWN_VARIABLES = re.compile(r"messages|tools|add_generation_prompt|(bos|eos|pad|unk)_token")


def chat_prompt(
    tokenizer: Tokenizer, messages: Sequence[Turn], options: GenerationOptions
) -> Prompt:
    """Only the template yields control tokens. What a message spells stays text."""
    from rlx_run.text.chat import template

    source, cleaned = _template_source(tokenizer, options), clean_messages(messages)
    marks = None
    if any("images" in message for message in cleaned):
        marks = PictureMarks(cleaned, tokenizer, options.image_tokens)
    cleaned = _with_its_end_marked(marks.messages if marks else cleaned, options)
    form, tools = format_taught_by(source), options.tools if options.functions else ()
    if form:
        cleaned, tools = form.as_history(cleaned), tuple(map(form.as_declared, tools))
    elif options.describe_tools:
        form = format_trained_on(tokenizer)
        cleaned, tools = with_tools_as_text(cleaned, tools, form, options.must_call), ()
    elif options.functions and not options.must_call:
        raise UsageError(Message("this chat template ignores tools; leave out {no_describe_tools}"))
    variables = _variables(options, source)
    reply_format = form or Prompt.reply_format
    think = variables.get("enable_thinking") if options.reasons is None else options.reasons
    if think is None and options.choice and options.think_budget is None:
        think = False
    settings = {
        "add_generation_prompt": not options.continue_final_message,
        "tools": guarded(tools, tokenizer.control_ids) if tools else None,
        **guarded(variables, tokenizer.control_ids),
        **tokenizer.named_tokens(),
        **reply_format.variables(options, think),
    }

    def render(turns: Messages) -> str:
        turns = guarded(turns, tokenizer.control_ids)
        turns = marks.for_template(turns, source) if marks else turns
        return template.render(source, options.date, settings | {"messages": turns})

    def calls_as_text(turns: Messages) -> Messages:
        return with_tools_as_text(turns, (), form or format_trained_on(tokenizer), False)

    if "messages" not in source:
        render(cleaned)  # a template that is broken says so first
        raise RlxError("the chat template never reads `messages`, and so would lose the prompt")
    rendered = render_whole(cleaned, render, source, calls_as_text)
    opening, closing = tokenizer.reasoning_tags
    if options.continue_final_message:
        rendered = _up_to_the_mark(rendered, cleaned)
    elif think is False and rendered.rstrip().endswith(opening):  # it always opens one
        rendered = f"{rendered.rstrip()}\n\n{closing}\n\n"
    else:
        rendered = reply_format.finished(rendered, options, think)
    rendered, shown = (marks.spelled_out(rendered), marks.shown) if marks else (rendered, [])
    parts = [unguarded(p) if isinstance(p, str) else p for p in tokenizer.split(rendered, True)]
    text, is_due = (
        unguarded(rendered),
        rendered.endswith(":") and not options.continue_final_message,
    )
    return Prompt(tokenizer, text, parts, True, reply_format, pictures=shown, space_is_due=is_due)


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
        ("think", r"enable_thinking|<think>|\[THINK\]|<\|channel\|>"),
        ("date", "strftime_now|date_string"),
    ):
        if (flags := options.changed(name)) and not re.search(variable, source):
            log.warning(Message("{} has no effect on this chat template", flags[0]))
    return source


def _variables(options: GenerationOptions, source: str) -> dict[str, Any]:
    """The caller's own, such as Qwen's `preserve_thinking`."""
    variables = options.chat_template_kwargs or {}
    for name in variables:
        if OWN_VARIABLES.fullmatch(name):
            raise UsageError(Message("{chat_template_kwargs} cannot set {}", name))
        if not re.search(rf"\b{re.escape(str(name))}\b", source):
            unread = "this chat template does not read {!r:.40}, of {chat_template_kwargs}"
            log.warning(Message(unread, name))
    return variables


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
