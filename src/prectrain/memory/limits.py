"""What a process may use of the host's memory, and an error in place of the kill that comes for using more."""

import ctypes
import mmap
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from prectrain.base.memory import is_out_of_memory

if sys.platform == "linux":
    import resource

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
UNTRIED = 2**28  # bytes that are expected of a step which has not run yet

# A cgroup's files for its limit and its usage, and the prefix of the totals in its statistics: v2, then v1.
_CGROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_RESERVE = 0.05  # of a limit, for the pages of the program itself and for loader workers that grow
_LEAST_ROOM = 2**26  # bytes. Below this, failing would be no safer than trying
_REFRESH = 1.0  # seconds between two looks at what is available
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
# glibc's threshold rises by itself until it is at the second of these. Once set, it can only be put there.
_MAPPED_WHEN_TIGHT, _MAPPED_USUALLY = 2**20, 2**25
_TIGHT = 1 / 16  # of the room
_TRIM_INTERVAL, _TRIM_SLACK = 0.004, 1 / 64  # seconds, and a share of the resident size


def available_memory() -> int | None:
    """Return how many more bytes this process can fill before Linux kills it, or None if that is not known."""
    return min((*_machine_room(), *_cgroup_rooms()), default=None)


def _machine_room() -> Iterator[int]:
    with suppress(OSError, KeyError):
        sizes = _numbers(PROC / "meminfo")
        yield round(1024 * (sizes["MemAvailable"] * (1 - _RESERVE) + sizes["SwapFree"]))


def _cgroup_rooms() -> Iterator[int]:
    """Yield the room under the limit of this process's cgroup and of each one above it."""
    for folder in _cgroup_folders():
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            with suppress(OSError, ValueError):  # there is no such file, or its limit is "max"
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                statistics = _numbers(folder / "memory.stat")
                cached = sum(statistics.get(prefix + key, 0) for key in ("active_file", "inactive_file"))
                yield round(limit * (1 - _RESERVE)) - (usage - cached)


def _cgroup_folders() -> Iterator[Path]:
    with suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(path.lstrip("/"))  # in a container, only the root of this may be mounted
                yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))


def _numbers(path: Path) -> dict[str, int]:
    return {key: int(number) for key, number in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.MULTILINE)}


class HostLimit:
    """Keeps the steps in its block within the host's memory. Other systems than Linux swap, and there it is idle.

    An allocation that would get the process killed fails instead, as it would on a GPU. That is the kernel's own limit
    on a process's data. It is lifted between steps, so loader workers do not inherit it.

    glibc keeps the memory of freed tensors in its heap, which then grows to about three times what is in use. The
    resident size is held down by trimming the heap. A limit counts the trimmed holes too, so once it is tight, large
    tensors get mappings of their own, which is slower.

    Attributes:
        has_run_out: whether the host has refused an allocation.
    """

    def __init__(self, applies: bool, trims: bool, processes: int) -> None:
        """`processes` is the number of ranks that share the host."""
        self._applies, self._processes = applies and sys.platform == "linux", processes
        self._trimmer = _Trimmer() if self._applies and trims and hasattr(_libc(), "malloc_trim") else None
        self._depth, self._expires = 0, 0.0
        self._most = sys.maxsize
        self.has_run_out = self._is_tight = False
        self._expected = UNTRIED
        self._before = (0, 0)
        self._undo: Callable[[], None] | None = None

    def expect(self, size: int) -> None:
        """Take the limit for tight from now on, if `size` bytes are a good part of the room.

        An update cannot be taken again, and the holes that a failed pass leaves in the heap go on counting as used.
        """
        self._expected, self._expires = size, 0.0

    def __enter__(self) -> None:
        self._depth += 1
        if not self._applies or self._depth > 1:
            return
        if time.monotonic() > self._expires:
            self._refresh()
        if self.has_run_out or self._is_tight or (self._trimmer and _ulimit_rooms()):  # trimming gains nothing there
            _map_from(_MAPPED_WHEN_TIGHT)
            self._undo = partial(_map_from, _MAPPED_USUALLY)
        elif self._trimmer:
            self._undo = self._trimmer.start()
        soft, hard = self._before = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or self._most < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (self._most, hard))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        if error and is_out_of_memory(error) and not isinstance(error, torch.OutOfMemoryError):  # as a meter's is
            self.has_run_out = True
        if not self._applies or self._depth:
            return
        resource.setrlimit(resource.RLIMIT_DATA, self._before)
        if undo := self._undo:
            self._undo = None
            undo()

    def _refresh(self) -> None:
        _start_threads(torch.get_num_threads())
        self._expires, self._most = time.monotonic() + _REFRESH, sys.maxsize
        if (available := available_memory()) is None or not (sizes := _sizes()).data:
            return
        # A step may fill the holes that were trimmed, and they count as data already.
        holes = self._trimmer.holes(sizes) if self._trimmer else 0
        self._most = sizes.data + max(available // self._processes - holes, _LEAST_ROOM)
        self._is_tight = self._expected > _TIGHT * min([self._most - sizes.data, *_ulimit_rooms()])


def _ulimit_rooms() -> list[int]:
    sizes = _sizes()
    used = {resource.RLIMIT_AS: sizes.mapped, resource.RLIMIT_DATA: sizes.data}
    limits = {kind: resource.getrlimit(kind)[0] for kind in used}
    return [limit - used[kind] for kind, limit in limits.items() if limit != resource.RLIM_INFINITY]


class _Sizes(NamedTuple):
    """This process's memory in bytes: its address space, the private and writable part, and what of that is in RAM."""

    mapped: int
    data: int
    resident: int


def _sizes() -> _Sizes:
    with suppress(OSError):
        mapped, resident, shared, _, _, data, _ = map(int, (PROC / "self/statm").read_bytes().split())
        return _Sizes(mapped * mmap.PAGESIZE, data * mmap.PAGESIZE, (resident - shared) * mmap.PAGESIZE)
    return _Sizes(0, 0, 0)


class _Trimmer:
    """Gives the heap's free pages back whenever the resident size passes the most that was really in use.

    A thread does that, since a backward pass runs no Python. Below that size nothing is trimmed, so pages are reused.
    """

    def __init__(self) -> None:
        self._at_first, self._needed = _sizes(), 0

    def holes(self, now: _Sizes) -> int:
        return max((now.data - now.resident) - (self._at_first.data - self._at_first.resident), 0)

    def start(self) -> Callable[[], None]:
        """Return a function that stops the thread."""
        ended = threading.Event()
        thread = threading.Thread(target=self._watch, args=(ended,), name="prectrain heap trimmer", daemon=True)

        def stop() -> None:
            ended.set()
            thread.join()

        thread.start()
        return stop

    def _watch(self, ended: threading.Event) -> None:
        while not ended.wait(_TRIM_INTERVAL):
            with suppress(MemoryError):  # the step is about to fail for the same reason
                if _sizes().resident > self._needed * (1 + _TRIM_SLACK):
                    _libc().malloc_trim(0)
                    self._needed = max(self._needed, _sizes().resident)


def _map_from(size: int) -> None:
    """Set the size from which glibc maps an allocation by itself, unless the user has set it."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ and (mallopt := getattr(_libc(), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 2 * size)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _start_threads(count: int) -> None:
    """Their stacks count as data, though they are hardly touched, and OpenMP exits if it cannot have one."""
    torch.ones(count * 2**16, dtype=torch.uint8, device="cpu")
