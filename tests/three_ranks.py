"""The checks of tests/parallel/test_three_ranks.py, which run on three ranks in two torchrun nodes."""

import copy
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from rank_jobs import SGD, AtStep, cases, checks_of, notices, run_checks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import Net, assert_same, classes, mlp, plain_loop, precise_state, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.callbacks import EMA, BestWeights, Checkpoint
from prectrain.parallel import replicated
from prectrain.parallel.link import Link
from prectrain.trainer import engine_of

# Gradients.


def unaudited(policy):
    return PrecisionPolicy(policy, audit="off")


def check_buckets_are_sent_during_backward_and_no_object_in_a_step(world, folder):
    model, events = (mlp(3, nn.Linear(16, 512), nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 16)), [])
    model[0].weight.register_hook(lambda _: events.append("first layer"))

    def noting(name, function):
        return lambda *args, **kwargs: (events.append(name), function(*args, **kwargs))[1]

    class Steps(Callback):
        def on_step_end(self, trainer, logs):
            events.append("|")

    trainer = trainer_for(model, callbacks=[Steps()])
    with (
        mock.patch.object(replicated.Bucket, "start", noting("bucket", replicated.Bucket.start)),
        mock.patch.object(Link, "all_gather", noting("header", Link.all_gather)),
        mock.patch("pickle.dumps", noting("object", __import__("pickle").dumps)),
    ):
        trainer.fit(classes([4] * 12))
    third = " ".join(events).split(" | ")[2]
    assert (
        third.index("bucket") < third.index("first layer") and "object" not in third and third.count("header") <= 4
    ), third


@cases(("fp32", 1), ("bf16-pure", 1), ("bf16-pure", 2), ("fp16-pure", 2))
def check_overlapping_the_backward_pass_changes_no_bit(policy, accumulate, world, folder):
    ends = []
    for overlap in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, (2, 1)), nn.Flatten(), nn.Linear(8, 3))
        trainer = trainer_for(model.to(memory_format=torch.channels_last), unaudited(policy), accumulate=accumulate)
        engine_of(trainer).strategy.overlap = overlap
        trainer.fit(classes([4] * 12 * accumulate))
        ends.append(precise_state(trainer))
    assert_same(*ends)


def check_half_gradients_are_summed_in_fp32(world, folder):
    """In bf16, 256 + 1 + 1 is 256 in any order that begins with the 256."""
    seen = []

    class Look(Callback):
        def on_before_step(self, trainer):
            seen.append(trainer.model.weight.grad.float().flatten())

    model = nn.Linear(3, 1, bias=False)
    trainer = trainer_for(model, "bf16-pure", lambda out, _: out.sum(), callbacks=[Look()], rank_data="split")
    x = torch.tensor([[768.0, 3.0, 3.0]]).roll(world.rank)
    trainer.fit([(x, torch.tensor([world.rank]))] * 3)
    assert torch.stack(seen).eq(258).all()


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right, self.idle = (nn.Linear(6, 6) for _ in range(4))
        self.blocks = nn.ModuleList(Net(_either, a=nn.Linear(6, 6), b=nn.Linear(6, 6)) for _ in range(3))
        self.offset, self.head = nn.Parameter(torch.ones(6)), nn.Linear(6, 3)

    def encode(self, x):
        return self.blocks[0](self.stem(x + self.offset), True).tanh()

    def forward(self, x, left=True):
        x = (self.left if left else self.right)(self.encode(x))
        return self.head(self.blocks[1](x, left))


def _either(block, x, left):
    return (block.a if left else block.b)(x)


def _reentrant(model, x):
    for _ in range(2):
        x = checkpoint(model.left, x, use_reentrant=True)
    return model.head(x)


# From the model, a batch and the number of the step. Several begin only once the buckets are known.
OUTPUTS = {
    "branches": lambda m, x, step: m(x, step < 2 or bool(x[0, 0] > 0)),
    "methods": lambda m, x, step: m.head(m.encode(x)),
    "part_of_a_block": lambda m, x, step: m(m.blocks[1].b(x)) + m.head(m.blocks[2].a(x)),
    "only_the_root": lambda m, x, step: m.head(x * m.offset),
    "reentrant": lambda m, x, step: _reentrant(m, m.stem(x)) if step >= 2 else m.head(m.left(m.stem(x))),
}


def averaged_by_hand(model, batches, size, gradients):
    """Train a copy in one process. `gradients(model, batch, step)` fills `.grad` as one rank would."""
    model = copy.deepcopy(model)
    optimizer = SGD(model.parameters())
    for step, start in enumerate(range(0, len(batches), size)):
        total = {}
        for batch in batches[start : start + size]:
            model.zero_grad()
            gradients(model, batch, step)
            total |= {p: total.get(p, 0) + p.grad / size for p in model.parameters() if p.grad is not None}
        for param in model.parameters():
            param.grad = total.get(param)
        optimizer.step()
    return model


