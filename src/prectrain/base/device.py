"""Choosing a device, and what each kind of device can and cannot do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from prectrain.base import torch_internals
from prectrain.base.errors import PrectrainError, did_you_mean

_NATIVE_CPU_FLAGS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def available_devices() -> list[str]:
    """Return the devices of this machine, best first."""
    cuda = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return [*cuda, "mps", "cpu"] if torch.backends.mps.is_available() else [*cuda, "cpu"]


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device that `name` asks for, or raise with those that there are."""
    word = str(name).strip().lower()
    if word == "auto":
        word = "cuda" if torch.cuda.is_available() else available_devices()[0]
    try:
        device = torch.device(word)
    except RuntimeError:
        hint = " Did you mean 'cuda'?" if word == "gpu" else did_you_mean(word, ("auto", "cpu", "cuda", "mps"))
        raise PrectrainError(f"Unknown device {name!r}.{hint} {_choices()}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    backend = torch.backends.mps if device.type == "mps" else getattr(torch, device.type, None)
    present = backend is not None and hasattr(backend, "is_available") and backend.is_available()
    count = torch.cuda.device_count() if device.type == "cuda" else getattr(backend, "device_count", lambda: 1)()
    if not present or (device.index or 0) >= max(count, 1):
        raise PrectrainError(f"device={word} was asked for, but this machine has no such device. {_choices()}")
    if device.index is None:  # tensors report an index, and comparisons with their device should hold
        return torch.device(device.type, torch.cuda.current_device() if device.type == "cuda" else 0)
    return device


def _choices() -> str:
    return f"Available: {', '.join(available_devices())}; device=auto takes the first."


def require_dtype(device: torch.device, dtype: torch.dtype) -> None:
    """Raise for a dtype that `device` cannot compute in. Autocast would only warn and turn itself off."""
    reason = None
    if dtype == torch.bfloat16 and device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                reason = "it needs an Ampere or newer GPU"
    elif dtype == torch.bfloat16 and device.type == "mps":
        if not torch.backends.mps.is_macos_or_newer(14, 0):
            reason = "it needs macOS 14 or newer"
    elif dtype != torch.float32 and device.type not in ("cpu", "cuda", "mps"):
        supported = getattr(getattr(torch, device.type), "get_amp_supported_dtype", None)
        if supported and dtype not in supported():
            reason = "its autocast does not support it"
    if reason:
        wanted, other = ("bf16", "fp16") if dtype == torch.bfloat16 else ("fp16", "bf16")
        raise PrectrainError(
            f"{device} cannot compute in {wanted}: {reason}. "
            f"Use precision={other}-amp, {other}-pure or fp32, or device=cpu."
        )


def has_native_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype not in _NATIVE_CPU_FLAGS:
        return True
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(flag) for flag in _NATIVE_CPU_FLAGS[dtype])


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`, in the same dtype wherever the device has it."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        # Only a copy from pinned memory lets the host run ahead. Towards MPS, non_blocking corrupts data.
        pinned = tensor if tensor.requires_grad or tensor.is_pinned() else tensor.contiguous().pin_memory()
        return pinned.to(device, non_blocking=True)
    return tensor.to(held_dtype(tensor.dtype, device)).to(device)


def held_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype in which `device` holds `dtype`: MPS has no double precision."""
    if device.type == "mps":
        return {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(dtype, dtype)
    return dtype


def uses_cudnn(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.backends.cudnn.enabled and torch_internals.cudnn_flattens_rnns()


@torch.no_grad()
def pack_rnn_weights(weights: list[torch.Tensor], mode: str, layers: int, bidirectional: bool) -> None:
    """Move an RNN's weights into the one buffer that cuDNN reads. Otherwise it copies them and warns at each call."""
    if not uses_cudnn(weights[0]):
        return
    from torch.backends.cudnn.rnn import get_cudnn_mode

    (gates, inputs), outputs = weights[0].shape, weights[1].shape[1]
    hidden = gates // {"LSTM": 4, "GRU": 3}.get(mode, 1)
    projected, per_layer = 0 if outputs == hidden else outputs, len(weights) // layers // (1 + bidirectional)
    with torch.cuda.device_of(weights[0]):
        torch_internals.flatten_rnn_weights(
            weights, per_layer, inputs, get_cudnn_mode(mode), hidden, projected, layers, False, bidirectional
        )


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Set TF32 for the block. By default torch allows it in cuDNN convolutions and RNNs."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        # torch has two sets of flags, and once the newer is set, reading the older can raise. So the older
        # is used, for the sake of the user's code, unless that code has already chosen the newer.
        try:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            changes: list[Any] = [(flags, "allow_tf32", flags.allow_tf32, allowed) for flags in (cudnn, matmul)]
        except RuntimeError:
            undo.pop_all()
            wanted = "tf32" if allowed else "ieee"
            changes = [
                (flags, "fp32_precision", flags.fp32_precision, wanted) for flags in (cudnn.conv, cudnn.rnn, matmul)
            ]
        for flags, key, before, after in changes:
            undo.callback(setattr, flags, key, before)
            setattr(flags, key, after)
        yield
