"""The scenarios of test_distributed.py. Each runs once under torchrun on two ranks, and some alone too."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from rank_jobs import AtStep
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from toys import POLICIES, classes, mlp, precise_state, trainer_for

from prectrain import PrecisionPolicy, Trainer
from prectrain.callbacks import EMA

STRATEGIES = ["ddp", "fsdp"]
SGD = partial(torch.optim.SGD, lr=0.1)
DATA = TensorDataset(*classes([35])[0])  # the last batches are short, or missing on one rank


class Sum:
    def reset(self):
        self.total = 0.0

    def update(self, out, y):
        self.total += float(y.sum()) + len(y)

    def compute(self):
        return self.total


def weights(trainer):
    return {key: value.clone() for key, value in precise_state(trainer).items()}


def build(policy, strategy, seed, *middle, **options):
    torch.manual_seed(seed)
    return trainer_for(mlp(3, nn.LayerNorm(16), *middle), policy, strategy=strategy, **options)


def global_batch(policy, strategy, size, rank=0):
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    trainer = build(policy, strategy, rank, optimizer=sgd, accumulate=2, clip_norm=0.5, metrics={"sum": Sum()})
    start = weights(trainer)
    history = trainer.fit(DataLoader(DATA, size, shuffle=True), DataLoader(DATA, size), epochs=2)
    return history, {key: value - start[key] for key, value in weights(trainer).items()}


def resumable(policy, strategy, seed, *callbacks):
    return build(policy, strategy, seed, nn.Dropout(0.2), nn.BatchNorm1d(16), callbacks=[*callbacks, EMA(0.9)])


def resume(policy, strategy, rank, folder):
    saving = AtStep(4, lambda trainer: trainer.save(folder / "step-4.pt", sharded=True))
    whole, resumed = resumable(policy, strategy, rank, saving), resumable(policy, strategy, 7)
    torch.manual_seed(rank)
    whole.fit(DataLoader(DATA, 7, shuffle=True), epochs=2)
    whole.save(folder / "last.pt", sharded=True)
    resumed.fit(DataLoader(DATA, 7, shuffle=True), epochs=2, resume=folder / "step-4.pt")
    return [weights(each) | {f"ema/{k}": v for k, v in each.callbacks[-1].weights.items()} for each in (whole, resumed)]


def overflow_on_one_rank(policy, strategy, rank):
    class Overflowing(Trainer):
        def compute_loss(self, batch):
            return super().compute_loss(batch) * (100 if rank else 1e-2)

    trainer = build(PrecisionPolicy(policy, audit="off"), strategy, 0, kind=Overflowing, optimizer=SGD)
    start = weights(trainer)
    trainer.fit(classes([4, 4]))
    return weights(trainer)["0.weight"] - start["0.weight"], trainer.skipped_steps


def clipped_by_hand(policy, size):
    class Clipping(Trainer):
        def train_step(self, batch):
            self.backward(self.compute_loss(batch))
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.step()

    trainer = build(policy, "auto", 0, kind=Clipping, optimizer=SGD)
    start = weights(trainer)
    trainer.fit(DataLoader(DATA, size), max_steps=4)
    return weights(trainer)["0.weight"] - start["0.weight"]


def backward_on_one_rank(policy, rank):
    class Idle(Trainer):
        def train_step(self, batch):
            if rank == 0:
                self.backward(self.compute_loss(batch) * self.world_size)
            self.step()

    trainer = build(PrecisionPolicy(policy, audit="off"), "auto", 0, kind=Idle, optimizer=SGD, rank_data="split")
    start = weights(trainer)
    trainer.fit(classes())
    return weights(trainer)["0.weight"] - start["0.weight"]


def edited_on_one_rank(rank):
    class Editing(Trainer):
        def train_step(self, batch):
            self.backward(self.compute_loss(batch))
            for param in self.model.parameters() if rank == 1 else ():
                param.grad.data.neg_()  # which no version counter sees
            self.step()

    trainer = build("fp32", "auto", 0, kind=Editing, optimizer=SGD)
    start = weights(trainer)
    trainer.fit(classes())
    return start, weights(trainer)


def exchanges(strategy, accumulate):
    trainer = build("fp32", strategy, 0, accumulate=accumulate)
    with torch.profiler.profile() as profile:
        trainer.fit(classes([4] * 8))
    return sum(event.name.startswith("c10d::") and "reduce" in event.name for event in profile.events())


def examples_seen(rank):
    """How many examples an epoch and an evaluation see, for each way of giving the data."""
    sources = {
        "list": lambda: classes([5] * 7),
        "generator": lambda: iter(classes([5] * 7)),
        "split by the user": lambda: classes([5] * (3 + rank), seed=rank),
        "one batch": lambda: classes([35]),
        "DistributedSampler": lambda: DataLoader(DATA, 4, sampler=DistributedSampler(DATA)),
    }
    seen = {}
    for name, source in sources.items():
        trainer = build("fp32", "auto", 0, metrics={"sum": Sum()})
        trainer.fit(source())
        seen[name] = trainer.examples_seen, trainer.evaluate(source()).get("sum")
    return seen


def main(folder):
    torch.set_num_threads(1)
    build("fp32", "auto", 0)
    rank, results = dist.get_rank(), {}
    for strategy in STRATEGIES:
        for policy in POLICIES:
            results["global batch", strategy, policy] = global_batch(policy, strategy, 4, rank)
            results["resume", strategy, policy] = resume(policy, strategy, rank, folder / strategy / policy)
        results["overflow", strategy] = [
            overflow_on_one_rank(policy, strategy, rank) for policy in ("fp16-amp", "fp32")
        ]
        results["exchanges", strategy] = exchanges(strategy, 1), exchanges(strategy, 4)
        wider = resumable("bf16-pure", strategy, 3)
        wider.load(folder / "alone.pt")
        results["from one rank", strategy] = weights(wider), wider.fit(classes(), epochs=3)
        results["held", strategy] = sum(p.numel() for p in wider.optimizers["model"].param_groups[0]["params"])
    for policy in ("fp32", "fp16-amp", "fp16-pure"):
        results["clipped", policy] = clipped_by_hand(policy, 4)
        results["idle", policy] = backward_on_one_rank(policy, rank)
    results["edited"] = edited_on_one_rank(rank)
    results["examples"] = examples_seen(rank)
    torch.save(results, folder / f"rank-{rank}.pt")
    dist.barrier()

    def loss(out, y):
        if rank == 1:
            raise ValueError("rank 1 fails on purpose")
        return out.sum()

    build("fp32", "ddp", 0, loss=loss).fit(classes())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
