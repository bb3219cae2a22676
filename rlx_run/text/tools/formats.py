"""The formats in which models write their replies. Each knows its markers, parser and grammar."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from rlx_run.options.generation import GenerationOptions
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools import gemma_calls, harmony
from rlx_run.text.tools.calls import call_id
from rlx_run.text.tools.lenient_json import leading_json

Json = dict[str, Any]
Tools = Mapping[str, Json]
OPEN, CLOSE = "<tool_call>", "</tool_call>"
NAME = "NAME"
JSON_HEAD = re.compile(
    r'[\s\[]*+\{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"([^"]++)",\s*+'
    r'"(?:arguments|parameters)":(?=\s*+\{)'
)
FENCE = re.compile(r"\s*+```(?:json)?")


class Begun(NamedTuple):
    name: str
    text: str  # that has followed the name so far
    syntax: str  # of all that must follow it, in the rules of call_guard.py


@dataclass(frozen=True)
class ReplyFormat:
    """A call is written as: opening, start, head, its arguments, tail, end, closing."""

    opening: str = OPEN  # Without one, only a whole reply can be a call.
    start: str = "\n"
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    end: str = "\n"
    closing: str = CLOSE
    is_list: bool = False  # Several calls share one opening, with commas between them.
    between: str = "\n"  # one opening's calls and the next
    taught_by: tuple[str, ...] = ()  # A template that has all of these writes this format.
    family_token: str | None = None  # A model that has this token was trained on this format.

    # At the start of a line, these begin a call whose opening the model left out.
    UNOPENED: ClassVar[tuple[str, ...]] = ('{"name"',)
    CONTROL_TAGS: ClassVar[tuple[str, ...]] = ()  # control tokens that are part of a call
    IS_EXACT: ClassVar[bool] = True  # whether its grammar can hold all that one for JSON does
    HAS_CHANNELS: ClassVar[bool] = False  # and so one call at most, in a message of its own
    BEFORE_ANSWER: ClassVar[str] = ""  # where a call could have come

    def written(self, calls: list[tuple[str, str]]) -> str:
        """Of each call's name and arguments."""
        bodies = [self.head.replace(NAME, name) + text + self.tail for name, text in calls]
        groups = [", ".join(bodies)] if self.is_list else bodies
        whole = (self.opening + self.start + group + self.end + self.closing for group in groups)
        return self.between.join(whole)

    def as_history(self, messages: list[Json]) -> list[Json]:
        """As a template of this format needs them."""
        return messages

    def as_declared(self, tool: Json) -> Json:
        """Likewise."""
        return tool

    def has_own_tags(self, text: str) -> bool:
        return any(tag in text for tag in self.CONTROL_TAGS)

    def variables(self, options: GenerationOptions, think: bool | None) -> Json:
        """What its templates read of how to reason."""
        return {} if think is None else {"enable_thinking": think}

    def finished(self, rendered: str, options: GenerationOptions, think: bool | None) -> str:
        """The prompt for a new reply, from what the template wrote."""
        return rendered

    def leading_call(self, text: str, tools: Tools, must_call: bool) -> tuple[Any, str]:
        """The call or list of calls that follows an opening, or None, and the text after it."""
        if fence := FENCE.match(text):
            value, rest = leading_json(text[fence.end() :])
            return value, rest.removeprefix("```").lstrip()
        value, rest = leading_json(text)
        several = [value]  # in one tag, but without a list's brackets
        while self.closing and several[-1] and (more := rest.lstrip(",; \n")).startswith("{"):
            value, rest = leading_json(more)
            several.append(value)
        if self.closing and (after_braces := rest.lstrip("} \n")).startswith(self.closing):
            rest = after_braces
        return several if several[1:] and value else value, rest

    def begun_call(self, text: str) -> Begun | None:
        """The call whose name follows an opening, once its arguments have started."""
        found = JSON_HEAD.match(text)
        return found and Begun(found[1], text[found.end() :], 'arguments "}"')

    def call_so_far(self, text: str, tools: Tools, must_call: bool) -> tuple[str, Any]:
        """The name and the arguments of a call that is still being written."""
        return _json_so_far(JSON_HEAD, text)

    def argument_rules(self, rule: str, schema: Any, loose: bool) -> list[str]:
        """The rule of this name, for one tool's arguments, and those that it needs."""
        from rlx_run.text.grammar.schema import prepared

        return [f"{rule}: %json {prepared(schema, loose)}"]

    def around_calls(self, calls: str, spelled: Callable[[str], str]) -> tuple[str, list[str]]:
        """The grammar of a reply that is only calls, and any rules that all tools share."""
        return calls, []


