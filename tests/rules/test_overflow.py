"""fp16 products and sums that are infinite from finite operands. The audit cures most, and no rule lists them."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Net, assert_same, classes, relative_error, trainer_for

from prectrain import Trainer

SGD = partial(torch.optim.SGD, lr=100)
LOWEST = torch.finfo(torch.float16).min


def masked_in_place(h):
    scores = h * 0 - 40
    scores += torch.full_like(h, LOWEST)
    return h * scores.softmax(1)


# Each is handed values near 300.
SPELLINGS = {
    "a norm by hand": lambda h: h * (h * h).mean(1, keepdim=True).rsqrt(),
    "mul": lambda h: 1e5 / torch.mul(h, h.flip(0)),
    "by a number": lambda h: 1e5 / (h * 400),
    "add": lambda h: 1e5 / ((h * 50 + h * 50 + h * 50) + (h * 50 + h * 50)),
    "div": lambda h: 1e5 / (h / 1e-3),
    "matmul": lambda h: h @ h.T / 1e5,
    "bmm": lambda h: torch.bmm(h[None], -h[None]) / 1e5,
    "einsum": lambda h: torch.einsum("id,jd->ij", h, h) / 1e5,
    "outer": lambda h: torch.outer(h[0], h[1]) / 1e5,
    "dot": lambda h: h * (torch.dot(h[0], h[0]) / 1e6),
    "addcmul": lambda h: torch.addcmul(h, h, h) / 1e5,
    "a mask": lambda h: h * (h * 0 - 40 + torch.full_like(h, LOWEST)).softmax(1),
    "a mask in place": masked_in_place,
    "autocast off": lambda h: h * 1e2 / torch.autocast("cpu", enabled=False)(torch.sum)(h * 60, 0),
    "checkpointed": lambda h: checkpoint(lambda t: t * (t * t).rsqrt() * t, h, use_reentrant=False),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_takes_fp32s_step(name):
    model = Net(lambda m, x: SPELLINGS[name](m.first(x)), first=nn.Linear(6, 4))
    nn.init.constant_(model.first.bias, 310)
    nn.init.normal_(model.first.weight, std=5)
    batches = [(x, torch.rand(4, 4)) for x, _ in classes([4])]

    def step(policy):
        trainer = trainer_for(copy.deepcopy(model), policy, lambda out, y: (out * y).mean(), SGD)
        trainer.fit(batches)
        return trainer.weights()["first.weight"] - model.first.weight.detach()

    assert relative_error(step("fp16-amp"), step("fp32")) < 0.05


@pytest.mark.parametrize("function", [F.normalize, lambda h: F.cosine_similarity(h, h.detach() + 1)])
def test_a_zero_vector_has_a_finite_gradient_and_the_others_keep_theirs(function):
    start = torch.randn(4, 4).half().index_fill(0, torch.tensor(0), 0)
    exact, leaf = start.float().requires_grad_(), start.clone().requires_grad_()
    function(exact).sum().backward()
    with Trainer(nn.Identity(), precision="fp16-amp", device="cpu").autocast():
        function(leaf).sum().backward()
    assert relative_error(leaf.grad[1:], exact.grad[1:]) < 0.01
    assert F.cosine_similarity(leaf.grad[0].float(), exact.grad[0], 0) > 0.99


def test_an_overflow_that_begins_later_is_cured_and_a_resumed_run_remembers_it(tmp_path):
    model = Net(
        lambda m, x: m.head(SPELLINGS["a norm by hand"](m.first(x))), first=nn.Linear(6, 8), head=nn.Linear(8, 3)
    )
    batches = [(x * (1000 if index >= 12 else 1), y) for index, (x, y) in enumerate(classes([16] * 60))]
    exact, whole, first, second = (trainer_for(copy.deepcopy(model), p) for p in ("fp32", *["fp16-amp"] * 3))
    losses = [each.fit(batches, batches[-8:])[-1]["val/loss"] for each in (exact, whole)]
    assert losses[1] < 1.15 * losses[0]
    first.fit(batches, max_steps=40)
    first.save(tmp_path / "a.pt")
    second.fit(batches, epochs=1, resume=tmp_path / "a.pt")
    assert_same(second.model, whole.model)
