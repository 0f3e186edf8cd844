"""The function that Hydra calls for each job. Whatever happens in it ends up in summary.json."""

import gc
import logging
import multiprocessing
import os
import sys
import traceback
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from prectrain.base.errors import PrectrainError
from prectrain.base.files import move_aside
from prectrain.cli import resume
from prectrain.cli.arguments import parse, typed_keys
from prectrain.cli.assemble import drop_leftovers
from prectrain.cli.catalog import RESUMED
from prectrain.cli.config import (
    Secrets,
    as_written,
    checked_settings,
    comparable,
    environment,
    flatten,
    identity,
    section_options,
)
from prectrain.cli.folders import EarlierRun
from prectrain.cli.job import Goal, Job
from prectrain.cli.tasks import TASKS, doctor
from prectrain.parallel.launch import launch
from prectrain.parallel.world import join_job


class JobFailed(Exception):
    """A job failed, and has already said why."""


def run_job(config: DictConfig, swept: Collection[str] = ()) -> float | None:
    """Run one job, and return its `sweep.metric` for sweepers that optimise. `swept` are keys."""
    hydra = cast(DictConfig, HydraConfig.get())
    if str(_peek(config, "task")).lower() == "doctor":
        folder = Path(hydra.runtime.output_dir)
        move_aside([folder / "doctor.json"], f"{folder} held an earlier doctor's findings")
        if not doctor(checked_settings(config, parse(hydra.overrides.task)), folder):
            raise JobFailed
        return None
    job = _begin(config, hydra)
    try:
        job.world = join_job(str(_peek(config, "device") or "auto"))
        with job.world.together("the job"):  # or in a sweep, a rank that failed would start the next one alone
            _prepare(job, config, hydra, swept)
            TASKS[job.settings["task"]](job)
            result = job.goal.result(job.summary.get("metrics", {}))
        job.summary["status"] = "finished"
    except (KeyboardInterrupt, SystemExit):
        job.summary["status"] = "interrupted"
        raise
    except Exception as error:
        job.summary |= {"status": "failed", "error": _report(error, job.secrets)}
        raise JobFailed from None
    finally:
        job.write_summary()
    return result


def is_main() -> bool:
    """Whether this is rank 0, as the launcher says before there is a process group."""
    return launch().rank == 0


def _begin(config: DictConfig, hydra: DictConfig) -> Job:
    """Return a job with enough of a summary to be a row of a report, even if its settings are wrong."""
    # joblib's processes make "loky" the default start method, with which torch's loader workers cannot start.
    if (multiprocessing.get_start_method(allow_none=True) or "").startswith("loky"):
        multiprocessing.set_start_method(None, force=True)
    if hydra.mode == RunMode.MULTIRUN:
        gc.collect()  # reference cycles keep the last job's Trainer, and its memory, alive
    folder, is_submitit = Path(hydra.runtime.output_dir), "submitit" in str(_peek(hydra, "launcher._target_"))
    job = Job(folder, is_main(), Secrets(config), EarlierRun(folder), hydra.job.id if is_submitit else None)
    for handler in logging.root.handlers:  # Hydra makes them anew for each job
        handler.addFilter(job.secrets)
    if job.is_main:
        job.earlier.move_aside(job.folder / name for name in ("summary.json", "config.yaml"))
    job.summary = {
        "status": "running",
        "started": datetime.now(UTC).isoformat(),
        "launched_from": job.secrets.hide(hydra.runtime.cwd),
        "recipe": (hydra.runtime.choices.get("recipe") or "").partition(RESUMED)[0] or None,
        "seed": job.secrets.hide(seed) if isinstance(seed := _peek(config, "seed"), str) else seed,
        "precision": job.secrets.hide(_peek(config, "precision.name") or "?"),
    }
    if job.queue_id and job.queue_id == job.earlier.summary.get("queue_id"):  # a requeued job keeps its id
        job.summary["queue_id"] = job.queue_id
    return job


def _peek(config: DictConfig, key: str) -> object:
    return OmegaConf.select(config, key, throw_on_resolution_failure=False)


def _prepare(job: Job, config: DictConfig, hydra: DictConfig, swept: Collection[str]) -> None:
    job.folder = job.world.broadcast(job.folder)
    with read_write(hydra):
        hydra.runtime.output_dir = str(job.folder)
    overrides = parse(hydra.overrides.task)
    settings = job.settings = checked_settings(config, overrides, RESUMED in str(hydra.runtime.choices.get("recipe")))
    job.goal = Goal(hydra, **section_options(job.settings, "sweep", "metric", "mode"))
    drop_leftovers(settings, typed_keys(overrides))
    written = as_written(settings, config)
    job.write("config.yaml", OmegaConf.to_yaml(written))
    if settings["resume"] not in (None, "auto"):  # hydra.job.chdir may have moved us since it was typed
        settings["resume"] = str(Path(hydra.runtime.cwd, os.path.expanduser(settings["resume"])))

    apart = [str(each.input_line) for each in overrides if each.key_or_group in swept]
    job.identity = identity(comparable(settings, config), apart)
    folders = cast(dict[str, str], OmegaConf.to_container(hydra.sweep if hydra.mode == RunMode.MULTIRUN else hydra.run))
    template = "/".join(str(folders[key]) for key in ("dir", "subdir") if key in folders)
    job.siblings = resume.sibling_pattern(template, Path(hydra.runtime.cwd))
    recorded = dict(flatten(written))
    if settings["task"] == "train" and settings["resume"] in (None, "auto"):
        del recorded["resume"]
    if variables := environment({key: value for key, value in recorded.items() if key != "seed"}):
        recorded["environment"] = identity(variables)[:4]  # so that a report keeps runs with other values apart
    job.summary |= {
        "task": settings["task"],
        "precision": settings["precision"]["name"],
        "policy": settings["precision"],
        "settings": recorded,
        "identity": job.identity,
    }
    job.write_summary()


def _report(error: Exception, secrets: Secrets) -> str:
    """Print and return the cause: a message for a mistake in the settings, else the traceback too."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    if last.name == "__init__" and Path(last.filename).match("torch/optim/*.py"):
        # Optimizers and schedulers check their arguments only when the Trainer builds them.
        error = PrectrainError(f"torch.optim refused the settings under optimizer or scheduler: {error}")
    elif type(error).__name__ == "UncompletedJobError":  # submitit stopped the job, and will not requeue it
        error = PrectrainError(
            f"{error} To continue, run the same command with resume=auto. To have it requeued, raise "
            "hydra.launcher.max_num_timeout."
        )
    if isinstance(error, PrectrainError):
        shown, cause = f"prectrain: error: {error}\n", str(error)
    else:
        shown, cause = "".join(traceback.format_exception(error)), f"{type(error).__name__}: {error}"
    print(secrets.hide(shown), end="", file=sys.stderr, flush=True)
    return secrets.hide(cause)