@cases(*((name, strategy, n) for name in OUTPUTS for strategy, n in [("ddp", 1), ("fsdp", 1), ("fsdp", 2)]))
def check_any_part_may_be_called_or_go_unused(name, strategy, accumulate, world, folder):
    def loss(model, batch, step):
        return F.cross_entropy(OUTPUTS[name](model, batch[0], step), batch[1])

    class Own(Trainer):
        def compute_loss(self, batch):
            return loss(self.model, batch, self.global_step)

    model, batches = Parts(), classes([4] * 12 * accumulate)
    expected = averaged_by_hand(model, batches, 3 * accumulate, lambda *args: loss(*args).backward())
    trainer = trainer_for(model, optimizer=SGD, kind=Own, strategy=strategy, accumulate=accumulate)
    trainer.fit(batches)
    assert_same(precise_state(trainer), expected, rtol=1e-4, atol=1e-6)


EDITS = {
    "in_place": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "through_data": lambda model: model[0].weight.grad.data.clamp_(-0.01, 0.01),
    "through_numpy": lambda model: model[0].bias.grad.detach().numpy().fill(1),
    "replaced": lambda model: setattr(model[0].bias, "grad", model[0].bias.grad * 3),
    "dropped": lambda model: setattr(model[0].bias, "grad", None),
}


@cases(*EDITS)
def check_an_edit_of_the_gradients_acts_on_their_mean(name, world, folder):
    class Own(Trainer):
        def train_step(self, batch):
            self.backward(self.compute_loss(batch))
            EDITS[name](self.model)
            self.step()

    model, batches = mlp(), classes([12] * 4)
    expected = plain_loop(model, batches, SGD, before_step=EDITS[name])
    parts = [part for x, y in batches for part in zip(x.split(4), y.split(4), strict=True)]
    trainer_for(model, optimizer=SGD, kind=Own).fit(parts)
    assert_same(model, expected, rtol=1e-4, atol=1e-6)


def check_a_second_backward_on_some_ranks_counts(world, folder):
    def gradients(model, batch, step, backward=torch.Tensor.backward):
        backward(F.cross_entropy(model(batch[0]), batch[1]))
        if step == 2 and batch[0][0, 0] > 0:
            backward(model(batch[0]).square().mean())

    class Own(Trainer):
        def train_step(self, batch):
            gradients(self.model, batch, self.global_step, self.backward)
            self.step()

    model, batches = mlp(), classes([4] * 18)
    for number, (x, _) in enumerate(batches):
        x[0, 0] = 1 if number % 3 == 1 else -1
    expected = averaged_by_hand(model, batches, 3, gradients)
    trainer_for(model, optimizer=SGD, kind=Own).fit(batches)
    assert_same(model, expected, rtol=1e-4, atol=1e-6)


@cases("two_optimizers", "sparse", "sparse_fsdp", "unfrozen", "rebuilt")
def check_other_setups_match_one_process(name, world, folder):
    model = nn.Sequential(nn.Embedding(5, 6, sparse="sparse" in name), mlp())
    batches = [(y + (x[:, 0] > 0), y) for x, y in classes([4] * 18)]
    plain = torch.optim.SGD if "sparse" in name else SGD
    optimizer = {"0": plain, "1": plain} if name == "two_optimizers" else plain
    model[0].requires_grad_(name != "unfrozen")

    class Change(Callback):
        def on_step_end(self, trainer, logs):
            if trainer.global_step == 3:
                trainer.model[0].requires_grad_()
                if name == "rebuilt":
                    trainer.policy = "bf16-pure"

    def run(**options):
        trainer = trainer_for(copy.deepcopy(model), optimizer=optimizer, callbacks=[Change()], **options)
        trainer.fit(batches)
        return precise_state(trainer)

    with mock.patch("prectrain.trainer.join_job", return_value=type(world)()):
        expected = run(accumulate=3)
    actual = run(strategy="fsdp" if "fsdp" in name else "ddp")
    assert_same(actual, expected, rtol=0, atol=0.01 if name == "rebuilt" else 1e-5)


