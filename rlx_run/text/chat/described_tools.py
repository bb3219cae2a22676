"""Puts tools into the text of a conversation, for a chat template that knows nothing of them."""

from typing import Any

from rlx_run.files import to_json
from rlx_run.text.chat.messages import Messages
from rlx_run.text.tools.formats import ReplyFormat

OFFER = "You can call these functions:\n<tools>{tools}</tools>\n\n{rule}"
MAY_CALL = """\
When a function can do what the user asks, reply with the call alone, in exactly this form:
{example}
Once you have been given its result, answer the user in plain words."""
MUST_CALL = """\
Each reply must be a call, in exactly this form:
{example}
Never repeat a call. When a result answers the task, call the function that gives the final \
answer."""


def with_tools_as_text(
    messages: Messages, tools: tuple[Any, ...], form: ReplyFormat, must_call: bool
) -> Messages:
    """The tools join the system message, and their results become turns of the user's."""
    turns: Messages = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role in ("tool", "ipython"):
            result = content if isinstance(content, str) else to_json(content)
            role, content = "user", f"<tool_response>\n{result}\n</tool_response>"
            if turns and turns[-1]["role"] == "user":
                content = f"{turns.pop()['content']}\n{content}"
            turns.append({"role": role, "content": content})
        elif calls := [call["function"] for call in message.get("tool_calls", ())]:
            written = form.written([(c["name"], to_json(c["arguments"])) for c in calls])
            turns.append({"role": role, "content": "\n".join(filter(None, (content, written)))})
        else:
            turns.append(message)
    if not tools:
        return turns
    example = form.written([("function_name", '{"argument_name": "value"}')])
    rule = (MUST_CALL if must_call else MAY_CALL).format(example=example)
    offer = OFFER.format(tools=to_json(list(tools)), rule=rule)
    own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, offer])}, *turns]
