"""The calls that graphs make of CUDA, on stand-ins."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from warnings import warn

import pytest
import torch

from prectrain.graphs.cuda import CudaGraphs


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for the calls that `CudaGraphs` makes, and notes the pool and the sync mode of each capture."""
    state = SimpleNamespace(mode=0, captures=[])

    class Graph:
        def pool(self):
            return self.own_pool

    @contextmanager
    def graph(graph, pool, stream, capture_error_mode):
        graph.own_pool = pool or object()
        state.captures.append((graph.own_pool, state.mode, capture_error_mode))
        yield

    stand_ins = {
        "Stream": lambda device: nullcontext(),
        "CUDAGraph": Graph,
        "graph": graph,
        "get_sync_debug_mode": lambda: state.mode,
        "set_sync_debug_mode": lambda mode: setattr(state, "mode", mode),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return state


def test_live_graphs_share_a_pool_and_a_dead_pool_is_not_reused(cuda):
    graphs = CudaGraphs(torch.device("cuda", 0))
    with graphs.capture() as first:
        assert cuda.mode == "error"
    with graphs.capture() as second:
        pass
    del first, second
    with graphs.capture():
        pass
    pools = [pool for pool, *_ in cuda.captures]
    assert pools[0] is pools[1] is not pools[2] and cuda.mode == 0
    assert {tuple(rest) for _, *rest in cuda.captures} == {("default", "thread_local")}


def test_torchs_sync_warnings_are_reported_and_others_pass(cuda):
    syncs = []
    with (
        pytest.warns(match="other") as caught,
        CudaGraphs(torch.device("cuda", 0)).reporting_syncs(lambda: syncs.append(cuda.mode)),
    ):
        for message in ["called a synchronizing CUDA operation"] * 2 + ["other"]:
            warn(message, stacklevel=1)
    assert syncs == ["warn"] * 2 and len(caught) == 1 and cuda.mode == 0
