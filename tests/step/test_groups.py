import copy
from functools import partial

import pytest
import torch
from torch import nn
from toys import assert_same, classes, mlp, plain_loop, trainer_for

from prectrain import PrectrainError

ADAMW = partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.5)


@pytest.mark.parametrize("built", [False, True])
def test_groups_equal_those_made_by_hand(built):
    model = mlp(3, nn.LayerNorm(16))
    groups = {"0": {"lr": 1e-4}, "*.bias": {"weight_decay": 0.0}, "LayerNorm": {"frozen": True}}

    def by_hand(params):
        w0, b0, _, _, w3, b3 = params
        first, undecayed = {"lr": 1e-4}, {"weight_decay": 0.0}
        options = zip((w0, b0, w3, b3), (first, first | undecayed, {}, undecayed), strict=True)
        return ADAMW([{"params": [param], **each} for param, each in options])

    expected = plain_loop(model, classes(), by_hand)
    trainer = trainer_for(model, optimizer=ADAMW(model.parameters()) if built else ADAMW, param_groups=groups)
    row = trainer.fit(classes())[-1]
    assert_same(model, expected)
    rates = {key: value for key, value in row.items() if key.startswith("lr")}
    assert rates == {"lr": 1e-2, "lr/0": 1e-4, "lr/0+*.bias": 1e-4, "lr/*.bias": 1e-2}


def test_a_frozen_backbone_keeps_its_statistics_and_a_later_pattern_thaws():
    model = nn.Sequential(mlp(6, nn.BatchNorm1d(16)), nn.Linear(6, 3))
    before = copy.deepcopy(model)
    trainer_for(model, param_groups={"0": {"frozen": True, "3": {"frozen": False}}}).fit(classes())
    assert_same(model[0][:2], before[0][:2])
    assert not torch.equal(model[0][3].weight, before[0][3].weight)


def test_one_cycle_keeps_the_rates_in_proportion():
    schedule = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.05)
    trainer = trainer_for(mlp(), param_groups={"0": {"lr": 1e-3}}, scheduler=schedule)
    row = trainer.fit(classes(), epochs=3)[0]
    assert row["lr"] > 0.02 and row["lr/0"] == pytest.approx(row["lr"] / 10)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"0.wieght": {"lr": 1.0}}, "Did you mean '0.weight'"),
        ({"0": {"weight_decy": 0.0}}, "Did you mean 'weight_decay'"),
        ({"0": 1e-5}, "must be options"),
        ({"0": {"lr": "1e-5"}}, "must be a number"),
        ({"0": {"frozen": "yes"}}, "true or false"),
    ],
)
def test_mistakes_are_explained(groups, message):
    with pytest.raises(PrectrainError, match=message):
        trainer_for(mlp(), param_groups=groups)
