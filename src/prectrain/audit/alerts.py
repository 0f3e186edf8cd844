"""Saying why a loss is not finite, or why steps are being skipped, whether or not the run goes on."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from prectrain.audit import tracing
from prectrain.audit.auditor import Auditor, Explanation
from prectrain.audit.schedule import is_milestone
from prectrain.audit.shadowing import Replay
from prectrain.base.errors import notice
from prectrain.optim.scale import FLOOR
from prectrain.parallel.world import World

NOT_AGAIN = "Its batch was finite when run again, after a repair or with other random numbers."
_FEW_SKIPS = 8  # as the loss scale comes down from its start in any run


class Alerts:
    """A replay may hold collectives of the user's own, so each method that replays is for all ranks at once."""

    def __init__(self, auditor: Auditor) -> None:
        self.auditor, self.engine = auditor, auditor.engine
        self._said: set[str] = set()
        self._bad_losses, self._was_at_floor = 0, False

    def find(self, step: int, batches: Sequence[Any], replay: Replay | None, world: World) -> Explanation | None:
        """Return the input or the operation at fault, on the first rank of `world` that has one."""
        plan = self.engine.plan
        own = next(filter(None, (tracing.input_fault(batch, plan) for batch in batches)), None)
        if fault := next(filter(None, world.gather(own)), None):
            return Explanation(fault, is_precision=True)
        return next(filter(None, world.gather(self.auditor.explain(step, replay))), None)

    def cause(self, step: int, batches: Sequence[Any], replay: Replay | None, overflowed: list[Tensor]) -> str:
        """As `find`, and failing that, name the last of the `overflowed` parameters."""
        if found := self.find(step, batches, replay, self.engine.world):
            return found.text
        spoilt = set(overflowed)
        names = [name for name, param in self.engine.weights.params.items() if param in spoilt][-1:]
        last = "".join(f"The last parameter with a non-finite gradient is {name!r}. " for name in names)
        return last + tracing.advice(self.engine.plan, [name.rpartition(".")[0] for name in names])

    def once(self, what: str, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            notice(f"{what}. {cause}")

    def bad_loss(self, step: int, batches: Sequence[Any], replay: Replay | None, skipped: bool) -> None:
        """Only a step that was `skipped` is known to every rank."""
        what = f"the training loss is not finite at step {step}" + ", which was skipped" * skipped
        if not skipped and self.engine.world.size > 1:
            self.once(what, "Its gradients are finite. Look for a batch in which every label is ignored.")
            return
        self._bad_losses += 1
        if is_milestone(self._bad_losses):
            found = self.find(step, batches, replay, self.engine.world)
            if found or replay:
                self.once(what, found.text if found else NOT_AGAIN)

    def at_floor(self, step: int, batches: Sequence[Any], replay: Replay | None, overflowed: list[Tensor]) -> None:
        """Each skipped step halves the loss scale, so a run that skips many soon has it at its floor."""
        if not self._was_at_floor:
            self._was_at_floor, skipped = True, self.auditor.schedule.skipped
            what = f"{skipped} of {step} steps were skipped, and the loss scale is at its floor of {FLOOR:g}"
            notice(f"{what}. {self.cause(step, batches, replay, overflowed)}")

    def finish(
        self, steps: int, skipped: int, batches: Sequence[Any], replay: Replay | None, overflowed: list[Tensor]
    ) -> None:
        """Speak up for a run of `steps` steps that ended before its loss scale could reach the floor."""
        if not skipped or (skipped < steps and (2 * skipped < steps or skipped <= _FEW_SKIPS or self._was_at_floor)):
            return
        what = f"{skipped} of {steps} steps were skipped while the loss scale came down."
        if skipped >= steps:
            what = f"all {steps} steps were skipped while the loss scale came down, so no weight has moved yet."
        step = self.auditor.schedule.step
        notice(what if skipped <= _FEW_SKIPS else f"{what} {self.cause(step, batches, replay, overflowed)}")
