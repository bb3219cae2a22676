"""`perplexity`."""

from rlx_run.cli import terminal
from rlx_run.cli.inputs import read_input
from rlx_run.errors import Message, UsageError
from rlx_run.options.commands import PerplexityOptions, ReportOptions
from rlx_run.options.loading import ModelOptions


def perplexity(model: ModelOptions, options: PerplexityOptions, output: ReportOptions) -> None:
    """Score how well a model predicts a text.

    rlx-run perplexity model.gguf --input book.txt
    """
    from rlx_run.jobs import perplexity as job

    if options.input is None:
        raise UsageError(Message("no text was given; pass {input} a file, or - for stdin"))
    report = job.perplexity(model, options, read_input(options.input), terminal.progress)
    if output.json:
        terminal.write_json(report)
        return
    rows: list[tuple[str, object]] = [
        ("perplexity", f"{report['perplexity']:.4f}"),
        ("tokens", f"{report['tokens']:,}, in windows of {report['window']:,}"),
    ]
    if options.kl:
        rows.append(("mean KL from --no-packed", f"{report['mean_kl']:.6f}"))
    terminal.write_table(rows)
