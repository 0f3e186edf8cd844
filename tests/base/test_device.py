from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from toys import ADAM, classes, mlp

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.base import device


def pretend(monkeypatch, cuda, mps):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(2, True, "cuda"), (0, True, "mps"), (0, False, "cpu")])
def test_auto_takes_the_best(monkeypatch, cuda, mps, chosen):
    pretend(monkeypatch, cuda, mps)
    assert device.choose_device("auto").type == chosen


@pytest.mark.parametrize("name", ["cuda:1", "mps", "gpu", "cdua", "xla"])
def test_an_absent_device_is_refused_with_what_is_there(monkeypatch, name):
    pretend(monkeypatch, 1, False)
    with pytest.raises(PrectrainError, match="Available: cuda:0, cpu"):
        Trainer(mlp(), device=name)


def test_bf16_is_refused_where_cuda_would_only_emulate_it(monkeypatch):
    pretend(monkeypatch, 1, False)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(PrectrainError, match=r"cannot compute in bf16.*fp16-amp"):
        Trainer(mlp(), precision=PrecisionPolicy(layers={"0": "bf16-amp"}), device="cuda")


def test_tf32_is_restored_after_an_error():
    before = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    with pytest.raises(KeyError), device.tf32(False):
        raise KeyError(torch.backends.cudnn.allow_tf32) if not torch.backends.cudnn.allow_tf32 else OSError
    assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == before


def test_tf32_after_the_user_has_set_the_newer_flags():
    conv = torch.backends.cudnn.conv
    conv.fp32_precision = "ieee"
    try:
        with device.tf32(True):
            assert conv.fp32_precision == "tf32"
        assert conv.fp32_precision == "ieee"
    finally:
        torch.backends.cudnn.allow_tf32 = True


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["fp32", "bf16-amp", "bf16-pure"])
def test_a_healthy_cuda_step_neither_waits_nor_uses_tf32(policy):
    class ForbidWaiting(Callback):
        def on_step_end(self, trainer, logs):
            assert not torch.backends.cudnn.allow_tf32
            torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.global_step < 10 else "default")

    try:
        Trainer(mlp(), F.cross_entropy, ADAM, policy, "cuda", [ForbidWaiting()], clip_norm=1.0).fit(classes() * 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
