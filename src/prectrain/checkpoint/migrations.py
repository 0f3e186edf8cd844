"""Bringing a checkpoint of an earlier format up to this one. docs/checkpoints.md describes the format."""

from pathlib import Path
from typing import Any

from prectrain.base.types import StateDict

VERSION = 2

_SCHEDULED = ("lr", "momentum", "betas", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


def migrated(state: StateDict, path: Path) -> dict[str, Any]:
    if state["version"] == 1:
        state = {**state, "version": 2}
        _add_settings(state)
        _count_ema_updates(state)
        _set_training_weights_aside(state, path)
    return state


def _add_settings(state: StateDict) -> None:
    """Version 1 did not record the options that the user gave, so take those that no scheduler can have changed."""
    for name, saved in state["optimizers"].items():
        unknown = ("params", *(_SCHEDULED if name in state["schedulers"] else ()))
        groups = saved["state_dict"].get("param_groups", ())
        saved["configured"] = [{key: group[key] for key in group if key not in unknown} for group in groups]
    for saved in state["schedulers"].values():
        saved["settings"] = {key: repr(value) for key, value in saved["state"].items() if key == "base_lrs"}


def _count_ema_updates(state: StateDict) -> None:
    """Without their number, an average would warm up again."""
    for key, saved in state["callbacks"].items():
        if key.startswith("EMA#"):
            saved.setdefault("updates", state["global_step"] - state["skipped_steps"])


def _set_training_weights_aside(state: StateDict, path: Path) -> None:
    """BestWeights kept the weights to go on from, and best.pt held the raw ones where an average had been scored."""
    for saved in state["callbacks"].values():
        if isinstance(saved, dict) and saved.keys() >= {"monitor", "best", "weights", "latest"}:
            state["training_weights"] = saved.pop("latest") or state.get("training_weights")
    average = state["callbacks"].get("EMA#0", {}).get("weights")
    if average and path.name == "best.pt" and state["validated_at"] == state["global_step"]:
        names = average.keys() & state["model"].keys()
        state["training_weights"] = {name: state["model"][name] for name in names}
        state["model"] = state["model"] | {name: average[name] for name in names}
