"""Reshapes a conversation until its chat template accepts it, and leaves out none of it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from rlx_run.errors import Message, RlxError, log
from rlx_run.text.chat.messages import Messages
from rlx_run.text.chat.omissions import omissions

Change = Callable[[Messages], Messages]
RESULT_ROLES = ("tool", "ipython")


def render_whole(
    messages: Messages, render: Callable[[Messages], str], source: str, calls_as_text: Change
) -> str:
    """Renders them with as few changes as will do. `source` is the text of the template."""

    def attempt(changes: Sequence[Change]) -> tuple[str, list[str]]:
        turns = messages
        for change in changes:
            turns = change(turns)
        rendered, lost = render(turns), omissions(turns, source, render)
        if spoken := [place for key, place in lost if key in ("content", "tool_calls")]:
            raise RlxError(
                Message("the chat template leaves out {}; try {chat_template}", spoken[0])
            )
        return rendered, [place for _, place in lost]

    def works(changes: Sequence[Change]) -> bool:
        with suppress(RlxError):
            return bool(attempt(changes))
        return False

    try:
        rendered, unseen = attempt([])
    except RlxError:
        changes = _needed(messages, works, calls_as_text)
        if not changes:
            raise
        rendered, unseen = attempt(changes)
    if unseen:
        log.warning("the chat template has no place for %s", unseen[0])
    return rendered


def joined_turns(messages: Messages) -> Messages:
    """Makes one message of neighbours with one role. A tool's results stay apart."""
    turns: Messages = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        parts = list(group)
        turns += parts if role in RESULT_ROLES else [_joined(parts)]
    return turns


def _needed(
    messages: Messages, works: Callable[[list[Change]], bool], calls_as_text: Change
) -> list[Change]:
    """Adds ever larger changes until they work, and then takes back those that did not help."""
    changes: list[Change] = []
    for change in (
        _one_call_a_turn, _text_before_calls, _one_system_message, joined_turns, _user_first,
        _no_system_message, calls_as_text, joined_turns,
    ):  # fmt: skip
        if (changed := change(messages)) == messages:
            continue
        messages, changes = changed, [*changes, change]
        if works(changes):
            for at in reversed(range(len(changes) - 1)):
                if works(fewer := changes[:at] + changes[at + 1 :]):
                    changes = fewer
            return changes
    return []


def _joined(parts: Messages) -> dict[str, Any]:
    message = dict(parts[0])
    for key in ("content", "reasoning_content"):
        if texts := [part[key] for part in parts if part.get(key)]:
            message[key] = "\n".join(map(str, texts))
    calls = [call for part in parts for call in part.get("tool_calls", ())]
    return message | ({"tool_calls": calls} if calls else {})


def _one_call_a_turn(messages: Messages) -> Messages:
    """Each call stands alone, has an object as its arguments, and is followed by its result."""
    turns: Messages = []
    later_calls: Messages = []  # of the last turn that had any, in reverse
    for message in messages:
        if message["role"] not in RESULT_ROLES:
            turns += reversed(later_calls)
            later_calls = []
        elif later_calls and turns[-1]["role"] == message["role"]:
            turns.append(later_calls.pop())
        calls = [[_with_an_object(call)] for call in message.get("tool_calls", ())]
        turns.append(message | {"tool_calls": calls[0]} if calls else message)
        empty = {"role": message["role"], "content": ""}
        later_calls += [empty | {"tool_calls": one} for one in reversed(calls[1:])]
    return turns + later_calls[::-1]


def _with_an_object(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(arguments := call["function"]["arguments"], dict):
        return call
    return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}


def _text_before_calls(messages: Messages) -> Messages:
    """Llama 3's template shows a turn's calls in place of its text."""
    turns: Messages = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            turns.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        turns.append(message)
    return turns


def _one_system_message(messages: Messages) -> Messages:
    """A late one becomes the user's, and stays in its place, so earlier turns remain cached."""
    first = list(takewhile(lambda message: message["role"] == "system", messages))
    return joined_turns(first) + _as_the_users(messages[len(first) :])


def _no_system_message(messages: Messages) -> Messages:
    has_one = messages[0]["role"] == "system"
    return joined_turns(_as_the_users(messages)) if has_one else messages


def _as_the_users(messages: Messages) -> Messages:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in messages]


def _user_first(messages: Messages) -> Messages:
    at = int(messages[0]["role"] == "system")
    if messages[at:] and messages[at]["role"] == "user":
        return messages
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]