class XmlFormat(ReplyFormat):
    """Its models also fall back to JSON."""

    UNOPENED = ("<function=", *ReplyFormat.UNOPENED)
    IS_EXACT = False

    def leading_call(self, text: str, tools: Tools, must_call: bool) -> tuple[Any, str]:
        from rlx_run.text.tools import xml_calls

        read = (
            super().leading_call
            if text.lstrip().startswith(("{", "[", "`"))
            else xml_calls.leading_call
        )
        return read(text, tools, must_call)

    def call_so_far(self, text: str, tools: Tools, must_call: bool) -> tuple[str, Any]:
        from rlx_run.text.tools import xml_calls

        read = super().call_so_far if JSON_HEAD.match(text) else xml_calls.call_so_far
        return read(text, tools, must_call)

    def begun_call(self, text: str) -> Begun | None:
        from rlx_run.text.tools.xml_calls import START

        if found := START.match(text):
            return Begun(found[1], text[found.end() :], "UP_TO_AN_END_TAG")
        return super().begun_call(text)

    def argument_rules(self, rule: str, schema: Any, loose: bool) -> list[str]:
        from rlx_run.text.tools.xml_grammar import XmlRules

        return XmlRules(rule, schema, loose).rules

    def around_calls(self, calls: str, spelled: Callable[[str], str]) -> tuple[str, list[str]]:
        """Its models leave a blank line after their reasoning."""
        from rlx_run.text.tools.xml_grammar import SHARED_RULES

        return f'"\\n\\n"? {calls}', SHARED_RULES


class NamedFormat(ReplyFormat):
    """The tool's name stands before the JSON of its arguments."""

    HEAD: ClassVar[re.Pattern[str]]

    def leading_call(self, text: str, tools: Tools, must_call: bool) -> tuple[Any, str]:
        if not (head := self.HEAD.match(text)):
            return super().leading_call(text, tools, must_call)
        arguments, rest = leading_json(text[head.end() :])
        return (None if arguments is None else {"name": head[1], "arguments": arguments}), rest

    def call_so_far(self, text: str, tools: Tools, must_call: bool) -> tuple[str, Any]:
        return _json_so_far(JSON_HEAD if JSON_HEAD.match(text) else self.HEAD, text)

    def begun_call(self, text: str) -> Begun | None:
        found = self.HEAD.match(text)
        return (
            Begun(found[1], text[found.end() :], "arguments") if found else super().begun_call(text)
        )


class MistralFormat(NamedFormat):
    CONTROL_TAGS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    HEAD = re.compile(r"\s*+([\w.:/-]++)(?:\[CALL_ID\]\w*+)?\[ARGS\]")

    def as_history(self, messages: list[Json]) -> list[Json]:
        """Its templates refuse the id of a call unless it has nine characters."""

        def short(given: Any) -> str:
            return given if isinstance(given, str) and len(given) == 9 else call_id(given)[-9:]

        def with_short_ids(message: Json) -> Json:
            if message["role"] == "tool":
                return message | {"tool_call_id": short(message.get("tool_call_id"))}
            calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
            return message | {"tool_calls": calls} if calls else message

        return list(map(with_short_ids, messages))


class HarmonyFormat(NamedFormat):
    """Whichever header the model gives a call, text/channels.py passes on this one."""

    CONTROL_TAGS = (harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE)
    HAS_CHANNELS, BEFORE_ANSWER = True, harmony.TO_THE_USER
    HEAD = re.compile(r"([^\s<]++) <\|constrain\|>json<\|message\|>")

    def as_history(self, messages: list[Json]) -> list[Json]:
        return list(map(harmony.with_thinking, messages))

    def as_declared(self, tool: Json) -> Json:
        return harmony.with_defaults_as_text(_in_full(tool))

    def variables(self, options: GenerationOptions, think: bool | None) -> Json:
        effort = "low" if think is False else options.reasoning_effort
        return {"reasoning_effort": effort.replace("minimal", "low")} if effort else {}

    def finished(self, rendered: str, options: GenerationOptions, think: bool | None) -> str:
        """Its models always reason, unless their reply is begun for them."""
        if think is False or (options.is_bound and not think):
            no_reasoning = harmony.TO_ITSELF + harmony.END + harmony.NEXT_MESSAGE
            return rendered + (no_reasoning if options.functions else harmony.TO_THE_USER)
        return rendered + harmony.TO_ITSELF * options.is_constrained


