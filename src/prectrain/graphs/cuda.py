"""All that graphs need of CUDA. The tests' simulated device has a class with the same methods."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch

SYNC_WARNING = "synchronizing CUDA operation"


class Graph(Protocol):
    def replay(self) -> None: ...


class CudaGraphs:
    """Captures graphs that share one memory pool, and so one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Run a block on the stream of the graphs, in order with the work before and after it."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)

    def on_side_stream(self) -> bool:
        return torch.cuda.current_stream(self.device) == self.stream

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Yield a graph whose `replay` does the block's work. The block itself does none on the device."""
        # A pool ends with its last graph, and torch asserts if its handle is used after that.
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        with (
            _sync_debug_mode("default"),
            # In the default mode, a DataLoader's pinning thread would invalidate the capture.
            torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"),
            # So that torch raises before CUDA sees a sync, which would leave the random generator unusable.
            _sync_debug_mode("error"),
        ):
            yield graph
        self._graphs.add(graph)

    @contextmanager
    def reporting_syncs(self, report: Callable[[], None]) -> Iterator[None]:
        """Call `report` at each host sync in the block, including those inside an operation."""
        show = warnings.showwarning

        def divert(message: Any, *details: Any) -> None:
            return report() if SYNC_WARNING in str(message) else show(message, *details)

        with warnings.catch_warnings(), _sync_debug_mode("warn"):
            warnings.filterwarnings("always", f".*{SYNC_WARNING}")
            warnings.showwarning = divert  # type: ignore[assignment]
            yield

    def has_room(self) -> bool:
        """Whether the pool fits beside the eager passes that still run, such as validation, with as much to spare."""
        used = torch.cuda.memory_allocated(self.device)
        free = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device) - used
        return free >= 3 * (torch.cuda.max_memory_allocated(self.device) - used)


@contextmanager
def _sync_debug_mode(mode: str) -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


BACKENDS: dict[str, Callable[[torch.device], CudaGraphs]] = {"cuda": CudaGraphs}  # by device type
