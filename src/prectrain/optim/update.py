"""Stepping any optimizer on half-precision weights as if they were fp32.

Weights, gradients and state are widened a little at a time, the optimizer's own `step` runs on the
widened copies, and the results are rounded back. The optimizer itself keeps holding the model's parameters.
"""

import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from prectrain.optim import rounding
from prectrain.precision.policy import HALF, dtype_name

# These treat each element alone, so any slice of a tensor can be stepped by itself. Subclasses may not.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adagrad, optim.Adadelta, optim.ASGD),
)
_TENSORWISE = (optim.Adafactor, optim.Muon, optim.SparseAdam)
SCALAR_STATE = ("step", "mu_product", "eta", "mu")
# Elements widened at a time: what fits a CPU's cache, and what keeps a GPU's kernels few and large.
CPU_CHUNK, DEVICE_CHUNK = 2**18, 2**24


class _Piece(NamedTuple):
    param: Tensor
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        """This piece of a tensor laid out like the parameter."""
        flat = _in_memory_order(tensor, self.param).view(-1)
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


class Updater:
    """Steps one optimizer, and keeps what its half-precision weights cannot hold."""

    def __init__(self, optimizer: optim.Optimizer, update: str, seed: int) -> None:
        self.optimizer, self.update, self.seed = optimizer, update, seed
        self.steps = 0
        self.extra: dict[Tensor, Tensor] = {}  # by weight: its int16 residual, or its fp32 master

    def mode(self, dtype: torch.dtype) -> str:
        if self.update != "auto":
            return self.update
        return "kahan" if dtype == torch.bfloat16 else "master"

    def describe(self) -> str | None:
        """How this optimizer is stepped, or None if it has no half-precision weights."""
        dtypes = {
            p.dtype for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad
        }
        modes = [f"{self.mode(dtype)} for {dtype_name(dtype)} weights" for dtype in HALF if dtype in dtypes]
        kind = type(self.optimizer)
        if kind in ELEMENTWISE:
            path = "in chunks"
        elif kind in _TENSORWISE:
            path = "one whole tensor at a time, with fp32 state"
        else:
            path = "on whole fp32 copies of all weights, with fp32 state, as it is not known to be safe in chunks"
        return f"{', '.join(modes)}; {kind.__name__} steps {path}" if modes else None

    @torch.no_grad()
    def assign(self, param: Tensor, value: Tensor) -> None:
        """Set a half-precision weight, keeping as much of `value` as the update mode can."""
        self.extra.pop(param, None)
        param.copy_(value)
        if value.dtype == param.dtype or self.mode(param.dtype) not in ("kahan", "master"):
            return
        wide, extra = _like(value.to(param.device), param, torch.float32), self._extra_of(param)
        if not _is_dense(param):
            self._round(wide, param, extra)
            return
        for (piece,) in _chunks([param], CPU_CHUNK if param.is_cpu else DEVICE_CHUNK):
            self._round(piece.of(wide), piece.of(param), piece.of(extra))

    @torch.no_grad()
    def precise(self, param: Tensor) -> Tensor:
        """Return a weight at the best precision that is held of it."""
        if param not in self.extra:
            return param.detach()
        return self._widen(param, self.extra[param])

    def step(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
        """Apply `grads` times `factor`. Half gradients are multiplied only once widened, or they underflow."""
        plain = [grad for param, grad in grads.items() if param.dtype not in HALF]
        if plain and (isinstance(factor, Tensor) or factor != 1):
            torch._foreach_mul_(plain, factor)
        if len(plain) == len(grads):
            self.optimizer.step()
            return
        self.steps += 1
        self._noise = random.Random(f"{self.seed}/{self.steps}")
        if type(self.optimizer) not in ELEMENTWISE + _TENSORWISE:
            self._step_whole(grads, factor)
            return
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
                if type(self.optimizer) in ELEMENTWISE and not grads[param].is_sparse and _is_dense(param):
                    chunked[param.dtype, tuple(state[param])].append(param)
                else:
                    self._step_tensor(group, param, grads[param].float() * factor)
            for alike in chunked.values():
                before = {param: self._conformed_state(param) for param in alike}
                laid_out = {param: _like(grads[param], param, grads[param].dtype) for param in alike}
                for pieces in _chunks(alike, CPU_CHUNK if alike[0].is_cpu else DEVICE_CHUNK):
                    self._step_chunk(group, pieces, laid_out, before, factor)

    def _run(self, group: dict[str, Any], params: list[Tensor], state: Any) -> None:
        """Run the optimizer's step, without hooks, on other parameters and state than its own."""
        stand_in = object.__new__(type(self.optimizer))
        vars(stand_in).update(vars(self.optimizer), param_groups=[{**group, "params": params}], state=state)
        _without_hooks(type(self.optimizer))(stand_in)

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        """bf16 for fp16 weights too: a squared gradient is below fp16's range."""
        return torch.float32 if self.mode(param.dtype) == "master" else torch.bfloat16

    def _conformed_state(self, param: Tensor) -> dict[str, Any]:
        state = self.optimizer.state[param]
        for key, value in state.items():
            if key not in SCALAR_STATE and isinstance(value, Tensor):
                state[key] = _like(value, param, self._state_dtype(param))
        return dict(state)

    def _step_chunk(
        self,
        group: dict[str, Any],
        pieces: list[_Piece],
        grads: dict[Tensor, Tensor],
        before: dict[Tensor, dict[str, Any]],
        factor: Tensor | float,
    ) -> None:
        """Step slices of several weights through flat buffers, so that the kernels are few."""
        first, state = pieces[0].param, self.optimizer.state
        sizes = [piece.stop - piece.start for piece in pieces]
        weights = _Flat([piece.of(piece.param) for piece in pieces])
        extra = None
        if self.mode(first.dtype) in ("kahan", "master"):
            extra = _Flat([piece.of(self._extra_of(piece.param)) for piece in pieces])
        wide = self._widen(weights.flat, extra.flat if extra else None)
        gradient = _Flat([piece.of(grads[piece.param]) for piece in pieces]).flat.float()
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
                stored = _Flat([piece.of(state[piece.param][key]) for piece in pieces])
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
                stored = _Flat([piece.of(state[piece.param][key]) for piece in pieces])
                moments[key] = stored, torch.cat([local[proxy][key] for proxy in proxies])
        for stored, moment in moments.values():
            if stored.flat.dtype == torch.bfloat16:
                rounding.round_dithered(moment, stored.flat, self.steps)
            else:
                stored.flat.copy_(moment)
            stored.write_back()
        self._round(wide, weights.flat, extra.flat if extra else None)
        weights.write_back()
        if extra:
            extra.write_back()

    def _step_tensor(self, group: dict[str, Any], param: Tensor, grad: Tensor) -> None:
        wide = self._widen(param, self._extra_of(param))
        wide.grad = grad
        self._run(group, [wide], {wide: _widen_state(self.optimizer.state[param])})
        self._round(wide, param, self._extra_of(param))

    def _step_whole(self, grads: Mapping[Tensor, Tensor], factor: Tensor | float) -> None:
        """An unknown optimizer may look across tensors or hold its own references, so the weights themselves widen."""
        params = [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        narrow = {param: param.data for param in params if param.dtype in HALF}
        extras = {param: self._extra_of(param) for param in narrow}
        try:
            for param, data in narrow.items():
                param.grad = None
                param.data = self._widen(data, extras[param])
                param.grad = grads[param].float() * factor if param in grads else None
                if param in self.optimizer.state:
                    _widen_state(self.optimizer.state[param])
            self.optimizer.step()
        finally:
            for param, data in narrow.items():
                if param.dtype not in HALF:
                    self._round(param.data, data, extras[param])
                param.grad = None
                param.data = data

    def _extra_of(self, param: Tensor) -> Any:
        mode = self.mode(param.dtype)
        if mode in ("kahan", "master") and param not in self.extra:
            is_master = mode == "master"
            self.extra[param] = (
                param.detach().float() if is_master else torch.zeros_like(param, dtype=torch.int16)
            )
        if param in self.extra:
            self.extra[param] = _like(self.extra[param], param, self.extra[param].dtype)
        return self.extra.get(param)

    def _widen(self, narrow: Tensor, extra: Tensor | None) -> Tensor:
        if extra is None:
            return narrow.float()
        if extra.dtype == torch.int16:
            return rounding.add_residual(narrow.float(), extra)
        return rounding.current_master(narrow, extra)

    def _round(self, wide: Tensor, narrow: Tensor, extra: Tensor | None) -> None:
        mode = self.mode(narrow.dtype)
        if mode == "kahan" and extra is not None:
            rounding.split(wide, narrow, extra)
        elif mode == "stochastic":
            rounding.round_stochastic(wide, narrow, self._noise.getrandbits(16))
        else:
            narrow.copy_(wide)
            if extra is not None:
                extra.copy_(wide)


class _Flat:
    """Several slices as one tensor. A single slice is used where it lies."""

    def __init__(self, slices: list[Tensor]) -> None:
        self.slices = slices
        self.flat = slices[0] if len(slices) == 1 else torch.cat(slices)

    def write_back(self) -> None:
        if len(self.slices) > 1:
            torch._foreach_copy_(self.slices, self.flat.split_with_sizes([len(part) for part in self.slices]))


def _chunks(params: Iterable[Tensor], size: int) -> Iterator[list[_Piece]]:
    """Cut large weights into chunks, and gather small ones and the leftovers."""
    gathered: list[_Piece] = []
    room = size
    for param in params:
        for start in range(0, param.numel(), size):
            piece = _Piece(param, start, min(start + size, param.numel()))
            if piece.stop - start > room:
                yield gathered
                gathered, room = [], size
            gathered.append(piece)
            room -= piece.stop - start
    if gathered:
        yield gathered


def _in_memory_order(tensor: Tensor, param: Tensor) -> Tensor:
    if param.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True))


def _is_dense(param: Tensor) -> bool:
    return _in_memory_order(param, param).is_contiguous()


def _like(tensor: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` in `dtype`, with its elements in the same order in memory as the parameter's."""
    if tensor.dtype == dtype and (_in_memory_order(tensor, param).is_contiguous() or not _is_dense(param)):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor)


def _widen_state(state: dict[str, Any]) -> dict[str, Any]:
    for key, value in state.items():
        if isinstance(value, Tensor) and value.dtype in HALF:
            state[key] = value.float()
    return state


def _without_hooks(kind: type[optim.Optimizer]) -> Callable[..., Any]:
    """torch wraps each optimizer class's step to fire hooks, which would otherwise fire once a chunk."""
    return inspect.unwrap(kind.step)
