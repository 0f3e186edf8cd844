"""This process's place in a job, as torchrun, Slurm's srun or submitit has put it in the environment."""

import os
import re
import socket
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prectrain.base.errors import PrectrainError

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None  # among the ranks of this machine, if the launcher says
    one_machine: bool = True
    address: str = _LOOPBACK  # where rank 0 listens
    port: str = ""


def launch(env: Mapping[str, str] = os.environ) -> Launch:
    """torchrun's variables come first: it may run inside a Slurm task, and WORLD_SIZE=1 keeps a task on its own."""
    if "WORLD_SIZE" in env:
        size = int(env["WORLD_SIZE"])
        rank = int(env.get("RANK") or env.get("SLURM_PROCID") or 0) if size > 1 else 0
        local = env.get("LOCAL_RANK") or (env.get("SLURM_LOCALID") if size > 1 else None)
        address, port = env.get("MASTER_ADDR", ""), env.get("MASTER_PORT", "")
        alone = env.get("LOCAL_WORLD_SIZE") == str(size) or address.startswith(("127.", "localhost"))
        return Launch(rank, size, int(local) if local else None, alone, address, port)
    if int(env.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
        rank, size = int(env["SUBMITIT_LOCAL_GLOBALRANK"]), int(env["SUBMITIT_LOCAL_NTASKS"])
        return Launch(rank, size, rank, True, _LOOPBACK, _port(env, "SUBMITIT_LOCAL_JOB_ID"))
    if (size := _slurm_tasks(env)) > 1:
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST", "")
        alone = not re.search(r",|\[.*-", nodes)
        address = env.get("MASTER_ADDR") or (_LOOPBACK if alone else _first_host(nodes))
        port = _port(env, "SLURM_JOB_ID", "SLURM_STEP_ID")
        return Launch(int(env["SLURM_PROCID"]), size, int(env.get("SLURM_LOCALID", 0)), alone, address, port)
    return Launch()


def _slurm_tasks(env: Mapping[str, str]) -> int:
    """A batch script and an interactive shell are told of all the job's tasks too, but are one process each."""
    is_script = env.get("ENVIRONMENT") == "BATCH" and not {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"} & set(env)
    if "SLURM_PROCID" not in env or is_script or "SLURM_PTY_PORT" in env:
        return 1
    return int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)


def _first_host(nodes: str) -> str:
    """From Slurm's list of nodes, such as gpu[03-05,09],cpu1."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


def _port(env: Mapping[str, str], *keys: str) -> str:
    """One that all tasks of a job come to and other jobs hardly will, below those that the system hands out."""
    job = "/".join(env.get(key, "") for key in keys)
    return env.get("MASTER_PORT") or str(15000 + zlib.crc32(job.encode()) % 15000)


def rendezvous_variables(job: Launch) -> dict[str, str]:
    """Return what torch's `init_process_group` reads from the environment, and only torchrun sets."""
    if not job.address or not job.port:
        raise PrectrainError(
            f"WORLD_SIZE is {job.size}, but MASTER_ADDR and MASTER_PORT do not say where rank 0 is. "
            "Set them, or start the job with torchrun or srun."
        )
    return {"MASTER_ADDR": job.address, "MASTER_PORT": job.port}


def gloo_interface(job: Launch, routes: Path = Path("/proc/net/route")) -> str | None:
    """Return the network interface for gloo, where its own choice would leave other machines no way in.

    It listens on the address of this machine's name, which Debian and Ubuntu map to 127.0.1.1.
    """
    with suppress(OSError):
        if not job.one_machine and socket.gethostbyname(socket.gethostname()).startswith("127."):
            rows = [line.split() for line in routes.read_text().splitlines()[1:]]
            return next((row[0] for row in rows if row[1] == "00000000"), None)  # that of the default route
    return None
