"""What a step changes even if its update is not applied, as it was before the step."""

import torch

from prectrain.base.randomness import set_torch_random_state, torch_random_state
from prectrain.optim.weights import Weights


class StepStart:
    """An overflow can depend on a dropout mask, so a replay needs the step's own random numbers."""

    def __init__(self, weights: Weights, device: torch.device, with_buffers: bool) -> None:
        self._weights, self._device = weights, device
        self._random = torch_random_state(device)
        buffers = weights.buffers() if with_buffers else []
        self._buffers = [None if torch.nn.parameter.is_lazy(each) else each.detach().clone() for each in buffers]

    def rewind_randomness(self) -> None:
        set_torch_random_state(self._random, self._device)

    def mend_buffers(self) -> None:
        """Put back the buffers into which the step has written NaN."""
        self._restore(spoilt_only=True)

    def go_back(self) -> None:
        self.rewind_randomness()
        self._restore(spoilt_only=False)

    @torch.no_grad()
    def _restore(self, spoilt_only: bool) -> None:
        for buffer, saved in zip(self._weights.buffers(), self._buffers, strict=False):
            if saved is not None and saved.shape == buffer.shape and (not spoilt_only or buffer.isnan().any()):
                buffer.copy_(saved)
