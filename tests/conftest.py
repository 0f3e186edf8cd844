"""Seeding, and two marks: `gpu`, and `apart` for tests that need a process of their own.

`@pytest.mark.apart("module", VARIABLE="value")` runs a test in a second pytest process, which has those environment
variables and imports those modules first. It is for what cannot be undone, such as the simulated device. The tests of
one file that have the same mark share that process, and each is reported by itself. A crash fails only its own test.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import pytest
import torch
from _pytest.runner import runtestprotocol

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
SERVING = os.environ.pop("PRECTRAIN_TESTS_APART", None)  # in the second process: its socket, and the modules to import
LONGEST_TEST = 900  # seconds
processes = {}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=[
        pytest.param("sim", marks=pytest.mark.apart("simulated_device")),
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("mps", marks=pytest.mark.gpu("mps")),
    ]
)
def accelerator(request):
    """The name of each device other than the CPU: the simulated one, and the real ones that are present."""
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "apart(*modules, **environment): runs in a second process. See conftest.py.")
    for module in json.loads(SERVING)[1] if SERVING else ():
        importlib.import_module(module)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("gpu")) and not PRESENT[device := (*mark.args, "cuda")[0]]:
            item.add_marker(pytest.mark.skip(reason=f"needs {device}"))
        elif item.get_closest_marker("apart") and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
def pytest_hide_the_gpu(item):
    """Hide the GPU from unmarked tests, their fixtures and their subprocesses, where device=auto means the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            if PRESENT["cuda"]:
                patch.setattr(torch.cuda, "is_available", lambda: False)
            if PRESENT["mps"]:
                patch.setattr(torch.backends.mps, "is_available", lambda: False)
        return (yield)


class SecondProcess:
    """A pytest that has collected one file, and runs the tests that it is sent."""

    def __init__(self, item, mark):
        self.socket, theirs = Pipe()
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | mark.kwargs | {"PRECTRAIN_TESTS_APART": json.dumps([theirs.fileno(), mark.args])}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", item.path],
                cwd=item.config.rootpath,
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=subprocess.STDOUT,
            )

    def run(self, item):
        """Return the reports of a test's setup, call and teardown."""
        hook = item.config.hook
        try:
            self.socket.send(path_in_file(item))
            if not self.socket.poll(LONGEST_TEST):
                raise TimeoutError
            return [hook.pytest_report_from_serializable(config=item.config, data=each) for each in self.socket.recv()]
        except (EOFError, OSError) as error:
            self.process.kill()
            self.output.seek(0)
            text = f"The test's process ended with {self.process.wait()} ({error!r}):\n{self.output.read()[-4000:]}"
            phases = [("setup", "passed", None), ("call", "failed", text), ("teardown", "passed", None)]
            return [pytest.TestReport("", item.location, {}, outcome, why, when) for when, outcome, why in phases]

    def close(self):
        self.socket.close()
        self.process.wait()
        self.output.close()


def path_in_file(item):
    return [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Function)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if SERVING:
        return None
    for key, each in list(processes.items()):
        if key[0] != item.path or each.process.poll() is not None:
            processes.pop(key).close()
    mark = item.get_closest_marker("apart")
    if not mark or item.get_closest_marker("skip"):
        return None
    key = item.path, repr(mark), bool(item.get_closest_marker("gpu"))
    if key not in processes:
        processes[key] = SecondProcess(item, mark)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in processes[key].run(item):
        report.nodeid = item.nodeid
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)  # the fixtures that the test before has left for this one
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """In the second process, run the tests that the first one sends, until it hangs up."""
    if not SERVING:
        return None
    socket, config = Connection(json.loads(SERVING)[0]), session.config
    while True:
        try:
            wanted = socket.recv()
        except EOFError:
            return True
        item = next(item for item in session.items if path_in_file(item) == wanted)
        # With the file as the next item, the fixtures of the module are kept.
        reports = runtestprotocol(item, log=False, nextitem=item.getparent(pytest.Module))
        socket.send([config.hook.pytest_report_to_serializable(config=config, report=each) for each in reports])


def pytest_sessionfinish():
    while processes:
        processes.popitem()[1].close()
