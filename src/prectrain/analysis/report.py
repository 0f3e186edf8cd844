"""The sweep report: a table for the terminal, and a page with the same table and curves."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

from markupsafe import Markup
from matplotlib.ticker import FuncFormatter

from prectrain.analysis.page import COLOURS, figure, svg, write_page
from prectrain.analysis.sweep import Comparison, Row, Run, compare, differences, read_runs

_DASHES = ("-", "--", ":", "-.")
_CURVES = ("train/loss", "val/loss")


def write_report(folders: Sequence[Path], metric: str | None = None) -> str:
    """Write report.html into the first of `folders`, on the runs in all of them. Return the table as text."""
    runs = read_runs(folders)
    comparisons = compare(runs, metric)
    failures = [[_describe(run, runs, folders[0]), str(run.cause)] for run in runs if run.cause]
    recipes = sorted({str(run.summary["recipe"]) for run in runs if run.summary.get("recipe")})
    sections = [{"title": each.title, "table": _table(each), "curves": _curves(each)} for each in comparisons]
    path = folders[0] / "report.html"
    title = f"Precision sweep: {', '.join(recipes) or folders[0].resolve().name}"
    write_page(path, "sweep.html", title=title, sections=sections, failures=failures)
    blocks = [f"{each.title}\n{_as_text(_table(each))}".strip() for each in comparisons]
    if failures:
        blocks.append(
            _as_text([["failed", "cause"], *([job, " ".join(cause.split())] for job, cause in failures)])
        )
    return "\n\n".join([*blocks, f"Report: {path}"])


def _describe(run: Run, runs: Sequence[Run], root: Path) -> str:
    root = root.resolve()
    folder = run.folder.relative_to(root) if run.folder.is_relative_to(root) else run.folder
    return f"{folder}: {run.policy} seed={run.summary.get('seed', '?')} {differences(run, runs)}".strip()


def _table(comparison: Comparison) -> list[list[str]]:
    metric = comparison.metric
    table = [
        ["policy", "seeds", metric, "gap to fp32", "verdict", "examples/s", "state MB", "peak MB", "skipped"]
    ]
    for row in comparison.rows:
        scores = row.scores(metric)
        has_spread = len(scores) > 1 and all(map(math.isfinite, scores))
        score = f"{statistics.fmean(scores):#.4g}" + (
            f" ± {statistics.stdev(scores):.2g}" if has_spread else ""
        )
        gap, verdict = comparison.verdict(row)
        numbers = [
            _number(row.mean("throughput"), ",.0f"),
            _number(row.mean("state_memory"), ",.3f", 1e6),
            _number(row.mean("peak_memory"), ",.0f", 1e6),
            _number(row.mean("skipped_steps"), ".4g"),
        ]
        table.append([row.policy, str(len(scores)), score, _number(gap, "+.3g"), verdict, *numbers])
    return table


def _number(value: float | None, spec: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, spec)


def _as_text(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def _curves(comparison: Comparison) -> Markup:
    """Draw each policy's mean over seeds inside their range, and each run's loss scale."""
    runs = [run for row in comparison.rows for run in row.runs]
    keys = [
        key for key in dict.fromkeys([*_CURVES, comparison.metric]) if any(_points(run, key) for run in runs)
    ]
    if not keys:
        return Markup()
    is_scaled = any(_points(run, "loss_scale") for run in runs)
    dashes: dict[str, cycle[str]] = defaultdict(lambda: cycle(_DASHES))
    with figure(11, 2.8 + 0.07 * len(comparison.rows)) as drawing:
        axes = drawing.subplots(1, len(keys) + is_scaled, squeeze=False)[0]
        for row in comparison.rows:
            name = row.policy.split()[0]
            colour, dash = COLOURS.get(name, "grey"), next(dashes[name])
            for axis, key in zip(axes, keys, strict=False):
                steps, lows, means, highs = _band(row, key)
                axis.plot(steps, means, c=colour, ls=dash, marker="." * (len(steps) < 30), label=row.policy)
                axis.fill_between(steps, lows, highs, color=colour, alpha=0.15, linewidth=0)
            for run in row.runs:
                if scales := _loss_scales(run):
                    axes[-1].step(
                        *zip(*scales, strict=True), c=colour, ls=dash, where="post", marker=".", ms=2
                    )
        for axis, key in zip(axes, [*keys, "loss scale"], strict=False):
            axis.set(title=key, xlabel="step")
        if is_scaled:
            axes[-1].set_yscale("log", base=2)
            axes[-1].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.10g}"))
        drawing.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        return svg(drawing)


def _points(run: Run, key: str) -> dict[float, float]:
    return {row["step"]: row[key] for row in run.summary.get("history") or [] if row.get(key) is not None}


def _band(row: Row, key: str) -> tuple[list[float], ...]:
    curves = [_points(run, key) for run in row.runs]
    steps = sorted({step for curve in curves for step in curve})
    values = [[curve[step] for curve in curves if step in curve] for step in steps]
    return steps, *([reduce(each) for each in values] for reduce in (min, statistics.fmean, max))


def _loss_scales(run: Run) -> list[tuple[float, float]]:
    """The history has one scale for each validation, and the step log, if there is one, has more."""
    scales = _points(run, "loss_scale")
    if scales and (run.folder / "metrics.jsonl").is_file():
        for line in (run.folder / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):
                logged = json.loads(line)
                scales[logged["step"]] = float(logged["loss_scale"])
    return sorted(scales.items())
