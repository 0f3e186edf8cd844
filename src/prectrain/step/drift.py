"""Finding what was done to a model or a Trainer behind its engine's back."""

import torch
from torch import nn

from prectrain.base.errors import PrectrainError, notice
from prectrain.step.engine import Engine


def check_placed(engine: Engine, device: torch.device | str) -> None:
    """Refuse another `device`, or a model that was cast since, as by another Trainer: the plan would not be true."""
    if str(device) not in (str(engine.device), engine.device.type):
        raise PrectrainError(
            f"trainer.device was set to {device}, but this Trainer runs on {engine.device}. "
            "Save a checkpoint, and load it in a new Trainer on that device."
        )
    params = engine.weights.params
    for name, entry in engine.current_plan().entries.items():
        if name in params and params[name].dtype != entry.stored:
            raise PrectrainError(
                f"{name!r} is now {params[name].dtype}, but this Trainer stores it as {entry.stored}. "
                "Another Trainer or a cast has changed the model in place. Make a new Trainer, and give "
                "each its own copy.deepcopy of the model."
            )


def check_trainable(engine: Engine, model: nn.Module) -> None:
    """Warn or raise if `model` has been replaced, or given parameters that nothing would train."""
    known = {*engine.weights.params.values(), *engine.strategy.global_of.values()}
    known.update(param for update in engine.updates.values() for param in update.params)
    unknown = [name for name, param in model.named_parameters() if param.requires_grad and param not in known]
    fix = "Make a new Trainer after changing the model."
    if unknown and known.isdisjoint(model.parameters()):
        raise PrectrainError(f"trainer.model is not the model that this Trainer's optimizer holds. {fix}")
    if unknown:
        notice(f"{unknown[0]!r} was added after the Trainer was made, so it is not trained. {fix}")
