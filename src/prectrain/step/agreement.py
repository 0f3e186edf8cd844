"""What all ranks' Trainers must have alike. A difference would otherwise end in a hang, or in different weights."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from prectrain.optim.update import Update
from prectrain.passes.settings import Settings


def setup(settings: Settings, trained: Mapping[str, nn.Module], device_type: str) -> dict[str, Any]:
    found = {
        "precision": settings.policy.name,
        **{f"precision's {key}": value for key, value in settings.policy.to_dict().items()},
        "device": device_type,
        "strategy": "fsdp" if settings.strategy == "fsdp" else "ddp",
        **{key: getattr(settings, key) for key in ("accumulate", "clip_norm", "scheduler_interval", "rank_data")},
    }
    for prefix, module in trained.items():
        for name, tensor in (*module.named_parameters(prefix), *module.named_buffers(prefix)):
            shape = "lazy" if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            found[repr(name)] = f"{shape} {tensor.dtype}{', trained' * tensor.requires_grad}"
    return found


def optimizers(updates: Mapping[str, Update]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, update in updates.items():
        found[f"the optimizer of {name}"] = type(update.optimizer).__name__
        for number, options in enumerate(update.configured):
            plain = {key: value for key, value in options.items() if isinstance(value, int | float | str | tuple)}
            found |= {f"{key} of {name}'s group {number}": value for key, value in plain.items()}
    return found
