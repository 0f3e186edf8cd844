"""The function that Hydra calls for each job. Whatever happens in it ends up in summary.json."""

import gc
import os
import sys
import traceback
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from prectrain.base.errors import PrectrainError
from prectrain.cli import resume
from prectrain.cli.arguments import parse, typed_keys
from prectrain.cli.assemble import drop_leftovers
from prectrain.cli.config import check, comparable
from prectrain.cli.earlier import EarlierRun
from prectrain.cli.goal import Goal
from prectrain.cli.job import Job
from prectrain.cli.launchers import allow_loader_workers, is_time_out, submitit_job
from prectrain.cli.tasks import TASKS
from prectrain.parallel.launch import launch
from prectrain.parallel.world import join_job


class JobFailed(Exception):
    """A job failed, and has already said why."""


def run_job(config: DictConfig, swept: Collection[str] = ()) -> float | None:
    """Run one job, and return its `sweep.metric` for sweepers that optimise. `swept` are keys."""
    hydra = HydraConfig.get()
    allow_loader_workers()
    job = Job(Path(hydra.runtime.output_dir), is_main=is_main(), queue_id=submitit_job(hydra))
    job.earlier = EarlierRun(job.folder)
    if job.is_main:
        job.earlier.move_aside(job.folder / name for name in ("summary.json", "config.yaml"))
    job.summary = {
        "status": "running",
        "started": datetime.now(UTC).isoformat(),
        "recipe": hydra.runtime.choices.get("recipe"),
        "seed": OmegaConf.select(config, "seed", throw_on_resolution_failure=False),
        "precision": OmegaConf.select(config, "precision.name", throw_on_resolution_failure=False),
    }
    if job.queue_id and job.queue_id == job.earlier.summary.get("queue_id"):
        job.summary["queue_id"] = job.queue_id
    if hydra.mode == RunMode.MULTIRUN:
        gc.collect()  # reference cycles keep the last job's Trainer, and its memory, alive
    try:
        device = OmegaConf.select(config, "device", throw_on_resolution_failure=False)
        job.world = join_job(str(device or "auto"))
        with job.world.together("the job"):  # or in a sweep, a rank that failed would start the next one alone
            _prepare(job, config, hydra, swept)
            TASKS[job.settings["task"]](job)
            result = job.goal.result(job.summary.get("metrics", {}))
        job.summary["status"] = "finished"
    except (KeyboardInterrupt, SystemExit):
        job.summary["status"] = "interrupted"
        raise
    except Exception as error:
        if is_time_out(error):
            error = PrectrainError(
                f"{error} To continue, run the same command with resume=auto. To have it requeued, raise "
                "hydra.launcher.max_num_timeout."
            )
        job.summary |= {"status": "failed", "error": _report(error)}
        raise JobFailed from None
    finally:
        job.write_summary()
    return result


def is_main() -> bool:
    """Whether this is rank 0, as the launcher says before there is a process group."""
    return launch().rank == 0


def _prepare(job: Job, config: DictConfig, hydra: Any, swept: Collection[str]) -> None:
    job.folder = job.world.broadcast(job.folder)
    with read_write(hydra):
        hydra.runtime.output_dir = str(job.folder)
    overrides = parse(hydra.overrides.task)
    settings = job.settings = check(config, overrides)
    job.goal = Goal(hydra, **job.options("sweep", "metric", "mode"))
    drop_leftovers(settings, typed_keys(overrides))
    if settings["resume"] not in (None, "auto"):  # hydra.job.chdir may have moved us since it was typed
        settings["resume"] = str(Path(hydra.runtime.cwd, os.path.expanduser(settings["resume"])))
    job.write("config.yaml", OmegaConf.to_yaml(settings))

    flat = comparable(settings, config)
    job.identity = resume.identity(flat, [str(each.input_line) for each in overrides if each.key_or_group in swept])
    folders = OmegaConf.to_container(hydra.sweep if hydra.mode == RunMode.MULTIRUN else hydra.run)
    template = "/".join(str(folders[key]) for key in ("dir", "subdir") if key in folders)  # type: ignore
    job.siblings = resume.sibling_pattern(template, Path(hydra.runtime.cwd))
    if settings["task"] == "train" and settings["resume"] in (None, "auto"):
        del flat["resume"]
    job.summary |= {
        "task": settings["task"],
        "precision": settings["precision"]["name"],
        "policy": settings["precision"],
        "settings": flat,
    }
    job.write_summary()


def _report(error: Exception) -> str:
    """Print and return the cause: a message for a mistake in the settings, else the traceback too."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_refusal = last.name == "__init__" and Path(last.filename).match("torch/optim/*.py")
    if is_refusal:  # optimizers and schedulers check their arguments only when the Trainer builds them
        error = PrectrainError(f"torch.optim refused the settings under optimizer or scheduler: {error}")
    if isinstance(error, PrectrainError):
        print(f"prectrain: error: {error}", file=sys.stderr, flush=True)
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"
