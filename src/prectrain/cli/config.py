"""A job's settings: checked and plain to run with, and as they were written for every record."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from prectrain import PrecisionPolicy
from prectrain.base.errors import PrectrainError, did_you_mean, one_of, whole_number
from prectrain.cli.arguments import LAYERS, OPTIONS, PARAM_GROUPS, decode, typed_keys
from prectrain.cli.catalog import SECTIONS

Settings = dict[str, Any]

TASK_NAMES = ("train", "evaluate", "predict", "generate", "export", "diagnose", "tune", "profile", "doctor")
KEYS = ("task", "device", "seed", "epochs", "max_steps", "val_every", "resume", "checkpoint", *SECTIONS, *OPTIONS)
_POLICY_KEYS = tuple(PrecisionPolicy().to_dict())
_NESTED_KEYS = (
    *(f"precision.{key}" for key in _POLICY_KEYS),
    *(
        f"trainer.{key}"
        for key in ("accumulate", "clip_norm", "compile", "cuda_graph", "strategy", "rank_data", "metrics")
    ),
    *(f"trainer.{key}" for key in ("memory", "param_groups", "inputs", "targets")),
    *("optimizer.lr", "optimizer.weight_decay", "data.batch_size", "data.root", "data.path"),
    *("tune.goal", "tune.budget", "sweep.metric", "sweep.mode", "generate.prompt", "export.format"),
)
_FREE_TO_CHANGE = re.compile(
    rf"(task|device|epochs|max_steps|val_every|resume|(callbacks|{'|'.join(OPTIONS)})(\..*)?"
    r"|trainer\.(compile|cuda_graph|strategy|memory)|precision\.audit)$"
)
# Digests in existing run folders cover these keys of the policy. Any other counts only once it is changed.
_FIRST_POLICY_KEYS = ("name", "layers", "update", "repair", "emulate", "fp32_ops", "tf32")
_SHORTEST_SECRET = 6  # a shorter value, such as "1" or "root", is part of too many other words


def unknown_key(key: str) -> PrectrainError:
    by_ending = {path.rpartition(".")[2]: path for path in (*_NESTED_KEYS, *KEYS, "recipe", "defaults")}
    by_ending["learning_rate"] = "optimizer.lr"
    section = key.partition(".")[0]
    near = did_you_mean(key.rpartition(".")[2] if section in KEYS else key, by_ending)
    hint = re.sub(r"'(\w+)'", lambda match: repr(by_ending[match[1]]), near)
    return PrectrainError(f"Unknown key {key!r}.{hint} The keys are {', '.join(KEYS)}.")


def resolved(text: str) -> str:
    """Return `text` with the values of its `${oc.env:...}`."""
    return str(_resolve(OmegaConf.create({"resume": text}))["resume"])


def _resolve(config: DictConfig) -> Settings:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise PrectrainError(f"{error.full_key} has no value. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise PrectrainError(f"Could not resolve {error.full_key}: {str(error).splitlines()[0]}.") from None


def checked_settings(config: DictConfig, overrides: Sequence[Override], is_resumed: bool = False) -> Settings:
    """Return the settings, with every top-level key present and in its one spelling.

    `is_resumed` says that they come from a run folder, whose run has checked them, and reached its `max_steps`.
    """
    typed, variables = typed_keys(overrides), re.findall(r"\$\{\.*(\w+)", OmegaConf.to_yaml(config))
    if str(OmegaConf.select(config, "task", throw_on_resolution_failure=False)).lower() not in ("train", "none"):
        config.callbacks = None  # only training calls them, so no other task needs a tracker or its password
    settings: Settings = dict.fromkeys(KEYS) | _resolve(config)
    for key in settings:
        if key not in (*KEYS, *variables) and (key in typed or not is_resumed):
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
    if "max_steps" in typed and "epochs" not in typed and settings["max_steps"]:
        settings["epochs"] = None  # or the recipe's epochs could end the run before the steps asked for
    if is_resumed and "epochs" in typed and "max_steps" not in typed and settings["epochs"]:
        settings["max_steps"] = None
    settings["resume"] = _checkpoint(settings["resume"], settings.pop("checkpoint"))
    for key in (LAYERS, PARAM_GROUPS):
        section, _, name = key.partition(".")
        if isinstance(settings[section].get(name), dict):
            patterns = [each.split(".")[2] for each in typed if each.startswith(f"{key}.")]
            settings[section][name] = _typed_last(settings[section][name], patterns)
    if "name" not in (policy := section_options(settings, "precision", *_POLICY_KEYS)):
        raise PrectrainError("precision has no name. Choose one, as in precision=bf16-amp.")
    settings["precision"] = PrecisionPolicy(**policy).to_dict()
    return settings


def section_options(settings: Settings, section: str, *keys: str) -> Settings:
    """Return the settings under `section`, which may be any of `keys`. A last key of "..." allows any other."""
    given = settings[section] or {}
    if not isinstance(given, dict):
        hint = f"task={section} " if section in TASK_NAMES else ""
        raise PrectrainError(f"{section} holds settings, but is {given!r}. Did you mean {hint}{section}.{keys[0]}=?")
    if keys[-1] != "..." and (unknown := min(given.keys() - set(keys), default=None)):
        raise PrectrainError(
            f"Unknown key '{section}.{unknown}'.{did_you_mean(unknown, keys)} The keys are {', '.join(keys)}."
        )
    return dict(given)


def _checkpoint(resume: object, checkpoint: object) -> str | None:
    if resume and checkpoint:
        raise PrectrainError("resume and checkpoint are two names for one setting. Give only one.")
    value = resume or checkpoint
    if value is True:
        raise PrectrainError("resume takes a run folder, a checkpoint or auto. Did you mean resume=auto?")
    return "auto" if str(value).lower() == "auto" else str(value) if value else None


def _typed_last(by_pattern: Mapping[object, object], typed: Sequence[str]) -> dict[str, object]:
    """Later patterns win, so those of the command line go last, also where the recipe has the same one."""
    entries = {str(pattern): value for pattern, value in by_pattern.items()}
    for pattern in dict.fromkeys(typed):
        if pattern in entries:
            value, inherited = entries.pop(pattern), entries.pop(decode(pattern), None)
            if isinstance(value, dict) and isinstance(inherited, dict):  # a parameter group's options
                value = inherited | value
            entries[decode(pattern)] = value
    return {pattern: value for pattern, value in entries.items() if value is not None}


def as_written(settings: Settings, config: DictConfig) -> Settings:
    """Return the settings with each `${...}` unresolved, so that no record holds a value from the environment."""
    written: Any = OmegaConf.to_container(config)
    return _unresolved(settings, written | {"resume": written.get("resume") or written.get("checkpoint")})


def _unresolved(value: Any, written: object) -> Any:
    if isinstance(value, dict) and isinstance(written, dict):
        parts = {decode(str(key)): part for key, part in written.items()}
        return {key: _unresolved(part, parts.get(str(key))) for key, part in value.items()}
    return written if value is not None and "${" in str(written) else value


def environment(written: object) -> dict[str, str]:
    """Return the environment variables that settings refer to."""
    names = re.findall(r"oc\.env:[\s'\"\\]*(\w+)", str(written))
    return {name: os.environ[name] for name in names if name in os.environ}


class Secrets(logging.Filter):
    """The values that a config takes from the environment, to be kept out of messages and paths."""

    def __init__(self, config: DictConfig) -> None:
        super().__init__()
        variables = environment(OmegaConf.to_container(config))
        self._names = {value: name for name, value in variables.items() if len(value) >= _SHORTEST_SECRET}

    def hide(self, text: object) -> str:
        if not self._names:
            return str(text)
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        return re.sub(longest_first, lambda match: f"${{oc.env:{self._names[match[0]]}}}", str(text))

    def filter(self, record: logging.LogRecord) -> bool:
        if self._names:
            record.msg, record.args = self.hide(record.getMessage()), ()
        return True


def comparable(settings: Settings, config: DictConfig) -> Settings:
    """Return the settings by dotted key, for telling whether two runs are alike. It is for digests only.

    One that refers to another, or to the run's folder, stays as written: `data.seed: ${seed}` is no
    second difference between two seeds.
    """
    written = dict(flatten(OmegaConf.to_container(config)))  # type: ignore[arg-type]
    return {
        key: written[key] if re.search(r"\$\{(?!oc\.env)", str(written.get(key))) else value
        for key, value in flatten(settings)
    }


def identity(flat_settings: Settings, swept: Collection[str] = ()) -> str:
    """Return a digest of the settings that shape the weights.

    `swept` are the arguments that set this job apart from the others of its sweep. They always count.
    """
    later = PrecisionPolicy().to_dict().items()
    unchanged = [(f"precision.{key}", value) for key, value in later if key not in _FIRST_POLICY_KEYS]
    unchanged += [("model.problem", "auto"), ("model.target_scale", "auto")]  # later keys too
    shaping = {
        key: value
        for key, value in flat_settings.items()
        if not _FREE_TO_CHANGE.match(key) and (key, value) not in unchanged
    }
    arguments = (argument.lstrip("+") for argument in swept)
    apart = sorted(argument for argument in arguments if _FREE_TO_CHANGE.match(argument.partition("=")[0]))
    return hashlib.sha256(json.dumps([shaping, apart], sort_keys=True, default=str).encode()).hexdigest()


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted key, as the command line spells it."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
