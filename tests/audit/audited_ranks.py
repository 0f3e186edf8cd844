"""Train on two ranks, of which only the second has data that shows a fault."""

import importlib
import logging
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from toys import Net, assert_same, mlp, precise_state, trainer_for

from prectrain import PrecisionPolicy, PrectrainError


def build(audit, strategy, forward=lambda m, h, offset: (h + offset.to(h.dtype)[0]) - offset[0]):
    torch.manual_seed(0)
    model = Net(
        lambda m, x, offset: m.head(m.odd(m.body(x), offset)), body=mlp(8), odd=Net(forward), head=nn.Linear(8, 3)
    )
    return trainer_for(model, PrecisionPolicy("bf16-amp", audit=audit, repair="none"), strategy=strategy)


def batches(offsets):
    """The ranks take the batches in turn."""
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
    return [({"x": x, "offset": torch.full((8,), each)}, x[:, :3].argmax(1)) for each in offsets * 4]


def check(strategy):
    audited, plain = build("warn", strategy), build("off", strategy)
    for trainer in (audited, plain):
        trainer.fit(batches([0.0, 3008.0]))
    assert [finding.layer for finding in audited.findings] == ["odd"], audited.findings
    assert_same(precise_state(audited), precise_state(plain))
    with pytest.raises(PrectrainError, match=r"forward pass of module 'odd'.* in sqrt"):
        build("warn", strategy, lambda m, h, offset: (h.abs() + offset[0]).sqrt()).fit(batches([1.0, -9.0]))
    widened = build("widen", strategy)
    widened.fit(batches([0.0, 3008.0]))
    assert widened.policy.layers == {"odd": "fp32"}
    states = [None, None]
    dist.all_gather_object(states, widened.weights())
    assert_same(*states)

    late = build("widen", strategy)
    late.fit(batches([0.0, 0.0]) * 9 + batches([0.0, 300000.0]) * 5)
    assert [(finding.step, finding.layer) for finding in late.findings] == [(41, "odd")], late.findings


def run(rank, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    check("ddp")
    check("fsdp")
    dist.barrier()


if __name__ == "__main__":
    logging.disable()
    importlib.import_module("prectrain.parallel.sharded")  # once, before the ranks are forked
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
