"""Running many checks in one job of several ranks, as starting it is most of the cost."""

import json
import logging
import socket
import subprocess
import sys
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from toys import environment

from prectrain import Callback
from prectrain.parallel.world import join_job

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, trainer, logs):
        if trainer.global_step == self.step:
            self.action(trainer)


def checks_of(namespace):
    """Each `check_*` function by name, and one with `cases` once for each of them."""
    return {
        "-".join([name.removeprefix("check_"), *map(str, case)]): partial(check, *case)
        for name, check in namespace.items()
        if name.startswith("check_")
        for case in getattr(check, "cases", [()])
    }


def cases(*values):
    def decorate(check):
        check.cases = [each if isinstance(each, tuple) else (each,) for each in values]
        return check

    return decorate


def run_checks(checks):
    """The main function of a rank. Its arguments are a folder, and optionally parts of the names to run."""
    torch.set_num_threads(1)
    world, folder, failures = join_job("cpu"), Path(sys.argv[1]), {}
    for name, check in checks.items():
        if any(part in name for part in sys.argv[2:] or [""]):
            torch.manual_seed(0)
            try:
                with world.together(name):
                    check(world=world, folder=folder / name)
                failures[name] = None
            except Exception:
                failures[name] = traceback.format_exc()
            (folder / f"rank-{world.rank}.json").write_text(json.dumps(failures))


def start_and_wait(commands, timeout=400, cwd=None):
    """Run (arguments, variables) pairs at once. Return each one's exit status and output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": cwd}
    processes = [
        subprocess.Popen([sys.executable, *map(str, arguments)], env=environment() | variables, **options)
        for arguments, variables in commands
    ]
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def assert_passed(name, folder, ranks, ends):
    for rank in range(ranks):
        file = folder / f"rank-{rank}.json"
        failures = json.loads(file.read_text()) if file.exists() else {}
        assert name in failures, "".join(output[-3000:] for _, output in ends)
        assert not failures[name], f"on rank {rank}:\n{failures[name]}"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def notices():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("prectrain").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("prectrain").removeHandler(handler)
