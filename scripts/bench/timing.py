"""Interleaved timing: every contestant runs once in each round, and only ratios within a round are compared."""

import statistics
import time

import torch


class Timed:
    """Batches that note when the first is asked for, so that a framework's start-up does not count."""

    def __init__(self, batches):
        self.batches, self.started = batches, None

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.started = now()
        yield from self.batches


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def step_time(run, batches):
    timed = Timed(batches)
    run(timed)
    return (now() - timed.started) / len(batches)


def race(title, entries, rounds):
    """Print a table for `entries`, which maps a name to a function that returns seconds a step.

    Ratios are to the first entry.
    """
    times = {name: [] for name in entries}
    for round_ in range(rounds):
        for name in list(entries)[:: 1 if round_ % 2 else -1]:
            times[name].append(entries[name]())
    print(f"\n{title}\n\n| | ms a step | ratio: median (quartiles) of {rounds} rounds |\n|---|---|---|")
    for name, own in times.items():
        milliseconds = float(f"{1000 * statistics.median(own):.3g}")
        print(f"| {name} | {milliseconds:g} | {ratio(own, next(iter(times.values())))} |", flush=True)


def ratio(times, reference):
    ratios = [own / other for own, other in zip(times, reference, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
