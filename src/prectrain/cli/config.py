"""Turns a composed config into checked, plain values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from prectrain import PrecisionPolicy
from prectrain.base.errors import PrectrainError, did_you_mean, one_of, whole_number
from prectrain.cli.arguments import LAYERS, PARAM_GROUPS, decode, typed_keys
from prectrain.cli.catalog import SECTIONS

TASK_NAMES = ("train", "evaluate", "predict", "export", "diagnose", "tune")
KEYS = (
    *("task", "device", "seed", "epochs", "max_steps", "val_every", "resume", "checkpoint", *SECTIONS),
    *("sweep", "predict", "diagnose", "tune"),  # the options of a sweep, and of those tasks
)
_POLICY_KEYS = tuple(PrecisionPolicy().to_dict())
_NESTED_KEYS = (
    *(f"precision.{key}" for key in _POLICY_KEYS),
    *(
        f"trainer.{key}"
        for key in ("accumulate", "clip_norm", "compile", "cuda_graph", "strategy", "rank_data", "metrics")
    ),
    *(f"trainer.{key}" for key in ("param_groups", "inputs", "targets")),
    *("optimizer.lr", "optimizer.weight_decay", "data.batch_size", "data.root", "data.path"),
    *("tune.goal", "tune.budget", "sweep.metric", "sweep.mode"),
)


def unknown_key(key: str) -> PrectrainError:
    by_ending = {path.rpartition(".")[2]: path for path in (*_NESTED_KEYS, *KEYS, "recipe", "defaults")}
    by_ending["learning_rate"] = "optimizer.lr"
    section = key.partition(".")[0]
    near = did_you_mean(key.rpartition(".")[2] if section in KEYS else key, by_ending)
    hint = re.sub(r"'(\w+)'", lambda match: repr(by_ending[match[1]]), near)
    return PrectrainError(f"Unknown key {key!r}.{hint} The keys are {', '.join(KEYS)}.")


def resolve(config: DictConfig) -> dict[str, Any]:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise PrectrainError(f"{error.full_key} has no value. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise PrectrainError(f"Could not resolve {error.full_key}: {str(error).splitlines()[0]}.") from None


def check(config: DictConfig, overrides: Sequence[Override]) -> dict[str, Any]:
    """Return the settings, with every top-level key present and in its one spelling."""
    settings: dict[str, Any] = dict.fromkeys(KEYS) | resolve(config)
    variables = re.findall(r"\$\{\.*(\w+)", OmegaConf.to_yaml(config))
    for key in settings:
        if key not in (*KEYS, *variables):
            raise unknown_key(str(key))
    for key in SECTIONS:
        section = settings[key] = {} if settings[key] is None else settings[key]
        if not isinstance(section, dict):
            raise PrectrainError(f"{key} must name an option or hold settings, but is {section!r}.")
    settings["task"] = one_of("task", settings["task"], TASK_NAMES)
    settings["seed"] = whole_number("seed", settings["seed"], least=0)
    if settings["seed"] >= 2**32:
        raise PrectrainError(f"seed must be below 2**32, but is {settings['seed']}.")
    for key in ("epochs", "max_steps", "val_every"):
        settings[key] = None if settings[key] is None else whole_number(key, settings[key])
    typed = typed_keys(overrides)
    if "max_steps" in typed and "epochs" not in typed and settings["max_steps"]:
        settings["epochs"] = None  # or the recipe's epochs could end the run before the steps asked for
    settings["resume"] = _checkpoint(settings["resume"], settings.pop("checkpoint"))
    for key in (LAYERS, PARAM_GROUPS):
        section, _, name = key.partition(".")
        if isinstance(settings[section].get(name), dict):
            patterns = [each.split(".")[2] for each in typed if each.startswith(f"{key}.")]
            settings[section][name] = _typed_last(settings[section][name], patterns)
    settings["precision"] = _policy(settings["precision"]).to_dict()
    return settings


def _checkpoint(resume: object, checkpoint: object) -> str | None:
    if resume and checkpoint:
        raise PrectrainError("resume and checkpoint are two names for one setting. Give only one.")
    value = resume or checkpoint
    if value is True:
        raise PrectrainError("resume takes a checkpoint's path, or auto. Did you mean resume=auto?")
    return "auto" if str(value).lower() == "auto" else str(value) if value else None


def _typed_last(by_pattern: dict[Any, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Later patterns win, so those of the command line go last, also where the recipe has the same one."""
    entries = {str(pattern): value for pattern, value in by_pattern.items()}
    for pattern in dict.fromkeys(typed):
        if pattern in entries:
            value, inherited = entries.pop(pattern), entries.pop(decode(pattern), None)
            are_options = isinstance(value, dict) and isinstance(inherited, dict)
            entries[decode(pattern)] = inherited | value if are_options else value
    return {pattern: value for pattern, value in entries.items() if value is not None}


def _policy(values: dict[str, Any]) -> PrecisionPolicy:
    for key in values:
        if key not in _POLICY_KEYS:
            hint = did_you_mean(key, _POLICY_KEYS)
            raise PrectrainError(f"Unknown key 'precision.{key}'.{hint} The keys are {', '.join(_POLICY_KEYS)}.")
    if "name" not in values:
        raise PrectrainError("precision has no name. Choose one, as in precision=bf16-amp.")
    return PrecisionPolicy(**values)


def comparable(settings: Mapping[str, Any], config: DictConfig) -> dict[str, Any]:
    """Return the settings by dotted key, for telling whether two runs are alike.

    One that refers to another, or to the run's folder, stays as written: `data.seed: ${seed}` is no
    second difference between two seeds.
    """
    written = dict(_flatten(OmegaConf.to_container(config)))  # type: ignore[arg-type]
    return {
        key: written[key] if re.search(r"\$\{(?!oc\.env)", str(written.get(key))) else value
        for key, value in _flatten(settings)
    }


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted key, as the command line spells it."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
