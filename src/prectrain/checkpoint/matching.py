"""Deciding which of a file's weights go into this model, before any is changed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, notice
from prectrain.optim.weights import LOSS, SECTIONS, Weights

_WRAPPERS = ("module.", "_orig_mod.")  # left by DistributedDataParallel and torch.compile


def matched(state: Mapping[str, Any], weights: Weights, path: object, strict: bool) -> dict[str, Any]:
    """Return `state` with the weights that fit. If the model is another, that is all that it returns."""
    model, problems = _fitting(state["model"], weights.modules[""], state.get("left_out", {}))
    if problems and (strict or not model):
        fix = "Build the model as it was when the file was saved" + ", or load what fits with strict=False" * bool(
            model
        )
        raise PrectrainError(f"{path} is for another model: {_listed(problems, 3)}. {fix}. Nothing was loaded.")
    if problems:
        notice(f"only part of {path} was loaded: {_listed(problems, 50)}.")
        return {"model": model}
    _check_left_out(state.get("left_out", {}), weights, path)
    state = {**state, "model": model}
    if LOSS in weights.modules and SECTIONS[LOSS] in state:
        _, problems = _fitting(state[SECTIONS[LOSS]], weights.modules[LOSS], {})
        if problems:
            notice(f"{path} was saved with another loss, whose state is not used.")
            del state[SECTIONS[LOSS]]
    if training := state.get("training_weights"):
        known = weights.entries()
        state["training_weights"] = {name: value for name, value in training.items() if name in known}
    return state


def _fitting(
    saved: Mapping[str, Any], module: nn.Module, left_out: Mapping[str, Tensor]
) -> tuple[dict[str, Any], list[str]]:
    """Return the entries of `saved` that fit, and the differences. What is frozen may be missing."""
    own = module.state_dict(keep_vars=True)
    for wrapper in _WRAPPERS:
        if saved and all(key.startswith(wrapper) for key in saved) and not set(saved) & set(own):
            saved = {key.removeprefix(wrapper): value for key, value in saved.items()}
    misshapen = [
        key
        for key, value in own.items()
        if isinstance(saved.get(key), Tensor) and not nn.parameter.is_lazy(value) and saved[key].shape != value.shape
    ]
    present = {id(own[key]) for key in saved if key in own}  # safetensors keeps one name of a tied weight
    missing = [key for key in own if id(own[key]) not in present and key not in left_out]
    if saved and not any(getattr(own[key], "requires_grad", False) for key in missing):
        # An adapter's file. With no trainable weight at all, a model would be content with any scrap.
        missing = [] if any(param.requires_grad for param in module.parameters()) else missing
    problems = [
        *(f"it lacks {key!r}" for key in missing),
        *(f"the model has no {key!r}" for key in saved if key not in own),
        *(f"{key!r} is {tuple(saved[key].shape)} there and {tuple(own[key].shape)} here" for key in misshapen),
    ]
    return {key: value for key, value in saved.items() if key in own and key not in misshapen}, problems


def _listed(problems: list[str], most: int) -> str:
    return "; ".join(problems[:most]) + f", and {len(problems) - most} more differences" * (len(problems) > most)


def _check_left_out(samples: Mapping[str, Tensor], weights: Weights, path: object) -> None:
    """An adapter is worth little on another base than the one that it was trained on."""
    others = [
        name
        for name, sample in samples.items()
        if name in weights.params
        and weights.strategy.world.is_main
        and (own := weights.sample(name)).shape == sample.shape
        and not torch.allclose(own.to(torch.cfloat), sample.to(torch.cfloat), rtol=0.02, atol=1e-6)
    ]
    if others:
        notice(
            f"{path} leaves out the frozen weights, and {len(others)} of them are not those that it was trained "
            f"with: {others[0]!r}, for one. Load the same base model first."
        )
