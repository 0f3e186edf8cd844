"""The checks of tests/parallel/test_failures.py, which run on two ranks that have only srun's variables."""

import os
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from rank_jobs import AtStep, cases, checks_of, run_checks
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import Net, assert_same, classes, mlp, precise_state, trainer_for

from prectrain import PrectrainError, Trainer
from prectrain.callbacks import Checkpoint
from prectrain.parallel import link

BATCHES = classes([4] * 12)


def check_the_tasks_are_one_job(world, folder):
    assert (dist.get_rank(), dist.get_world_size()) == (int(os.environ["SLURM_PROCID"]), 2)


DISAGREEMENTS = {
    "precision is fp32 on rank 0 and bf16-amp": lambda rank: trainer_for(mlp(), "bf16-amp" if rank else "fp32"),
    "accumulate is 1 on rank 0 and 2": lambda rank: trainer_for(mlp(), accumulate=1 + rank),
    "'2.weight' is .3, 16.": lambda rank: trainer_for(mlp(3 + rank)),
    "lr of model's group 0": lambda rank: trainer_for(mlp(), optimizer=partial(torch.optim.SGD, lr=1.0 + rank)),
    "epochs is 1 on rank 0 and 2": lambda rank: trainer_for(mlp()).fit(BATCHES, epochs=1 + rank),
    "val is .* and missing": lambda rank: trainer_for(mlp()).fit(BATCHES, None if rank else BATCHES),
    "train must be an iterable": lambda rank: trainer_for(mlp()).fit(None if rank else BATCHES),
}


@cases(*DISAGREEMENTS)
def check_a_disagreement_is_named_on_every_rank(message, world, folder):
    with pytest.raises(PrectrainError, match=message):
        DISAGREEMENTS[message](world.rank)


def check_saving_on_one_rank_only_is_refused(world, folder):
    saving = AtStep(2, lambda trainer: trainer.is_main and trainer.save(folder / "a.pt"))
    with pytest.raises(PrectrainError, match=r"out of step.*failing_ranks.py.*same calls"):
        trainer_for(mlp(), callbacks=[saving]).fit(BATCHES)


def check_skipping_a_step_on_one_rank_only_is_refused(world, folder):
    class Skipping(Trainer):
        def train_step(self, batch):
            return None if world.rank and self.global_step == 3 else super().train_step(batch)

    with pytest.raises(PrectrainError, match="did not call step"):
        trainer_for(mlp(3, nn.BatchNorm1d(16)), kind=Skipping).fit(BATCHES)


@cases(("ddp", "forward"), ("ddp", "after the step"), ("fsdp", "forward"), ("fsdp", "backward"))
def check_an_error_on_one_rank_reaches_all_and_the_job_goes_on(strategy, moment, world, folder):
    def fail_at(now):
        if world.rank and trainer.global_step == 2 and now == moment:
            raise ValueError("on purpose")

    class Failing(Trainer):
        def train_step(self, batch):
            super().train_step(batch)
            fail_at("after the step")

    def hook(module, args, output):
        fail_at("forward")
        output.register_hook(lambda _: fail_at("backward"))

    model = mlp(3, nn.BatchNorm1d(16))
    model[1].register_forward_hook(hook)
    trainer = trainer_for(model, kind=Failing, strategy=strategy)
    with pytest.raises(ValueError if world.rank else PrectrainError, match="on purpose"):
        trainer.fit(BATCHES)
    again = trainer_for(mlp(), strategy=strategy)
    assert again.fit(BATCHES)[-1]["step"] == 6
    assert_same(*world.gather(precise_state(again)))


def check_fsdp_refuses_ranks_that_call_different_blocks(world, folder):
    model = Net(lambda m, x: m.experts[world.rank](x), experts=nn.ModuleList([nn.Linear(6, 3), nn.Linear(6, 3)]))
    with pytest.raises(PrectrainError, match=r"'experts.0'.*'experts.1'.*use ddp"):
        trainer_for(model, strategy="fsdp").fit(BATCHES)


def check_fsdp_refuses_to_compute_with_a_shard(world, folder):
    model = Net(lambda m, x: x @ m.layers[0].weight.T, layers=nn.ModuleList([nn.Linear(6, 3)]))
    with pytest.raises(PrectrainError, match=r"failing_ranks.py:\d+ computes with a weight that is sharded"):
        trainer_for(model, strategy="fsdp").fit(BATCHES)


def stopped_and_resumed(folder, strategy, data, *callbacks):
    """Assert that a run which a signal stops resumes to the same bits. Return the step at which it stopped."""

    def make(*callbacks):
        torch.manual_seed(dist.get_rank())
        return trainer_for(mlp(3, nn.Dropout()), strategy=strategy, callbacks=callbacks)

    whole = make()
    whole.fit(data(False), epochs=2)
    stopped = make(Checkpoint(folder), *callbacks)
    with pytest.raises(SystemExit, match="143"):
        stopped.fit(data(True), epochs=2)
    resumed = make(Checkpoint(folder))
    resumed.fit(data(False), epochs=2, resume="auto")
    assert_same(precise_state(resumed), precise_state(whole))
    return stopped.global_step


@cases("ddp", "fsdp")
def check_a_signal_to_one_rank_saves_all(strategy, world, folder):
    signalling = AtStep(3, lambda _: world.rank and signal.raise_signal(signal.SIGTERM))
    assert stopped_and_resumed(folder, strategy, lambda _: BATCHES, signalling) == 3


class Stalling:
    """At one example, a worker of rank 1 signals its parent and dies, as when a scheduler signals them all."""

    def __init__(self, stalls, noise):
        self.stalls, self.noise = stalls, noise

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == self.stalls:
            time.sleep(1)
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(0.3)
            os._exit(1)
        x, y = BATCHES[index // 4]
        return x[index % 4] + self.noise * torch.rand(()), y[index % 4]


@cases(("plain", 4), ("plain", 20), ("stateful", 20))
def check_a_signal_while_one_rank_waits_for_data_saves_all(kind, index, world, folder):
    def data(stalls):
        loader = StatefulDataLoader if kind == "stateful" else DataLoader
        noise = kind == "plain"  # torchdata does not save its workers' random numbers
        return loader(Stalling(index if stalls and world.rank else None, noise), 4, num_workers=1)

    assert stopped_and_resumed(folder, "ddp", data) <= index // 8


CHECKS = checks_of(globals())

if __name__ == "__main__":
    link._GRACE = 1.0
    run_checks(CHECKS)
