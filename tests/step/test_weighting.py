"""Accumulation and averages against one large batch."""

import copy
from functools import partial
from unittest.mock import Mock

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


def _masked(out, y, pad):
    kept = y != pad
    return F.cross_entropy(out.transpose(1, 2), y * kept, reduction="none"), kept


def _sum_by_count(out, y, pad):
    losses, kept = _masked(out, y, pad)
    return (losses * kept).sum() / kept.sum().clamp(min=1)


def _mean_of_rows(out, y, pad):
    losses, kept = _masked(out, y, pad)
    return ((losses * kept).sum(1) / kept.sum(1)).mean()


OWN_LOSSES = {
    "sum by count": _sum_by_count,
    "selection": lambda out, y, pad: F.cross_entropy(out[y != pad], y[y != pad]),
    "ignore_index": lambda out, y, pad: F.cross_entropy(out.flatten(0, 1), y.flatten(), WEIGHTS, ignore_index=pad),
    "shifted": lambda out, y, pad: {"loss": 2 * _sum_by_count(out[:, :-1], y[:, 1:], pad)},
    "python count": lambda out, y, pad: out[y != pad].square().sum() / int((y != pad).sum()),
    "no rule": lambda out, y, pad: out[(y == 2) | (y.roll(1, 0) > 9)].square().mean(),
    "mean of rows": _mean_of_rows,
    "divided first": lambda out, y, pad: (out.square().sum(-1) * ((y != pad) / (y != pad).sum())).sum(),
    "mask by its mean": lambda out, y, pad: (out[..., 0] * ((y != pad) / (y != pad).float().mean())).mean(),
    "ratio of means": lambda out, y, pad: (out[..., 0] * (y != pad)).mean() / (y != pad).float().mean(),
}


def padded(pad, count=24):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(3 * count, 9, 6, generator=generator), torch.randint(1, 3, (3 * count, 9), generator=generator)
    y[:, :2] = 2
    y[torch.arange(9) >= torch.randint(2, 10, (3 * count, 1), generator=generator)] = pad
    return x, y


@pytest.mark.parametrize(("name", "pad"), [*((name, 0) for name in OWN_LOSSES), ("sum by count", -100)])
def test_a_loss_of_ones_own_counts_what_it_divides_by(name, pad):
    loss, (x, y), model = partial(OWN_LOSSES[name], pad=pad), padded(pad), mlp()
    small, large = (list(zip(x.split(size), y.split(size), strict=True)) for size in (3, 12))
    whole, accumulated = (trainer_for(copy.deepcopy(model), "fp32", loss, SGD, accumulate=n) for n in (1, 4))
    assert accumulated.evaluate(small) == pytest.approx(whole.evaluate([(x, y)]), rel=1e-5)
    whole.fit(large)
    accumulated.fit(small)
    assert_same(accumulated.model, whole.model, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method", ["compute_loss", "train_step"])
def test_a_mask_in_the_batch_and_few_extra_passes(method):
    hook = Mock(return_value=None)  # a trial would put a list back

    def compute_loss(self, batch):
        errors = (self.model(batch["x"]) - 1).square() * batch["mask"][..., None]
        return errors.sum() / (3 * batch["mask"].sum() + 1e-8)

    def train_step(self, batch):
        self.backward(loss := compute_loss(self, batch))
        self.step()
        return loss

    kind, (x, y), model = type("Own", (Trainer,), {method: locals()[method]}), padded(0, 64), mlp()
    model.register_forward_hook(lambda *_: hook())
    whole, accumulated = (kind(copy.deepcopy(model), None, SGD, device="cpu", accumulate=n) for n in (1, 4))
    for trainer, size in ((whole, 12), (accumulated, 3)):
        trainer.fit([{"x": a, "mask": (b != 0).float()} for a, b in zip(x.split(size), y.split(size), strict=True)])
    assert_same(accumulated.model, whole.model, rtol=1e-4, atol=1e-6)
    assert 16 + 64 < hook.call_count < 16 + 64 + 16


@pytest.mark.parametrize("policy", ["fp32", "bf16-amp"])
@pytest.mark.parametrize("moves", [True, False])
def test_a_token_mean_in_a_loop_of_ones_own(policy, moves):
    loss, (x, y), model = partial(_sum_by_count, pad=0), padded(0), mlp()
    expected = plain_loop(model, list(zip(x.split(6), y.split(6), strict=True)), SGD, loss)
    trainer = Trainer(model, None, SGD, policy, "cpu", accumulate=3)
    for batch in zip(x.split(2), y.split(2), strict=True):
        inputs, labels = trainer.to_device(batch) if moves else batch
        with trainer.autocast():
            value = loss(model(inputs).float(), labels)
        trainer.backward(value)
        trainer.step()
    assert_same(model, expected, rtol=0, atol=1e-6 if policy == "fp32" else 2e-3)


@pytest.mark.parametrize("masked_first", [False, True])
def test_a_batch_with_nothing_for_one_term_still_counts_for_the_others(masked_first):
    def loss(out, y):
        decay, main = model[0].weight.square().mean(), (out - 1).square().mean()
        boxes = (out.sum(1) * (y > 0)).sum() / (y > 0).sum().clamp(min=1)
        return decay + (boxes + main if masked_first else main + boxes)

    model, (x, _) = mlp(), classes([8])[0]
    batches = [(x[:4], torch.tensor([0, 0, 0, 0])), (x[4:], torch.tensor([0, 1, 1, 1]))]
    empty, other = (loss(model(x), y).item() for x, y in batches)
    expected = (empty + 3 * other) / 4 if masked_first else (empty + other) / 2
    assert trainer_for(model, loss=loss).evaluate(batches)["loss"] == pytest.approx(expected)


def test_a_ratio_of_predictions_is_no_count():
    def dice(out, y):
        return 1 - 2 * (out.sigmoid() * y).sum() / (out.sigmoid() + y).sum()

    model, batches = mlp(), [(x, (x[:, :3] > n).float()) for n, (x, _) in enumerate(classes([4, 4]))]
    mean = sum(dice(model(x), y).item() for x, y in batches) / 2
    assert trainer_for(model, loss=dice).evaluate(batches)["loss"] == pytest.approx(mean)


@pytest.mark.parametrize("options", [{"memory": "min"}, {"precision": "fp16-amp"}], ids=str)
def test_own_token_means_under_savings_and_half_precision(options):
    loss, (x, y), model = partial(_sum_by_count, pad=0), padded(0, 4), mlp()
    expected = plain_loop(model, [(x, y)], SGD, loss)
    trainer = trainer_for(model, loss=loss, optimizer=SGD, accumulate=2, **options)
    batches, value = list(zip(x.split(6), y.split(6), strict=True)), loss(model(x), y).item()
    tolerance = 1e-6 if "memory" in options else 2e-4
    assert trainer.evaluate(batches)["loss"] == pytest.approx(value, abs=tolerance)
    trainer.fit(batches)
    assert_same(model, expected, rtol=0, atol=tolerance)
