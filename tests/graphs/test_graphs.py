from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from warnings import warn

import graph_checks
import pytest
import torch
import torch.nn.functional as F
from toys import ADAM, assert_same, classes, mlp, plain_loop, run_python, trainer_for

from prectrain import PrectrainError, Trainer
from prectrain.graphs.cuda import CudaGraphs


@pytest.fixture(scope="module")
def simulated():
    return run_python(graph_checks.__file__, timeout=900)


@pytest.mark.xdist_group("graphs")
@pytest.mark.parametrize("check", graph_checks.CHECKS + graph_checks.SIMULATED_ONLY)
def test_on_the_simulated_device(simulated, check):
    assert f"{check.__name__} holds" in simulated.stdout, simulated.stdout + simulated.stderr[-2000:]


@pytest.mark.gpu
@pytest.mark.parametrize("check", graph_checks.CHECKS)
def test_on_cuda(check):
    check("cuda")


def test_auto_is_silent_off_cuda(caplog):
    model = mlp()
    expected = plain_loop(model, classes(), epochs=2)
    trainer_for(model, cuda_graph="auto").fit(classes(), epochs=2)
    assert_same(model, expected)
    assert not caplog.records


@pytest.mark.parametrize(("value", "words"), [(True, "needs a CUDA GPU"), ("yes", "'auto'"), (1, "'auto'")])
def test_what_cannot_be_is_refused_before_the_model_is_cast(value, words):
    model = mlp()
    with pytest.raises(PrectrainError, match=words):
        trainer_for(model, "bf16-pure", cuda_graph=value)
    assert model[0].weight.dtype == torch.float32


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


@pytest.mark.gpu
def test_large_batches_from_workers_arrive_intact():
    """They are pinned in the loader's thread, and copied on a stream of their own."""
    data = torch.utils.data.TensorDataset(torch.randn(1024, 2**13), torch.randint(3, (1024,)))
    loader, model = torch.utils.data.DataLoader(data, 64, num_workers=1), torch.nn.Linear(2**13, 3).cuda()
    expected = plain_loop(model, [(x.cuda(), y.cuda()) for x, y in loader])
    Trainer(model, F.cross_entropy, ADAM, device="cuda").fit(loader)
    assert_same(model, expected, rtol=1e-4, atol=1e-5)
    assert not loader.pin_memory