@cases("fp32", "bf16-pure")
def check_lazy_weights_start_alike(policy, world, folder):
    torch.manual_seed(world.rank)
    with pytest.raises(PrectrainError, match=r"'1\.weight' is lazy"):
        trainer_for(mlp(3, nn.LazyLinear(16)), strategy="fsdp")
    trainer = trainer_for(mlp(3, nn.LazyLinear(16), nn.LazyLinear(16)), unaudited(policy))
    trainer.fit(classes([4] * 6))
    assert_same(precise_state(trainer), world.broadcast(precise_state(trainer)))
    assert (trainer.model[1].weight - trainer.model[2].weight).abs().mean() > 0.1


def check_fsdp_predicts_uneven_batches(world, folder):
    model, batches = mlp(), classes([4] * world.rank, seed=world.rank)
    expected = [model(x).detach() for x, _ in batches]
    torch.testing.assert_close(trainer_for(model, strategy="fsdp").predict(batches), expected)


@cases("ddp", "fsdp")
def check_fp8_matches_one_process(strategy, world, folder):
    policy = PrecisionPolicy("fp8-pure", emulate="always", layers={"1": "fp8-pure"})
    model = nn.Sequential(nn.Linear(6, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))
    with mock.patch("prectrain.trainer.join_job", return_value=type(world)()):
        alone = trainer_for(copy.deepcopy(model), policy, optimizer=SGD, accumulate=3)
    trainer = trainer_for(model, policy, optimizer=SGD, strategy=strategy)
    assert trainer.plan.fp8_layers
    for each in (alone, trainer):
        each.fit(classes([16] * 9))
    assert_same(precise_state(trainer), precise_state(alone), rtol=0, atol=2e-3)


# Data.


class Seen(Trainer):
    def compute_loss(self, batch):
        loss, labels = super().compute_loss(batch), batch[1].flatten().tolist()
        if loss.requires_grad:  # a stand-in, on a rank that is short of batches, has a weight of 0
            loss.register_hook(lambda weight: self.seen.extend(labels if weight else []))
        return loss


def watching(**options):
    trainer = trainer_for(
        nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1)), "fp32", F.mse_loss, kind=Seen, **options
    )
    trainer.seen = []
    return trainer


def item(number):
    return torch.tensor([number / 50]), torch.tensor([float(number)])


class Shuffled(IterableDataset):
    def __init__(self, draw, numbers=range(50)):
        self.draw, self.numbers = draw, numbers

    def __iter__(self):
        waiting = []
        for number in self.numbers:
            waiting.append(number)
            if len(waiting) > 8:
                yield item(waiting.pop(self.draw(len(waiting))))
        yield from map(item, waiting)


class Augmented:
    def __len__(self):
        return 50

    def __getitem__(self, number):
        return item(number)[0] + np.random.default_rng().random(), item(number)[1]


class LazySampler:
    def __len__(self):
        return 50

    def __iter__(self):
        left = list(range(50))
        return (left.pop(random.randrange(len(left))) for _ in range(50))


def _items(numbers=range(50)):
    return [item(number) for number in numbers]


def _own(rank):
    return range(rank, 50, 3)


SOURCES = {
    "python_buffer": lambda rank: DataLoader(Shuffled(random.randrange), 4),
    "torch_buffer": lambda rank: DataLoader(Shuffled(lambda n: int(torch.randint(n, ()))), 4),
    "split_stream": lambda rank: DataLoader(Shuffled(random.randrange, _own(rank)), 4),
    "split_numpy": lambda rank: DataLoader([(x.numpy(), y.numpy()) for x, y in _items(_own(rank))], 4, shuffle=True),
    "split_sampler": lambda rank: DataLoader(_items(), 4, sampler=_own(rank)),
    "shuffled_list": lambda rank: random.sample(list(DataLoader(_items(), 4)), 13),
    "private_order": lambda rank: DataLoader(_items(), 4, sampler=random.sample(range(50), 50)),
    "lazy_sampler": lambda rank: DataLoader(_items(), 4, sampler=LazySampler()),
    "private_augmentation": lambda rank: DataLoader(Augmented(), 4, shuffle=True),
    "stateful": lambda rank: StatefulDataLoader(_items(), 4, shuffle=True),
    "split_stateful": lambda rank: StatefulDataLoader(_items(_own(rank)), 4, shuffle=True),
    "split_padded": lambda rank: DataLoader(_items(), 4, sampler=DistributedSampler(_items())),
    "split_padded_batches": lambda rank: DataLoader(
        _items(), batch_sampler=BatchSampler(DistributedSampler(_items()), 4, False)
    ),
    "split_padded_subclass": lambda rank: StatefulDataLoader(_items(), 4, sampler=DistributedSampler(_items())),
    "stated_same": lambda rank: DataLoader(Shuffled(random.Random(rank).randrange), 4),
}


def seed_apart(seed):
    random.seed(seed)
    torch.manual_seed(seed)


