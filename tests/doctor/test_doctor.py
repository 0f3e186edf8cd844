"""The doctor's checks: that they hold on each device, and that each can fail."""

import getpass
import json
import os
import socket
from pathlib import Path

import pytest
import torch
from rank_jobs import free_port
from toys import run_python

from prectrain import PrectrainError
from prectrain.doctor import checks, report, run_doctor, workload
from prectrain.optim import fused
from prectrain.passes import compiler
from prectrain.precision import fp8

aten = torch.ops.aten
simulated = pytest.mark.apart("simulated_device")


@pytest.fixture(autouse=True)
def small(request, monkeypatch):
    """The simulated device is slow, and cannot run the default compiler."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(workload, "_WIDTH", 16)
        monkeypatch.setattr(workload, "_BLOCKS", 1)
        monkeypatch.setattr(workload, "_STEPS", 6)
        monkeypatch.setattr(compiler, "compiled", lambda call, *_: call)
    workload.reference.cache_clear()


@pytest.mark.parametrize("name", checks.CHECKS)
def test_each_check_holds(accelerator, name):
    result = checks.run_check(name, torch.device(accelerator, 0))
    assert result.passed, result.detail
    assert result.verdict == "agrees" or accelerator != "sim" or name in ("triton_kernel", "collectives")


def spoil(patch, operator, dtype=None, when=lambda *_: True):
    """Have the simulated device negate an operator's result."""
    import simulated_device

    launch = simulated_device.launch

    def spoilt(func, args, kwargs):
        result = launch(func, args, kwargs)
        return result.neg_() if func is operator and dtype in (None, result.dtype) and when(*args) else result

    patch.setattr(simulated_device, "launch", spoilt)


def idle_kernel(patch):
    kernel = fused.kernel_for(torch.device("cpu"))
    patch.setattr(kernel, "launch", lambda *_: None)
    patch.setattr(fused, "kernel_for", lambda device: kernel)


def stale_replays(patch):
    from simulated_device import Graph

    patch.setattr(Graph, "replay", lambda graph: None)


def wrong_compiler(patch):
    patch.setattr(compiler, "compiled", lambda call, *_: lambda *args: 2 * call(*args))


def wrong_fp8(patch):
    stock = fp8.linear_forward(emulated=True)
    patch.setattr(fp8, "linear_forward", lambda _: lambda layer, x: -stock(layer, x))


def large_copies_arrive_spoilt(patch):
    for operator in (aten.copy_.default, aten._to_copy.default):
        spoil(patch, operator, when=lambda first, *_: first.nbytes > 2**20 and first.shape[1:] == (3, 16, 16))


def bad_labels_go_unseen(patch):
    import simulated_device

    launch = simulated_device.launch

    def blind(func, args, kwargs):
        result = launch(func, args, kwargs)
        return tuple(each.zero_() for each in result) if func is aten.aminmax.default else result

    patch.setattr(simulated_device, "launch", blind)


def a_generator_that_is_not_saved(patch):
    generator = torch.Generator()
    spoil(patch, aten.gelu.default, when=lambda *_: torch.rand((), generator=generator) < 0.5)


FAULTS = {
    "baseline": lambda patch: spoil(patch, aten.mm.default, torch.bfloat16),
    "fp32": lambda patch: spoil(patch, aten.gelu.default, torch.float32),
    "bf16-amp": lambda patch: spoil(patch, aten.mm.default, torch.bfloat16),
    "fp16-amp": lambda patch: spoil(patch, aten.mm.default, torch.float16),
    "bf16-pure": lambda patch: spoil(patch, aten.gelu.default, torch.bfloat16),
    "fp16-pure": lambda patch: spoil(patch, aten.gelu.default, torch.float16),
    "cpu_kernel": idle_kernel,
    "triton_kernel": idle_kernel,
    "graphs": stale_replays,
    "compile": wrong_compiler,
    "fp8": wrong_fp8,
    "copy_stream": large_copies_arrive_spoilt,
    "labels": bad_labels_go_unseen,
    "resume": a_generator_that_is_not_saved,
}


@simulated
@pytest.mark.parametrize("name", [name for name in checks.CHECKS if name != "collectives"])
def test_each_check_can_fail(name, monkeypatch):
    FAULTS[name](monkeypatch)
    result = checks.run_check(name, torch.device("sim", 0))
    caught_on_first_use = {"graphs": "replay differs", "compile": "step differs", "fp8": "% off"}
    assert caught_on_first_use[name] in result.detail if name in caught_on_first_use else result.verdict == "DIFFERS"
    assert not result.passed


def test_the_collectives_hold_and_can_fail():
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    result = run_python("-m", "torch.distributed.run", *launch, Path(__file__).with_name("doctored_ranks.py"))
    assert result.stdout.count("holds") == 2, result.stdout + result.stderr[-4000:]


def test_a_crash_fails_one_row_and_the_file_names_nobody(tmp_path, monkeypatch, capsys):
    secret = f"{Path.home()}/project/model.py failed for {getpass.getuser()} on {socket.gethostname()} (10.1.2.3)"
    apart = report.apart

    def crashing(function, *arguments):
        if arguments[0] == "fp16-amp":
            return apart(os.abort)
        return checks.Result("FAILED", secret) if arguments[0] == "resume" else apart(function, *arguments)

    monkeypatch.setattr(report, "apart", crashing)
    assert not run_doctor("cpu", tmp_path, ["fp16-amp", "labels", "graphs", "resume"]).passed
    rows = json.loads((tmp_path / "doctor.json").read_text())["checks"]
    assert [row["verdict"] for row in rows.values()] == ["FAILED", "skipped", "agrees", "FAILED"]
    assert "signal 6" in rows["fp16-amp"]["detail"] and rows["labels"]["step_time"] and rows["labels"]["peak_memory"]
    assert rows["resume"]["detail"] == "model.py failed for <user> on <host> (<address>)"
    assert f"torch {torch.__version__.partition('+')[0]}" in capsys.readouterr().out
    with pytest.raises(PrectrainError, match="Did you mean 'cuda'"):
        run_doctor("gpu", tmp_path)
    with pytest.raises(PrectrainError, match="Did you mean 'compile'"):
        run_doctor("cpu", tmp_path, ["compiled"])
