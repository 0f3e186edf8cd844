"""Deciding which of a file's weights go into this model, before any is changed."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.tensors import bit_patterns, is_castable
from prectrain.base.types import StateDict
from prectrain.optim.weights import LOSS, SECTIONS, Weights

_WRAPPERS = ("module.", "_orig_mod.")  # left by DistributedDataParallel and torch.compile


def matched(state: StateDict, weights: Weights, path: object, strict: bool) -> dict[str, Any]:
    """Return `state` with the weights that fit. If the model is another, that is all that it returns."""
    model, problems = _fitting(state["model"], weights.modules[""], state.get("left_out", {}))
    if problems and (strict or not model):
        fix = "Build the model as it was when the file was saved"
        if model:
            fix += ", or load what fits with strict=False"
        raise PrectrainError(f"{path} is for another model: {_listed(problems, 3)}. {fix}. Nothing was loaded.")
    if problems:
        warn(f"only part of {path} was loaded: {_listed(problems, 50)}.")
        return {"model": model}
    if others := _other_base(state, weights):
        found = (
            f"{path} leaves out the frozen weights, and {len(others)} of them are not those that it was trained "
            f"with: {others[0]!r}, for one."
        )
        if strict:
            raise PrectrainError(f"{found} Load the same base model first, or pass strict=False. Nothing was loaded.")
        warn(found)
    state = {**state, "model": model}
    if LOSS in weights.modules and SECTIONS[LOSS] in state:
        _, problems = _fitting(state[SECTIONS[LOSS]], weights.modules[LOSS], {})
        if problems:
            warn(f"{path} was saved with another loss, whose state is not used.")
            del state[SECTIONS[LOSS]]
    if training := state.get("training_weights"):
        known = weights.entries()
        state["training_weights"] = {name: value for name, value in training.items() if name in known}
    return state


def _fitting(saved: StateDict, module: nn.Module, left_out: Mapping[str, Tensor]) -> tuple[dict[str, Any], list[str]]:
    """Return the entries of `saved` that fit, and the differences."""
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
    # torch too loads files from before BatchNorm counted its batches.
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]
    if _is_adapter(present, module):
        modules = dict(module.named_modules(remove_duplicate=False))
        missing = [key for key in missing if _is_trained(key, modules)]
    problems = [
        *(f"it lacks {key!r}" for key in missing),
        *(f"the model has no {key!r}" for key in saved if key not in own),
        *(f"{key!r} is {tuple(saved[key].shape)} there and {tuple(own[key].shape)} here" for key in misshapen),
    ]
    return {key: value for key, value in saved.items() if key in own and key not in misshapen}, problems


def _is_adapter(present: set[int], module: nn.Module) -> bool:
    """Whether a file that holds the parameters with these ids holds all that train, and none of a frozen base."""
    params = list(module.parameters())
    kinds = {param.requires_grad for param in params}
    return kinds == {True, False} and all((id(param) in present) == param.requires_grad for param in params)


def _is_trained(key: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether training changes an entry of a state_dict, so that the base model cannot supply it."""
    path, _, name = key.rpartition(".")
    module = modules.get(path, modules[""])
    if isinstance(getattr(module, name, None), nn.Parameter):
        return False  # an adapter has every trainable one
    has_statistics = module.training and getattr(module, "track_running_stats", False)
    return has_statistics or any(param.requires_grad for param in module.parameters(recurse=False))


def _listed(problems: list[str], most: int) -> str:
    more = f", and {len(problems) - most} more differences" if len(problems) > most else ""
    return "; ".join(problems[:most]) + more


# The frozen weights that `trainable_only` leaves out.


def base_checksums(weights: Weights, names: Iterable[str]) -> dict[str, tuple[str, int, int]]:
    """Return each weight's dtype, and its checksums when rounded to bf16 and to fp16. Call this on every rank.

    Whichever of those dtypes a policy stores the weight in, one of the two stays what it is in fp32.
    """
    own = {}
    for name in names:
        param = weights.params[name].detach()
        counts = weights.strategy.world.is_main or name in weights.strategy.shards  # the shards' checksums add up
        rounded = [param.bfloat16(), param.half()] if is_castable(param) else [param, param]
        own[name] = [int(bit_patterns(each).sum(dtype=torch.int32)) if counts else 0 for each in rounded]
    ranks = weights.strategy.world.gather(own) if own else []
    totals = {name: [sum(rank[name][index] for rank in ranks) % 2**32 for index in (0, 1)] for name in own}
    return {name: (str(weights.params[name].dtype), bf16, fp16) for name, (bf16, fp16) in totals.items()}


def _other_base(state: StateDict, weights: Weights) -> list[str]:
    """Return the names of the left-out weights that this model has other values for."""
    samples = {name: sample for name, sample in state.get("left_out", {}).items() if name in weights.params}
    others = [name for name in state.get("left_out", {}) if name not in samples and not name.startswith(LOSS + ".")]
    saved = {name: each for name, each in state.get("left_out_checksums", {}).items() if name in samples}
    own = base_checksums(weights, saved)
    for name, sample in samples.items():
        first = weights.sample(name).to(torch.cfloat)  # the checksums cannot tell the same values in another order
        is_same = first.shape != sample.shape or torch.allclose(first, sample.to(torch.cfloat), 0.02, 1e-6)
        # Older files have no checksums, and bf16 values have none in common with fp16 ones.
        if name in saved and {saved[name][0], own[name][0]} != {str(torch.bfloat16), str(torch.float16)}:
            is_same &= saved[name][1] == own[name][1] or saved[name][2] == own[name][2]
        if not is_same:
            others.append(name)
    return weights.strategy.world.broadcast(others) if samples else others
