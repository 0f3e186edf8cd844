"""What `task=` chooses from. Each task adds its findings to the job's summary."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from typing import Any, cast

from prectrain.base.errors import PrectrainError
from prectrain.cli import advice, inference, resume
from prectrain.cli.job import Job, findings_of, split
from prectrain.cli.meter import Throughput, peak_memory, state_memory
from prectrain.export import export as export_model


def train(job: Job) -> None:
    throughput = Throughput()
    trainer, data = job.start(throughput, job.goal)
    batches = split(data, "train")
    limits = {key: job.settings[key] for key in ("epochs", "max_steps", "val_every") if job.settings[key]}
    start = job.world.broadcast(resume.starting_point(job, trainer) if job.is_main else None)
    if job.settings["resume"] or start:
        job.show("resume", start or "no earlier run has these settings, so this one starts afresh")
    try:
        trainer.fit(batches, data.get("val"), resume=start, **limits)
    finally:
        job.summary |= {
            "metrics": trainer.history[-1] if trainer.history else {},
            "resumed_from": start,
            "throughput": throughput.value,
            "state_memory": state_memory(trainer),
            "peak_memory": peak_memory(trainer.device),
            "skipped_steps": trainer.skipped_steps,
            "repairs": [asdict(repair) for repair in trainer.repairs],
            "findings": findings_of(trainer),
            "history": trainer.history,
        }
    job.note_directions(trainer)
    job.show("summary", job.folder / "summary.json")


def export(job: Job) -> None:
    checkpoint = job.checkpoint()
    trainer, data = job.start()
    trainer.load(checkpoint)
    batches = list(islice(split(data, "val", "train"), 1))
    if not batches:
        raise PrectrainError("task=export traces the model on one batch, but the data has none.")
    if job.is_main:
        files = list(export_model(trainer, batches[0], job.folder))
        if hasattr(model := cast(Any, trainer.model), "save_pretrained"):  # for peft, the adapter alone
            files.append(job.folder / "pretrained")
            model.save_pretrained(files[-1])
            if hasattr(tokenizer := getattr(data.get("train"), "tokenizer", None), "save_pretrained"):
                cast(Any, tokenizer).save_pretrained(files[-1])
        job.summary["files"] = list(map(str, files))
        job.show("wrote", ", ".join(job.summary["files"]))


TASKS: dict[str, Callable[[Job], None]] = {
    "train": train,
    "evaluate": inference.evaluate,
    "predict": inference.predict,
    "export": export,
    "diagnose": advice.diagnose,
    "tune": advice.tune,
}
