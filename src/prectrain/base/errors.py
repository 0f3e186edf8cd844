"""How prectrain talks to its user: one error type, warnings, and the place in the user's code."""

import difflib
import logging
import os
import sys
import traceback
from collections.abc import Collection, Iterable
from itertools import chain
from types import FrameType

logger = logging.getLogger("prectrain")

_NOT_THE_USERS = ("prectrain", "torch", "torchao", "hydra", "contextlib", "functools", "runpy")


class PrectrainError(Exception):
    """Something that the user has to change. The message says what was found, where, and what to do."""


def warn(message: str) -> None:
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


def require(holds: bool, key: str, value: object, wanted: str) -> None:
    if not holds:
        shown = f"the class {value.__name__} itself" if isinstance(value, type) else repr(value)
        raise PrectrainError(f"{key} must be {wanted}, but is {shown}.")


def whole_number(key: str, value: object, least: int = 1) -> int:
    """Return `value` as an int of at least `least`. YAML's `1e3` is a float, and counts."""
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or value < least:
        raise PrectrainError(f"{key} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def user_line(error: BaseException | None = None) -> str:
    """Return "file:line" for the innermost caller outside torch and prectrain, now or when `error` was raised."""
    raised = list(traceback.walk_tb(error.__traceback__)) if error else []
    for frame, line in chain(reversed(raised), traceback.walk_stack(sys._getframe(1))):
        if is_user_frame(frame):
            file = frame.f_code.co_filename
            return f"{os.path.relpath(file) if file.startswith(os.getcwd() + os.sep) else file}:{line}"
    return "the recipe"


def is_user_frame(frame: FrameType) -> bool:
    """The recipes' models count as the user's: they are what a user would copy and edit."""
    module = frame.f_globals.get("__name__") or ""
    if module == "__main__":
        module = frame.f_globals.get("__package__") or module
    return module.startswith("prectrain.models") or module.partition(".")[0] not in _NOT_THE_USERS
