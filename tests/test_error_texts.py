"""Where the source goes by the text of an error or a warning of torch's, the real one is provoked.

The others are beside their features: a gradient penalty under compile (graphs/test_compile.py), a sharded weight
(failing_ranks.py), a tensor taken for an array (step/test_setup.py) and an integer attention mask (rules/).
"""

import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from toys import ROOT, classes, mlp, trainer_for

from prectrain import Trainer
from prectrain.base.memory import is_out_of_memory
from prectrain.checkpoint import storage
from prectrain.graphs.cuda import SYNC_WARNING, CudaGraphs
from prectrain.optim import schedules
from prectrain.parallel.strategy import Strategy
from prectrain.parallel.world import World


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("mps", marks=pytest.mark.gpu("mps"))]
)
def test_running_out_of_memory_is_told_from_other_errors(device):
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8, device=device)
    with pytest.raises(RuntimeError) as other:
        torch.ones(2, device=device) @ torch.ones(3, device=device)
    assert is_out_of_memory(too_large.value) and not is_out_of_memory(other.value)


def test_a_loss_that_takes_a_gradient_is_evaluated():
    class Slope(Trainer):
        def compute_loss(self, batch):
            x = batch[0].requires_grad_()
            return torch.autograd.grad(self.model(x).sum(), x, create_graph=True)[0].square().mean()

    model = torch.nn.Linear(6, 1)
    expected = model.weight.square().mean().item()
    assert trainer_for(model, kind=Slope).evaluate(classes())["loss"] == pytest.approx(expected)


def test_a_scheduler_may_step_before_its_optimizer_has():
    def scheduler():
        return torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters(), 0.1), 1)

    with pytest.warns(UserWarning):
        scheduler().step()
    with warnings.catch_warnings(action="error"):
        schedules._step_quietly(scheduler())


def test_one_process_reads_a_sharded_checkpoint_without_a_warning(recwarn):
    storage.read(ROOT / "tests/fixtures/format-2-sharded/checkpoint.pt", Strategy(World()))
    assert not [each for each in recwarn if "distributed" in str(each.message)]


def test_the_warning_of_a_host_sync_is_in_torchs_cuda_library():
    library = Path(torch.__file__).with_name("lib") / "libc10_cuda.so"
    if not library.exists():
        pytest.skip("this torch was built without CUDA")
    assert SYNC_WARNING.encode() in library.read_bytes()


@pytest.mark.gpu
def test_a_real_host_sync_is_reported():
    syncs, ones = [], torch.ones(3, device="cuda")
    with CudaGraphs(ones.device).reporting_syncs(partial(syncs.append, True)):
        ones.sum().item()
    assert syncs
