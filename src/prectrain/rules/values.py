"""Checks on the values in a tensor. Each makes the host wait, so none is on the path of correct code."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from prectrain.rules.reporter import Reporter


def require(holds: Tensor, values: Tensor, report: Reporter, op: str, found: str, fix: str) -> None:
    """Refuse the call unless `holds` is true throughout, quoting the first of `values` where it is not."""
    if torch.compiler.is_compiling():
        torch._assert_async(holds.all(), f"{op} got {found}. {fix}")  # private; an `if` would split the graph
    elif not holds.all():
        examples = values.detach().cpu()[~holds.cpu()].flatten()[:3].tolist()
        report.refuse(op, f"{found} ({', '.join(f'{value:.6g}' for value in examples)}, ...)", fix)


def as_indices(tensor: Tensor, report: Reporter, op: str, noun: str, fix: str) -> Tensor:
    """Return `tensor` as int64, refusing floats that are not whole."""
    if tensor.is_floating_point():
        require(tensor % 1 == 0, tensor, report, op, f"{noun} with fractions", fix)
    return tensor.long()


def require_binary(tensor: Tensor, report: Reporter, op: str, noun: str, fix: str) -> None:
    require((tensor == 0) | (tensor == 1), tensor, report, op, f"{noun} with values other than 0 and 1", fix)


def is_checked(report: Reporter) -> bool:
    """Whether this call may read values."""
    return not torch.compiler.is_compiling() and (report.careful or report.audited)


@contextmanager
def probing() -> Iterator[None]:
    """Compute something that is no part of the step, unseen by autograd and by dispatch modes.

    The block is abandoned where there are no values to read, as in sparse tensors and inside vmap.
    """
    # Both are private. Asking first spares the usual case most of the cost.
    unseen = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with torch.no_grad(), unseen, suppress(RuntimeError):
        yield
