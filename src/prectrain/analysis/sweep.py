"""What a sweep's runs say: each policy's score over seeds, whether it differs from fp32's, and which is best."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.precision.policy import FORMATS, PrecisionPolicy

_NOT_COMPARED = ("seed", "precision", "sweep")


@dataclass(frozen=True)
class Run:
    """One run folder, and the contents of its summary.json."""

    folder: Path
    summary: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary.get("settings") or {}

    @cached_property
    def policy(self) -> str:
        """The policy's name, with whatever is not its default."""
        policy = self.summary.get("policy") or {}
        default = PrecisionPolicy().to_dict() | {"name": policy.get("name")}
        changed = [f"{key}={_spell(value)}" for key, value in policy.items() if value != default.get(key)]
        return " ".join([str(self.summary.get("precision") or "?"), *changed])

    @property
    def cause(self) -> str | None:
        """Why the run has no result, if it has none."""
        status = self.summary.get("status", "finished")
        unfinished = {"running": "did not finish: it was killed, or is still running"}
        return None if status == "finished" else self.summary.get("error") or unfinished.get(status, status)

    def score(self, metric: str) -> float:
        value = (self.summary.get("metrics") or {}).get(metric)
        return value if isinstance(value, int | float) else math.nan


@dataclass(frozen=True)
class PooledRuns:
    """The runs of one configuration, one for each seed."""

    policy: str
    runs: list[Run]

    def scores(self, metric: str) -> list[float]:
        return [run.score(metric) for run in self.runs]

    def mean(self, key: str) -> float | None:
        """The mean of a number in the summaries."""
        values = [run.summary[key] for run in self.runs if run.summary.get(key) is not None]
        return statistics.fmean(values) if values else None


@dataclass(frozen=True)
class Comparison:
    """Configurations that differ in their policy alone."""

    title: str
    metric: str
    rows: list[PooledRuns]

    @cached_property
    def _baselines(self) -> dict[str, PooledRuns]:
        """The all-fp32 rows, by their options."""
        rows = {row.policy: row for row in self.rows if row.policy.split()[0] == "fp32"}
        return {policy.partition(" ")[2]: row for policy, row in rows.items() if " layers=" not in policy}

    def baseline(self, row: PooledRuns) -> PooledRuns | None:
        """The all-fp32 row, with the options of `row` if the sweep has several."""
        return self._baselines.get(row.policy.partition(" ")[2]) or next(iter(self._baselines.values()), None)

    def verdict(self, row: PooledRuns) -> tuple[float | None, str]:
        """Return the gap to fp32, and whether it is more than twice its standard error over seeds."""
        baseline = self.baseline(row)
        if baseline is None or baseline is row:
            return None, "no fp32 run to compare with" if baseline is None else "baseline"
        samples = row.scores(self.metric), baseline.scores(self.metric)
        gap = statistics.fmean(samples[0]) - statistics.fmean(samples[1])
        if not math.isfinite(gap):
            return None, f"cannot tell: a run has no finite {self.metric}"
        if min(map(len, samples)) < 2:
            return gap, "cannot tell with one seed"
        noise = 2 * math.sqrt(sum(statistics.variance(sample) / len(sample) for sample in samples))
        return gap, f"{'exceeds' if abs(gap) > noise else 'within'} seed noise (±{noise:.2g})"


Trial = tuple[Comparison, PooledRuns]  # all the settings but the seed


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """Return the runs at any depth in `folders`, oldest first."""
    found = set()
    for folder in folders:
        runs = {path.parent.resolve() for name in ("summary.json", ".hydra") for path in folder.rglob(name)}
        if not runs:
            raise PrectrainError(f"There is no summary.json in or below {folder}. Name a sweep's folder.")
        found |= runs
    return sorted(map(_read_run, found), key=lambda run: (str(run.summary.get("started")), run.folder))


def _read_run(folder: Path) -> Run:
    try:
        return Run(folder, dict(json.loads((folder / "summary.json").read_bytes())))
    except (OSError, ValueError, TypeError) as error:
        return Run(folder, {"status": "failed", "error": f"summary.json is unreadable: {error}"})


def compare(runs: Sequence[Run], metric: str | None = None) -> list[Comparison]:
    """Pool the finished runs over seeds, and only over seeds. Of two with one seed, the later counts."""
    finished = [run for run in runs if not run.cause]
    known = {key for run in finished for key in run.summary.get("metrics") or {}}
    if metric and known and metric not in known:
        raise PrectrainError(f"No run has {metric!r}.{did_you_mean(metric, known)} They have {sorted(known)}.")
    groups: dict[str, dict[str, dict[object, Run]]] = defaultdict(lambda: defaultdict(dict))
    varying = varying_keys(finished)
    for run in finished:
        groups[differences(run, varying)][run.policy][run.summary.get("seed", run.folder)] = run
    comparisons = []
    for title, policies in groups.items():
        rows = [PooledRuns(policy, list(policies[policy].values())) for policy in sorted(policies, key=_order)]
        logged = rows[0].runs[0].summary.get("metrics") or {}
        usual = next((key for key in ("val/accuracy", "val/loss") if key in logged), "train/loss")
        comparisons.append(Comparison(title, metric or usual, rows))
    return comparisons


def rank(comparisons: Sequence[Comparison], metric: str, mode: str) -> list[Trial]:
    """Return the trials, best first by their mean over seeds. Those without a finite one come last."""

    def badness(trial: Trial) -> float:
        _, row = trial
        mean = sum(row.scores(metric)) / len(row.runs)
        return (mean if mode == "min" else -mean) if math.isfinite(mean) else math.inf

    return sorted(((each, row) for each in comparisons for row in each.rows), key=badness)


def varying_keys(runs: Sequence[Run]) -> set[str]:
    """Return the settings that are not the same in all `runs`, besides the seed and the policy."""
    first, *others = [run.settings for run in runs if run.settings] or [{}]
    varying = {key for other in others for key in {*first, *other} if first.get(key) != other.get(key)}
    return {key for key in varying if key.partition(".")[0] not in _NOT_COMPARED}


def differences(run: Run, varying: set[str]) -> str:
    return " ".join(f"{key}={_spell(value)}" for key, value in sorted(run.settings.items()) if key in varying)


def _order(policy: str) -> tuple[int, str]:
    name = policy.split()[0]
    return [*FORMATS, name].index(name), policy


def _spell(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{item}" for key, item in value.items()) + "}"
    return str(value)
