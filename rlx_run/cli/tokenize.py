"""`tokenize`."""

from rlx_run.cli import terminal
from rlx_run.cli.command import Invocation
from rlx_run.cli.inputs import read_prompt, warn_of_unread_stdin
from rlx_run.errors import log
from rlx_run.options.commands import RawOptions, ReportOptions, TextOptions
from rlx_run.options.loading import SourceOptions


def tokenize(
    source: SourceOptions,
    given: TextOptions,
    framing: RawOptions,
    output: ReportOptions,
    invocation: Invocation,
) -> None:
    """Print the token ids of a text, with no start token or template.

    rlx-run tokenize model.gguf "Hello, world"
    rlx-run tokenize model.gguf -f essay.txt --json
    """
    from rlx_run.checkpoint.locate import open_checkpoint
    from rlx_run.model.architectures import ARCHITECTURES
    from rlx_run.text.tokenizer.loading import load_tokenizer

    tokenizer = load_tokenizer(
        open_checkpoint(source, ARCHITECTURES, terminal.progress).read_vocabulary()
    )
    ids = tokenizer.encode(read_prompt(given, invocation), special=framing.raw)
    warn_of_unread_stdin()
    if output.json:
        pieces = [tokenizer.piece(i) for i in ids]
        terminal.write_json({"token_ids": ids, "pieces": pieces})
    else:
        terminal.write(" ".join(map(str, ids)) + "\n")
        log.info("%d tokens", len(ids))
