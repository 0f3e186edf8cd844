"""What `task=` chooses from. Each task adds its findings to the job's summary."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from prectrain import PrecisionPolicy, Trainer
from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import count_examples, named_tensors
from prectrain.callbacks import Checkpoint
from prectrain.callbacks.progress import format_row
from prectrain.cli import advice, resume
from prectrain.cli.assemble import make_trainer
from prectrain.cli.job import Job, split
from prectrain.cli.meter import Throughput, peak_memory, state_memory
from prectrain.export import export as export_model
from prectrain.models.metrics import decisions


def train(job: Job) -> None:
    throughput = Throughput()
    trainer, data = job.start(throughput)
    batches = split(data, "train")
    limits = {key: job.settings[key] for key in ("epochs", "max_steps", "val_every") if job.settings[key]}
    start = job.world.broadcast(_starting_point(job, trainer) if job.is_main else None)
    if job.settings["resume"]:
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
            "history": trainer.history,
        }
    job.show("summary", job.folder / "summary.json")


def _starting_point(job: Job, trainer: Trainer) -> str | None:
    """Make the checkpoint folder this job's own, and return the checkpoint to resume from."""
    wanted = job.settings["resume"]
    folder = next(
        (Path(each.folder).absolute() for each in trainer.callbacks if isinstance(each, Checkpoint)), None
    )
    if folder is None:
        if wanted == "auto":
            raise PrectrainError("resume=auto needs the checkpoint callback. Keep it, or name a checkpoint.")
        return wanted
    if wanted == "auto":
        source = resume.find(folder, job.folder, job.siblings, job.identity)
        resume.claim(folder, job.identity, source)
        return str(source / "last.pt") if source else None
    if wanted and not Path(wanted).exists():
        raise PrectrainError(f"There is no checkpoint {wanted}. Runs write theirs to checkpoints/last.pt.")
    if wanted and Path(wanted).parent == folder:  # the user says that what is there belongs to this run
        resume.mark(folder, job.identity)
    resume.claim(folder, job.identity, None)
    return wanted


def evaluate(job: Job) -> None:
    checkpoint = job.checkpoint()
    trainer, data = job.start()
    batches = split(data, "val")
    batches = list(batches) if isinstance(batches, Iterator) else batches  # it is read twice
    reference = make_trainer(job.settings | {"precision": PrecisionPolicy().to_dict(), "callbacks": {}})
    trainer.load(checkpoint)
    reference.load(checkpoint)
    examples, comparison = _compare(trainer, reference, batches)  # also the warm-up for the timing
    started = time.perf_counter()
    scores = trainer.evaluate(batches)
    throughput = examples / (time.perf_counter() - started)
    job.summary |= {
        "metrics": {f"val/{name}": value for name, value in scores.items()},
        **comparison,
        "throughput": throughput,
        "peak_memory": peak_memory(trainer.device),
        "repairs": [asdict(repair) for repair in trainer.repairs],
    }
    job.show("scores", format_row(scores))
    if comparison:
        agreement, error = comparison["agreement"], comparison["output_error"]
        job.show(
            "agreement",
            f"{agreement:.2%} of decisions equal fp32's; outputs differ by {error:.2g} of their norm",
        )
    job.show("throughput", f"{throughput:,.0f} examples/s")


def _compare(trainer: Trainer, reference: Trainer, batches: Iterable[Any]) -> tuple[int, dict[str, float]]:
    """Count the examples, and compare the first floating-point output with fp32's, a batch at a time."""
    examples, same, decided, error, norm = 0, 0, 0, 0.0, 0.0
    for batch in batches:
        examples += count_examples(batch)
        ours, exact = (_first_output(each.predict([batch])) for each in (trainer, reference))
        if ours is not None and exact is not None and ours.shape == exact.shape:
            agrees = decisions(ours) == decisions(exact)
            same, decided = same + int(agrees.sum()), decided + agrees.numel()
            error, norm = error + float((ours - exact).square().sum()), norm + float(exact.square().sum())
    if not decided:
        return examples, {}
    return examples, {"agreement": same / decided, "output_error": (error / (norm or 1)) ** 0.5}


def _first_output(outputs: list[Any]) -> Any:
    return next((each for _, each in named_tensors(outputs) if each.is_floating_point() and each.ndim), None)


def export(job: Job) -> None:
    checkpoint = job.checkpoint()
    trainer, data = job.start()
    trainer.load(checkpoint)
    batches = list(islice(split(data, "val", "train"), 1))
    if not batches:
        raise PrectrainError("task=export traces the model on one batch, but the data has none.")
    if job.is_main:
        job.summary["files"] = [str(path) for path in export_model(trainer, batches[0], job.folder)]
        job.show("wrote", ", ".join(job.summary["files"]))


TASKS: dict[str, Callable[[Job], None]] = {
    "train": train,
    "evaluate": evaluate,
    "export": export,
    "diagnose": advice.diagnose,
    "tune": advice.tune,
}
