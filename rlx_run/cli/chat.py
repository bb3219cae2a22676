"""`chat`."""

import os
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from rlx_run.cli import terminal
from rlx_run.cli.command import Invocation
from rlx_run.errors import RlxError, log, spelled
from rlx_run.families import FAMILIES
from rlx_run.files import check_not_an_input, is_terminal, read_lines, to_json
from rlx_run.options.base import did_you_mean
from rlx_run.options.commands import ChatOptions, QuietOptions
from rlx_run.options.generation import CHAT_REPLY_TOKENS, USUAL_SAMPLING, ReplyOptions
from rlx_run.options.loading import ModelOptions

if TYPE_CHECKING:
    from rlx_run.pictures import Picture
    from rlx_run.runner.conversation import Conversation
    from rlx_run.runner.results import Token

HELP = """\
/retry           ask for another reply to your last message
/image FILE      show the model a picture, with your next message
/set NAME VALUE  change an option, as in /set temperature 0.2; /set alone lists them
/system TEXT     set the system message; without TEXT, show it
/reset           start a new conversation
/save FILE       write the conversation as JSON
/load FILE       continue a saved conversation
/help            show this list
/bye             leave; so do /exit and Ctrl-D
Alt-Enter or Ctrl-J starts a new line, and // a message with a slash. Ctrl-C stops a reply.
"""
DEFAULTS = {
    "max_tokens": CHAT_REPLY_TOKENS,
    **{name: f"the model's, or {value}" for name, value in USUAL_SAMPLING.items()},
    **dict.fromkeys(("top_k", "min_p", "repeat_penalty"), "the model's, or off"),
}


def chat(
    model: ModelOptions,
    options: ReplyOptions,
    given: ChatOptions,
    output: QuietOptions,
    invocation: Invocation,
) -> None:
    """Talk with a model in the terminal.

    rlx-run chat MODEL
    rlx-run chat MODEL -s "Answer briefly." --temp 0.2

    # Without --temperature, sampling is what the model's makers recommend.
    """
    from rlx_run.cli.chat_screen import messages_typed
    from rlx_run.runner.conversation import Conversation

    with (
        FAMILIES["run"]
        .builder(**vars(model))
        .progress(terminal.progress)
        .build_for("generate") as runner
    ):
        conversation = Conversation(runner, given.system, **options.picked(invocation.values))
        if given.history:
            check_not_an_input(Path(given.history), "history")
        is_person = is_terminal(sys.stdin) and is_terminal(sys.stdout)
        if is_person:
            log.info("/help lists the commands")
        pictures: list[Picture] = []  # for the next message
        for line in messages_typed(given.history) if is_person else _piped_lines():
            if line.strip().lower() in ("/bye", "/exit", "/quit"):
                break
            try:
                _take(conversation, line, pictures, output.quiet)
            except RlxError as error:
                if not is_person:
                    raise
                terminal.write_error(spelled(error))
            except KeyboardInterrupt:
                if not is_person:
                    raise
                log.info("stopped")


def _piped_lines() -> Iterator[str]:
    """Each is answered before the next is read."""
    if sys.stdin is not None:
        yield from (decode() for _, decode in read_lines(sys.stdin.buffer, "stdin"))


def _take(conversation: "Conversation", line: str, pictures: "list[Picture]", quiet: bool) -> None:
    if named := re.fullmatch(r"\s*/image\b\s*(.*?)\s*", line, re.I | re.S):
        pictures.append(_picture_for(conversation, named[1]))
    elif line.strip().lower() == "/retry":
        _answer(conversation, conversation.retry(), quiet)
        if conversation.options.temperature == 0 or conversation.options.seed is not None:
            log.info("replies differ only with a temperature above 0 and no seed; see /set")
    elif is_command := re.fullmatch(r"\s*(/(?!/)\S*)(.*)", line, re.S):
        _obey(conversation, is_command[1].lower(), is_command[2].strip())
    elif line.strip():
        tokens = conversation.say(re.sub(r"^(\s*)//", r"\1/", line), pictures)
        pictures.clear()
        _answer(conversation, tokens, quiet)


def _picture_for(conversation: "Conversation", name: str) -> "Picture":
    """A terminal puts quotes or backslashes in the name of a file that is dropped on it."""
    from rlx_run.pictures import from_user

    if not name:
        raise RlxError("/image needs the name of a file")
    conversation.check_sees()
    plain = name.strip("'\"")
    picture = from_user(plain if os.path.exists(plain) else plain.replace("\\ ", " "))  # noqa: PTH110
    picture.pixels()  # Any damage shows now, and not when the message has been typed.
    log.info("%s goes with your next message", picture.name)
    return picture


def _answer(
    conversation: "Conversation", tokens: Generator["Token", None, None], quiet: bool
) -> None:
    from rlx_run.cli.chat_screen import show_reply

    with closing(tokens):
        show_reply(tokens, quiet)
    last = conversation.last
    if last and last.finish_reason == "length" and not last.out_of_memory:
        at_limit = len(last.token_ids) == conversation.options.max_tokens
        cause = "--max-tokens" if at_limit else "the end of the context"
        log.warning("the reply was cut short by %s", cause)


def _set(conversation: "Conversation", words: str) -> None:
    """Ollama's `/set parameter NAME VALUE` and `/set system TEXT` work too."""
    declarations = ReplyOptions.declarations()
    parts = re.fullmatch(r"(?:parameter\s+)?-*([\w-]*)\s*=?\s*(.*)", words, re.S | re.I)
    assert parts
    name, text = parts[1].lower().replace("-", "_"), parts[2]
    name = {"temp": "temperature", "num_predict": "max_tokens"}.get(name, name)
    if name == "system":
        _obey(conversation, "/system", text)
    elif words and name not in declarations:
        hint = did_you_mean(name, declarations) or "; /set alone lists those that can"
        raise RlxError(f"{name or words!r:.40} cannot be set in a chat{hint}")
    else:
        if text:
            value = re.sub(r"""^(["'])(.*)\1$""", r"\2", text)
            parsed = None if text == "default" else declarations[name].type.parse(value)
            conversation.set(**{name: parsed})
        shown = conversation.options.picked([name] if name else declarations)
        rows = [(key, to_json(value)) for key, value in shown.items()]
        if text:
            log.info("%s is %s", *rows[0])
        else:
            terminal.write_table(rows)


def _obey(conversation: "Conversation", command: str, argument: str) -> None:
    match command, argument:
        case "/system", "":
            terminal.write((conversation.system or "There is no system message.") + "\n")
        case "/system", text:
            conversation.system = text
            log.info("the system message is set")
        case "/set", words:
            _set(conversation, words)
        case "/reset" | "/clear", "":
            conversation.reset()
            log.info("this is a new conversation")
        case "/save" | "/load", "":
            raise RlxError(f"{command} needs the name of a file")
        case "/save" | "/load", name:
            file = name.strip("'\"")
            (conversation.save if command == "/save" else conversation.load)(file)
            log.info("%s holds %d messages", file, len(conversation.messages))
        case "/help" | "/?", _:
            terminal.write(HELP)
        case _:
            raise RlxError(
                f"{f'{command} {argument}'.strip():.40} is no command; /help lists them, "
                "and // starts a message with a slash"
            )
