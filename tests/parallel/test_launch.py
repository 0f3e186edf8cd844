"""Reading a launcher's variables."""

import pytest

from prectrain import PrectrainError
from prectrain.parallel.launch import Launch, gloo_interface, launch, rendezvous_variables

TASK = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "77", "ENVIRONMENT": "BATCH"}
STEP = TASK | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8"}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-05,09],cpu1", "gpu03"), ("a1,b2", "a1"), ("r[1,2]n[07-08]", "r1n07"), ("gpu-3", "127.0.0.1")],
)
def test_srun_tasks_meet_at_the_first_node(nodes, first):
    job = launch(STEP | {"SLURM_STEP_NODELIST": nodes})
    assert (job.rank, job.size, job.local_rank, job.address) == (5, 8, 1, first)
    assert job.port == launch(STEP | {"SLURM_PROCID": "0"}).port != launch(STEP | {"SLURM_JOB_ID": "78"}).port


@pytest.mark.parametrize("env", [{}, TASK, STEP | {"SLURM_PTY_PORT": "1"}, STEP | {"WORLD_SIZE": "1"}])
def test_a_batch_script_a_shell_and_a_task_that_opts_out_are_alone(env):
    assert (launch(env).rank, launch(env).size) == (0, 1)


def test_torchrun_inside_a_task_has_the_last_word():
    job = launch(STEP | {"WORLD_SIZE": "16", "RANK": "11", "LOCAL_RANK": "3"})
    assert (job.rank, job.size, job.local_rank) == (11, 16, 3)
    with pytest.raises(PrectrainError, match="MASTER_ADDR"):
        rendezvous_variables(job)


def test_submitits_local_tasks():
    job = launch({"SUBMITIT_LOCAL_NTASKS": "2", "SUBMITIT_LOCAL_GLOBALRANK": "1", "SUBMITIT_LOCAL_JOB_ID": "9"})
    assert (job.rank, job.size, job.address) == (1, 2, "127.0.0.1")


@pytest.mark.parametrize(
    ("one_machine", "address", "expected"),
    [(False, "127.0.1.1", "ib0"), (False, "10.0.0.2", None), (True, "127.0.1.1", None)],
)
def test_gloo_avoids_a_loopback_host_name_between_machines(one_machine, address, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostbyname", lambda name: address)
    (tmp_path / "route").write_text("Iface Destination\ndocker0 000011AC\nib0 00000000\n")
    assert gloo_interface(Launch(0, 2, 0, one_machine), tmp_path / "route") == expected
