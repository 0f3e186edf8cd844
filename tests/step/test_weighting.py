"""Accumulation and averages against one large batch."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_same, classes, mlp, plain_loop, trainer_for

from prectrain import Trainer
from prectrain.models import accuracy

SGD = partial(torch.optim.SGD, lr=0.1)
WEIGHTS = torch.tensor([0.1, 1.0, 7.0])


def uneven(ignored):
    batches = classes([9, 3, 5, 4])
    if ignored is not None:
        batches[0][1][:7] = batches[2][1][:] = ignored
    return batches, tuple(map(torch.cat, zip(*batches, strict=True)))


@pytest.mark.parametrize(
    ("loss", "ignored"),
    [
        (nn.CrossEntropyLoss(), -100),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), -100),
        (nn.NLLLoss(WEIGHTS, ignore_index=1), 1),
        (partial(F.cross_entropy, ignore_index=0, weight=WEIGHTS), 0),
        (nn.CrossEntropyLoss(reduction="sum"), None),
        (partial(F.nll_loss, reduction="sum"), -100),
    ],
)
def test_stock_losses(loss, ignored):
    model, (batches, (x, y)) = mlp(), uneven(ignored)
    expected, value, right = plain_loop(model, [(x, y)], SGD, loss), loss(model(x), y), accuracy(model(x), y)
    trainer = trainer_for(model, "fp32", loss, SGD, accumulate=4, metrics={"accuracy": accuracy})
    assert trainer.evaluate(batches) == pytest.approx({"loss": value.item(), "accuracy": right.item()})
    assert trainer.fit(batches)[-1]["train/loss"] == pytest.approx(value.item())
    assert_same(model, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_in_a_loop_of_ones_own(reduction):
    model, loss, (batches, whole) = mlp(), nn.CrossEntropyLoss(WEIGHTS, reduction=reduction), uneven(None)
    expected, trainer = (plain_loop(model, [whole], SGD, loss), trainer_for(model, "fp32", loss, SGD, accumulate=4))
    for batch in batches:
        with trainer.autocast():
            trainer.backward(trainer.compute_loss(trainer.to_device(batch)))
        trainer.step()
    assert_same(model, expected, rtol=1e-5, atol=1e-6)


def test_sequences_of_different_lengths():
    model, batches = nn.Linear(2, 1), [(torch.randn(3, n, 2), torch.randn(3, n, 1)) for n in (1, 9)]
    x, y = (torch.cat(parts, 1) for parts in zip(*batches, strict=True))
    loss = trainer_for(model, loss=nn.MSELoss()).evaluate(batches)["loss"]
    assert loss == pytest.approx(F.mse_loss(model(x), y).item())


def test_a_batch_of_graphs_counts_its_graphs():
    class Graphs:
        def __init__(self, y):
            self.x, self.y, self.num_graphs = torch.ones(50, 1), y, len(y)

    class Mean(Trainer):
        def compute_loss(self, batch):
            return batch.y.mean()

    batches = [Graphs(torch.zeros(9)), Graphs(torch.ones(1))]
    assert Mean(mlp(), device="cpu").evaluate(batches)["loss"] == pytest.approx(0.1)


def test_a_language_models_own_loss_counts_its_tokens():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=9, **sizes)), torch.randint(9, (4, 6))
    labels = ids.clone()
    labels[:2, 2:] = -100
    whole = Trainer(copy.deepcopy(model), None, SGD, device="cpu")
    expected = whole.fit([{"input_ids": ids, "labels": labels}])
    halves = [{"input_ids": x, "labels": y} for x, y in zip(ids.split(2), labels.split(2), strict=True)]
    assert Trainer(model, None, SGD, device="cpu", accumulate=2).fit(halves)[0] == pytest.approx(expected[0])
    assert_same(model, whole.model, rtol=1e-4, atol=1e-6)
