"""Stock layers and losses run without the function mode from the second step on. No repair may be lost to that."""

import pytest
import torch
from torch import nn
from toys import Net, assert_same, classes, mlp, plain_loop, regression, trainer_for

from prectrain import PrectrainError
from prectrain.repair import mode

MIXING = torch.eye(3, dtype=torch.float64)


def warm(model=None, batches=None, **options):
    trainer = trainer_for(model or mlp(), **options)
    trainer.fit(batches or classes())
    return trainer


@pytest.mark.parametrize(("middle", "seen"), [(nn.ReLU(), False), (Net(lambda _, x: x.relu()), True)])
def test_only_stock_layers_skip_the_mode(monkeypatch, middle, seen):
    trainer, names = warm(mlp(3, middle)), set()
    trainer._engine.scope.mode._names.clear()
    monkeypatch.setattr(mode, "op_name", lambda func: names.add(func.__name__) or func.__name__)
    trainer.fit(classes())
    assert ("linear" in names) == seen
    assert "cross_entropy" not in names


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(Net(lambda _, x: x @ MIXING)),
        lambda model: model[-1].register_forward_hook(lambda _, __, out: out @ MIXING),
    ],
)
def test_code_added_later_is_repaired_and_runs_once(change):
    trainer = warm(mlp(3, nn.BatchNorm1d(16)))
    change(trainer.model)
    trainer.fit(classes())
    assert [repair.op for repair in trainer.repairs] == ["matmul"]
    assert trainer.model[1].num_batches_tracked == 8


def test_later_batches_are_repaired():
    model, batches = mlp(1), regression()
    expected = plain_loop(model, batches, loss=nn.MSELoss())
    batches[2] = batches[2][0], batches[2][1].flatten()  # which stock torch would broadcast
    batches[3] = batches[3][0].double(), batches[3][1]
    assert_same(warm(model, batches, loss=nn.MSELoss()).model, expected)


def test_later_labels_out_of_range_are_explained():
    with pytest.raises(PrectrainError, match="has 3 outputs"):
        warm().fit([(x, y + 3) for x, y in classes()])
