"""Saying what was repaired, once, and where."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple, NoReturn

import torch
from torch import nn

from prectrain.base.errors import PrectrainError, is_user_frame, notice, user_line

_CALLS_THE_STEP = ("prectrain.trainer", "prectrain.passes.runner", "prectrain.graphs.graphed")


@dataclass(frozen=True)
class Repair:
    """A change made to one call: the operation, its place, what was done, and the edit that avoids it."""

    op: str
    where: str
    what: str
    fix: str

    def __str__(self) -> str:
        return f"{self.op} at {self.where}: {self.what}. To make this unnecessary, {self.fix}."


class Draft(NamedTuple):
    """A repair that is reported only if it turns out to matter."""

    key: tuple[object, ...]
    repair: Repair


class Reporter:
    def __init__(self, strict: bool, roots: Mapping[str, nn.Module]) -> None:
        self.strict = strict
        self.roots = roots
        self.repairs: list[Repair] = []
        self.careful = True  # whether values are checked even where that makes the host wait
        self.audited = False  # the host waits for the audit anyway, so reports may read values
        self._said: set[tuple[object, ...]] = set()

    def repaired(self, op: str, what: str, fix: str) -> None:
        if torch.compiler.is_compiling():  # the first step runs eagerly, and has reported
            return
        if (draft := self.draft(op, what, fix)) is not None:
            self.publish(draft)

    def draft(self, op: str, what: str, fix: str) -> Draft | None:
        """Describe a repair at the current call, or return None if it has been reported."""
        key = (op, what, _line_within_step())
        return None if key in self._said else Draft(key, Repair(op, self.where(), what, fix))

    def publish(self, draft: Draft) -> None:
        if draft.key in self._said:
            return
        repair = draft.repair
        if self.strict:
            raise PrectrainError(
                f"{repair.op} at {repair.where} needs a repair, which repair=strict forbids: {repair.what}. "
                f"Either {repair.fix}, or set repair=auto."
            )
        self._said.add(draft.key)
        self.repairs.append(repair)
        notice(f"repaired {repair}")

    def refuse(self, op: str, found: str, fix: str) -> NoReturn:
        raise PrectrainError(f"{op} at {self.where()} got {found}.\n{fix}")

    def where(self) -> str:
        names = {
            id(module): name
            for prefix, root in self.roots.items()
            for name, module in root.named_modules(prefix=prefix)
        }
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            if isinstance(module, nn.Module):
                layer = f"layer {names[id(module)]!r}, " if names.get(id(module)) else ""
                return f"{user_line()} ({layer}{type(module).__name__})"
            frame = frame.f_back
        return user_line()


def _line_within_step() -> tuple[str, int] | None:
    """The user's line, unless it only calls the Trainer: `fit` and `evaluate` meet the same repair."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") not in _CALLS_THE_STEP:
        if is_user_frame(frame):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
