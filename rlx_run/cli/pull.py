"""`pull`."""

from rlx_run.cli import terminal
from rlx_run.cli.flags import QuietOptions
from rlx_run.options import WeightsOptions


def pull(source: WeightsOptions, output: QuietOptions) -> None:
    """Download a model, and print its path."""
    from rlx_run.checkpoint.locate import locate

    terminal.write(f"{locate(source.required_weights(), terminal.progress)}\n")
