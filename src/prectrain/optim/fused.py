"""Stepping Adam, AdamW and SGD with one kernel launch for all the weights of a dtype in a parameter group.

A kernel is compiled for the machine at hand, so each variant is compared with the general path before it is trusted.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn, optim

from prectrain.base.errors import warn
from prectrain.optim.flat import is_dense, laid_out_like
from prectrain.optim.formats import SCALE, Noise, Storage
from prectrain.optim.general import General, Group, Step, skips_by_itself
from prectrain.optim.variants import MOMENTS, Row, Variant, hyperparameters, rule_of
from prectrain.parallel.world import World
from prectrain.precision.policy import HALF, dtype_name

_DTYPES = (*HALF, torch.float32)


def kernel_for(device: torch.device) -> ModuleType | None:
    """Return the module with the device's kernel, if it has one. Importing it can fail."""
    return _kernel(device) if _module_name(device) else None


def _kernel(device: torch.device) -> ModuleType:
    return import_module(_module_name(device))


@cache
def _module_name(device: torch.device) -> str:
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"  # how it is tested without a GPU
    if (device.type == "cuda" or interpreted) and find_spec("triton"):
        return "prectrain.optim.triton_kernel"
    return "prectrain.optim.cpu_kernel" if device.type == "cpu" else ""


class Fused:
    """Steps the weights that a kernel can, and leaves the rest.

    Attributes:
        takes_fp32: whether weights that need no decoding are stepped too.
    """

    def __init__(self, optimizer: optim.Optimizer, storage: Storage, device: torch.device, world: World) -> None:
        self.optimizer, self.storage, self.world = optimizer, storage, world
        self.device = torch.empty(0, device=device).device  # with its index, as a tensor's has
        self.takes_fp32 = False
        self.launches: dict[tuple[int, Variant], _Launch] = {}  # by the index of their group
        self._trusted: dict[Hashable, bool] = {}

    @property
    def name(self) -> str:
        return _kernel(self.device).NAME

    def variant(self, group: Group, weight: torch.dtype, grad: torch.dtype) -> Variant | None:
        """Return the variant that steps such weights, if there is one and it works on every rank."""
        rule = rule_of(self.optimizer, group)
        if rule is None or weight not in _DTYPES or grad not in _DTYPES or not _module_name(self.device):
            return None
        wanted = self.takes_fp32 and not skips_by_itself(self.optimizer, group, self.device)
        if not wanted and not self.storage.encodes(weight):
            return None
        variant = Variant(rule, self.storage.weights(weight).name, self.storage.moments(weight).name, weight, grad)
        return variant if self._trusts(_update_error, variant) else None

    def _trusts(self, error: Callable[[torch.device, Any], float], case: Hashable) -> bool:
        """The paths round differently, so ranks that took different ones would drift apart."""
        if case not in self._trusted:
            problems = self.world.gather(_remembered_problem(error, self.device, case))
            rank, problem = next(((rank, each) for rank, each in enumerate(problems) if each), (0, None))
            if problem and all(self._trusted.values()) and self.world.is_main:
                where = f"{self.device.type} (rank {rank})" if self.world.size > 1 else self.device.type
                warn(f"the update kernel {problem} on {where}, so the optimizer's own, slower step runs instead.")
            self._trusted[case] = problem is None
        return self._trusted[case]

    def step(self, index: int, params: list[Tensor], step: Step) -> list[Tensor]:
        """Step what can be of a group's `params`, and return the rest. Call it under `no_grad`."""
        group, state = self.optimizer.param_groups[index], self.optimizer.state
        alike, rest = defaultdict(list), []
        dampened = group.get("momentum") and group.get("dampening")  # but not in the first step
        for param in params:
            grad = step.grads[param]
            ordinary = type(param) is nn.Parameter and _is_ordinary(grad) and param.device == self.device
            if ordinary and is_dense(param) and not (dampened and state[param].get("momentum_buffer") is None):
                alike[param.dtype, grad.dtype].append(param)
            else:
                rest.append(param)
        for dtypes, members in alike.items():
            if variant := self.variant(group, *dtypes):
                self.launch(index, variant, members, step)
            else:
                rest += members
        return rest

    def launch(self, index: int, variant: Variant, params: list[Tensor], step: Step) -> None:
        known = self.launches.get((index, variant))
        if known is None or known.signature != _signature(params, self.optimizer, self.storage):
            known = self.launches[index, variant] = _Launch(variant, params, self.optimizer, self.storage)
        known.run(self.optimizer.param_groups[index], params, step)

    def norms(self, grads: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the gradients' norms if the kernel can. On a CPU, torch would upcast each half-precision one."""
        kernel = _kernel(self.device)
        if not hasattr(kernel, "norms") or not all(_is_ordinary(g) and g.is_cpu and is_dense(g) for g in grads):
            return None
        found: dict[int, Tensor] = {}
        for dtype in dict.fromkeys(grad.dtype for grad in grads):
            members = {index: grad for index, grad in enumerate(grads) if grad.dtype == dtype}
            if dtype not in _DTYPES or not self._trusts(_norm_error, dtype):
                return None
            found.update(zip(members, kernel.norms(list(members.values())).unbind(), strict=True))
        return [found[index] for index in range(len(grads))]


def _is_ordinary(grad: Tensor) -> bool:
    return type(grad) is Tensor and grad.layout is torch.strided


def _signature(params: list[Tensor], optimizer: optim.Optimizer, storage: Storage) -> list[object]:
    """A kernel works on addresses. A checkpoint, or the user, may have put other tensors in the place of those."""
    found: list[object] = []
    for param in params:
        found += param.shape, param.stride(), param.data_ptr()
        for each in (storage.extra.get(param), *optimizer.state[param].values()):
            found.append(each.data_ptr() if type(each) is Tensor else None)
    return found


class _Launch:
    """A kernel's table for some weights, whose state this makes or brings into its format."""

    def __init__(self, variant: Variant, params: list[Tensor], optimizer: optim.Optimizer, storage: Storage) -> None:
        states, keys, moments = [optimizer.state[p] for p in params], MOMENTS[variant.rule], storage.moments
        # The step counts are views of one tensor on the host, so that one operation counts for all.
        counts = torch.tensor([float(state.get("step", 0)) for state in states], dtype=torch.float32, device="cpu")
        self._counts, self._held, rows = counts.numpy(), [], []
        for param, state, count in zip(params, states, counts.unbind(), strict=True):
            if len(keys) > 1:
                state["step"] = count
            moments(param.dtype).convert(state, param)
            if missing := [key for key in keys if state.get(key) is None]:
                zeros = moments(param.dtype).zeros(param, missing)
                state.update({key: each for key, each in zeros.items() if state.get(key) is None})
            tensors = [param.detach(), storage.extra_of(param), *(state[key] for key in keys)]
            row = Row(param.numel(), *(0 if each is None else each.data_ptr() for each in tensors))
            rows.append(row._replace(scale=state[SCALE].data_ptr()) if SCALE in state else row)
            self._held += [*tensors, state.get(SCALE)]  # so that no other tensor can come to lie at these addresses
        self.signature = _signature(params, optimizer, storage)
        self._grad_dtype, self._kernel = variant.grad, _kernel(params[0].device)
        self._table = self._kernel.Table(variant, rows, params[0].device)

    def run(self, group: Group, params: list[Tensor], step: Step) -> None:
        grads = [laid_out_like(step.grads[param], param, self._grad_dtype) for param in params]
        factor = step.factor_for(params[0])
        on_host, on_device = (1.0, factor) if isinstance(factor, Tensor) else (factor, None)
        self._counts += 1
        rows = hyperparameters(group, on_host, self._counts)
        self._kernel.launch(self._table, [grad.data_ptr() for grad in grads], rows, on_device, step.finite, step.noise)
        torch.autograd.graph.increment_version(params)


# Comparing a kernel with the general path, on tensors of their own.

_TOLERANCE = 0.02
_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": partial(optim.SGD, weight_decay=0.1),
    "momentum": partial(optim.SGD, momentum=0.9),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "adam": partial(optim.AdamW, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, betas=(0.9, 0.5), amsgrad=True),
}
_USUAL = (
    Variant("adam", "kahan", "bf16", torch.bfloat16, torch.bfloat16),
    Variant("adam", "stochastic", "8bit", torch.bfloat16, torch.float32),
    Variant("adam", "master", "fp32", torch.float16, torch.float16),
    Variant("adam", "nearest", "fp32", torch.float32, torch.float32),
    Variant("momentum", "kahan", "bf16", torch.bfloat16, torch.bfloat16),
)


