"""What `task=` chooses from. Each task adds its results to the job's summary."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import prectrain
from prectrain import Trainer
from prectrain.analysis import profiling
from prectrain.cli import inference, resume
from prectrain.cli.assemble import split
from prectrain.cli.config import Settings, section_options
from prectrain.cli.job import Job
from prectrain.cli.meter import Throughput, precision_record, state_memory
from prectrain.doctor import run_doctor


def train(job: Job) -> None:
    throughput = Throughput()
    trainer = job.start(throughput, job.goal)
    batches = split(job.data, "train")
    limits = {key: job.settings[key] for key in ("epochs", "max_steps", "val_every") if job.settings[key]}
    start = job.world.broadcast(resume.starting_point(job, trainer) if job.is_main else None)
    if job.settings["resume"] or start:
        job.show("resume", start or "no earlier run has these settings, so this one starts afresh")
    try:
        trainer.fit(batches, job.data.get("val"), resume=start, **limits)
    finally:
        job.summary |= {
            "metrics": trainer.history[-1] if trainer.history else {},
            "resumed_from": start and job.secrets.hide(start),
            "throughput": throughput.value,
            "state_memory": state_memory(trainer),
            "skipped_steps": trainer.skipped_steps,
            **precision_record(trainer),
            "history": trainer.history,
        }
    job.note_directions(trainer)
    job.summary["batch"] = inference.batch_shapes(job.data)
    job.show("summary", job.folder / "summary.json")


def diagnose(job: Job) -> None:
    options = section_options(job.settings, "diagnose", "limit")
    report = prectrain.diagnose(*_start_advising(job), **options)
    job.summary["diagnosis"] = {
        "healthy": report.healthy,
        "error": report.error,
        "causes": report.causes,
        "policy": report.policy.to_dict(),
        "override": report.override,
        "layers": [asdict(layer) for layer in report.layers.values()],
    }
    job.make_room("diagnosis.html")
    if job.is_main:
        print(f"\n{report}\n")
        report.save(job.folder / "diagnosis.html")
    job.show("page", job.folder / "diagnosis.html")


def tune(job: Job) -> None:
    options = section_options(job.settings, "tune", "goal", "budget", "limit", "compile")
    trainer, batches = _start_advising(job)
    path = job.folder / "precision.yaml"
    job.make_room(path.name)
    result = prectrain.tune(trainer, batches, path=path if job.is_main else None, **options)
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


def profile(job: Job) -> None:
    options = section_options(job.settings, "profile", "steps")
    trainer, batches = _start_advising(job)
    job.make_room("trace.json")
    if job.is_main:
        result = profiling.profile(trainer, batches, job.folder, **options)
        job.summary["profile"] = asdict(result)
        print(f"\n{result}\n")


def doctor(settings: Settings, folder: Path) -> bool:
    """Return whether the machine passed. This is no job: it joins no process group, and writes only doctor.json."""
    return run_doctor(str(settings["device"]), folder, **section_options(settings, "doctor", "only")).passed


def _start_advising(job: Job) -> tuple[Trainer, Iterable[object]]:
    trainer = job.start_trained() if job.settings["resume"] else job.start()
    if not job.settings["resume"]:
        job.show("weights", "as the model makes them. For trained ones, add resume=PATH.")
    return trainer, split(job.data, "train", "val")


TASKS: dict[str, Callable[[Job], None]] = {
    "train": train,
    "evaluate": inference.evaluate,
    "predict": inference.predict,
    "generate": inference.generate,
    "export": inference.export,
    "diagnose": diagnose,
    "tune": tune,
    "profile": profile,
}
