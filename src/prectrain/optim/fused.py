"""Stepping Adam, AdamW and SGD with one Triton kernel for all weights of a dtype in a parameter group."""

import copy
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from prectrain.base.device import move
from prectrain.base.errors import notice
from prectrain.optim.chunked import ChunkedUpdate
from prectrain.optim.flat import is_dense, laid_out_like
from prectrain.optim.rates import MOMENTS, rule_of, starts_from_zero
from prectrain.optim.update import Step
from prectrain.precision.policy import HALF, dtype_name

_DTYPES = (*HALF, torch.float32)
_OPTIMIZERS: dict[str, Any] = {
    "sgd": partial(optim.SGD, weight_decay=0.1),
    "momentum": partial(optim.SGD, momentum=0.9),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "adam": partial(optim.AdamW, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, amsgrad=True),
}


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    rule: str
    mode: str
    weight: torch.dtype
    grad: torch.dtype
    state: torch.dtype

    def constants(self) -> tuple[str, ...]:
        return self.rule, self.mode, *map(dtype_name, self[2:])


_verdicts: dict[tuple[torch.device, Variant], bool] = {}  # of the comparison with the chunked path


def has_triton(device: torch.device) -> bool:
    """Triton's interpreter runs kernels on a CPU, slowly, which is how they are tested without a GPU."""
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return (device.type == "cuda" or interpreted) and _is_installed()


@cache
def _is_installed() -> bool:
    return find_spec("triton") is not None


