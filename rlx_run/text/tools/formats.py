"""The forms in which models write tool calls."""

import re
from typing import Literal, NamedTuple

Form = Literal["tagged", "list", "xml", "bare", "mistral list", "mistral"]
OPEN, CLOSE = "<tool_call>", "</tool_call>"
MISTRAL_OPEN, MISTRAL_ID, MISTRAL_ARGUMENTS = MISTRAL_TAGS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
NAME = "NAME"
JSON_HEAD = '{"name": "NAME", "arguments": '


class Spelling(NamedTuple):
    """opening, start, head, a call's arguments, tail, end, closing."""

    opening: str  # without one, only a whole reply can be a call
    start: str
    head: str
    tail: str
    end: str
    closing: str
    is_list: bool = False  # several calls share one opening, with commas between them
    between: str = "\n"  # one opening's calls and the next

    def written(self, calls: list[tuple[str, str]]) -> str:
        """Of each call's name and arguments."""
        bodies = [self.head.replace(NAME, name) + text + self.tail for name, text in calls]
        groups = [", ".join(bodies)] if self.is_list else bodies
        whole = (self.opening + self.start + group + self.end + self.closing for group in groups)
        return self.between.join(whole)


FORMS: dict[Form, Spelling] = {
    "tagged": Spelling(OPEN, "\n", JSON_HEAD, "}", "\n", CLOSE),  # Hermes, Qwen2.5 and Qwen3
    "list": Spelling(OPEN, "[", JSON_HEAD, "}", "]", CLOSE, is_list=True),  # SmolLM2
    "xml": Spelling(OPEN, "\n", "<function=NAME>\n", "</function>", "\n", CLOSE),  # Qwen3.5
    "bare": Spelling("", "", '{"name": "NAME", "parameters": ', "}", "", ""),  # Llama 3
    "mistral list": Spelling(MISTRAL_OPEN, "[", JSON_HEAD, "}", "]", "", is_list=True),
    "mistral": Spelling(MISTRAL_OPEN, "", NAME + MISTRAL_ARGUMENTS, "", "", "", between=""),
}


def form_taught_by(template: str) -> Form | None:
    if not re.search(r"\btools\b", template):
        return None
    if OPEN in template:
        return "xml" if "<function=" in template else "tagged"
    if MISTRAL_OPEN in template:
        return "mistral" if MISTRAL_ARGUMENTS in template else "mistral list"
    return "bare" if '"parameters"' in template else None
