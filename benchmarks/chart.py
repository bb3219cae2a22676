"""The README's chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


@matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
def draw(ratios: Mapping[str, Sequence[float]], path: Path) -> None:
    """`ratios` has each model's speed of prefill and of decode, over that of the fastest peer."""
    figure = Figure(figsize=(9, 1.1 + 0.33 * len(ratios)), layout="constrained")
    figure.suptitle("Speed of rlx-run over the fastest peer's")
    for phase, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        values = [pair[phase] for pair in ratios.values()]
        axes.bar_label(axes.barh(list(ratios), values, color="#2f7d5b"), fmt="%.2f×", padding=3)  # noqa: RUF001
        axes.axvline(1, color="#333333", linewidth=1, linestyle="--")
        axes.set(title=("Prefill", "Decode")[phase], xticks=[1], xticklabels=["peer"])
        axes.set(xlim=(0, 1.2 * max(values)), ylim=(len(ratios) - 0.4, -0.6))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    figure.savefig(path, metadata={"Date": None})