@cases(*SOURCES)
def check_every_example_comes_once_an_epoch(name, world, folder):
    seed_apart(world.rank)
    trainer, source = watching(rank_data="same" if "stated" in name else "auto"), SOURCES[name](world.rank)
    orders = []
    for _ in range(2):
        with notices() as said:
            trainer.fit(source)
        orders.append([number for seen in world.gather(trainer.seen) for number in seen])
        trainer.seen = []
        assert sorted(orders[-1]) == list(range(50))
        if world.is_main and "stated" not in name:
            assert ("already split" if "split" in name else "the same on all") in said[0] and len(said) == 1
    assert orders[0] != orders[1] or name in ("split_sampler", "shuffled_list", "private_order")
    trainer.metrics = {"mean": lambda _, y: y.mean(), "median": lambda _, y: y.quantile(0.5)}
    scores = trainer.evaluate(source)
    assert (scores["mean"], scores["median"]) == pytest.approx((24.5, 24.5))


class StatefulShuffled(IterableDataset):
    def __init__(self):
        self.left = None

    def __iter__(self):
        self.left = self.left or list(range(50))
        while self.left:
            yield item(self.left.pop(random.randrange(len(self.left))))

    def state_dict(self):
        return {"left": list(self.left or [])}

    def load_state_dict(self, state):
        self.left = list(state["left"])


@cases("torch_buffer", "lazy_sampler", "stateful", "split_stateful", "stateful_stream")
def check_resuming_inside_an_epoch_is_exact(name, world, folder):
    make = SOURCES.get(name, lambda rank: StatefulDataLoader(StatefulShuffled(), 4))
    ends = []
    for resume in (None, folder / "step-2.pt"):
        seed_apart(world.rank + 9 * bool(resume))
        trainer = watching(callbacks=[] if resume else [AtStep(2, lambda t: t.save(folder / "step-2.pt"))])
        trainer.fit(make(world.rank), epochs=2, resume=resume)
        ends.append(precise_state(trainer))
    assert_same(*ends)


WRONG = {
    "overlapping": (lambda rank: DataLoader(random_split(_items(), [40, 10])[0], 4), "also came on another rank"),
    "private_buffer": (SOURCES["stated_same"], "also came on another rank"),
    "same_start": (lambda rank: iter(DataLoader(_items([0] * 4 + [*_own(rank)]), 4)), "differs later"),
    "shorter_set": (lambda rank: DataLoader(_items(range(50 - rank)), 4), "50 and 49 and 48 of them"),
    "shorter_list": (lambda rank: list(DataLoader(_items(), 4))[: 9 + rank], "alike only in part"),
    "batch_size": (lambda rank: DataLoader(_items(), 4 + rank), "batch_size is 4 on rank 0 and 5 on rank 1"),
}


@cases(*WRONG)
def check_data_that_is_neither_the_same_nor_split_is_refused(name, world, folder):
    seed_apart(world.rank)
    with pytest.raises(PrectrainError, match=WRONG[name][1]):
        watching().fit(WRONG[name][0](world.rank))


def check_a_stated_split_stands_and_is_checked(world, folder):
    trainer = watching(rank_data={"train": "split"})
    with notices() as said:
        trainer.fit(DataLoader(_items(), 4))
    assert trainer.examples_seen == 150
    assert not world.is_main or "100 of the first 150" in said[0]


def check_a_loss_of_ones_own_counts_its_tokens_on_all_ranks(world, folder):
    def loss(out, y):
        return F.cross_entropy(out[y > 0], y[y > 0])

    generator, model = torch.Generator().manual_seed(0), mlp()
    x, y = torch.randn(8, 9, 6, generator=generator), torch.randint(1, 3, (8, 9), generator=generator).tril(2)
    trainer = trainer_for(model, "fp32", loss, SGD, accumulate=2)
    expected, batches = plain_loop(model, [(x, y)], SGD, loss), list(zip(x.split(2), y.split(2), strict=True))
    assert trainer.evaluate(batches)["loss"] == pytest.approx(loss(model(x), y).item())
    trainer.fit(batches)
    assert_same(model, expected, rtol=1e-4, atol=1e-6)


@cases("step_end", "validation_end", "epoch_end", "fit_end")
def check_a_callbacks_error_on_one_rank_costs_no_checkpoint(hook, world, folder):
    def fail(self, trainer, *_):
        if world.rank == 1 and trainer.global_step == 2:
            raise ConnectionError("the upload failed")

    trainer = trainer_for(mlp(), callbacks=[type("Failing", (Callback,), {f"on_{hook}": fail})(), Checkpoint(folder)])
    with pytest.raises(ConnectionError if world.rank == 1 else PrectrainError, match="the upload failed"):
        trainer.fit(classes([4] * 6), classes())
    assert torch.load(folder / "last.pt")["global_step"] == 2


