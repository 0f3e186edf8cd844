"""The chunked loss against the plain one, for each way to spell a head and its cross entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import relative_error

from prectrain.memory.logits import ChunkedLoss
from prectrain.memory.measure import Meter

CLASSES, WIDTH = 1000, 8


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, CLASSES, bias=False))
        self.temperature = nn.Parameter(torch.tensor(0.7))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: -grad)


def flat(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), y.reshape(-1), **options)


def penalised(m, h, y):
    loss = flat(m.linear(h), y)
    return loss + 1e3 * torch.autograd.grad(loss, h, create_graph=True)[0].square().sum()


def overwritten(m, h, y):
    logits = m.linear(h)
    view, copy = logits.view(-1, CLASSES), logits * 2
    logits.mul_(3)
    return flat(view, y) + flat(copy, y)


def divided_in_place(m, h, y):
    logits = m.linear(h)
    view = logits.view(-1, CLASSES)
    logits /= 3
    return flat(view, y)


WEIGHTS = torch.linspace(0.5, 2, CLASSES)
CHUNKED = {
    "plain": lambda m, h, y: flat(m.linear(h).float(), y),
    "tied": lambda m, h, y: flat(F.linear(h, m.table.weight), y),
    "matmul": lambda m, h, y: flat(h @ m.table.weight.T + m.linear.bias, y),
    "by keyword": lambda m, h, y: flat(F.linear(h, weight=m.table.weight, bias=m.linear.bias).type_as(h), y),
    "einsum": lambda m, h, y: flat(torch.einsum("b t d, v d -> b t v", h, m.table.weight).clip(-3, 3), y),
    "einsum by columns": lambda m, h, y: F.cross_entropy(torch.einsum("...d,dv->...v", h, m.table.weight.T).mT, y),
    "mm": lambda m, h, y: flat(torch.mm(h.flatten(0, 1), m.table.weight.t()), y),
    "capped by a root": lambda m, h, y: flat((z := m.linear(h)) * 15 * torch.rsqrt(z.square() + 225), y),
    "capped": lambda m, h, y: flat(30 * torch.tanh(m.linear(h) / 30), y),
    "learned scale": lambda m, h, y: flat(m.linear(h) * m.temperature.exp(), y),
    "adapter": lambda m, h, y: flat(m.linear(h) + m.adapter(h) * 2.0, y),
    "shifted": lambda m, h, y: flat(m.linear(h)[..., :-1, :].contiguous(), y[:, 1:]),
    "masked rows": lambda m, h, y: F.cross_entropy(m.linear(h)[y > 300], y[y > 300]),
    "padded vocabulary": lambda m, h, y: flat(m.linear(h)[..., :990], y.clamp(max=989)),
    "transposed": lambda m, h, y: nn.CrossEntropyLoss()(m.linear(h).transpose(1, 2), y),
    "permuted": lambda m, h, y: F.cross_entropy(m.linear(h)[:, 1:].permute(0, 2, 1), y[:, 1:]),
    "smoothed and weighted": lambda m, h, y: flat(m.linear(h), y, label_smoothing=0.1, weight=WEIGHTS),
    "other ignored label": lambda m, h, y: flat(m.linear(h), y.clamp(min=0), ignore_index=0),
    "summed": lambda m, h, y: flat(m.linear(h), y, reduction="sum"),
    "by token": lambda m, h, y: (flat(m.linear(h), y, reduction="none") * h[..., 0].flatten().abs()).mean(),
    "nll": lambda m, h, y: F.nll_loss(F.log_softmax(m.linear(h), dim=2).flatten(0, 1), y.flatten()),
    "gradient penalty": penalised,
}
WHOLE = {
    "other loss": lambda m, h, y: m.linear(h).logsumexp(-1).square().mean(),
    "soft labels": lambda m, h, y: F.cross_entropy(m.linear(h)[0], (h[0] @ m.table.weight.T).softmax(-1)),
    "by row": lambda m, h, y: flat(m.linear(h) * h[..., :1], y),
    "one class": lambda m, h, y: m.linear(h)[..., 3].mean(),
    "custom function": lambda m, h, y: flat(Reversed.apply(m.linear(h)), y),
    "no gradient": lambda m, h, y: flat(torch.no_grad()(m.linear)(h), y) * h.mean(),
    "overwritten": overwritten,
    "divided in place": divided_in_place,
}


def run(loss_of, mode, rows=(3, 100)):
    torch.manual_seed(0)
    model, ids = Head(), torch.randint(CLASSES, rows)
    with Meter(ids.device) as meter, mode:
        loss = loss_of(model, model.table(ids), ids.masked_fill(ids < 200, -100))
        loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}, meter.peak


@pytest.mark.parametrize("name", [*CHUNKED, *WHOLE])
def test_each_spelling_gives_the_plain_loss_and_gradients(name):
    loss_of, mode = (CHUNKED | WHOLE)[name], ChunkedLoss({CLASSES})
    (loss, grads, _), (plain_loss, plain_grads, _) = run(loss_of, mode), run(loss_of, torch.enable_grad())
    assert mode.used == (name in CHUNKED)
    assert grads.keys() == plain_grads.keys()
    assert (
        max(relative_error(loss, plain_loss), *(relative_error(grads[key], plain_grads[key]) for key in grads)) < 1e-5
    )


@pytest.mark.parametrize("name", ["capped", "adapter", "transposed", "shifted"])
def test_the_logits_are_never_held(name):
    *_, peak = run(CHUNKED[name], ChunkedLoss({CLASSES}), rows=(4, 1000))
    assert peak < 0.4 * 4 * 1000 * CLASSES * 4


def test_chunks_of_a_half_precision_gradient_are_added_in_fp32():
    torch.manual_seed(0)
    weight, hidden = torch.randn(CLASSES, WIDTH).bfloat16(), (torch.rand(48 * 128, WIDTH) / 10).bfloat16()
    labels, grads = torch.randint(3, hidden.shape[:1]), []
    for dtype, mode in ((torch.bfloat16, ChunkedLoss({CLASSES})), (torch.float32, torch.enable_grad())):
        own = weight.to(dtype).clone().requires_grad_()
        with mode:
            grads += torch.autograd.grad(F.cross_entropy(F.linear(hidden.to(dtype), own).float(), labels), own)
    assert relative_error(*grads) < 3e-3


def test_logits_that_are_read_after_the_update_are_those_from_before_it():
    torch.manual_seed(0)
    model, hidden, labels = Head(), torch.randn(300, WIDTH), torch.randint(CLASSES, (300,))
    expected = model.linear(hidden).detach() / 2
    with ChunkedLoss({CLASSES}):
        logits = model.linear(hidden) / 2
        F.cross_entropy(logits, labels).backward()
        model.linear.weight.data.zero_()
        assert logits.shape == (300, CLASSES) and logits.requires_grad and logits.value is None
        torch.testing.assert_close(logits.detach(), expected)
