"""A trial gives a plain loop's gradients under any plan, and leaves no trace."""

import copy
import itertools
import random
from collections import UserDict, deque
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import POLICIES, Net, assert_same, classes, mlp, precise_state, relative_error, trainer_for

from prectrain import PrecisionPolicy, Trainer
from prectrain.passes.outcome import MicroBatch, Step
from prectrain.trainer import engine_of


def try_out(trainer, batches, policy=None, **options):
    engine = engine_of(trainer)
    step = Step(trainer.train_step, [MicroBatch(batch, 1 / len(batches)) for batch in batches])
    return engine.trial(step, engine.plan.under(PrecisionPolicy(policy)) if policy else engine.plan, **options)


def wide(depth=1):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(256, 256), nn.Tanh())]
    return nn.Sequential(nn.Linear(6, 256), *hidden, nn.Linear(256, 3))


class Contrastive(nn.Module):
    """BatchNorm, dropout, a queue in a buffer, and a teacher that follows in three spellings."""

    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3), *wide())
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(64, 3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            for index, (slow, fast) in enumerate(
                zip(self.teacher.parameters(), self.student.parameters(), strict=True)
            ):
                if index % 3 == 0:
                    slow.lerp_(fast.to(slow.dtype), 0.5)
                elif index % 3 == 1:
                    slow.data.mul_(0.5).add_(fast.data, alpha=0.5)
                else:
                    slow.data = (slow.data * 0.5 + fast.data * 0.5).to(slow.dtype)
            self.queue[self.calls % 4 * 16 :][:16] = self.teacher(x)
        return self.student(x) + self.queue.mean(0) + random.random() * np.random.rand()


class Counting(Trainer):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.seen, self.losses, self.noise = 0, [], torch.Generator().manual_seed(0)
        self.extra = iter(torch.linspace(0, 1, 100))

    def train_step(self, batch):
        self.seen += 1
        batch[0].add_(torch.randn(6, generator=self.noise) * next(self.extra) / self.seen)
        self.losses.append(super().train_step(batch).item())
        self.log("seen", self.seen)


@pytest.mark.parametrize("policy", ["fp32", "bf16-amp", "fp16-amp", "bf16-pure"])
def test_a_trial_leaves_no_trace(policy):
    def run(trials):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        trainer = trainer_for(Contrastive(), PrecisionPolicy(policy, audit="off"), kind=Counting)
        for batch in classes():
            for plan in trials:
                found = try_out(trainer, [batch], plan)
                assert set(found.written) == {name for name, _ in trainer.model.teacher.named_parameters("teacher")}
                assert not torch.equal(found.buffers["queue"], trainer.model.queue)
            trainer.fit([batch])
        return precise_state(trainer), (trainer.seen, trainer.model.calls, trainer.losses, trainer.history)

    (state, counts), (expected, expected_counts) = run([None, "fp32", "fp16-pure"]), run([])
    assert counts == expected_counts and counts[0] == 4
    assert_same(state, expected)


CALLS = 0


class Slotted:
    __slots__ = ("calls",)

    def loss(self, out, y):
        self.calls = getattr(self, "calls", 0) + 1
        return F.cross_entropy(out, y)


@pytest.mark.parametrize("policy", ["bf16-amp", "fp16-amp"])
def test_checks_and_retries_leave_no_trace_wherever_the_code_keeps_its_state(policy, monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    model, slotted, features, numbers, total = mlp(), Slotted(), [], itertools.count(1), 0
    model[0].register_forward_hook(lambda *_: features.append(next(numbers)))

    class Scattered(Trainer):
        calls = 0

        def compute_loss(self, batch):
            global CALLS
            nonlocal total
            CALLS, total, Scattered.calls = CALLS + 1, total + 1, Scattered.calls + 1
            self.counts += 1
            self.queue.append(self.queue[-1] + 1)
            return self.loss_fn(self.model(batch["x"]), batch.pop("y"))  # as with a tokenizer's batch

    trainer = trainer_for(model, policy, slotted.loss, kind=Scattered)
    trainer.counts, trainer.queue = np.zeros(2), deque([0] * 5000, 5000)
    trainer.fit([UserDict(x=x, y=y) for x, y in classes()])
    assert [slotted.calls, trainer.counts[0]] == [4, 4]
    if policy == "bf16-amp":  # fp16 takes its first step again, and only a trial rewinds these
        assert (CALLS, total, Scattered.calls, features, trainer.queue[-1]) == (4, 4, 4, [1, 2, 3, 4], 4)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_fp32_plan_gives_a_plain_loops_gradients_whatever_the_run_stores(policy):
    model, batches = wide(), classes([8, 8])
    plain = copy.deepcopy(model)
    loss = sum(F.cross_entropy(plain(x), y) for x, y in batches) / 2
    loss.backward()
    exact = {name: param.grad for name, param in plain.named_parameters()}
    trainer = trainer_for(model, policy)
    reference, own = try_out(trainer, batches, "fp32"), try_out(trainer, batches, scale=256.0)
    assert_same(reference.grads, exact, rtol=1e-5, atol=1e-7)
    assert reference.loss.item() == pytest.approx(loss.item())
    assert all(relative_error(own.grads[name], exact[name]) < 0.03 for name in exact)
    sampled = try_out(trainer, batches, scale=256.0, keep=lambda name, grad: grad.flatten()[:5])
    assert_same(sampled.grads, {name: grad.flatten()[:5] for name, grad in own.grads.items()}, rtol=1e-5, atol=1e-7)
    assert all(param.grad is None for param in model.parameters())


def test_another_plan_holds_no_second_copy_of_the_model():
    model = wide(depth=16)
    size = sum(4 * param.numel() for param in model.parameters())
    trainer = trainer_for(model, "bf16-pure")
    assert try_out(trainer, classes([4]), "fp32", keep=lambda name, grad: grad.sum(), measure=True).peak < size / 4
    assert try_out(trainer, classes([4]), "fp32", measure=True).peak > size


def test_an_error_leaves_no_trace_and_no_optimizer_steps():
    class Stepping(Trainer):
        def train_step(self, batch):
            self.backward(self.compute_loss(batch))
            self.optimizers["model"].step()
            raise KeyError("mine")

    trainer = trainer_for(mlp(3, nn.BatchNorm1d(16)), kind=Stepping)
    before = copy.deepcopy(precise_state(trainer))
    with pytest.raises(KeyError, match="mine"):
        try_out(trainer, classes([8]))
    assert_same(precise_state(trainer), before)
    assert not trainer.optimizers["model"].state


def test_a_weight_that_the_model_has_kept_still_gets_its_gradient():
    linear = nn.Linear(6, 3)
    kept = list(linear.parameters())
    model = Net(lambda m, x: m.linear(x) + kept[1].float(), linear=linear)
    exact = try_out(trainer_for(model), classes([8])).grads["linear.bias"]
    found = try_out(trainer_for(model, "bf16-pure", optimizer=partial(torch.optim.SGD, lr=1)), classes([8]), "fp32")
    assert relative_error(found.grads["linear.bias"], exact) < 0.01


def test_a_dict_with_methods_of_its_own_is_put_back():
    class Registry(dict):
        def get(self, name):
            return self[name]

    def forward(m, x):
        m.registry["calls"] += 1
        return m.body(x)

    model = Net(forward, body=mlp(), registry=Registry(calls=0))
    try_out(trainer_for(model), classes([4]))
    assert model.registry == {"calls": 0}
