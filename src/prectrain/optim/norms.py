"""The norms of gradients, which tell whether they are finite, what to clip by, and what to log."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor

from prectrain.base.torch_internals import foreach_norm
from prectrain.optim import flat
from prectrain.precision.policy import HALF

_FORMAT, _PLAIN = attrgetter("dtype", "layout"), {(torch.float32, torch.strided)}


def norms_of(grads: Iterable[Tensor]) -> list[Tensor]:
    """Return each gradient's norm, in fp32 at least. A CPU would upcast a large half-precision one whole."""
    dense = list(grads)
    if set(map(_FORMAT, dense)) == _PLAIN:  # a tiny model feels the rest
        return list(foreach_norm(dense))
    alike: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)  # foreach kernels take one dtype at a time
    each: dict[int, Tensor] = {}
    for index, grad in enumerate(dense):
        grad = grad.coalesce().values() if grad.is_sparse else grad
        grad = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
        if grad.numel() > flat.CPU_CHUNK and grad.is_cpu and grad.dtype in HALF and flat.is_dense(grad):
            parts = norms_of(piece.of(grad) for piece in flat.pieces_of(grad))
            each[index] = torch.linalg.vector_norm(torch.stack(parts))
        else:
            alike[grad.dtype][index] = grad
    for dtype, members in alike.items():
        wide = torch.float32 if dtype in HALF else None
        each.update(zip(members, foreach_norm(list(members.values()), 2, dtype=wide), strict=True))
    return [each[index] for index in range(len(dense))]
