import pytest
from toys import ROOT, run_python


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_steps_are_skipped_on_the_device(gpu):
    """In a process of its own, which the simulated device takes over."""
    result = run_python(ROOT / "tests/optim/skipping_checks.py")
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
