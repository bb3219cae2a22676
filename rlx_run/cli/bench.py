"""`bench`."""

from typing import Any

from rlx_run.cli import terminal
from rlx_run.options.commands import BenchModelOptions, BenchOptions, ReportOptions
from rlx_run.options.loading import ModelOptions


def bench(model: BenchModelOptions, shape: BenchOptions, output: ReportOptions) -> None:
    """Time prefill and decode on this machine.

    rlx-run bench model.gguf
    rlx-run bench model.gguf --depth 4096 --threads 1,2,4 --profile
    """
    from rlx_run.jobs import bench as job

    each = (ModelOptions(**vars(model) | {"threads": count}) for count in model.threads or [None])
    reports = job.bench_each(each, shape, terminal.progress)
    if output.json:
        terminal.write_json(reports[0] if len(reports) == 1 else {"runs": reports})
    else:
        terminal.write_table([row for report in reports for row in _rows(report, shape)])


def _rows(report: dict[str, Any], shape: BenchOptions) -> list[tuple[str, object]]:
    used, possible, peak = report["decode_gb_s"], report["read_gb_s"], report["peak_memory_bytes"]
    steps = f"{shape.decode_tokens} steps of {shape.parallel}"
    backend = f"cpu-{report['tier']}" if report["tier"] else report["backend"]
    threads = f", {count} thread{'s' * (count > 1)}" if (count := report["threads"]) else ""
    share = f", {used / possible:.0%} of a plain read ({possible:.1f})" if possible else ""
    rows: list[tuple[str, object]] = [
        ("backend", f"{backend}{threads}, at depth {shape.depth}"),
        ("prefill", f"{report['prefill_tok_s']:,.1f} tokens/s ({shape.prompt_tokens} tokens)"),
        ("decode", f"{report['decode_tok_s']:,.1f} tokens/s ({steps})"),
        ("bandwidth", f"{used:.1f} GB/s{share}"),
        ("peak memory", f"{peak / 1e6:,.0f} MB"),
    ]
    if "serial_share" in report:
        rows.append(("decode barriers", f"{report['barriers_per_layer']:.1f} a layer"))
        shares = report["serial_share"].items()
        rows += [(f"{phase} on one thread", f"{part:.1%} of the time") for phase, part in shares]
    for phase, by_op in report.get("profile", {}).items():
        total = sum(by_op.values())
        rows += [
            (f"{phase} {op}", f"{s * 1e3:9.1f} ms {s / total:6.1%}") for op, s in by_op.items()
        ]
    return rows
