"""Draws a batch's load per expert, and the rows that padding wastes at each alignment.

python examples/expert_load.py --model tests/cases/routers/deepseek-v3 --out load.png
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

import moed

ALIGNMENTS = (8, 16, 32, 64, 128, 256)
TOKEN_COLOR, PADDING_COLOR = "#2a6fb0", "#e8a33d"

Ints = NDArray[np.int32]


def skewed_logits(tokens: int, experts: int) -> NDArray[np.float32]:
    """Noise around a popularity for each expert."""
    random = np.random.default_rng(0)
    logits = random.normal(size=(tokens, experts)) + random.normal(scale=0.3, size=experts)
    return logits.astype(np.float32)


def rows_per_expert(ids: Ints, layout: moed.Layout, align: int) -> tuple[Ints, Ints]:
    """The rows that hold tokens, and those that are padding."""
    plan = moed.plan(ids, replace(layout, align=align), want=["counts", "offsets"])
    return plan.counts, np.diff(plan.offsets) - plan.counts


def waste_percent(counts: Ints, padding: Ints) -> float:
    return 100 * int(padding.sum()) / max(int(counts.sum() + padding.sum()), 1)


def draw_load(axes: Axes, counts: Ints, padding: Ints, align: int) -> None:
    order = np.argsort(-counts, kind="stable")
    edges = np.arange(len(counts) + 1)
    padded = (counts + padding)[order]
    axes.stairs(padded, edges, fill=True, color=PADDING_COLOR, label=f"padding to {align}")
    axes.stairs(counts[order], edges, fill=True, color=TOKEN_COLOR, label="tokens")
    axes.axhline(float(counts.mean()), color="black", linestyle="--", lw=1, label="even load")
    axes.set(title="Load per expert", xlabel="experts, busiest first", ylabel="rows")
    axes.margins(x=0)
    axes.legend()


def draw_waste(axes: Axes, waste: dict[int, float]) -> None:
    bars = axes.bar([str(align) for align in waste], list(waste.values()), color=PADDING_COLOR)
    axes.bar_label(bars, fmt="%.0f%%")
    axes.set(title="Padding waste", xlabel="alignment", ylabel="% of all rows", ylim=(0, 105))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, help="a config.json; by default Qwen3-30B-A3B's")
    parser.add_argument("--logits", type=Path, help="a .npy file [T, E]; by default random")
    parser.add_argument("--bias", type=Path, help="a .npy file [E], for a router that has a bias")
    parser.add_argument("--tokens", type=int, default=1024, help="of the random logits")
    parser.add_argument("--align", type=int, default=128)
    parser.add_argument("--out", type=Path, default=Path("expert_load.png"))
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model = moed.load_model_config(arguments.model or {"model_type": "qwen3_moe"})
    if arguments.logits:
        logits = np.load(arguments.logits).astype(np.float32)
        # Scales change the weights but not the choices.
        needs = tuple(name for name in model.router.needs if name != "expert_scales")
    else:
        experts = model.layout.num_experts + model.router.zero_experts
        logits = skewed_logits(arguments.tokens, experts)
        needs = ()  # made-up logits belong to no checkpoint
    bias = np.load(arguments.bias).astype(np.float32) if arguments.bias else None
    router = replace(model.router, needs=needs)
    # Given the layout, Route refuses logits that are not this model's.
    ids = moed.route(logits, router, model.layout, bias=bias, want=["ids"]).ids

    counts, padding = rows_per_expert(ids, model.layout, arguments.align)
    waste = {
        align: waste_percent(*rows_per_expert(ids, model.layout, align))
        for align in sorted({*ALIGNMENTS, arguments.align})
    }
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(
        f"{model.model_type}: {len(ids)} tokens, {ids.shape[1]} of {len(counts)} experts"
    )
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    draw_load(left, counts, padding, arguments.align)
    draw_waste(right, waste)
    figure.savefig(arguments.out, dpi=120)
    print(f"{counts.sum()} rows hold tokens; the busiest expert has {counts.max()}.")
    print(f"{padding.sum()} rows are padding: {waste[arguments.align]:.1f}% of all.")
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