def check_kernel(device: torch.device) -> dict[str, str | None]:
    """Compare the usual variants of the device's kernel with the general path. Return what is wrong with each."""
    return {
        f"{each.rule}, {dtype_name(each.weight)} weights ({each.weights}), {each.moments} state": _problem(
            _update_error, device, each
        )
        for each in _USUAL
    }


def _problem(error: Callable[[torch.device, Any], float], device: torch.device, case: Hashable) -> str | None:
    try:
        with torch.no_grad():
            found = error(device, case)
    except Exception as failure:  # compilers, drivers and a missing C compiler have no error in common
        return f"failed ({type(failure).__name__}: {str(failure).strip()[-200:]})"
    return None if found < _TOLERANCE else f"differs from torch's result by {found:.0%}"


_remembered_problem = cache(_problem)


def _draws() -> Callable[..., Tensor]:
    return partial(torch.randn, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))


def _norm_error(device: torch.device, dtype: torch.dtype) -> float:
    tensors = [_draws()(size).to(dtype) for size in (4100, 3)]
    expected = torch.stack([tensor.float().norm() for tensor in tensors])
    return float((_kernel(device).norms(tensors) / expected - 1).abs().max())


def _update_error(device: torch.device, variant: Variant) -> float:
    fused, general = _moved(variant, device, with_kernel=True), _moved(variant, torch.device("cpu"), with_kernel=False)
    return float((fused - general).norm() / general.norm())


def _moved(variant: Variant, device: torch.device, with_kernel: bool) -> Tensor:
    """Return how far three steps move a weight of two tiles and a bit, and a tiny one."""
    draw, storage = _draws(), Storage(variant.weights, variant.moments)
    starts = [draw(size).to(variant.weight) for size in (4100, 3)]
    params: list[Tensor] = [nn.Parameter(start.to(device, copy=True)) for start in starts]
    # Where the format keeps small updates, they are small enough to be lost without it.
    optimizer = _OPTIMIZERS[variant.rule](params, lr=1e-3 if storage.weights(variant.weight).extra_dtype else 1.0)
    (group,), fused = optimizer.param_groups, Fused(optimizer, storage, device, World())
    for number in range(3):
        grads = {param: draw(param.shape).to(device, variant.grad) for param in params}
        step = Step(grads, 0.5, None, Noise.of(0, number))
        if with_kernel:
            fused.launch(0, variant, params, step)
            continue
        for param, grad in grads.items():
            param.grad = None if param.dtype in HALF else grad
        General(optimizer, storage).step(group, params, step)
    if with_kernel:
        fused.launch(0, variant, params, step._replace(finite=torch.zeros((), dtype=torch.bool, device=device)))
    return torch.cat([storage.read(param).float().cpu() for param in params]) - torch.cat(starts)
