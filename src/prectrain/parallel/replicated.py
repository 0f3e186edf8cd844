"""Data parallelism with the whole model on every rank."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prectrain.parallel.strategy import Strategy


class Replicated(Strategy):
    def reduce(self, params: Sequence[Tensor], grads: dict[Tensor, Tensor]) -> None:
        whole = [param for param in params if param not in self.global_of]
        # A parameter that only some ranks used counts as zero on the others.
        own = {n: (grads[p].dtype, grads[p].is_sparse) for n, p in enumerate(whole) if p in grads}
        used = {n: kind for kinds in self.world.gather(own) for n, kind in kinds.items()}
        dense = {}
        for n, (dtype, _) in sorted(used.items()):
            grad = grads.pop(whole[n], None)
            dense[n] = torch.zeros_like(whole[n], dtype=dtype) if grad is None else grad.to_dense()
        self.world.average(list(dense.values()))
        for n, grad in dense.items():
            grads[whole[n]] = grad.to_sparse(1) if used[n][1] else grad
            if grad.dtype == whole[n].dtype:
                whole[n].grad = grads[whole[n]]

    def after_step(self, buffers: Callable[[], list[Tensor]]) -> None:
        self.world.copy_from_main(buffers())