class GemmaFormat(ReplyFormat):
    UNOPENED = ("call:",)
    CONTROL_TAGS = ("<|tool_call>", gemma_calls.CLOSING, gemma_calls.QUOTE)
    IS_EXACT = False
    HEAD = re.compile(r"\s*+(?:call)?:?([^\s{(<]++)\s*+(?=[{(])")

    def as_history(self, messages: list[Json]) -> list[Json]:
        return gemma_calls.with_paired_ids(messages)

    def as_declared(self, tool: Json) -> Json:
        return _in_full(tool)

    def finished(self, rendered: str, options: GenerationOptions, think: bool | None) -> str:
        """Its template closes a turn that has both text and calls, and then goes on within it."""
        return re.sub(r"<turn\|>\n(?!<\|turn>)", "", rendered)

    def leading_call(self, text: str, tools: Tools, must_call: bool) -> tuple[Any, str]:
        if not (head := self.HEAD.match(text)):
            return super().leading_call(text, tools, must_call)
        converted, rest = gemma_calls.as_json(text[head.end() :])
        if re.fullmatch(r"\(.*\)\s*", converted, re.S):
            converted = "{" + converted.rstrip()[1:-1] + "}"
        arguments, extra = leading_json(converted)
        is_call = arguments is not None and not extra.strip("} \n")
        return {"name": head[1], "arguments": arguments} if is_call else None, rest

    def call_so_far(self, text: str, tools: Tools, must_call: bool) -> tuple[str, Any]:
        if head := self.HEAD.match(text):
            text = head[0] + gemma_calls.as_json(text[head.end() :])[0]
        return _json_so_far(self.HEAD, text)

    def argument_rules(self, rule: str, schema: Any, loose: bool) -> list[str]:
        from rlx_run.text.tools.gemma_grammar import GemmaRules

        return GemmaRules(rule, schema, loose).rules

    def around_calls(self, calls: str, spelled: Callable[[str], str]) -> tuple[str, list[str]]:
        from rlx_run.text.tools.gemma_grammar import SHARED_RULES

        return calls, [*SHARED_RULES, f"quote: {spelled(gemma_calls.QUOTE)}"]


# A template has the first format that it teaches.
FORMATS = {
    "harmony": HarmonyFormat(
        f"{harmony.CHANNEL}commentary to=functions.",
        "",
        f"NAME {harmony.CONSTRAIN}json{harmony.MESSAGE}",
        "",
        "",
        "",
        taught_by=(harmony.CHANNEL, harmony.MESSAGE),
    ),
    "gemma": GemmaFormat(
        "<|tool_call>",
        "",
        "call:NAME",
        "",
        "",
        gemma_calls.CLOSING,
        between="",
        taught_by=("<|tool_call>",),
    ),
    # Qwen3.5
    "xml": XmlFormat(head="<function=NAME>\n", tail="</function>", taught_by=(OPEN, "<function=")),
    # Hermes, Qwen2.5 and Qwen3
    "tagged": ReplyFormat(taught_by=(OPEN,)),
    # SmolLM2
    "list": ReplyFormat(start="[", end="]", is_list=True, family_token="<jupyter_script>"),
    "mistral": MistralFormat(
        "[TOOL_CALLS]",
        "",
        "NAME[ARGS]",
        "",
        "",
        "",
        between="",
        taught_by=("[TOOL_CALLS]", "[ARGS]"),
    ),
    "mistral list": MistralFormat(
        "[TOOL_CALLS]", "[", end="]", closing="", is_list=True, taught_by=("[TOOL_CALLS]",)
    ),
    # Llama 3
    "bare": ReplyFormat(
        "",
        "",
        '{"name": "NAME", "parameters": ',
        "}",
        "",
        "",
        taught_by=('"parameters"',),
        family_token="<|python_tag|>",
    ),
}


def format_taught_by(template: str) -> ReplyFormat | None:
    if not re.search(r"\btools\b", template):
        return None
    known = (one for one in FORMATS.values() if one.taught_by)
    return next((one for one in known if all(part in template for part in one.taught_by)), None)


def format_trained_on(tokenizer: Tokenizer) -> ReplyFormat:
    known = (one for one in FORMATS.values() if one.family_token)
    own = (one for one in known if tokenizer.id_of(str(one.family_token)) is not None)
    return next(own, FORMATS["tagged"])


def _in_full(tool: Json) -> Json:
    """Some templates fail on a tool that lacks any part of OpenAI's form."""
    function = tool.get("function", tool)
    return {
        "type": "function",
        "function": function | {"description": function.get("description") or ""},
    }


def _json_so_far(head: re.Pattern[str], text: str) -> tuple[str, Any]:
    from rlx_run.text.tools.partial_json import value_so_far

    return (
        (found[1], value_so_far(text[found.end() :])) if (found := head.match(text)) else ("", None)
    )
