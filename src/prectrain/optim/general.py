"""The general path: decode weights, gradients and state to fp32, call the optimizer's own `step`, and encode.

torch's optimizers are stepped a chunk or a tensor at a time, on copies, so that the scratch memory stays small.
The optimizer itself keeps holding the model's parameters.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from prectrain.optim.flat import Flat, Piece, batches, chunks, is_dense, laid_out_like, pieces_of
from prectrain.optim.formats import SCALAR_STATE, Noise, Storage, moments_in, unpack
from prectrain.optim.undo import masked
from prectrain.precision.policy import HALF

# These treat each element alone, so any slice of a tensor can be stepped by itself. Subclasses may not.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adagrad, optim.Adadelta, optim.ASGD),
)
TENSORWISE = (optim.Adafactor, optim.Muon, optim.SparseAdam)

Group = dict[str, Any]


class Step(NamedTuple):
    """What one step of an optimizer is made from."""

    grads: Mapping[Tensor, Tensor]
    factor: Tensor | float  # that the gradients of half-precision weights have still to be multiplied by
    finite: Tensor | None  # the flag on the device that masks the step, unless the host knows it to be true
    noise: Noise

    def factor_for(self, param: Tensor) -> Tensor | float:
        return self.factor if param.dtype in HALF else 1.0


def skips_by_itself(optimizer: optim.Optimizer, group: Group, device: torch.device) -> bool:
    """torch's fused Adam takes a flag, and counts its steps on the device. On MPS it has ignored the flag."""
    return isinstance(optimizer, optim.Adam) and bool(group["fused"]) and device.type != "mps"


class General:
    """Steps an optimizer of ELEMENTWISE or TENSORWISE. Call it under `no_grad`."""

    def __init__(self, optimizer: optim.Optimizer, storage: Storage) -> None:
        self.optimizer, self.storage = optimizer, storage

    def step(self, group: Group, params: list[Tensor], step: Step) -> None:
        state, plain, chunked = self.optimizer.state, [], defaultdict(list)
        for param in params:
            if not self.storage.encodes(param.dtype):
                plain.append(param)
            elif type(self.optimizer) in ELEMENTWISE and not step.grads[param].is_sparse and is_dense(param):
                self.storage.moments(param.dtype).convert(state[param], param)
                chunked[param.dtype, tuple(state[param])].append(param)
            else:
                self._step_tensor(group, param, step)
        if plain:
            self._step_plain(group, plain, step.finite)
        for (dtype, _), alike in chunked.items():
            before = {param: dict(state[param]) for param in alike}
            grads = {param: laid_out_like(step.grads[param], param, step.grads[param].dtype) for param in alike}
            apart = ([piece] for param in alike for piece in pieces_of(param))
            for pieces in apart if self.storage.moments(dtype).in_blocks else chunks(alike):
                self._step_chunk(group, pieces, before, step._replace(grads=grads))

    def _call(self, group: Group, params: list[Tensor], state: Mapping[Tensor, Any], **attributes: Tensor) -> None:
        """Run the optimizer's step on other parameters and state than its own."""
        stand_in = object.__new__(type(self.optimizer))
        vars(stand_in).update(vars(self.optimizer), param_groups=[{**group, "params": params}], state=state)
        vars(stand_in).update(attributes)
        # torch wraps each optimizer class's step to fire hooks, which would otherwise fire once a chunk.
        inspect.unwrap(type(self.optimizer).step)(stand_in)

    def _step_plain(self, group: Group, params: list[Tensor], finite: Tensor | None) -> None:
        state = self.optimizer.state
        if finite is None:
            self._call(group, params, state)
        elif skips_by_itself(self.optimizer, group, finite.device):
            self._call(group, params, state, found_inf=(~finite).float())  # as GradScaler hands it over
        else:
            for batch in batches(params):
                with masked(finite, [each for param in batch for each in (param, *state[param].values())]):
                    self._call(group, batch, state)

    def _step_tensor(self, group: Group, param: Tensor, step: Step) -> None:
        """Step a whole tensor, whose state stays in fp32."""
        state, extra = unpack(self.optimizer.state[param]), self.storage.extra_of(param)
        state.update({key: each.float() for key, each in moments_in(state).items() if each.dtype in HALF})
        weights = self.storage.weights(param.dtype)
        with masked(step.finite, [param, extra, *state.values()]):
            value = weights.decode(param.detach(), extra)
            value.grad = step.grads[param].float() * step.factor_for(param)
            self._call(group, [value], {value: state})
            weights.encode(value, param, extra, step.noise)

    def _step_chunk(self, group: Group, pieces: list[Piece], before: Mapping[Tensor, Group], step: Step) -> None:
        """Step slices of several weights through flat buffers, so that the kernels are few."""
        first, state = pieces[0].param, self.optimizer.state
        weights, moments = self.storage.weights(first.dtype), self.storage.moments(first.dtype)
        sizes, buffers = [piece.stop - piece.start for piece in pieces], []

        def gather(tensors: list[Any]) -> Tensor:
            buffers.append(Flat([piece.of(tensor) for piece, tensor in zip(pieces, tensors, strict=True)]))
            return buffers[-1].flat

        def gather_state() -> dict[str, Tensor]:
            return {key: gather([state[piece.param][key] for piece in pieces]) for key in moments_in(state[first])}

        weight = gather([piece.param for piece in pieces])
        extra = gather([self.storage.extra_of(piece.param) for piece in pieces]) if weights.extra_dtype else None
        stored = gather_state() if moments_in(before[first]) else {}
        # Every piece of a weight must see the step count as it was before any of them.
        states = [{k: v.clone() for k, v in before[piece.param].items() if k in SCALAR_STATE} for piece in pieces]
        if first.is_cpu and isinstance(self.optimizer, optim.Adam) and not group["differentiable"]:
            group = {**group, "fused": True, "foreach": False}  # one pass over a chunk instead of ten

        with masked(step.finite, [weight, extra, *stored.values(), *(v for each in states for v in each.values())]):
            value, values = weights.decode(weight, extra), moments.decode(stored) if stored else {}
            grad = Flat([piece.of(step.grads[piece.param]) for piece in pieces]).flat.float() * step.factor_for(first)
            proxies = [part.detach() for part in value.split_with_sizes(sizes)]
            for proxy, part in zip(proxies, grad.split_with_sizes(sizes), strict=True):
                proxy.grad = part
            for key, moment in values.items():
                for each, part in zip(states, moment.split_with_sizes(sizes), strict=True):
                    each[key] = part

            self._call(group, proxies, dict(zip(proxies, states, strict=True)))

            for piece, each in zip(pieces, states, strict=True):
                state[piece.param].update({key: each[key] for key in each if key in SCALAR_STATE})
                if not stored and piece.start == 0 and moments_in(each):  # the first step has made the moments
                    state[piece.param].update(moments.zeros(piece.param, moments_in(each)))
            if not stored:
                values = {key: torch.cat([each[key] for each in states]) for key in moments_in(states[0])}
                stored = gather_state()
            moments.encode(values, stored, step.noise)
            weights.encode(value, weight, extra, step.noise)
        for buffer in buffers:
            buffer.write_back()
