"""Saying what was repaired, once, and where, and raising for what cannot be."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from prectrain.base import torch_internals
from prectrain.base.errors import PrectrainError, is_user_frame, user_line, warn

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
    """Under `strict`, a repair raises. A `quiet` reporter is a trial's, whose repairs the real pass reports."""

    def __init__(self, strict: bool, roots: Mapping[str, nn.Module], quiet: bool = False) -> None:
        self.strict, self.roots, self.quiet = strict, roots, quiet
        self.repairs: list[Repair] = []
        self.careful = True  # whether values are checked even where that makes the host wait
        self.failure: BaseException | None = None  # set while a call is explained after its error has left it
        self._reported: set[tuple[object, ...]] = set()

    @property
    def may_read(self) -> bool:
        """Whether the call in progress may read values, which makes the host wait."""
        return not torch.compiler.is_compiling() and self.careful and (self.strict or not self.quiet)

    def repaired(self, op: str, what: str, fix: str) -> None:
        if torch.compiler.is_compiling():  # the first step runs eagerly, and has reported
            return
        if (draft := self.draft(op, what, fix)) is not None:
            self.publish(draft)

    def draft(self, op: str, what: str, fix: str) -> Draft | None:
        """Describe a repair at the current call, or return None if it has been reported."""
        if self.quiet and not self.strict:
            return None
        key = (op, what, _line_within_step())
        return None if key in self._reported else Draft(key, Repair(op, self.where(), what, fix))

    def publish(self, draft: Draft) -> None:
        if draft.key in self._reported:
            return
        repair = draft.repair
        if self.strict:
            raise PrectrainError(
                f"{repair.op} at {repair.where} needs a repair, which repair=strict forbids: {repair.what}. "
                f"Either {repair.fix}, or set repair=auto."
            )
        self._reported.add(draft.key)
        self.repairs.append(repair)
        warn(f"repaired {repair}")

    def fail(self, op: str, found: str, fix: str) -> NoReturn:
        raise PrectrainError(f"{op} at {self.where()} got {found}.\n{fix}")

    def require(self, holds: Tensor, values: Tensor, op: str, found: str, fix: str) -> None:
        """Raise unless `holds` is true throughout, quoting the first of `values` where it is not. The host waits."""
        if torch.compiler.is_compiling():
            torch_internals.assert_async(holds.all(), f"{op} got {found}. {fix}")  # an `if` would split the graph
        elif not holds.all():
            examples = values.detach().cpu()[~holds.cpu()].flatten()[:3].tolist()
            self.fail(op, f"{found} ({', '.join(f'{value:.6g}' for value in examples)}, ...)", fix)

    def require_whole(self, tensor: Tensor, op: str, noun: str, fix: str) -> None:
        if tensor.is_floating_point():
            self.require(tensor % 1 == 0, tensor, op, f"{noun} with fractions", fix)

    def require_binary(self, tensor: Tensor, op: str, noun: str, fix: str) -> None:
        self.require((tensor == 0) | (tensor == 1), tensor, op, f"{noun} with values other than 0 and 1", fix)

    def where(self) -> str:
        """Return the user's line and layer: of the call in progress, or of the one that `failure` came from."""
        names = {
            id(module): name
            for prefix, root in self.roots.items()
            for name, module in root.named_modules(prefix=prefix)
        }
        raised = [frame for frame, _ in traceback.walk_tb(self.failure.__traceback__)] if self.failure else []
        for frame in [*reversed(raised), *(frame for frame, _ in traceback.walk_stack(sys._getframe(1)))]:
            module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            if isinstance(module, nn.Module):
                layer = f"layer {names[id(module)]!r}, " if names.get(id(module)) else ""
                return f"{user_line(self.failure)} ({layer}{type(module).__name__})"
        return user_line(self.failure)


@contextmanager
def probing() -> Iterator[None]:
    """Compute something that is no part of the step, unseen by autograd and by dispatch modes.

    The block is abandoned where there are no values to read, as in sparse tensors and inside vmap.
    """
    unseen = torch_internals.no_dispatch_modes() if torch_internals.dispatch_mode_count() else nullcontext()
    with torch.no_grad(), unseen, suppress(RuntimeError):
        yield


def _line_within_step() -> tuple[str, int] | None:
    """The user's line, unless it only calls the Trainer: `fit` and `evaluate` meet the same repair."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") not in _CALLS_THE_STEP:
        if is_user_frame(frame):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
