"""`chat`."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rlx_run.cli import terminal
from rlx_run.cli.flags import QuietOptions
from rlx_run.errors import RlxError, log
from rlx_run.families import FAMILIES
from rlx_run.files import check_not_an_input, read_lines
from rlx_run.kinds import TEXT, path
from rlx_run.options import ModelOptions, ReplyOptions, option

if TYPE_CHECKING:
    from rlx_run.runner.conversation import Conversation

HELP = """\
/system TEXT  set the system message; without TEXT, show it
/reset        start a new conversation
/save FILE    write the conversation as JSON
/load FILE    continue a saved one
/help, /exit  this; leave (also Ctrl-D)
Alt-Enter or Ctrl-J starts a new line, and // a message with a slash. Ctrl-C stops a reply.
"""


@dataclass(frozen=True)
class ChatOptions(QuietOptions):
    system: str | None = option(None, TEXT, "The system message.")
    history: str | None = option(None, path(), "Keep what you type here, to recall in later chats.")


def chat(model: ModelOptions, options: ReplyOptions, given: ChatOptions, typed: set[str]) -> None:
    """Talk with a model. Unless told otherwise, it samples as its makers recommend."""
    from rlx_run.cli.chat_screen import messages_typed
    from rlx_run.runner.conversation import Conversation

    with FAMILIES["run"].builder(**vars(model)).progress(terminal.progress).build() as runner:
        conversation = Conversation(runner, given.system, **options.picked(typed))
        if given.history:
            check_not_an_input(Path(given.history), "--history")
        is_person = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
        if is_person:
            log.info("/help lists the commands")
        for line in messages_typed(given.history) if is_person else _piped_lines():
            if line.strip().lower() in ("/exit", "/quit"):
                break
            try:
                _take(conversation, line, given.quiet)
            except RlxError as error:
                if not is_person:
                    raise
                terminal.write_error(str(error))
            except KeyboardInterrupt:
                if not is_person:
                    raise
                log.info("stopped")


def _piped_lines() -> Iterator[str]:
    """Each is answered before the next is read."""
    if sys.stdin is not None:
        yield from (decode() for _, decode in read_lines(sys.stdin.buffer, "stdin"))


def _take(conversation: "Conversation", line: str, quiet: bool) -> None:
    from rlx_run.cli.chat_screen import show_reply

    if is_command := re.fullmatch(r"\s*(/(?!/)\S*)(.*)", line, re.S):
        _obey(conversation, is_command[1].lower(), is_command[2].strip())
    elif line.strip():
        with closing(conversation.say(re.sub(r"^(\s*)//", r"\1/", line))) as tokens:
            show_reply(tokens, quiet)
        if (
            (last := conversation.last)
            and last.finish_reason == "length"
            and not last.out_of_memory
        ):
            at_limit = len(last.token_ids) == conversation.options.max_tokens
            cause = "--max-tokens" if at_limit else "the end of the context"
            log.warning("the reply was cut short by %s", cause)


def _obey(conversation: "Conversation", command: str, argument: str) -> None:
    match command, argument:
        case "/system", "":
            terminal.write((conversation.system or "There is no system message.") + "\n")
        case "/system", text:
            conversation.system = text
            log.info("the system message is set")
        case "/reset", "":
            conversation.reset()
            log.info("this is a new conversation")
        case "/save" | "/load", "":
            raise RlxError(f"{command} needs the name of a file")
        case "/save" | "/load", name:
            file = name.strip("'\"")
            (conversation.save if command == "/save" else conversation.load)(file)
            log.info("%s holds %d messages", file, len(conversation.messages))
        case "/help", _:
            terminal.write(HELP)
        case _:
            raise RlxError(
                f"{command:.40} is no command, or is not used so; /help lists them, "
                "and // starts a message with a slash"
            )
