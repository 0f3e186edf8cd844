"""A resume restores what training has changed outside any state_dict."""

import copy
import random
import sys
from collections import UserDict, defaultdict, deque
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from toys import Net, assert_same, classes, mlp, precise_state, trainer_for

from prectrain import PrectrainError, Trainer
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
    trainer.graph = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)
    trainer.save(tmp_path / "a.pt")
    assert (tmp_path / "a.pt").stat().st_size < 100_000
