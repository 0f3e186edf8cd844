"""Ranks that disagree, fail or are signalled end in an error or a checkpoint, and never hang."""

import json

import failing_ranks
import pytest
from rank_jobs import assert_passed, free_port, start_and_wait

pytestmark = pytest.mark.xdist_group("failing ranks")


def srun(*arguments, cwd=None):
    """Two tasks with the variables that srun gives them."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "node1", "MASTER_PORT": str(free_port())}
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    return start_and_wait([(arguments, variables) for variables in tasks], cwd=cwd)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failing")
    return folder, 2, srun(failing_ranks.__file__, folder)


@pytest.mark.parametrize("name", failing_ranks.CHECKS)
def test_on_two_ranks(job, name):
    assert_passed(name, *job)


def test_the_job_exits_cleanly(job):
    assert [status for status, _ in job[2]] == [0, 0]


MODEL = """
import os
from torch import nn

def fragile(fails):
    def hook(module, args):
        if fails and os.environ["SLURM_PROCID"] == "1":
            raise ValueError("on purpose")

    model = nn.Sequential(nn.Flatten(), nn.Linear(1024, 10))
    model.register_forward_pre_hook(hook)
    return model
"""


def test_a_sweep_goes_on_after_a_job_fails_on_one_rank(tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    overrides = ["model._target_=mine.fragile", "+model.fails=true,false", "max_steps=2", "hydra.sweep.dir=sweep"]
    ends = srun("-m", "prectrain", "-m", "recipe=lenet5_bf16", "precision=fp32", "device=cpu", *overrides, cwd=tmp_path)
    assert [status for status, _ in ends] == [1, 1], ends
    first, second = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("sweep/*/summary.json")))
    first, second = sorted([first, second], key=lambda summary: summary["status"])
    assert "Rank 1 failed: ValueError" in first["error"]
    assert (second["status"], second["world_size"]) == ("finished", 2)
