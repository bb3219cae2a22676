"""`bench`."""

from rlx_run.cli import terminal
from rlx_run.cli.flags import ReportOptions
from rlx_run.options import BenchOptions, ModelOptions


def bench(model: ModelOptions, shape: BenchOptions, output: ReportOptions) -> None:
    """Time prefill and decode on this machine."""
    from rlx_run.jobs import bench as job

    report = job.bench(model, shape, terminal.progress)
    if output.json:
        terminal.write_json(report)
        return
    used, possible, peak = report["decode_gb_s"], report["read_gb_s"], report["peak_memory_bytes"]
    steps = f"{shape.decode_tokens} steps of {shape.parallel}"
    threads = f", {count} thread{'s' * (count > 1)}" if (count := report["threads"]) else ""
    share = f", {used / possible:.0%} of a plain read ({possible:.1f})" if possible else ""
    rows: list[tuple[str, object]] = [
        ("backend", f"{report['backend']}{threads}, at depth {shape.depth}"),
        ("prefill", f"{report['prefill_tok_s']:,.1f} tokens/s ({shape.prompt_tokens} tokens)"),
        ("decode", f"{report['decode_tok_s']:,.1f} tokens/s ({steps})"),
        ("bandwidth", f"{used:.1f} GB/s{share}"),
        ("peak memory", f"{peak / 1e6:,.0f} MB" if peak else "unknown"),
    ]
    for phase, by_op in report.get("profile", {}).items():
        total = sum(by_op.values())
        rows += [
            (f"{phase} {op}", f"{s * 1e3:9.1f} ms {s / total:6.1%}") for op, s in by_op.items()
        ]
    terminal.write_table(rows)
