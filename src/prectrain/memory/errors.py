"""Saying what holds a device's memory when it runs out, and what would need less."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from prectrain.base.errors import PrectrainError
from prectrain.base.tensors import named_tensors
from prectrain.optim.weights import Weights
from prectrain.passes.settings import Settings
from prectrain.precision.plan import Plan

_SAID_WITHOUT_THE_TYPE = ("MPS backend out of memory", "can't allocate memory")  # by MPS, and by the CPU


class OutOfMemory(PrectrainError, torch.OutOfMemoryError):
    """Code that halves its batch size on torch's error goes on working."""


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _SAID_WITHOUT_THE_TYPE)
    return (said or isinstance(error, torch.OutOfMemoryError)) and not isinstance(error, OutOfMemory)


def explained(error: BaseException, plan: Plan, settings: Settings, weights: Weights, training: bool) -> OutOfMemory:
    params = set(weights.params.values())
    frozen = [param for name, root in plan.roots.items() if name for param in root.parameters()]
    sizes = {
        "weights": _bytes([*params, *frozen]),
        "gradients": _bytes(param for param in params if param.requires_grad) * training,
        "optimizer state": _bytes(t for each in weights.optimizers for _, t in named_tensors(dict(each.state))),
        "compensation or master weights": _bytes(weights.extra.values()),
    }
    held = f"{plan.policy.name} holds {_listed(sizes)} there. Activations come on top, and grow with the batch"
    if training and not sizes["optimizer state"]:
        held += ". So does the optimizer's state from its first step: for Adam, twice the weights"
    fixes = _smaller_policies(plan, training)
    if training:
        fixes.insert(0, f"half the batch size with accumulate={2 * settings.accumulate}, for the same step")
        if settings.cuda_graph and plan.device.type == "cuda":
            fixes.append("cuda_graph=False, since a graph keeps memory of its own")
        if weights.strategy.world.size > 1 and not weights.strategy.shards:
            fixes.append("strategy=fsdp, which shares all but the activations between the ranks")
    else:
        fixes.insert(0, "smaller batches to evaluate or predict")
    return _error(error, plan, held, fixes)


@contextmanager
def placing(plan: Plan) -> Iterator[None]:
    """Explain it if the weights alone do not fit."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        sizes = {"weights": sum(entry.size * entry.stored.itemsize for entry in plan.entries.values())}
        fixes = _smaller_policies(plan, training=False) or ["a smaller model, or another device"]
        raise _error(error, plan, f"{plan.policy.name} needs {_listed(sizes)} there", fixes) from error


def _smaller_policies(plan: Plan, training: bool) -> list[str]:
    policy = plan.policy
    if policy.name == "fp16-pure" and training:
        return ["precision=bf16-pure, which needs no fp32 master weights"]
    if not policy.name.endswith("pure"):
        return [f"precision=bf16-pure, which halves the weights{', gradients and optimizer state' * training}"]
    if training and policy.update in ("auto", "kahan", "master"):
        return ["precision.update=stochastic, which keeps nothing beside the weights"]
    return []


def _error(error: BaseException, plan: Plan, held: str, fixes: list[str]) -> OutOfMemory:
    listed = "".join(f"\n  {fix}" for fix in fixes)
    return OutOfMemory(f"{error}\n{plan.device} ran out of memory. {held}.\nThese need less:{listed}")


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if not torch.nn.parameter.is_lazy(t))


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{_in_units(size)} of {what}" for what, size in sizes.items() if size)


def _in_units(size: int) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.3g} {name}"
