"""What a process may use of the host's memory, and an error in place of the kill that comes for using more."""

import ctypes
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

if sys.platform == "linux":
    import resource

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

# A cgroup's files for its limit and its usage, and the prefix of the totals in its statistics: v2, then v1.
_CGROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_RESERVE = 0.05  # of a limit, for the pages of the program itself and for loader workers that grow
_LEAST_ROOM = 2**26  # bytes. Below this, failing would be no safer than trying
_REFRESH = 1.0  # seconds between two looks at what is available
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MAPPED_AT_RISK, _MAPPED_USUALLY = 2**20, 2**25  # glibc raises its threshold to the second by itself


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
    """Inside its block, an allocation that would get the process killed fails instead, as it would on a GPU.

    That is the kernel's own limit on a process's data, so it costs a step three system calls. It is lifted between
    steps, so loader workers do not inherit it. Other systems swap rather than kill, and there this does nothing.

    Attributes:
        is_at_risk: whether the passes may well fail. Under a limit, large tensors then get mappings of their own,
            which is slower. From glibc's heap, those of a failed pass would leave holes that still count as used.
    """

    def __init__(self, applies: bool, processes: int = 1) -> None:
        """`processes` is the number of ranks that share the host."""
        self._applies, self._processes = applies and sys.platform == "linux", processes
        self.is_at_risk = True
        self._depth, self._expires = 0, 0.0
        self._most: int | None = None
        self._is_limited = self._maps = False
        self._before = (0, 0)

    def __enter__(self) -> None:
        self._depth += 1
        if not self._applies or self._depth > 1:
            return
        if time.monotonic() > self._expires:
            self._refresh()
        soft, hard = self._before = resource.getrlimit(resource.RLIMIT_DATA)
        if self._most and (soft == resource.RLIM_INFINITY or self._most < soft):
            resource.setrlimit(resource.RLIMIT_DATA, (self._most, hard))
        self._maps = self.is_at_risk and self._is_limited
        if self._maps:
            _map_from(_MAPPED_AT_RISK)

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._applies and not self._depth:
            resource.setrlimit(resource.RLIMIT_DATA, self._before)
            if self._maps:
                _map_from(_MAPPED_USUALLY)

    def _refresh(self) -> None:
        _start_threads(torch.get_num_threads())
        self._expires, self._most = time.monotonic() + _REFRESH, None
        limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        self._is_limited = any(each != resource.RLIM_INFINITY for each in limits)
        if (available := available_memory()) is not None:
            self._is_limited |= available < min(_machine_room(), default=0) * (1 - _RESERVE)
            if used := 1024 * _numbers(PROC / "self/status").get("VmData", 0):
                self._most = used + max(available // self._processes, _LEAST_ROOM)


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
