"""Half-precision kernels for CPUs that have none.

Operands are widened to fp32, the fast fp32 kernel runs, and the result is rounded once. That is half
precision with fp32 accumulation, as accelerators compute it. The kernels replace torch's own in the
dispatcher, below autograd, so saved activations stay half and `torch.compile` keeps working.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm")
_KERNELS = (*_PRODUCTS, "convolution", "convolution_backward", _ATTENTION, _ATTENTION + "_backward")

_lock = threading.Lock()
_users: Counter[torch.dtype] = Counter()  # open `emulate` blocks; the dispatcher is process-wide
_libraries: list[torch.library.Library] = []


@contextmanager
def emulate(dtypes: Collection[torch.dtype]) -> Iterator[None]:
    """Emulate the CPU kernels of `dtypes` inside the block. Blocks may nest and overlap."""
    with _lock:
        if dtypes and not _libraries:
            _libraries.append(_install())
        _users.update(dtypes)
    try:
        yield
    finally:
        with _lock:
            _users.subtract(dtypes)
            if _libraries and not _users.total():
                _libraries.pop()._destroy()  # private, and the only way to unregister at a known moment


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden, which is the intent
        for name in _KERNELS:
            kernel = _emulated(name)
            library.impl(name, kernel, "CPU", with_keyset=True)
            if name in _PRODUCTS:  # compiled graphs call these with out=
                library.impl(f"{name}.out", _emulated_out(name, kernel), "CPU", with_keyset=True)
    return library


def _emulated(name: str) -> Callable[..., Any]:
    stock = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    rounded = 1 if name == _ATTENTION else 3  # attention's second result, logsumexp, is fp32

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        # These casts are no part of the user's program, and a function mode would slow them down.
        with torch._C.DisableTorchFunction():
            dtype = args[0].dtype
            if not _users[dtype] or not _alike(args[:3], dtype):
                return stock(keyset, *args, **kwargs)
            args = tuple(_wide(arg, dtype) for arg in args)
            result = stock(keyset, *args, **{key: _wide(arg, dtype) for key, arg in kwargs.items()})
            del args
            if isinstance(result, Tensor):
                return result.to(dtype)
            return (
                *(part if part is None else part.to(dtype) for part in result[:rounded]),
                *result[rounded:],
            )

    return kernel


def _emulated_out(name: str, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    stock = torch.library.get_kernel(f"aten::{name}.out", "CPU").call_boxed

    def out_kernel(keyset: Any, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        if not _users[out.dtype] or not _alike(args, out.dtype):
            return stock(keyset, *args, out=out, **kwargs)
        result = kernel(keyset, *args, **kwargs)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return out_kernel


def _alike(operands: tuple[Any, ...], dtype: torch.dtype) -> bool:
    """Mixed operands go to the stock kernel, so that they fail here as they would on other hardware."""
    return all(operand.dtype == dtype for operand in operands if isinstance(operand, Tensor))


def _wide(value: Any, dtype: torch.dtype) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value
