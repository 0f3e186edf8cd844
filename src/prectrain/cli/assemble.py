"""From settings to a Trainer and its data."""

import inspect
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from textwrap import shorten
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from prectrain import Callback, PrecisionPolicy, Trainer
from prectrain.base.errors import PrectrainError, did_you_mean, warn
from prectrain.cli.config import Settings
from prectrain.cli.targets import build, locate, missing, parameters, require_arguments, takes
from prectrain.data.batches import Batches, Fitted, attribute
from prectrain.optim.warmup import TOTAL_KEYWORDS

Data = dict[str, Any]  # by split: batches, or for val also batches by name

_SPLITS = ("train", "val", "predict")
_OWN_KEYS = {"loss_fn": "loss"} | {
    key: key for key in ("model", "optimizer", "scheduler", "precision", "device", "callbacks")
}


def drop_leftovers(settings: Settings, typed: Collection[str]) -> None:
    """Where the command line changed a section's target, remove the recipe's keys that it cannot take."""
    for key in ("model", "data", "loss", "optimizer", "scheduler"):
        if key in typed or f"{key}._target_" in typed:
            section, path = settings[key], settings[key].get("_target_")
            target = path and locate(path, f"{key}._target_")
            kept = {"_target_", "batch_size"} if key == "data" else {"_target_"}  # for a bare Dataset
            unwanted = [name for name in section if name not in kept and not (target and takes(target, name))]
            for name in unwanted:
                if f"{key}.{name}" not in typed:
                    warn(f"{key}.{name}={section.pop(name)} is left out: {path or 'none'} does not take it.")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def make_trainer(settings: Settings, extra_callbacks: Iterable[Callback], fitted: Fitted) -> Trainer:
    """Return a Trainer whose initial weights only the seed and the model decide."""
    seed_everything(settings["seed"])
    model = build(_filled(_section(settings, "model", required=True) or {}, fitted), "model")
    if not isinstance(model, torch.nn.Module):
        raise PrectrainError(f"model._target_ must give a torch.nn.Module, but gave {type(model).__name__}.")
    node = dict(_section(settings, "trainer", required=True) or {})
    if misplaced := min(node.keys() & _OWN_KEYS, default=None):
        raise PrectrainError(f"trainer.{misplaced} is set at the top level, as {_OWN_KEYS[misplaced]}=...")
    metrics = node.pop("metrics", None) or {}
    if not isinstance(metrics, Mapping):
        raise PrectrainError(f"trainer.metrics must map names to functions, but is {metrics!r}.")
    optional = {
        "scheduler": _factory(_section(settings, "scheduler"), "scheduler"),
        "metrics": {name: _callable(each, f"trainer.metrics.{name}") for name, each in metrics.items() if each},
    }
    loss = _section(settings, "loss")
    trainer = build(
        node,
        "trainer",
        model,
        *([_callable(loss, "loss")] if loss else []),
        optimizer=_optimizer(settings),
        precision=PrecisionPolicy(**settings["precision"]),
        device=settings["device"],
        callbacks=[*_callbacks(settings["callbacks"]), *extra_callbacks],
        **{key: value for key, value in optional.items() if value},
    )
    if not isinstance(trainer, Trainer):
        raise PrectrainError(f"trainer._target_ must give a prectrain.Trainer, but gave {type(trainer).__name__}.")
    return trainer


def make_data(settings: Settings, saved: Fitted) -> Data:
    """Return the batches by split. A bare Dataset is batched by `data.batch_size`.

    A target that names `fitted` among its parameters is given what the checkpoint `saved`, so that it numbers the
    classes as training did. With `predict_only` too, it reads `val` or `predict` without the training data.
    One that names `model_options` is given the model's settings.
    """
    # Not the model's seed, or random data would repeat the numbers of the initial weights.
    seed_everything(settings["seed"] ^ 2**31)
    node = dict(_section(settings, "data", required=True) or {})
    path = node["_target_"]
    batch_size = node.get("batch_size")
    target = locate(path, "data._target_")
    is_passed = takes(target, "batch_size")
    if not is_passed:
        node.pop("batch_size", None)
    offered: dict[str, object] = {"model_options": model_options(settings)} | ({"fitted": saved} if saved else {})
    used = {"predict": "predict", "evaluate": "val"}.get(settings["task"])
    if saved and used and node.get(used) and "predict_only" in parameters(target):
        offered |= {"predict_only": True} | {key: None for key in ("val", "predict") if key != used and key in node}
    splits = build(node, "data", **{key: value for key, value in offered.items() if key in parameters(target)})
    if not isinstance(splits, Mapping) or all(splits.get(name) is None for name in _SPLITS):
        found = f"the keys {list(splits)}" if isinstance(splits, Mapping) else f"a {type(splits).__name__}"
        raise PrectrainError(f"{path} must return {{'train': ..., 'val': ...}}, but returned {found}.")
    for name in splits.keys() - set(_SPLITS):
        warn(f"{path} returned {name!r}, which is not used.{did_you_mean(name, _SPLITS)}")
    data = {name: splits[name] for name in _SPLITS if splits.get(name) is not None}
    bare: list[Dataset[object]] = []

    def batched(split: object, shuffle: bool) -> object:
        if isinstance(split, Mapping):
            return {name: batched(each, shuffle) for name, each in split.items()}
        if not isinstance(split, Dataset) or isinstance(split, IterableDataset):
            return split
        bare.append(split)
        return Batches.of_dataset(split, 64 if batch_size is None else batch_size, shuffle)

    data = {name: batched(split, name == "train") for name, split in data.items()}
    if batch_size is not None and not is_passed and not bare:
        warn(f"data.batch_size={batch_size} is left out: {path} does not take it.")
    if settings["task"] not in ("predict", "export", "generate"):  # which use no labels
        check_classes(data, saved.get("classes"))
    return data


