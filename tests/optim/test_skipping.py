from toys import ROOT, run_python


def test_steps_are_skipped_on_the_device():
    """In a process of its own, which the simulated device takes over."""
    result = run_python(ROOT / "tests/optim/skipping_checks.py")
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
