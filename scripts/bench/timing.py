"""Interleaved timing: every contestant runs once in each round, and only ratios within a round are compared."""

import re
import statistics
import time
from functools import partial

import torch

KINDS = {"products, convolutions, attention": "mm$|conv(?!ert)|attention", "casts and copies": "copy_?$"}


class Timed:
    """Batches that note when the first is asked for, so that a framework's start-up does not count."""

    def __init__(self, batches, untimed=0):
        self.batches, self.untimed, self.started = batches, untimed, None

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        yield from self.batches[: self.untimed]
        self.started = now()
        yield from self.batches[self.untimed :]


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def step_time(run, batches, untimed=0):
    timed = Timed(batches, untimed)
    run(timed)
    return (now() - timed.started) / (len(batches) - untimed)


def interleave(entries, rounds):
    """Call each entry once a round, in alternating order, and return the lists of results by name."""
    results = {name: [] for name in entries}
    for round_ in range(rounds):
        for name in list(entries)[:: 1 if round_ % 2 else -1]:
            results[name].append(entries[name]())
    return results


def race(title, entries, rounds):
    """Print a table for `entries`, which maps a name to a function that returns seconds a step.

    Ratios are to the first entry.
    """
    times = interleave(entries, rounds)
    print(f"\n{title}\n\n| | ms a step | ratio: median (quartiles) of {rounds} rounds |\n|---|---|---|")
    for name, own in times.items():
        milliseconds = float(f"{1000 * statistics.median(own):.3g}")
        print(f"| {name} | {milliseconds:g} | {ratio(own, next(iter(times.values())))} |", flush=True)


def ratio(times, reference):
    ratios = [own / other for own, other in zip(times, reference, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def breakdown(title, entries, rounds):
    """Print where each entry's time on the host goes, in percent of the first entry's whole time."""
    spent = interleave({name: partial(time_by_kind, run) for name, run in entries.items()}, rounds)
    wholes = [sum(parts) for parts in next(iter(spent.values()))]
    print(f"\n{title}\n\n| | {' | '.join(KINDS)} | the rest |\n|---|---|---|---|")
    for name, own in spent.items():
        shares = [[100 * part / whole for part in parts] for parts, whole in zip(own, wholes, strict=True)]
        cells = (f"{statistics.median(column):.0f}" for column in zip(*shares, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def time_by_kind(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        start = now()
        run()
        whole = now() - start
    events = [event for event in profiler.key_averages() if event.key.startswith("aten::")]
    parts = [
        sum(event.self_cpu_time_total for event in events if re.search(pattern, event.key)) / 1e6
        for pattern in KINDS.values()
    ]
    return [*parts, whole - sum(parts)]
