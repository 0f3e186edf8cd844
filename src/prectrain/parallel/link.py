"""The connections between the ranks, over which they find out that one has failed or gone its own way.

Whatever the hosts exchange begins with a header of one size, which says where in the code its sender is. So any
two exchanges match, and ranks that are at different places raise, where they would have waited for each other.
"""

from __future__ import annotations  # a build of torch may lack torch.distributed's classes

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple
from zlib import crc32

import torch
import torch.distributed as dist

from prectrain.base.errors import PrectrainError, user_line
from prectrain.base.torch_internals import collectives_begun, timeout_of

ROOM = 14  # for numbers in a header
_FAILED = -1.0  # in place of a place's code
_GRACE, _PATIENCE = 5.0, 30.0  # seconds that a failed rank waits before it aborts their collectives, and after
_SAME_CALLS = "Every rank must make the same calls of fit, evaluate, step, save and load, in the same order."


class Place(NamedTuple):
    """A point at which the ranks wait for each other, and what to tell the user if one is there and another is not."""

    name: str
    advice: str = _SAME_CALLS


class _Report(NamedTuple):
    """What the ranks tell each other once something is wrong."""

    place: Place | None  # None for a rank that has failed
    text: str
    kind: type[Exception]
    collectives: int  # begun on the device group
    aborted: bool


class Link:
    """This rank's process groups.

    Attributes:
        host: the gloo group for small values, which should not wait for a GPU's queue.
        device: the group for weights and gradients. Under gloo it is replaced after a failure.
        broken: whether the ranks have lost each other for good.
    """

    def __init__(self) -> None:
        self._on_gloo = dist.get_backend() == "gloo"
        self._timeout = timeout_of(dist.group.WORLD)
        self.host = self._gloo_group()
        self.device: Any = self._gloo_group() if self._on_gloo else dist.group.WORLD
        self.broken = False
        with torch.inference_mode(False):
            self._own = torch.zeros(ROOM + 1, dtype=torch.float64, device="cpu")
            everyone = self._own.new_zeros(dist.get_world_size(), ROOM + 1)
        self._rows, self._own_array, self._array = list(everyone), self._own.numpy(), everyone.numpy()

    def _gloo_group(self) -> Any:
        return dist.new_group(backend="gloo", timeout=self._timeout)

    def all_gather(self, place: Place, numbers: Sequence[float] = ()) -> list[list[float]]:
        """Return each rank's `numbers` once all are at `place`. If any is elsewhere or has failed, all raise."""
        code = _code(place.name)
        try:
            self._send_header(code, numbers).wait()
        except RuntimeError as error:
            self.give_up()
            raise _lost(error) from error
        rows = self._array[:, : len(numbers) + 1].tolist()
        if any(row[0] != code for row in rows):
            raise _shared_error(self._compare(place, user_line(), PrectrainError, aborted=False))
        return [row[1:] for row in rows]

    def _send_header(self, code: float, numbers: Sequence[float]) -> dist.Work:
        if self.broken:
            raise RuntimeError("an earlier failure has ended this job")
        self._own_array[: len(numbers) + 1] = (code, *numbers)
        return self.host.allgather([self._rows], [self._own])

    def fail(self, error: Exception) -> Exception:
        """Tell the other ranks of `error`. Return it, or another rank's if this one only followed from that."""
        try:
            header = self._send_header(_FAILED, ())
            # Ranks that wait for this one's weights or gradients cannot hear of it until that wait fails.
            aborted = not _completes(header, _GRACE) and self._on_gloo
            if aborted:
                _abort(self.device)
            if not _completes(header, _PATIENCE):
                raise RuntimeError("the other ranks do not answer")
            header.wait()
            is_ours = isinstance(error, PrectrainError)
            text = str(error) if is_ours else f"{type(error).__name__} at {user_line(error)}: {error}"
            own_class = is_ours and type(error).__module__.startswith("prectrain.")
            reports = self._compare(None, text, type(error) if own_class else PrectrainError, aborted)
        except RuntimeError:
            self.give_up()
            return error
        follows = isinstance(error, RuntimeError) and not aborted and any(each.aborted for each in reports)
        return _shared_error(reports) if follows else known_to_all(error)

    def _compare(self, place: Place | None, text: str, kind: type[Exception], aborted: bool) -> list[_Report]:
        """Gather the ranks' reports, and leave the device group fit for use or the link broken."""
        begun = collectives_begun(self.device)
        reports: list[Any] = [None] * len(self._rows)
        dist.all_gather_object(reports, _Report(place, text, kind, begun, aborted), group=self.host)
        if any(each.aborted or each.collectives != begun for each in reports):
            if self._on_gloo:
                _abort(self.device)
                dist.destroy_process_group(self.device)
                self.device = self._gloo_group()
            else:
                self.broken = True
        return reports

    def give_up(self) -> None:
        """Close the connections, so that no rank goes on waiting for this one."""
        if not self.broken:
            self.broken = True
            _abort(self.host)
            if self._on_gloo:
                _abort(self.device)


def known_to_all(error: Exception) -> Exception:
    """Mark an error that every rank is raising, so that it is not told twice."""
    error._known_to_all = True  # type: ignore[attr-defined]
    return error


def is_known_to_all(error: BaseException | None, handled_before: BaseException | None) -> bool:
    """Whether `error` is marked, or came while one that is was being handled, `handled_before` aside."""
    while error is not None and error is not handled_before:
        if hasattr(error, "_known_to_all"):
            return True
        error = error.__context__
    return False


def _shared_error(reports: list[_Report]) -> Exception:
    failed = [(rank, report) for rank, report in enumerate(reports) if report.place is None]
    if failed:
        rank, report = max(failed, key=lambda pair: pair[1].aborted)
        return known_to_all(report.kind(f"Rank {rank} failed: {report.text}"))
    places: dict[Place, str] = {}
    for rank, report in enumerate(reports):
        if report.place:
            places.setdefault(report.place, f"rank {rank} is at {report.place.name}, from {report.text}")
    advice = next((place.advice for place in places if place.advice != _SAME_CALLS), _SAME_CALLS)
    return known_to_all(PrectrainError(f"The ranks are out of step: {'; '.join(places.values())}. {advice}"))


def _lost(error: Exception) -> Exception:
    found = f"Rank {dist.get_rank()} has lost the others at {user_line()}: {error}"
    return known_to_all(PrectrainError(f"{found}\nLook for an error on another rank. {_SAME_CALLS}"))


@cache
def _code(name: str) -> float:
    return float(crc32(name.encode()))


def _completes(work: dist.Work, seconds: float) -> bool:
    end = time.monotonic() + seconds
    while not work.is_completed() and time.monotonic() < end:
        time.sleep(0.002)
    return bool(work.is_completed())


def _abort(group: dist.ProcessGroup) -> None:
    """gloo has no abort, but closes all of a group's connections when a receive times out."""
    for peer in set(range(group.size())) - {group.rank()}:  # the connection to some may be closed already
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))
