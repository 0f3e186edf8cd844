"""Stepping a stock optimizer on half-precision weights as if they were fp32, in constant scratch memory.

Weights, gradients and state are widened a chunk at a time, the optimizer's own `step` runs on the widened
copies, and the results are rounded back. The optimizer itself keeps holding the model's parameters.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from prectrain.optim import rounding
from prectrain.optim.layout import Flat, Piece, chunks, is_dense, laid_out_like
from prectrain.optim.update import SCALAR_STATE, Update, widen_state
from prectrain.precision.policy import HALF

# These treat each element alone, so any slice of a tensor can be stepped by itself. Subclasses may not.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adagrad, optim.Adadelta, optim.ASGD),
)
TENSORWISE = (optim.Adafactor, optim.Muon, optim.SparseAdam)


class ChunkedUpdate(Update):
    @property
    def path(self) -> str:
        return (
            "in chunks"
            if type(self.optimizer) in ELEMENTWISE
            else "one whole tensor at a time, with fp32 state"
        )

    def _step_half(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
        # torch's own wrapper fires the step hooks, once. The flag tells schedulers that a step was taken.
        with torch.no_grad():
            optim.Optimizer.profile_hook_step(lambda _: self._step_stock(grads, factor))(self.optimizer)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]

    def _step_stock(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            params = [param for param in group["params"] if param in grads]
            if plain := [param for param in params if param.dtype not in HALF]:
                self._run(group, plain, state)
            chunked = defaultdict(list)
            for param in params:
                if param.dtype not in HALF:
                    continue
                if type(self.optimizer) in ELEMENTWISE and not grads[param].is_sparse and is_dense(param):
                    chunked[param.dtype, tuple(state[param])].append(param)
                else:
                    self._step_tensor(group, param, grads[param].float() * factor)
            for alike in chunked.values():
                before = {param: self._conformed_state(param) for param in alike}
                laid_out = {param: laid_out_like(grads[param], param, grads[param].dtype) for param in alike}
                for pieces in chunks(alike):
                    self._step_chunk(group, pieces, laid_out, before, factor)

    def _run(self, group: dict[str, Any], params: list[Tensor], state: Any) -> None:
        """Run the optimizer's step, without hooks, on other parameters and state than its own."""
        stand_in = object.__new__(type(self.optimizer))
        vars(stand_in).update(vars(self.optimizer), param_groups=[{**group, "params": params}], state=state)
        _without_hooks(type(self.optimizer))(stand_in)

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        """bf16 for fp16 weights too: a squared gradient is below fp16's range."""
        return torch.float32 if self.weights.mode(param.dtype) == "master" else torch.bfloat16

    def _conformed_state(self, param: Tensor) -> dict[str, Any]:
        state = self.optimizer.state[param]
        for key, value in state.items():
            if key not in SCALAR_STATE and isinstance(value, Tensor):
                state[key] = laid_out_like(value, param, self._state_dtype(param))
        return dict(state)

    def _step_chunk(
        self,
        group: dict[str, Any],
        pieces: list[Piece],
        grads: dict[Tensor, Tensor],
        before: dict[Tensor, dict[str, Any]],
        factor: Tensor | float,
    ) -> None:
        """Step slices of several weights through flat buffers, so that the kernels are few."""
        first, state = pieces[0].param, self.optimizer.state
        sizes = [piece.stop - piece.start for piece in pieces]
        weights = Flat([piece.of(piece.param) for piece in pieces])
        extra = None
        if self.weights.mode(first.dtype) in ("kahan", "master"):
            extra = Flat([piece.of(self.weights.extra_of(piece.param)) for piece in pieces])
        wide = self.weights.widen(weights.flat, extra.flat if extra else None)
        gradient = Flat([piece.of(grads[piece.param]) for piece in pieces]).flat.float()
        if isinstance(factor, Tensor) or factor != 1:
            gradient = gradient * factor
        proxies = list(wide.split_with_sizes(sizes))
        local: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for proxy, part, piece in zip(proxies, gradient.split_with_sizes(sizes), pieces, strict=True):
            proxy.grad = part
            # Every piece of a weight must see the step count as it was before any of them.
            local[proxy] = {
                key: value.clone() for key, value in before[piece.param].items() if key in SCALAR_STATE
            }
        moments = {}
        for key, value in before[first].items():
            if key not in SCALAR_STATE and value is not None:
                stored = Flat([piece.of(state[piece.param][key]) for piece in pieces])
                moments[key] = stored, stored.flat.float()
                for proxy, part in zip(proxies, moments[key][1].split_with_sizes(sizes), strict=True):
                    local[proxy][key] = part

        if first.is_cpu and isinstance(self.optimizer, optim.Adam) and not group["differentiable"]:
            group = {**group, "fused": True, "foreach": False}  # one pass over the chunk instead of ten
        self._run(group, proxies, local)

        for key in local[proxies[0]]:
            if key in SCALAR_STATE:
                for proxy, piece in zip(proxies, pieces, strict=True):
                    state[piece.param][key] = local[proxy][key]
            elif key not in moments and local[proxies[0]][key] is not None:  # made by this, the first step
                for piece in pieces:
                    if piece.start == 0:
                        state[piece.param][key] = torch.empty_like(
                            piece.param, dtype=self._state_dtype(first)
                        )
                stored = Flat([piece.of(state[piece.param][key]) for piece in pieces])
                moments[key] = stored, torch.cat([local[proxy][key] for proxy in proxies])
        for stored, moment in moments.values():
            if stored.flat.dtype == torch.bfloat16:
                rounding.round_dithered(moment, stored.flat, self.steps)
            else:
                stored.flat.copy_(moment)
            stored.write_back()
        self.weights.round(wide, weights.flat, extra.flat if extra else None, self._noise)
        weights.write_back()
        if extra:
            extra.write_back()

    def _step_tensor(self, group: dict[str, Any], param: Tensor, grad: Tensor) -> None:
        wide = self.weights.widen(param, self.weights.extra_of(param))
        wide.grad = grad
        self._run(group, [wide], {wide: widen_state(self.optimizer.state[param])})
        self.weights.round(wide, param, self.weights.extra_of(param), self._noise)


def _without_hooks(kind: type[optim.Optimizer]) -> Callable[..., Any]:
    """torch wraps each optimizer class's step to fire hooks, which would otherwise fire once a chunk."""
    return inspect.unwrap(kind.step)
