"""Half-precision kernels for CPUs that have none.

Operands are upcast to fp32, the fast fp32 kernel runs, and the result is rounded once. That is half
precision with fp32 accumulation, as accelerators compute it. The kernels replace torch's own in the
dispatcher, below autograd, so saved activations stay half and `torch.compile` keeps working.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from prectrain.base.torch_internals import no_torch_function, set_kernels

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm")
_KERNELS = (*_PRODUCTS, "convolution", "convolution_backward", _ATTENTION, _ATTENTION + "_backward")

# The CPU adds these up in half precision even where it is native, so a frequent token's gradient stalls.
_SUMS = ("embedding_dense_backward", "_embedding_bag_dense_backward", "scatter_add", "index_add")
_SUMS_IN_PLACE = ("_index_put_impl_", "scatter_add_", "index_add_")

_TILE = 2**19  # elements

_lock = threading.Lock()


class _Kernels:
    """Replacement kernels, installed only while a block uses them: the dispatcher is process-exact."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.users: Counter[torch.dtype] = Counter()

    @contextmanager
    def __call__(self, dtypes: Collection[torch.dtype]) -> Iterator[None]:
        """Use these kernels for `dtypes` inside the block. Blocks may nest and overlap."""
        self._count(dtypes, 1)
        try:
            yield
        finally:
            self._count(dtypes, -1)

    def _count(self, dtypes: Collection[torch.dtype], change: int) -> None:
        with _lock:
            were_used = bool(self.users.total())
            self.users.update(dict.fromkeys(dtypes, change))
            if were_used != bool(self.users.total()):
                library, kernels = self._prepared
                set_kernels(library, "CPU", {} if were_used else kernels)

    @cached_property
    def _prepared(self) -> tuple[torch.library.Library, dict[str, Callable[..., object]]]:
        library, kernels = torch.library.Library("aten", "IMPL"), {}
        for name in self.names:
            kernels[name] = (_in_place if name in _SUMS_IN_PLACE else _emulated)(name, self.users)
            if name in _PRODUCTS:  # compiled graphs call these with out=
                kernels[f"{name}.out"] = _with_out(name, kernels[name], self.users)
        with warnings.catch_warnings(action="ignore"):  # torch warns once that a kernel is overridden
            set_kernels(library, "CPU", kernels)
        return library, kernels


emulate = _Kernels(_KERNELS)
sum_in_fp32 = _Kernels(_SUMS + _SUMS_IN_PLACE)


def _emulated(name: str, users: Counter[torch.dtype]) -> Callable[..., Any]:
    stock = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    rounded = 1 if name == _ATTENTION else 3  # attention's second result, logsumexp, is fp32

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        # These casts are no part of the user's program, and a function mode would slow them down.
        with no_torch_function():
            dtype = args[0].dtype
            if not users[dtype] or not _alike(args[:4], dtype):
                return stock(keyset, *args, **kwargs)
            if name in ("mm", "addmm") and _is_lopsided(*args[-2:]):
                return _by_columns(partial(stock, keyset, **kwargs), *args)
            args = tuple(_upcast(arg, dtype) for arg in args)
            result = stock(keyset, *args, **{key: _upcast(arg, dtype) for key, arg in kwargs.items()})
            del args
            if isinstance(result, Tensor):
                return result.to(dtype)
            return (*(part if part is None else part.to(dtype) for part in result[:rounded]), *result[rounded:])

    return kernel


def _is_lopsided(left: Tensor, right: Tensor) -> bool:
    """Whether a small batch meets a large weight, or gives a large weight's gradient."""
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[0]:
        return False
    return 0 < left.numel() <= _TILE < max(left.shape) * right.shape[1] // 2


def _by_columns(product: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Multiply a slice at a time. Whole fp32 copies of each weight would fragment the heap by half its size."""
    *bias, left, right = operands
    out, exact = left.new_empty(left.shape[0], right.shape[1]), left.float()
    width = max(_TILE // max(left.shape), 64)
    for start in range(0, right.shape[1], width):
        columns = slice(start, start + width)
        added = [term.expand_as(out)[:, columns].float() for term in bias]
        out[:, columns] = product(*added, exact, right[:, columns].float())
    return out


def _with_out(name: str, kernel: Callable[..., Tensor], users: Counter[torch.dtype]) -> Callable[..., Tensor]:
    stock = torch.library.get_kernel(f"aten::{name}.out", "CPU").call_boxed

    def out_kernel(keyset: torch.DispatchKeySet, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        if not users[out.dtype] or not _alike(args, out.dtype):
            return stock(keyset, *args, out=out, **kwargs)
        result = kernel(keyset, *args, **kwargs)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return out_kernel


def _in_place(name: str, users: Counter[torch.dtype]) -> Callable[..., Tensor]:
    stock = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Tensor:
        with no_torch_function():
            total, dtype = args[0], args[0].dtype
            adds = name != "_index_put_impl_" or (len(args) > 3 and args[3])
            if not users[dtype] or not adds or not _alike(args, dtype):
                return stock(keyset, *args, **kwargs)
            return total.copy_(stock(keyset, *(_upcast(arg, dtype) for arg in args), **kwargs))

    return kernel


def _alike(operands: tuple[object, ...], dtype: torch.dtype) -> bool:
    """Mixed operands go to the stock kernel, so that they fail here as they would on other hardware."""
    return all(t.dtype == dtype for t in operands if isinstance(t, Tensor) and t.is_floating_point())


def _upcast(value: object, dtype: torch.dtype) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value
