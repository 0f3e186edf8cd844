"""Saying what holds a device's memory when no saving is enough, and what would need less."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from prectrain.base.errors import PrectrainError
from prectrain.base.memory import format_bytes, is_out_of_memory
from prectrain.memory.measure import coming_bytes, held_bytes, tensor_bytes
from prectrain.optim.weights import Weights
from prectrain.passes.settings import Settings
from prectrain.precision.plan import Plan


class OutOfMemory(PrectrainError, torch.OutOfMemoryError):
    """Code that halves its batch size on torch's error goes on working."""


@contextmanager
def as_out_of_memory() -> Iterator[None]:
    """Give every device's error the one type, which other ranks then raise too."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemory) or not is_out_of_memory(error):
            raise
        raise OutOfMemory(first_line(error)) from error


@contextmanager
def placing(plan: Plan) -> Iterator[None]:
    """Explain it if the weights alone do not fit."""
    try:
        with as_out_of_memory():
            yield
    except OutOfMemory as error:
        size = format_bytes(sum(entry.size * entry.stored.itemsize for entry in plan.entries.values()))
        found = f"{error}\n{plan.device} ran out of memory. {plan.policy.name} needs {size} of weights there"
        raise _error(found, _smaller_policies(plan, training=False)) from error


def explained(
    cause: str, when: str, fixes: Sequence[str], plan: Plan, settings: Settings, weights: Weights, training: bool
) -> OutOfMemory:
    """Return the error for a step that ran out of memory `when`. `fixes` are those that trials have found."""
    sizes = held_bytes(plan, weights)
    if training:
        sizes["gradients"] = tensor_bytes(param for param in weights.params.values() if param.requires_grad)
        sizes["optimizer state"] += coming_bytes(weights)
    advice = [*fixes]
    if settings.memory == "off":
        advice.append('memory="auto", which takes the step again with the savings that make it fit')
    if not training:
        advice.append("smaller batches to evaluate or predict")
    elif settings.memory == "off":
        advice.append(f"half the batch size with accumulate={2 * settings.accumulate}")
    advice += _smaller_policies(plan, training)
    if (
        training
        and plan.policy.state != "8bit"
        and any(isinstance(each, torch.optim.Adam) for each in weights.optimizers)
    ):
        advice.append("precision.state=8bit, which keeps each of Adam's moments in a byte")
    if training and settings.cuda_graph and plan.device.type == "cuda":
        advice.append("cuda_graph=False, since a graph keeps memory of its own")
    if training and weights.strategy.world.size > 1 and not weights.strategy.shards:
        advice.append("strategy=fsdp, which shards the weights and the optimizer's state")
    held = f"{plan.policy.name} holds {_listed(sizes)} there, and activations come on top"
    return _error(f"{cause}\n{plan.device} ran out of memory {when}.\n{held}", advice)


def drop_activations(error: BaseException | None) -> None:
    """Free the variables of the frames that `error` has left. A cycle would keep them until a collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def rounded_up(size: int) -> str:
    """Return a size as `memory=` takes it, with a little to spare."""
    return format_bytes(size * 1.02).replace(" ", "")


def _smaller_policies(plan: Plan, training: bool) -> list[str]:
    policy, fixes = plan.policy, []
    if policy.name == "fp16-pure" and training:
        fixes.append("precision=bf16-pure, which needs no fp32 master weights")
    elif not policy.name.endswith("pure"):
        halved = "the weights, gradients and optimizer state" if training else "the weights"
        fixes.append(f"precision=bf16-pure, which halves {halved}")
    elif training and policy.update in ("auto", "kahan", "master"):
        fixes.append("precision.update=stochastic, which keeps nothing beside the weights")
    return fixes


def _error(found: str, fixes: Sequence[str]) -> OutOfMemory:
    listed = "".join(f"\n  {fix}" for fix in fixes or ["a smaller model, or another device"])
    return OutOfMemory(f"{found}.\nThese would help:{listed}")


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{format_bytes(size)} of {what}" for what, size in sizes.items() if size)