# Sharded checkpoints.

DATA = DataLoader(TensorDataset(*classes([48])[0]), 4, shuffle=True)


def with_empty_shards(policy, strategy, *callbacks, seed=0):
    """The last layers have fewer rows than there are ranks, and the first is frozen."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 64).requires_grad_(False), nn.Linear(64, 16), nn.Linear(16, 2), nn.Linear(2, 3))
    torch.manual_seed(seed)
    return trainer_for(model, policy, strategy=strategy, callbacks=[*callbacks, EMA(0.9), BestWeights()])


def everything(trainer):
    *_, ema, best = trainer.callbacks
    kept = {"ema": ema.weights, "best": best.weights}
    return precise_state(trainer) | {f"{kind}/{k}": v for kind, each in kept.items() for k, v in each.items()}


@cases(("bf16-pure", False), ("fp16-pure", True), ("bf16-amp", False))
def check_shards_resume_exactly(policy, trainable_only, world, folder):
    whole = with_empty_shards(policy, "fsdp", Checkpoint(folder, every=3, keep=1, trainable_only=trainable_only))
    whole.fit(DATA, DATA, epochs=2)
    names = sorted(path.name.partition("-")[0] if path.is_dir() else path.name for path in folder.iterdir())
    assert names == ["best.pt", "last.pt", "last.pt.shards", "step", "step-6.pt"]
    assert len(list(folder.glob("last.pt.shards-*/*.distcp"))) == 3
    assert ("0.weight" in torch.load(folder / "last.pt")["model"]) != trainable_only
    resumed = with_empty_shards(policy, "fsdp", seed=5)
    resumed.fit(DATA, DATA, epochs=2, resume=folder / "step-6.pt")
    assert_same(everything(resumed), everything(whole))
    for other in (with_empty_shards("fp32", "ddp"), with_empty_shards("fp32", "fsdp")):
        other.load(folder / "last.pt")
        saved = {key: value for key, value in everything(whole).items() if "0." not in key}
        assert_same({key: everything(other)[key] for key in saved}, saved)
        assert other.fit(DATA, DATA, epochs=3)[-1]["step"] == 12


def check_saving_by_name(world, folder):
    """The test loads these in one process."""
    trainer = with_empty_shards("bf16-pure", "fsdp")
    trainer.fit(DATA)
    trainer.save(folder / "one.pt")
    with mock.patch("torch.distributed.tensor.DTensor.full_tensor", side_effect=AssertionError("gathered")):
        trainer.save(folder / "many")
        trainer.save(folder / "many")
        trainer.load(folder / "many")
    assert sorted(path.name for path in folder.iterdir()) == ["many", "one.pt"]
    assert len(list((folder / "many").iterdir())) == 2


def check_damaged_shards_give_way_to_an_earlier_checkpoint(world, folder):
    first = with_empty_shards("fp32", "fsdp", Checkpoint(folder, every=3))
    first.fit(DATA)

    def damage():
        (file,) = folder.glob("last.pt.shards-*/__2_0.distcp")
        contents = bytearray(file.read_bytes())
        contents[len(contents) // 2] ^= 1
        file.write_bytes(contents)

    world.on_main(damage)
    second = with_empty_shards("fp32", "fsdp", Checkpoint(folder), seed=5)
    with pytest.raises(PrectrainError, match="truncated or damaged"):
        second.load(folder / "last.pt")
    with notices() as said:
        second.fit(DATA, epochs=1, resume="auto")
    assert "an earlier checkpoint is tried" in said[0]
    assert_same(precise_state(second), precise_state(first))


def check_a_failed_save_leaves_the_earlier_checkpoint(world, folder):
    trainer = with_empty_shards("fp32", "fsdp", Checkpoint(folder))
    trainer.fit(DATA)
    before = sorted(folder.iterdir())
    full = mock.patch("os.fsync", side_effect=OSError("No space left") if world.rank == 1 else None)
    with full, pytest.raises(PrectrainError, match="No space left"):
        trainer.fit(DATA)
    world.exchange(())
    assert sorted(folder.iterdir()) == before
    trainer.load(folder / "last.pt")
    assert trainer.global_step == 4
    with_empty_shards("fp32", "fsdp", Checkpoint(folder)).fit(DATA)  # another run moves all of it aside
    trainer.load(folder / "previous-1" / "last.pt")


CHECKS = checks_of(globals())

if __name__ == "__main__":
    run_checks(CHECKS)
