import signal

import pytest
import torch

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
PRESENT = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("gpu")) and not PRESENT[device := (*mark.args, "cuda")[0]]:
            item.add_marker(pytest.mark.skip(reason=f"needs {device}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide the GPU from unmarked tests, their fixtures and their subprocesses, where device=auto means the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            if PRESENT["cuda"]:
                patch.setattr(torch.cuda, "is_available", lambda: False)
            if PRESENT["mps"]:
                patch.setattr(torch.backends.mps, "is_available", lambda: False)
        return (yield)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
