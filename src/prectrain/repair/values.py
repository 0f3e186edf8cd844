"""Checks on the values in a tensor. Each makes the host wait, so none is on the path of correct code."""

import torch
from torch import Tensor

from prectrain.repair.reporter import Reporter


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


def require_range(
    indices: Tensor, size: int, report: Reporter, op: str, noun: str, fix: str, ignored: int | None = None
) -> None:
    inside = (indices >= 0) & (indices < size)
    holds = inside if ignored is None else inside | (indices == ignored)
    require(holds, indices, report, op, f"{noun} out of the range 0 to {size - 1}", fix)


def must_look_first(tensor: Tensor, report: Reporter) -> bool:
    """On a GPU a bad index kills the process instead of raising, so the first batch is checked beforehand."""
    return not torch.compiler.is_compiling() and report.careful and not tensor.is_cpu
