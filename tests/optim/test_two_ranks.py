"""Updates on two ranks, which are forked from one process so that they import torch once."""

import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from toys import assert_same, classes, relative_error, run_python, trainer_for

from prectrain import PrecisionPolicy
from prectrain.optim import fused

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
SMALL = PrecisionPolicy("bf16-pure", state="8bit", audit="off")


def make(policy, strategy):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 101), nn.Tanh(), nn.Linear(101, 7), nn.Linear(7, 3))
    return trainer_for(model, policy, optimizer=partial(torch.optim.AdamW, lr=1e-4), strategy=strategy)


def with_changes_of_policy(strategy):
    trainer = make(PrecisionPolicy("bf16-pure", audit="off"), strategy)
    for layers in ({"2": "fp32"}, {}):
        trainer.fit(classes())
        trainer.swap_weights({name: value + 1 for name, value in trainer.weights().items()})
        trainer.policy = PrecisionPolicy("bf16-pure", layers=layers, audit="off")
    trainer.fit(classes())
    return trainer.weights()


def with_small_state(first, second, path):
    trainer = make(SMALL, first)
    trainer.fit(classes())
    if second:
        trainer.save(path)
        trainer = make(SMALL, second)
    trainer.fit(classes(), epochs=2, resume=path if second else None)
    return trainer.weights()


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {"start": make("fp32", "ddp").weights()}
    results |= {f"changes under {strategy}": with_changes_of_policy(strategy) for strategy in ("ddp", "fsdp")}
    for second in (None, "fsdp", "ddp"):
        results[f"8bit, then {second}"] = with_small_state("fsdp", second, f"{folder}/{second}.pt")
    if rank:  # as on a node that lacks a compiler
        fused._remembered_problem.cache_clear()
        fused.kernel_for(torch.device("cpu")).launch = None
    trainer = make(PrecisionPolicy("bf16-pure", audit="off"), "ddp")
    trainer.fit(classes())
    torch.save(results | {"no kernel": trainer.weights(), "plan": str(trainer.plan)}, f"{folder}/{rank}.pt")
    dist.barrier()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank's results, with all that both have said."""
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        result = run_python(__file__, folder)
    assert result.returncode == 0, result.stderr[-4000:]
    return [torch.load(folder / f"{rank}.pt") | {"said": result.stderr} for rank in range(2)]


def error(results, case, reference):
    start = results["start"]
    moved = (torch.cat([(results[key][name] - start[name]).flatten() for name in start]) for key in (case, reference))
    return relative_error(*moved)


def test_a_kernel_that_fails_on_one_rank_is_used_on_none(ranks):
    assert_same(ranks[0]["no kernel"], ranks[1]["no kernel"])
    assert "in chunks" in ranks[0]["plan"] and ranks[0]["said"].count("(rank 1)") == 1


def test_shards_keep_their_precision_and_state_through_a_change_of_policy(ranks):
    assert error(ranks[0], "changes under fsdp", "changes under ddp") < 0.02


def test_sharded_8_bit_state_resumes_exactly_and_converts_to_ddp(ranks):
    assert_same(ranks[0]["8bit, then fsdp"], ranks[0]["8bit, then None"])
    assert error(ranks[0], "8bit, then ddp", "8bit, then None") < 0.05


if __name__ == "__main__":
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # for its imports
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
