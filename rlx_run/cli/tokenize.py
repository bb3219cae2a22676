"""`tokenize`."""

from rlx_run.cli import terminal
from rlx_run.cli.flags import ReportOptions
from rlx_run.cli.inputs import TextOptions, warn_of_unread_stdin
from rlx_run.errors import log
from rlx_run.options import SourceOptions


def tokenize(source: SourceOptions, given: TextOptions, output: ReportOptions) -> None:
    """Print the token ids of a text, with no start token or template."""
    from rlx_run.checkpoint.locate import open_checkpoint
    from rlx_run.text.loading import load_tokenizer

    tokenizer = load_tokenizer(open_checkpoint(source, terminal.progress).read_vocabulary())
    ids = tokenizer.encode(given.read(), special=given.raw)
    warn_of_unread_stdin()
    if output.json:
        pieces = [tokenizer.piece(i) for i in ids]
        terminal.write_json({"token_ids": ids, "pieces": pieces})
    else:
        terminal.write(" ".join(map(str, ids)) + "\n")
        log.info("%d tokens", len(ids))
