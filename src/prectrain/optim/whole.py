"""Stepping an optimizer of which nothing is known on half-precision weights."""

from collections.abc import Mapping

from torch import Tensor

from prectrain.optim.update import Update, widen_state
from prectrain.precision.policy import HALF


class WholeUpdate(Update):
    path = "on whole fp32 copies of all weights, with fp32 state, as it is not known to be safe in chunks"

    def _step_half(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
        """An unknown optimizer may look across tensors or hold its own references, so the weights themselves widen."""
        params = [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        narrow = {param: param.data for param in params if param.dtype in HALF}
        extras = {param: self.weights.extra_of(param) for param in narrow}
        try:
            for param, data in narrow.items():
                param.grad = None
                param.data = self.weights.widen(data, extras[param])
                param.grad = grads[param].float() * factor if param in grads else None
                if param in self.optimizer.state:
                    widen_state(self.optimizer.state[param])
            self.optimizer.step()
        finally:
            for param, data in narrow.items():
                if param.dtype not in HALF:
                    self.weights.round(param.data, data, extras[param], self._noise)
                param.grad = None
                param.data = data
