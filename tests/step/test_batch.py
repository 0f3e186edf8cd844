"""Naming the parts of a batch, and batches that are not tensors."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import ADAM, Net, assert_same, classes, mlp, plain_loop, trainer_for

from prectrain import PrectrainError, Trainer
from prectrain.models import accuracy


class Record:
    def __init__(self, **parts):
        vars(self).update(parts)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, shift=5.0):
        return self.body(x + shift)


@pytest.mark.parametrize("kind", [dict, SimpleNamespace, Record])
@pytest.mark.parametrize("inputs", [["image", "zero"], ["shift", "x"]], ids=["by position", "by name"])
def test_named_parts_reach_the_model_the_loss_and_the_metrics(kind, inputs):
    model, plain = TwoInputs(), classes([9, 2])
    expected = plain_loop(model.body, plain)
    batches = [kind(path="a.png", image=x, x=x, zero=x * 0, shift=x * 0, label=y) for x, y in plain]
    trainer = trainer_for(model, inputs=inputs, targets="label", metrics={"accuracy": accuracy})
    row = trainer.fit(batches, batches)[-1]
    assert_same(model.body, expected)
    x, y = map(torch.cat, zip(*plain, strict=True))
    assert row["val/accuracy"] == pytest.approx(accuracy(expected(x), y).item())


def test_targets_alone_leave_the_rest_to_the_model_and_predicting_needs_none():
    model, (x, y) = TwoInputs(), classes()[0]
    trainer = trainer_for(model, targets="y")
    assert trainer.evaluate([{"x": x, "y": y}])["loss"] == F.cross_entropy(model(x), y).item()
    assert torch.equal(trainer.predict([{"x": x}])[0], model(x))


def test_a_missing_part_is_named():
    with pytest.raises(PrectrainError, match=r"targets names 'lable'.*Did you mean 'label'"):
        trainer_for(mlp(), inputs="x", targets="lable").fit([{"x": x, "label": y} for x, y in classes()])


def test_labels_go_to_the_metrics_that_need_them():
    def forward(m, x, labels):
        return SimpleNamespace(loss=F.cross_entropy(m.body(x), labels), logits=m.body(x))

    model, (x, y) = Net(forward, body=mlp()), classes()[0]
    metrics = {"accuracy": accuracy, "top": lambda out, k=1: out.topk(k).values.mean()}
    scores = Trainer(model, device="cpu", metrics=metrics).evaluate([{"x": x, "labels": y}])
    out = model.body(x)
    assert (scores["accuracy"], scores["top"]) == (accuracy(out, y).item(), out.amax(1).mean().item())


def test_numpy_arrays_become_tensors():
    model = mlp()
    expected = plain_loop(model, classes())
    trainer = trainer_for(model)
    trainer.fit([(x.numpy().astype(">f4")[::-1][::-1], y.numpy()) for x, y in classes()])
    assert_same(model, expected)
    assert trainer.examples_seen == 64 and trainer.to_device(np.array(["a"])).dtype.kind == "U"


def test_code_that_wants_arrays_is_told_that_it_gets_tensors():
    model = Net(lambda m, x: m.body(torch.from_numpy(x)), body=mlp())
    with pytest.raises(PrectrainError, match="arrive as tensors"):
        trainer_for(model).fit([(x.numpy(), y) for x, y in classes()])


def test_a_hugging_face_data_set_must_hold_batches():
    import datasets

    x, y = classes()[0]
    rows = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})
    trainer = trainer_for(mlp(), inputs="x", targets="y")
    with pytest.raises(PrectrainError, match="Wrap it"):
        trainer.fit(rows.with_format("torch"))
    assert trainer.fit(rows.batch(4).with_format("torch"))[-1]["step"] == 4


@pytest.mark.parametrize("root_in_eval", [False, True])
def test_batchnorm_that_is_frozen_and_in_eval_mode_stays_so(root_in_eval):
    model = mlp(3, nn.BatchNorm1d(16).requires_grad_(False).eval(), nn.BatchNorm1d(16))
    Trainer(model.eval() if root_in_eval else model, F.cross_entropy, ADAM, device="cpu").fit(classes())
    assert (model[1].num_batches_tracked, model[2].num_batches_tracked) == (0, 4)
