"""How prectrain talks to its user: one error type, notices, and the place in the user's code."""

import difflib
import logging
import os
import sys
from collections.abc import Collection, Iterable
from types import FrameType

import torch

logger = logging.getLogger("prectrain")

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
_PACKAGE = _LIBRARIES[0]
_RECIPE_MODELS = _PACKAGE + "models" + os.sep


class PrectrainError(Exception):
    """Something that the user has to change. The message says what was found, where, and what to do."""


def notice(message: str) -> None:
    """Tell the user of something that was done on their behalf."""
    logger.warning("prectrain: %s", message)


def did_you_mean(word: object, choices: Iterable[str], count: int = 1) -> str:
    """Return " Did you mean 'x'?" for the nearest spellings, or nothing if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).lower(), by_lower, n=count, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(by_lower[name]) for name in near)}?" if near else ""


def one_of(key: str, value: object, choices: Collection[str]) -> str:
    """Return `value` as one of the lower-case `choices`, in whatever case it was typed."""
    word = str(value).strip().lower()
    if word not in choices:
        hint = did_you_mean(value, choices)
        raise PrectrainError(f"Unknown {key} {value!r}.{hint} Choose from {', '.join(choices)}.")
    return word


def whole_number(key: str, value: object, least: int = 1) -> int:
    """Return `value` as an int of at least `least`. YAML's `1e3` is a float, and counts."""
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or value < least:
        raise PrectrainError(f"{key} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def user_line() -> str:
    """Return "file:line" for the innermost caller outside torch and prectrain."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(_RECIPE_MODELS) or not (file.startswith(_LIBRARIES) or _is_plumbing(frame)):
            inside_cwd = file.startswith(os.getcwd() + os.sep)
            return f"{os.path.relpath(file) if inside_cwd else file}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"


def _is_plumbing(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("contextlib", "functools", "hydra", "runpy")