def model_options(settings: Settings) -> Settings:
    """Return the settings that the model's tokenizer or preprocessing follows, unless the data names another model."""
    data, model = settings["data"], settings["model"]
    name = data.get("tokenizer") or data.get("backbone")
    return data.get("model_options") or (model if name is None or name in model.values() else {})


def check_classes(data: Data, learnt: Sequence[str] | None) -> None:
    found = fitted_of(data).get("classes")
    if found and learnt and list(found) != list(learnt[: len(found)]):
        raise PrectrainError(
            f"The data's classes are {shorten(str(found), 200)}, but the checkpoint learnt "
            f"{shorten(str(learnt), 200)}. Give the data those classes, in that order. To train these weights on "
            "others, export them as safetensors, and resume from that file."
        )


def fitted_of(data: Data) -> Fitted:
    """Return what the data decided: our splits' `fitted`, or `classes` as torchvision's datasets have them."""
    for batches in (each for split in data.values() for each in named_sets(split).values()):
        if isinstance(fitted := attribute(batches, "fitted"), dict) and fitted:
            return cast(Fitted, fitted)
        if isinstance(classes := attribute(batches, "classes"), list | tuple) and classes:
            return {"classes": list(map(str, classes))}
    return {}


def split(data: Data, *names: str) -> Iterable[object]:
    """Return the first of the splits `names` that the data has. Of several named sets, the first."""
    for name in names:
        if name in data:
            return next(iter(named_sets(data[name]).values()))
    raise PrectrainError(f"data._target_ returned no {names[0]!r} batches, and this task needs them.")


def named_sets(split: Iterable[object]) -> Mapping[str, Iterable[object]]:
    """Return a split's sets by name. One that has no name is under ""."""
    return split if isinstance(split, Mapping) else {"": split}


def _filled(model: Settings, fitted: Fitted) -> Settings:
    """Fill in `num_classes: auto`, and each other `auto` that the data decided, such as `classes`."""
    known = dict(fitted) | ({"num_classes": len(fitted["classes"])} if fitted.get("classes") else {})
    filled = {key: known.get(key, value) if value == "auto" else value for key, value in model.items()}
    if unknown := [key for key in ("classes", "num_classes") if filled.get(key) == "auto"]:
        raise PrectrainError(f"model.{unknown[0]} is auto, but the data does not name its classes. Set it.")
    if "problem" in known and filled.get("problem", known["problem"]) != known["problem"]:
        raise PrectrainError(f"The labels are read for {known['problem']}. Set data.problem, and not model.problem.")
    return filled


def _section(settings: Settings, key: str, required: bool = False) -> Settings | None:
    section = settings[key]
    if section.get("_target_") is not None:
        return section
    stray = [name for name in section if name != "_target_"]
    if required or stray:
        found = f"{key}.{stray[0]} is set, but no {key} is" if stray else f"No {key} is"
        raise PrectrainError(f"{found} chosen. Add {key}=NAME, or {key}._target_=my_module.my_{key}.")
    return None


def _callable(node: str | Settings, key: str) -> Callable[..., object]:
    """Return a loss or a metric: a function that wants tensors is used as it is, and any other is called."""
    if not isinstance(node, Mapping):
        node = {"_target_": node}
    target = locate(node.get("_target_"), f"{key}._target_")
    wants_tensors = not inspect.isclass(target) and bool(missing(target, node, len(node.get("_args_", ()))))
    if wants_tensors and node.keys() <= {"_target_", "_partial_"}:
        return target
    return build({"_partial_": wants_tensors, **node}, key)


def _factory(node: Settings | None, key: str) -> Callable[..., object] | None:
    if node is None:
        return None
    factory = build({**node, "_partial_": True}, key)
    require_arguments(factory.func, key, [*factory.keywords, *TOTAL_KEYWORDS], 1 + len(factory.args))
    return factory


def _optimizer(settings: Settings) -> object:
    """Return one factory, or one for each submodule that has a section inside `optimizer`."""
    section = settings["optimizer"]
    parts = {name: node for name, node in section.items() if isinstance(node, Mapping) and "_target_" in node}
    if not parts:
        return _factory(_section(settings, "optimizer"), "optimizer")
    shared = {name: value for name, value in section.items() if name not in parts}
    return {name: _factory({**shared, **node}, f"optimizer.{name}") for name, node in parts.items()}


def _callbacks(section: Settings) -> list[Callback]:
    nodes = {name: node for name, node in section.items() if node not in (None, False)}
    for name, node in nodes.items():
        if not isinstance(node, Mapping) or "_target_" not in node:
            hint = did_you_mean(name, section.keys() - {name})
            raise PrectrainError(f"callbacks.{name} has no _target_.{hint} Name a class, or set it to null.")
    return [build(node, f"callbacks.{name}") for name, node in nodes.items()]
