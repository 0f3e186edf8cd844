"""The tasks that advise on precision, and change nothing: diagnose and tune."""

import shlex
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import prectrain
from prectrain.cli.job import Job, split


def diagnose(job: Job) -> None:
    options = job.options("diagnose", "limit")
    report = prectrain.diagnose(*_start(job), **options)
    job.summary["diagnosis"] = {
        "healthy": report.healthy,
        "error": report.error,
        "causes": report.causes,
        "policy": report.policy.to_dict(),
        "override": report.override,
        "layers": [asdict(layer) for layer in report.layers.values()],
    }
    if job.is_main:
        print(f"\n{report}\n")
        report.save(job.folder / "diagnosis.html")
    job.show("page", job.folder / "diagnosis.html")


def tune(job: Job) -> None:
    options = job.options("tune", "goal", "budget", "limit", "compile")
    path = job.folder / "precision.yaml"
    result = prectrain.tune(*_start(job), path=path if job.is_main else None, **options)
    job.summary["tuning"] = {
        "policy": result.policy.to_dict(),
        "options": result.options,
        "measurements": {
            name: vars(each) | {"policy": each.policy.to_dict()} for name, each in result.measurements.items()
        },
    }
    if job.is_main:
        print(f"\n{result}\n")
    switches = [f"trainer.{key}=true" for key in result.options]
    job.show("to pin it", shlex.join([f"precision={path}", *switches]))


def _start(job: Job) -> tuple[prectrain.Trainer, Iterable[Any]]:
    checkpoint = job.checkpoint() if job.settings["resume"] else None
    trainer, data = job.start()
    if checkpoint:
        trainer.load(checkpoint)
    job.show("weights", checkpoint or "as the model makes them. For trained ones, add resume=PATH.")
    return trainer, split(data, "train", "val")
