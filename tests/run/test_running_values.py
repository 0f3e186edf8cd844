"""A resume restores what training has changed outside any state_dict."""

import copy
import enum
import itertools
import random
import sys
from collections import UserDict, defaultdict, deque, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Net, assert_same, classes, mlp, precise_state, trainer_for

from prectrain import Callback, PrectrainError, Trainer
from prectrain.callbacks import Checkpoint


class Meter:
    def __init__(self):
        self.total = np.zeros(2)


class Keeping(Trainer):
    """Each piece of its state reaches the loss."""

    def __init__(self, *args, strength=1.0, **options):
        super().__init__(*args, **options)
        self.strength, self.calls, self.recent, self.by_label = strength, 0, deque(maxlen=3), defaultdict(int)
        self.meters, self.teacher = {"loss": Meter()}, copy.deepcopy(self.model[0]).float().requires_grad_(False)
        self.generators = [torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)]
        self.noise, self.coin, self.rng = self.generators

    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        self.calls += 1
        self.typical = 0.9 * getattr(self, "typical", 10.0) + 0.1 * loss.detach()
        self.recent.append(loss.item())
        self.by_label[int(batch[1][0])] += 1
        self.meters["loss"].total += loss.item()
        self.teacher.bias.lerp_(self.model[0].bias.detach().float(), 0.5)
        drawn = torch.rand((), generator=self.noise) + self.coin.random() + self.rng.random()
        counted = self.calls + sum(self.recent) + max(self.by_label.values()) + self.meters["loss"].total.sum()
        return self.strength * loss * (drawn + float(counted) + self.teacher.bias.sum()) / self.typical


class Centred:
    def __init__(self):
        self.centre = None

    def __call__(self, out, y):
        self.centre = out.detach().mean(0) if self.centre is None else self.centre.lerp(out.detach().mean(0), 0.1)
        return nn.functional.cross_entropy(out - self.centre, y)


def _warming(module, x):
    module.steps += 1
    module.level.add_(1)
    return x * (1 - 1 / (module.steps + module.level))


def make(policy="fp32", **options):
    torch.manual_seed(0)
    warming = Net(_warming, steps=1)
    warming.register_buffer("level", torch.ones(()), persistent=False)
    return trainer_for(mlp(3, warming), policy, Centred(), kind=Keeping, **options)


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_two_resumes_end_on_the_uninterrupted_bits(policy, tmp_path):
    whole = make(policy)
    whole.fit(classes(), epochs=3)
    for steps in (3, 7, 12):
        resumed = make(policy, callbacks=[Checkpoint(tmp_path)])
        resumed.fit(classes(), max_steps=steps, resume="auto")
    assert_same(precise_state(resumed), precise_state(whole))
    assert (resumed.recent, resumed.recent.maxlen, resumed.by_label[99]) == (whole.recent, 3, 0)


def test_a_setting_that_training_left_alone_is_not_restored(tmp_path):
    for epochs in (1, 2, 3):
        trainer = make(strength=epochs, callbacks=[Checkpoint(tmp_path)])
        trainer.fit(classes(), epochs=epochs, resume="auto")
        assert (trainer.strength, trainer.calls) == (epochs, 4 * epochs)


class Tally:
    __slots__ = ("by_name", "calls", "counts", "order")

    def __init__(self):
        self.calls, self.counts, self.order, self.by_name = 0, torch.zeros(512), torch.arange(9.0), UserDict(n=0)

    def loss(self, out, y):
        self.calls, self.counts, self.order = self.calls + 1, self.counts + 1, self.order.roll(-1)
        self.by_name["n"] += 1
        return nn.functional.cross_entropy(out, y)


@pytest.mark.parametrize("bind", [lambda tally: tally.loss, lambda tally: partial(Tally.loss, tally)])
def test_state_behind_a_method_and_a_statistic_that_starts_as_none(bind, tmp_path):
    def counting(module, x):
        module.seen = torch.ones(2) if module.seen is None else module.seen + 1
        return x

    for epochs in (1, 2):
        tally, module = Tally(), Net(counting, seen=None)
        trainer = trainer_for(mlp(3, module), loss=bind(tally), callbacks=[Checkpoint(tmp_path)])
        trainer.fit(classes(), epochs=epochs, resume="auto")
    assert [tally.calls, tally.counts[0], tally.order[0], tally.by_name["n"], module.seen[0]] == [8] * 5


def test_a_modules_cache_is_not_saved(tmp_path):
    def caching(module, x):
        module.length, module.table = len(x), x.detach()
        return x

    first, second = (trainer_for(mlp(3, Net(caching, length=0, table=torch.zeros(0)))) for _ in range(2))
    first.fit(classes())
    first.save(tmp_path / "a.pt")
    second.load(tmp_path / "a.pt")
    assert (second.model[1].length, len(second.model[1].table)) == (0, 0)


def test_a_module_that_has_no_place_is_refused(tmp_path):
    make(callbacks=[Checkpoint(tmp_path)]).fit(classes())
    trainer = make()
    del trainer.teacher
    with pytest.raises(PrectrainError, match=r"trainer\.teacher.*Nothing was loaded"):
        trainer.load(tmp_path / "last.pt")
    assert trainer.global_step == 0
    Trainer(make().model, device="cpu").load(tmp_path / "last.pt")  # to serve it


