"""The sweep report: tables for the terminal, and a page with the same tables and curves."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from markupsafe import Markup
from matplotlib.ticker import FuncFormatter

from prectrain.analysis.page import COLOURS, figure, svg, write_page
from prectrain.analysis.sweep import (
    Comparison,
    PooledRuns,
    Run,
    Trial,
    compare,
    differences,
    rank,
    read_runs,
    varying_keys,
)
from prectrain.analysis.tables import aligned
from prectrain.callbacks.monitor import direction

_DASHES = ("-", "--", ":", "-.")
_CURVES = ("train/loss", "val/loss")
_MOST_DRAWN = 12  # figures on a page, and lines in a figure, since each takes far longer than a row
_MOST_PRINTED = 20  # tables in a terminal, and rows of the ranking


def write_report(folders: Sequence[Path], metric: str | None = None, mode: str | None = None) -> str:
    """Write report.html into the first of `folders`, on the runs in all of them. Return its tables as text.

    Args:
        metric: what to compare. By default the runs' `sweep.metric`, or else accuracy, or else the loss.
        mode: min or max. By default what the runs, or else the metric's name, say.
    """
    runs, root = read_runs(folders), folders[0].resolve()
    asked = [run.settings["sweep.metric"] for run in runs if not run.cause and run.settings.get("sweep.metric")]
    comparisons = compare(runs, metric or (asked[-1] if asked else None))
    heading, trials = _ranking(comparisons, mode) if len(comparisons) > 1 or asked else ("", [])
    ranking = _ranking_table(trials, comparisons[0].metric, root) if trials else []
    if len(comparisons) > _MOST_DRAWN and trials:
        comparisons = list({each.title: each for each, _ in trials}.values())
    sections: list[dict[str, Any]] = [
        {"title": each.title, "table": _table(each), "curves": _curves(each) if at < _MOST_DRAWN else ""}
        for at, each in enumerate(comparisons)
        if at < _MOST_DRAWN or len(each.rows) > 1 or not trials  # the ranking has what one row would say
    ]
    varying = varying_keys(runs)
    failures = [[_describe(run, varying, root), str(run.cause)] for run in runs if run.cause]
    findings = [
        [_describe(run, varying, root), str(finding.get("message"))]
        for run in runs
        for finding in run.summary.get("findings") or ()
    ]
    recipes = sorted({str(run.summary["recipe"]) for run in runs if run.summary.get("recipe")})
    path = folders[0] / "report.html"
    title = f"Precision sweep: {', '.join(recipes) or root.name}"
    write_page(
        path,
        "sweep.html",
        title=title,
        heading=heading,
        ranking=ranking,
        sections=sections,
        failures=failures,
        findings=findings,
    )
    blocks = [f"{heading}\n{_as_text(ranking[: 1 + _MOST_PRINTED])}".strip()] if heading else []
    blocks += [f"{each['title']}\n{_as_text(each['table'])}".strip() for each in sections[:_MOST_PRINTED]]
    if len(trials) > _MOST_PRINTED or len(sections) > _MOST_PRINTED:
        blocks.append("The page has the rest.")
    if findings:
        blocks.append(_as_text([["audited", "finding"], *findings[:_MOST_PRINTED]]))
    if failures:
        blocks.append(_as_text([["failed", "cause"], *([job, " ".join(cause.split())] for job, cause in failures)]))
    return "\n\n".join([*blocks, f"Report: {path}"])


def _ranking(comparisons: Sequence[Comparison], mode: str | None) -> tuple[str, list[Trial]]:
    metric = comparisons[0].metric
    recorded = comparisons[0].rows[0].runs[0].summary.get("directions") or {}
    if not (mode := mode or recorded.get(metric) or direction(metric)):
        return (f"Is a lower or a higher {metric} better? To rank the trials, add --mode min or --mode max.", [])
    trials = rank(comparisons, metric, mode)
    return f"{len(trials):,} trials by {metric}, {'lowest' if mode == 'min' else 'highest'} first", trials


def _ranking_table(trials: Sequence[Trial], metric: str, root: Path) -> list[list[str]]:
    table = [["rank", metric, "seeds", "policy", "settings", "folder"]]
    for place, (comparison, row) in enumerate(trials, 1):
        folders = " ".join(_place(run, root) for run in row.runs[:3])
        table.append([str(place), _score(row, metric), str(len(row.runs)), row.policy, comparison.title, folders])
    return table


def _describe(run: Run, varying: set[str], root: Path) -> str:
    seed = run.summary.get("seed", "?")
    return f"{_place(run, root)}: {run.policy} seed={seed} {differences(run, varying)}".strip()


def _place(run: Run, root: Path) -> str:
    return str(run.folder.relative_to(root) if run.folder.is_relative_to(root) else run.folder)


def _score(row: PooledRuns, metric: str) -> str:
    scores = row.scores(metric)
    has_spread = len(scores) > 1 and all(map(math.isfinite, scores))
    return f"{statistics.fmean(scores):#.4g}" + (f" ± {statistics.stdev(scores):.2g}" if has_spread else "")


def _table(comparison: Comparison) -> list[list[str]]:
    metric = comparison.metric
    table = [["policy", "seeds", metric, "gap to fp32", "verdict", "examples/s", "state MB", "peak MB", "skipped"]]
    for row in comparison.rows:
        gap, verdict = comparison.verdict(row)
        numbers = [
            _number(row.mean("throughput"), ",.0f"),
            _number(row.mean("state_memory"), ",.3f", 1e6),
            _number(row.mean("peak_memory"), ",.0f", 1e6),
            _number(row.mean("skipped_steps"), ".4g"),
        ]
        score = _score(row, metric)
        table.append([row.policy, str(len(row.runs)), score, _number(gap, "+.3g"), verdict, *numbers])
    return table


def _number(value: float | None, spec: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, spec)


def _as_text(table: Sequence[Sequence[str]]) -> str:
    return "\n".join(aligned(table))


def _curves(comparison: Comparison) -> Markup:
    """Draw each policy's mean over seeds inside their range, and each run's loss scale."""
    rows = comparison.rows[:_MOST_DRAWN]
    runs = [run for row in rows for run in row.runs]
    keys = [key for key in dict.fromkeys([*_CURVES, comparison.metric]) if any(_points(run, key) for run in runs)]
    if not keys:
        return Markup()
    is_scaled = any(_points(run, "loss_scale") for run in runs)
    dashes: dict[str, cycle[str]] = defaultdict(lambda: cycle(_DASHES))
    with figure(11, 2.8 + 0.07 * len(rows)) as drawing:
        axes = drawing.subplots(1, len(keys) + is_scaled, squeeze=False)[0]
        for row in rows:
            name = row.policy.split()[0]
            colour, dash = COLOURS.get(name, "grey"), next(dashes[name])
            for axis, key in zip(axes, keys, strict=False):
                steps, lows, means, highs = _band(row, key)
                axis.plot(steps, means, c=colour, ls=dash, marker="." * (len(steps) < 30), label=row.policy)
                axis.fill_between(steps, lows, highs, color=colour, alpha=0.15, linewidth=0)
            for run in row.runs[:_MOST_DRAWN]:
                if scales := _loss_scales(run):
                    axes[-1].step(*zip(*scales, strict=True), c=colour, ls=dash, where="post", marker=".", ms=2)
        for axis, key in zip(axes, [*keys, "loss scale"], strict=False):
            axis.set(title=key, xlabel="step")
        if is_scaled:
            axes[-1].set_yscale("log", base=2)
            axes[-1].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.10g}"))
        drawing.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        return svg(drawing)


def _points(run: Run, key: str) -> dict[float, float]:
    return {row["step"]: row[key] for row in run.summary.get("history") or [] if row.get(key) is not None}


def _band(row: PooledRuns, key: str) -> tuple[list[float], ...]:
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
