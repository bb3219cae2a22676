"""`inspect`."""

from typing import Any

from rlx_run.cli import terminal
from rlx_run.options.commands import ReportOptions
from rlx_run.options.loading import ModelOptions

SHOWN_IF_SET = ("experts", "sliding_window", "sliding_layers", "pooling", "sizes_by_layer")


def inspect(model: ModelOptions, output: ReportOptions) -> None:
    """Show a model's shape, weight types and memory needs.

    rlx-run inspect model.gguf
    rlx-run inspect model.gguf --max-seq 8192 --json
    """
    from rlx_run.jobs.describe import describe

    report = describe(model, terminal.progress)
    if output.json:
        terminal.write_json(report)
    else:
        terminal.write_table(_rows(report))


def _rows(report: dict[str, Any]) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [
        (key, report[key]) for key in ("path", "format", "architecture")
    ]
    for name, value in (report["config"] or {}).items():
        if name != "arch" and (value or name not in SHOWN_IF_SET):
            rows.append((name, _listed(value) if isinstance(value, dict) else value))
    if report["tokenizer"]:
        rows.append(("tokenizer", _listed(report["tokenizer"])))
    if report["tensor_types"]:
        rows.append(("parameters", f"{report['parameters']:,}"))
        for name, totals in report["tensor_types"].items():
            rows.append(
                (f"{name} tensors", f"{totals['tensors']}, {terminal.size(totals['bytes'])}")
            )
    rows += [("adapter", _listed(adapter)) for adapter in report["adapters"]]
    if memory := report["memory"]:
        kv = f"{terminal.size(memory['kv_bytes_per_token'])} for each token in use"
        full = f"{terminal.size(memory['kv_bytes_at_full_context'])} at {memory['context']:,}"
        fixed = f"{terminal.size(memory['weights_bytes'])} of weights"
        if memory["state_bytes"]:
            fixed += f", {terminal.size(memory['state_bytes'])} of state for each sequence"
        rows.append(("memory", f"{fixed}, and {kv} ({full})"))
    if images := report["images"]:
        rows.append(("images", images.get("problem") or _cost(images)))
    if report["problem"]:
        return [*rows, ("cannot run", report["problem"])]
    return [*rows, ("runs with", ", ".join(f"rlx-run {name}" for name in report["commands"]))]


def _cost(images: dict[str, int]) -> str:
    return (
        f"{terminal.size(images['weights_bytes'])} more of weights; a photo takes "
        f"{images['tokens']} tokens, and {images['multiplications'] / 1e9:,.0f} billion "
        "multiplications to encode"
    )


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