def test_what_is_no_running_value_is_left_alone(tmp_path):
    trainer = make()
    trainer.loop = {"file": sys.stdout}
    trainer.loop["self"] = trainer.loop
    trainer.corpus = np.memmap(tmp_path / "corpus", np.uint16, "w+", shape=10**6)
    trainer.arrays = [np.array(["text"]), np.ones(2, np.longdouble), np.broadcast_to(1.0, 10**6)]
    trainer.graph = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)
    trainer.save(tmp_path / "a.pt")
    assert (tmp_path / "a.pt").stat().st_size < 100_000


TEMPERATURE = 1.0
Mean = namedtuple("Mean", "total count")
Phase = enum.Enum("Phase", "WARM MAIN")


class AtStep(Callback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, trainer, logs):
        if trainer.global_step == 2:
            self.action(trainer)


def a_global(model):
    def loss(out, y):
        global TEMPERATURE
        TEMPERATURE *= 0.9
        return F.cross_entropy(out / TEMPERATURE, y)

    globals()["TEMPERATURE"] = 1.0
    return {"loss": loss}


def a_closure_and_a_default(model):
    mean, phase = Mean(1.0, 1), Phase.WARM

    def loss(out, y, calls=[0]):  # noqa: B006
        nonlocal mean, phase
        calls[0] += 1
        value = F.cross_entropy(out, y)
        mean, phase = Mean(mean.total + value.item(), mean.count + 1), Phase.MAIN if calls[0] == 2 else phase
        return value * calls[0] * phase.value * mean.count / mean.total

    return {"loss": loss}


def a_teacher_and_a_class_attribute(model):
    teacher = nn.Linear(6, 16).requires_grad_(False)

    class Distilling(Trainer):
        calls = 0

        def compute_loss(self, batch):
            Distilling.calls += 1
            teacher.weight.lerp_(model[0].weight.detach().float(), 0.3)
            return super().compute_loss(batch) + F.mse_loss(model[0](batch[0]), teacher(batch[0])) * self.calls

    return {"kind": Distilling}


def a_hook_and_a_schedule(model):
    state = {"scale": 1.0}
    model[0].register_forward_hook(lambda module, args, out: out * state["scale"])
    return {"callbacks": [AtStep(lambda _: state.update(scale=0.5))]}


def a_hidden_state(model):
    def carrying(module, x):
        x = x if module.hidden is None else x + module.hidden
        module.hidden = x.detach() / 2
        return x

    model.insert(1, Net(carrying, hidden=None))
    return {}


def switches(model):
    def switch(trainer):
        trainer.clip_norm, trainer.accumulate = 0.01, 2
        model[0].requires_grad_()
        model[1].eval()

    model[0].requires_grad_(False)
    return {"callbacks": [AtStep(switch)]}


SETUPS = [a_global, a_closure_and_a_default, a_teacher_and_a_class_attribute, a_hook_and_a_schedule, a_hidden_state]


@pytest.mark.parametrize(
    ("setup", "policy"), [*((each, "fp32") for each in SETUPS), (switches, "fp32"), (switches, "bf16-pure")]
)
def test_what_only_code_reaches_is_restored(setup, policy, tmp_path):
    def run(steps, folder):
        torch.manual_seed(0)
        model = mlp(3, nn.BatchNorm1d(16))
        trainer = trainer_for(model, policy, **setup(model))
        trainer.callbacks.append(Checkpoint(tmp_path / folder))
        trainer.fit(classes(), max_steps=steps, resume="auto")
        return precise_state(trainer)

    run(3, "stopped"), run(4, "stopped")
    assert_same(run(6, "stopped"), run(6, "whole"))


def test_a_trainer_that_only_evaluates_leaves_globals_alone(tmp_path):
    trainer = trainer_for(model := mlp(), **a_global(model))
    trainer.fit(classes())
    trainer.save(tmp_path / "a.pt")
    trainer.fit(classes())
    Trainer(mlp(), trainer.loss_fn, device="cpu").load(tmp_path / "a.pt")
    assert pytest.approx(0.9**8) == TEMPERATURE


def test_a_log_in_a_closure_is_neither_saved_nor_replaced(tmp_path):
    def run(epochs):
        labels, latest = [], {}

        def loss(out, y):
            labels.append(y)
            latest["out"] = out.detach()
            return F.cross_entropy(out, y)

        trainer_for(mlp(), loss=loss, callbacks=[Checkpoint(tmp_path)]).fit(classes(), epochs=epochs, resume="auto")
        return len(labels)

    assert (run(1), run(2)) == (4, 4)
    assert torch.load(tmp_path / "last.pt")["running_values"]["ranks"] == [{}]


def test_a_loop_of_ones_own_saves_only_what_it_changed(tmp_path):
    trainer = make()
    trainer.token = "a secret"
    for batch in classes():
        with trainer.autocast():
            trainer.train_step(batch)
    trainer.save(tmp_path / "a.pt")
    resumed = make()
    resumed.load(tmp_path / "a.pt")
    assert resumed.calls == 4 and b"a secret" not in (tmp_path / "a.pt").read_bytes()


def test_an_iterator_is_named_as_not_restored(tmp_path, caplog):
    trainer = make()
    trainer.unlabelled = itertools.cycle(classes())
    trainer.save(tmp_path / "a.pt")
    trainer.load(tmp_path / "a.pt")
    assert "trainer.unlabelled is an iterator" in caplog.text
