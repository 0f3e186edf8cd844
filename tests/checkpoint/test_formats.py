"""Checkpoints that each release wrote. Never rewrite a fixture."""

from functools import partial

import pytest
import torch
from toys import ROOT, assert_same, classes, mlp, precise_state, trainer_for

from prectrain.callbacks import EMA, BestWeights, Checkpoint

FIXTURES = ROOT / "tests" / "fixtures"
VERSIONS = [1, 2]
CLOSE = {"rtol": 0, "atol": 1e-5}  # the fixtures come from another CPU


def fresh(seed, *callbacks):
    torch.manual_seed(seed)
    schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=5, gamma=0.5)
    return trainer_for(mlp(), scheduler=schedule, callbacks=[EMA(0.9, warmup=False), BestWeights(), *callbacks])


def train(trainer, epochs):
    return trainer.fit(classes(), classes(seed=2), epochs=epochs)


def write(folder):
    """This, under each release, wrote the folder `best-of-format-N`."""
    train(fresh(0, Checkpoint(folder)), 2)


@pytest.mark.parametrize("version", VERSIONS)
def test_best_holds_the_average_that_earned_its_score(version):
    path, trainer = FIXTURES / f"best-of-format-{version}" / "best.pt", fresh(5)
    saved = torch.load(path, weights_only=True)
    trainer.load(path)
    assert saved["version"] == version
    assert trainer.evaluate(classes(seed=2))["loss"] == pytest.approx(saved["history"][-1]["val/loss"], rel=1e-5)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["best.pt", "last.pt"])
def test_training_goes_on_from_the_raw_weights(version, name):
    resumed, whole = fresh(5), fresh(0)
    resumed.load(FIXTURES / f"best-of-format-{version}" / name)
    rows = [train(trainer, 4)[-1] for trainer in (resumed, whole)]
    assert rows[0] == pytest.approx(rows[1], rel=1e-4)
    assert_same(precise_state(resumed), precise_state(whole), **CLOSE)
    assert_same(resumed.callbacks[0].weights, whole.callbacks[0].weights, **CLOSE)
