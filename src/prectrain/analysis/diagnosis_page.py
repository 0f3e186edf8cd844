"""A diagnosis as a page: the verdict, and each layer's magnitudes against the limits of fp16 and bf16."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from markupsafe import Markup
from matplotlib.axes import Axes

from prectrain.analysis.layers import Layer, table
from prectrain.analysis.page import COLOURS, figure, svg, write_page

_FP16, _BF16 = torch.finfo(torch.float16), torch.finfo(torch.bfloat16)
_CAUSE, _OTHER = "#b3261e", "#555555"
_ROWS = 60  # in one picture, so that its axis is never far away


def write_diagnosis(
    path: Path, title: str, heading: str, verdict: list[str], layers: list[Layer], loss_scale: float | None
) -> None:
    scaled = f"gradients, times the loss scale of {loss_scale:g}" if loss_scale else "gradients"
    write_page(
        path,
        "diagnosis.html",
        title=title,
        heading=heading,
        verdict=verdict,
        pictures=[_ranges(layers[n : n + _ROWS], scaled) for n in range(0, len(layers), _ROWS)],
        table=table(layers),
    )


def _ranges(layers: Sequence[Layer], gradient_title: str) -> Markup:
    with figure(11, 1.2 + 0.18 * len(layers)) as drawing:
        left, right = drawing.subplots(1, 2, sharey=True)
        colours = [_CAUSE if layer.role == "cause" else _OTHER for layer in layers]
        _panel(left, "activations", [layer.activations for layer in layers], colours)
        _panel(right, gradient_title, [layer.gradients for layer in layers], colours)
        names = [layer.name or "(model)" for layer in layers]
        left.set_yticks(range(len(layers)), [name if len(name) < 50 else "…" + name[-48:] for name in names])
        left.set_ylim(len(layers) - 0.4, -0.6)
        for label, colour in zip(left.get_yticklabels(), colours, strict=True):
            label.set_color(colour)
        drawing.legend(*left.get_legend_handles_labels(), loc="outside upper right", ncols=3)
        return svg(drawing)


def _panel(axes: Axes, title: str, spans: list[tuple[float, float] | None], colours: list[str]) -> None:
    """The axis holds powers of ten, and is squeezed beyond 1e±10, where only bf16 reaches."""
    fp16 = [math.log10(limit) for limit in (_FP16.tiny * _FP16.eps, _FP16.tiny, _FP16.max)]
    bf16 = [math.log10(limit) for limit in (_BF16.tiny, _BF16.max)]
    axes.axvspan(bf16[0], bf16[1], color=COLOURS["bf16-amp"], alpha=0.15, lw=0, label="bf16: 1e-38 to 3e38")
    axes.axvspan(fp16[0], fp16[1], color="#fdf0d5", lw=0, label="fp16, with fewer digits: from 6e-8")
    axes.axvspan(fp16[1], fp16[2], color="#f7d58b", lw=0, label="fp16: 6e-5 to 65504")
    for row, (span, colour) in enumerate(zip(spans, colours, strict=True)):
        if span:
            ends = [max(min(math.log10(end), 41), -45) for end in span]
            axes.plot(ends, [row, row], color=colour, lw=4, solid_capstyle="round")
    axes.set_xscale("symlog", linthresh=10, linscale=1.2)
    ticks = [-38, -16, -8, -4, 0, 4, 8, 16, 38]
    axes.set_xticks(ticks, [f"1e{tick}" if tick else "1" for tick in ticks])
    axes.set(xlim=(-48, 48), title=title)
    axes.tick_params(axis="x", top=True, labeltop=len(spans) > 20, labelsize=8)
    axes.minorticks_off()
    axes.grid(False)
