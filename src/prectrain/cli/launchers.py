"""What a job has to do differently under Hydra's launcher plugins."""

import multiprocessing
from typing import Any

from omegaconf import OmegaConf


def allow_loader_workers() -> None:
    """joblib's processes make "loky" the default start method, with which torch's workers cannot start."""
    if (multiprocessing.get_start_method(allow_none=True) or "").startswith("loky"):
        multiprocessing.set_start_method(None, force=True)


def submitit_job(hydra: Any) -> str | None:
    """Return the id that submitit gave this job, which a requeued job keeps."""
    is_submitit = "submitit" in str(OmegaConf.select(hydra, "launcher._target_"))
    return OmegaConf.select(hydra, "job.id") if is_submitit else None


def is_time_out(error: BaseException) -> bool:
    """Whether submitit stopped the job and will not requeue it."""
    return type(error).__name__ == "UncompletedJobError"
