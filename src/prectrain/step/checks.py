"""Checking that a Trainer is set up as it seems: alike on all ranks, and with nothing changed behind its back."""

import gc
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.tensors import leaves
from prectrain.optim.update import Update
from prectrain.passes.settings import Settings
from prectrain.precision.plan import Plan
from prectrain.step.savepoint import reachable


def settings_to_agree(settings: Settings, trained: Mapping[str, nn.Module], device_type: str) -> dict[str, object]:
    """A difference between ranks would end in a hang, or in different weights."""
    found: dict[str, object] = {
        "precision": settings.policy.name,
        **{f"precision's {key}": value for key, value in settings.policy.to_dict().items()},
        "device": device_type,
        "strategy": "fsdp" if settings.strategy == "fsdp" else "ddp",
        **{key: getattr(settings, key) for key in ("accumulate", "clip_norm", "scheduler_interval", "rank_data")},
        "memory": settings.memory,
    }
    for prefix, module in trained.items():
        for name, tensor in (*module.named_parameters(prefix), *module.named_buffers(prefix)):
            shape = "lazy" if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            found[repr(name)] = f"{shape} {tensor.dtype}{', trained' if tensor.requires_grad else ''}"
    return found


def optimizers_to_agree(updates: Mapping[str, Update]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, update in updates.items():
        found[f"the optimizer of {name}"] = type(update.optimizer).__name__
        for number, options in enumerate(update.configured):
            plain = {key: value for key, value in options.items() if isinstance(value, int | float | str | tuple)}
            found |= {f"{key} of {name}'s group {number}": value for key, value in plain.items()}
    return found


def check_dtypes(plan: Plan, params: Mapping[str, Tensor]) -> None:
    """Refuse a model that was cast since, as by another Trainer: the plan would not be true."""
    for name, entry in plan.entries.items():
        if name in params and params[name].dtype != entry.stored:
            raise PrectrainError(
                f"{name!r} is now {params[name].dtype}, but this Trainer stores it as {entry.stored}. "
                "Another Trainer or a cast has changed the model in place. Make a new Trainer, and give "
                "each its own copy.deepcopy of the model."
            )


def check_model(model: nn.Module, known: set[Tensor]) -> None:
    if any(param.requires_grad for param in model.parameters()) and known.isdisjoint(model.parameters()):
        raise PrectrainError("trainer.model is not the model that this Trainer's optimizer holds. Make a new Trainer.")


def trainable(roots: Iterable[object], trainer: Any) -> set[Tensor]:
    """Return the parameters that `roots` and their code reach, but not those of a fixed network in eval mode."""
    found = list(reachable(roots, trainer.callbacks, through_code=True))
    fixed = (each.parameters(recurse=False) for each in found if isinstance(each, nn.Module) and not each.training)
    params: set[Tensor] = {each for each in found if isinstance(each, nn.Parameter) and each.requires_grad}
    return params.difference(*fixed)


@contextmanager
def refusing_gradients(strays: Collection[Tensor], trainer: Any) -> Iterator[None]:
    yield
    refuse_gradients(strays, trainer)


def refuse_gradients(strays: Collection[Tensor], trainer: Any) -> None:
    """Raise if one of `strays` has a gradient that no optimizer at all would apply."""
    if unused := [param for param in strays if param.grad is not None and param.grad.any()]:
        optimizers = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
        held = {param for each in optimizers for group in each.param_groups for param in group["params"]}
        if unheld := [param for param in unused if param not in held]:
            raise PrectrainError(
                f"A parameter in {_place_of(unheld[0], trainer)} gets a gradient, but no optimizer holds it, so it "
                "would never train. Make it a part of the model, as with nn.ModuleDict or nn.ModuleList. If it is "
                "not meant to train, pass its module in frozen=, or call eval() or requires_grad_(False) on it."
            )


def _place_of(param: Tensor, trainer: Any) -> str:
    owners = {"self": trainer, **dict(trainer.model.named_modules(prefix="model"))}
    for prefix, owner in owners.items():
        for name, value in vars(owner).items():
            if any(each is param for each in reachable([value], without=owners.values())):
                return f"{prefix}.{name}"
    return "the loss, a closure or a global variable"


def explain_arrays(error: Exception, batch: object) -> None:
    """Raise a clearer error if code has taken for a NumPy array what had become a tensor."""
    if "Tensor" in str(error) and any(isinstance(leaf, np.ndarray) for leaf in leaves(batch)):
        raise PrectrainError(
            f"The code at {user_line(error)} wants a NumPy array ({error}), but those of a batch arrive as tensors. "
            "Use the tensors, or override to_device to return the batch as it is."
        ) from error