class FusedUpdate(ChunkedUpdate):
    """Leaves to the chunked path what the kernel does not take."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._tables: dict[tuple[int, Variant], _Table] = {}  # by group

    def describe(self) -> str | None:
        described, path = super().describe(), self._path()
        return described or (f"{type(self.optimizer).__name__} steps {path}" if "Triton" in path else None)

    def rebind(self, new: Mapping[Tensor, Tensor]) -> None:
        self._tables.clear()
        super().rebind(new)

    def _path(self) -> str:
        trained = [(p, group) for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        kinds = {(id(group), p.dtype): (p.dtype, group) for p, group in trained if self._replaces_step(p.dtype, group)}
        fused = [self._variant(group, dtype, dtype) is not None for dtype, group in kinds.values()]
        if not any(fused):
            return super()._path()
        return "in a fused Triton kernel" + ("" if all(fused) else ", and partly in chunks")

    def _steps_by_itself(self, grads: Mapping[Tensor, Tensor]) -> bool:
        return not self.plan.halves

    def _replaces_step(self, dtype: torch.dtype, group: Mapping[str, Any]) -> bool:
        """An fp32 run keeps torch's own arithmetic, and torch's fused kernel is left to do what it can."""
        return dtype in HALF or (bool(self.plan.halves) and not self._skips_by_itself(group))

    def _variant(self, group: Mapping[str, Any], weight: torch.dtype, grad: torch.dtype) -> Variant | None:
        rule = rule_of(self.optimizer, group)
        if rule is None or weight not in _DTYPES or grad not in _DTYPES or not self._replaces_step(weight, group):
            return None
        mode = self.weights.mode(weight) if weight in HALF else "nearest"
        variant = Variant(rule, mode, weight, grad, self._state_dtype(weight))
        if (self.plan.device, variant) not in _verdicts:
            self._verify(variant)
        return variant if _verdicts[self.plan.device, variant] else None

    def _step_group(self, index: int, params: list[Tensor], step: Step) -> None:
        group, state = self.optimizer.param_groups[index], self.optimizer.state
        alike, rest, any_start = defaultdict(list), [], starts_from_zero(group)
        for param in params:
            grad = step.grads[param]
            ordinary = type(param) is nn.Parameter and type(grad) is Tensor and not grad.is_sparse
            if ordinary and is_dense(param) and (any_start or state[param].get("momentum_buffer") is not None):
                alike[param.dtype, grad.dtype].append(param)
            else:
                rest.append(param)
        for dtypes, members in alike.items():
            if variant := self._variant(group, *dtypes):
                self._launch(index, variant, members, step)
            else:
                rest += members
        if rest:
            super()._step_group(index, rest, step)

    def _launch(self, index: int, variant: Variant, params: list[Tensor], step: Step) -> None:
        from prectrain.optim import kernel  # only here, as Triton is optional and slow to import

        table = self._tables.get((index, variant))
        if table is None or table.addresses != self._addresses(params):
            table = self._tables[index, variant] = self._table(variant, params, kernel.BLOCK)
        grads = [laid_out_like(step.grads[param], param, variant.grad) for param in params]
        finite = self._scalar(True, torch.bool) if step.finite is None else step.finite
        table.steps.add_(finite)
        if not len(table.owners):
            return
        factor = step.factor if variant.weight in HALF else 1.0
        with torch.cuda.device(self.plan.device if params[0].is_cuda else -1):  # Triton launches on the current one
            kernel.update[(len(table.owners),)](
                table.rows,
                table.addresses_of(grads),
                table.owners,
                table.steps,
                step.rates()[index],
                factor.float() if isinstance(factor, Tensor) else self._scalar(factor, torch.float32),
                finite,
                step.number if isinstance(step.number, Tensor) else self._scalar(step.number, torch.int32),
                (self.seed + index * 7919) % 2**31,
                *variant.constants(),
                kernel.BLOCK,
                num_warps=kernel.WARPS,
            )
        torch.autograd.graph.increment_version(params)

    def _scalar(self, value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.plan.device)

    def _addresses(self, params: list[Tensor]) -> list[int]:
        """Loading a checkpoint, or the user, may have put other tensors in the place of those in a table."""
        state, extra = self.optimizer.state, self.weights.extra
        held = (each for param in params for each in (param, extra.get(param), *state[param].values()))
        return [each.data_ptr() for each in held if isinstance(each, Tensor)]

    def _table(self, variant: Variant, params: list[Tensor], block: int) -> "_Table":
        state, keys = self.optimizer.state, MOMENTS[variant.rule]
        self._start_state(variant.rule, params)
        steps = torch.zeros(len(params), dtype=torch.float32, device=self.plan.device)
        if len(keys) > 1:  # as views of one tensor, so that one kernel counts for all
            torch.stack([state[param]["step"].float() for param in params], out=steps)
            for param, count in zip(params, steps.unbind(), strict=True):
                state[param]["step"] = count
        extras = [self.weights.extra_of(param) if param.dtype in HALF else None for param in params]
        rows = [
            [param.detach(), extra, *(state[param][key] for key in keys), *[None] * (3 - len(keys))]
            for param, extra in zip(params, extras, strict=True)
        ]
        return _Table(rows, steps, self._addresses(params), block)

    def _verify(self, variant: Variant) -> None:
        """A kernel is compiled for the card at hand, by whichever Triton is installed, so it is tried first."""
        device = self.plan.device
        _verdicts[device, variant] = True  # for the trial itself
        try:
            fused = self._trial(FusedUpdate, device, variant)
            chunked = self._trial(ChunkedUpdate, torch.device("cpu"), variant)
            error = float((fused - chunked).norm() / chunked.norm())
            problem = None if error < 0.02 else f"differs from the chunked update by {error:.0%}"
        except Exception as failure:  # compilers, drivers and a missing C compiler have no error in common
            problem = f"failed ({type(failure).__name__}: {str(failure).strip()[-200:]})"
        except BaseException:
            del _verdicts[device, variant]
            raise
        if problem:
            if not any(place == device and not good for (place, _), good in _verdicts.items()):
                notice(f"the fused update {problem} on {device}, so the slower chunked update runs instead.")
            _verdicts[device, variant] = False

    def _trial(self, kind: type[ChunkedUpdate], device: torch.device, variant: Variant) -> Tensor:
        """Return how far three steps move a weight of two blocks and a bit, and a tiny one."""
        draw = partial(torch.randn, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))
        starts = [draw(size).to(variant.weight) for size in (4100, 3)]
        params = [nn.Parameter(start.to(device, copy=True)) for start in starts]
        weights = copy.copy(self.weights)
        weights.extra = {}
        # Where the mode keeps small updates, they are small enough to be lost without it.
        optimizer = _OPTIMIZERS[variant.rule](params, lr=1e-3 if variant.mode in ("kahan", "master") else 1.0)
        update = kind(optimizer, weights, 0, replace(self.plan, device=device, loss_scaling=False))
        for _ in range(3):
            grads: dict[Tensor, Tensor] = {param: draw(param.shape).to(device, variant.grad) for param in params}
            for param, grad in grads.items():
                param.grad = None if param.dtype in HALF else grad
            update.step(grads, 0.5)
        if kind is FusedUpdate:
            update.step(grads, 0.5, torch.zeros((), dtype=torch.bool, device=device))
        return torch.cat([weights.precise(param).float().cpu() for param in params]) - torch.cat(starts)


class _Table:
    """The kernel's arguments that stay the same from step to step. See `kernel.update`."""

    def __init__(self, tensors: Sequence[Sequence[Any]], steps: Tensor, addresses: list[int], block: int) -> None:
        self.steps, self.addresses = steps, addresses
        self._tensors = tensors  # held, so that no other tensor can come to lie at these addresses
        sizes = torch.tensor([row[0].numel() for row in tensors], device="cpu")
        blocks = (sizes + block - 1) // block
        pointers = torch.tensor(
            [[0 if each is None else each.data_ptr() for each in row] for row in tensors], device="cpu"
        )
        self.rows = move(torch.column_stack([pointers, sizes, blocks.cumsum(0) - blocks]), steps.device)
        self.owners = move(torch.repeat_interleave(blocks).int(), steps.device)
        self._grads: tuple[list[int], Tensor] = [], self.rows

    def addresses_of(self, grads: list[Tensor]) -> Tensor:
        addresses = [grad.data_ptr() for grad in grads]
        if addresses != self._grads[0]:
            self._grads = addresses, move(torch.tensor(addresses, device="cpu"), self.steps.device)
        return self._grads[1]
