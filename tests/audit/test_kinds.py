"""Each kind of silent damage ends where a plain fp32 loop does, under default settings, and not without the audit."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import ADAM, Net, plain_loop, trainer_for

from prectrain import PrecisionPolicy

STEPS = 100


def noise(rows=32, columns=6):
    return list(torch.randn(4, rows, columns))


def linear_data():
    return [(x, x[:, :1] - 0.5 * x[:, 1:2]) for x in noise()]


def small_mlp(outputs=1):
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, outputs))


def saturated_cap():
    model = Net(lambda m, x: 30 * (m.head(30 * x) / 30).tanh(), head=nn.Linear(6, 4))
    nn.init.zeros_(model.head.weight)
    nn.init.constant_(model.head.bias, 110.0)
    return model, F.cross_entropy, [(x, x[:, :4].argmax(1)) for x in noise()]


def small_steps_lost():
    def forward(m, x):
        state, velocity = m.encoder(x), m.velocity(x)
        for _ in range(40):
            state = state + 0.025 * velocity
        return state

    model = Net(forward, encoder=nn.Linear(6, 6).requires_grad_(False), velocity=nn.Linear(6, 6))
    model.encoder.weight.mul_(20)
    return model, F.mse_loss, [(x, model.encoder(x) + 0.5 * x.roll(1, 1)) for x in noise()]


def adapter_below_the_last_digit():
    base, wanted = nn.Parameter(torch.randn(16, 16), requires_grad=False), 0.4 * torch.randn(16, 2)
    model = Net(lambda m, x: F.linear(x, m.base + 0.01 * m.factor @ m.factor.T), base=base)
    model.factor = nn.Parameter(0.1 * torch.randn(16, 2))
    return model, F.mse_loss, [(x, F.linear(x, base + 0.01 * wanted @ wanted.T)) for x in noise(32, 16)]


def values_near_1000():
    model = small_mlp()
    nn.init.constant_(model[2].bias, 1000.0)
    return model, F.mse_loss, [(x, 1000 + y) for x, y in linear_data()]


def choice_by_a_rounded_frozen_bias():
    def choose(m, x):
        return (m.gate(x).sigmoid() + m.balance).argmax(1, keepdim=True)

    model = Net(lambda m, x: m.experts(x).gather(1, choose(m, x)), experts=nn.Linear(6, 8))
    model.gate = nn.Linear(6, 8, bias=False).requires_grad_(False)
    model.balance = nn.Parameter(7 + 0.015 * torch.linspace(-1, 1, 8), requires_grad=False)
    model.gate.weight.mul_(0.1)
    truth = 0.3 * torch.randn(6, 8)
    return model, F.mse_loss, [(x, (x @ truth).gather(1, choose(model, x))) for x in noise(128)]


def comparison_in_half():
    def forward(m, x):
        out = m.body(x)
        return torch.where(m.time < 1 - torch.zeros_like(out), out, 0)

    model = Net(forward, body=small_mlp(256), time=torch.tensor(0.999))
    return model, F.mse_loss, [(x, y.expand(-1, 256)) for x, y in linear_data()]


def ids_stored_with_features():
    def forward(m, x):
        record = m.first(x[:, :6]).clone()
        record[:, -1] = x[:, 6]
        return record[:, :1] + m.values(record[:, -1].long())

    model = Net(forward, first=nn.Linear(6, 16), values=nn.Embedding(1025, 1))
    nn.init.zeros_(model.values.weight)
    drawn = [(x, torch.randint(900, 1000, (256, 1))) for x in noise(256)]
    return model, F.mse_loss, [(torch.cat([x, ids], 1), 0.5 * (ids % 2)) for x, ids in drawn]


def scores_that_tie():
    def forward(m, x):
        query, passage = (F.normalize(m.centre + 0.012 * m.body(each), dim=1) for each in x.chunk(2, 1))
        return query @ passage.T / 0.0007

    model = Net(forward, body=nn.Linear(6, 16), centre=torch.ones(16))
    return model, F.cross_entropy, [(torch.cat([x, x], 1), torch.arange(32)) for x in noise()]


def offset_that_arrives_late():
    def forward(m, x):
        m.steps.add_(1)
        return m.head(m.norm(m.first(x + 1000 * (m.steps > 40))))

    model = Net(forward, first=nn.Linear(6, 16), norm=nn.BatchNorm1d(16), head=nn.Linear(16, 1))
    model.register_buffer("steps", torch.tensor(0))
    return model, F.mse_loss, [(x, y - y.mean()) for x, y in linear_data()]


def offset_in_some_batches():
    batches = [(x + 800 * (n == 1), y - y.mean()) for n, (x, y) in enumerate(linear_data())]
    model = Net(lambda m, x: m.head(m.norm(m.first(x))), first=nn.Linear(6, 16), norm=nn.BatchNorm1d(16))
    model.head = nn.Linear(16, 1)
    return model, F.mse_loss, batches


def offset_beside_noisy_labels():
    """The error is at first below the noise, and then grows too slowly to stand out in the gradient."""
    model = nn.Sequential(nn.Linear(6, 1))
    nn.init.zeros_(model[0].weight)
    nn.init.constant_(model[0].bias, 300.0)
    return model, F.mse_loss, [(x, 300 + y + 2 * torch.randn_like(y)) for x, y in linear_data()]


def difference_of_two_near_values():
    model = Net(lambda m, x: (m.body(1.002 * x) - m.body(x)) / 0.002, body=nn.Linear(6, 1))
    return model, F.mse_loss, linear_data()


class SummedInHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        total = torch.zeros_like(weight)
        for part in (slope * x.to(slope.dtype)).split(1):
            total += part
        return None, total


def gradient_summed_in_half():
    """The first and the last row cancel, and all that lies between them is too small to change the sum."""
    model = Net(lambda m, x: SummedInHalf.apply(x, m.head), head=nn.Parameter(torch.zeros(1, 1)))
    ends = torch.zeros(32, 1)
    ends[0], ends[-1] = 512, -512
    return (
        model,
        lambda out, y: F.mse_loss(out, y) + (out * ends).mean(),
        [(torch.ones(32, 1), torch.full((32, 1), 0.5))] * 4,
    )


class Guided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out, error):
        ctx.slope = 2 * error / error.numel()
        return error.square().mean()

    @staticmethod
    def backward(ctx, _):
        return ctx.slope, None


def gradient_given_by_hand():
    return small_mlp(), lambda out, y: Guided.apply(out, out.detach() - y) + 0.01 * out.square().mean(), linear_data()


def hook_that_clamps():
    def forward(m, x):
        out = m.body(x)
        if out.requires_grad:
            out.register_hook(lambda grad: grad.clamp(-1, 1))
        return out

    return Net(forward, body=small_mlp()), F.mse_loss, skewed_data()


def skewed_data():
    """The mean is far from the median, which is what clamped gradients would find."""
    return [(x, 4.0 * (torch.arange(32) % 4 == 0)[:, None]) for x in noise()]


def inner_gradient_that_underflows():
    def forward(m, x):
        x = x.clone().requires_grad_()
        with torch.enable_grad():
            (slope,) = torch.autograd.grad((1e-5 * m.critic(x)).square().mean(), x)
        return m.body(slope.sign())

    model = Net(forward, critic=nn.Linear(6, 1, bias=False).requires_grad_(False), body=nn.Linear(6, 1))
    return model, F.mse_loss, [(x, model.critic(x).sign()) for x in noise()]


KINDS = {  # the policy, and the layers that the cure puts in fp32, or else the policy that it changes to
    saturated_cap: ("bf16-amp", None),
    small_steps_lost: ("bf16-amp", {"encoder"}),
    adapter_below_the_last_digit: ("bf16-amp", "fp32"),
    values_near_1000: ("bf16-pure", {"2"}),
    choice_by_a_rounded_frozen_bias: ("bf16-pure", None),
    comparison_in_half: ("bf16-amp", None),
    ids_stored_with_features: ("bf16-amp", {"first"}),
    scores_that_tie: ("bf16-amp", None),
    offset_that_arrives_late: ("bf16-amp", {"first"}),
    offset_in_some_batches: ("bf16-amp", {"first"}),
    offset_beside_noisy_labels: ("bf16-amp", {"0"}),
    difference_of_two_near_values: ("bf16-amp", {"body"}),
    gradient_summed_in_half: ("bf16-pure", "fp32"),
    gradient_given_by_hand: ("fp16-amp", "bf16-amp"),
    hook_that_clamps: ("fp16-amp", "bf16-amp"),
    inner_gradient_that_underflows: ("fp16-amp", {"critic"}),
}


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_it_learns_as_in_fp32(kind):
    torch.manual_seed(0)
    (model, loss, batches), (name, cure) = kind(), KINDS[kind]

    def recorded(out, y):
        losses.append(loss(out, y))
        return losses[-1]

    def trained(precision):
        trainer = trainer_for(copy.deepcopy(model), precision, loss, ADAM)
        trainer.fit(batches, max_steps=STEPS)
        return trainer, trainer.history[-1]["train/loss"]

    losses = []
    plain_loop(model, batches, ADAM, recorded, STEPS // 4)
    first, best = (sum(each.item() for each in epoch) / 4 for epoch in (losses[:4], losses[-4:]))
    (cured, last), (_, unaudited) = trained(name), trained(PrecisionPolicy(name, audit="off"))
    assert last <= best + 0.03 * (first - best) < unaudited
    (finding,) = cured.findings
    assert "test_kinds.py" in finding.where + finding.origin
    if isinstance(cure, set):
        assert cured.policy == PrecisionPolicy(name, dict.fromkeys(cure, "fp32"))
    elif cure:
        assert cured.policy == PrecisionPolicy(cure)


def test_a_task_with_a_faint_gradient_learns_as_in_fp32():
    def loss(out, y):
        return F.mse_loss(out[:, :1], y[:, :1]) + 1e-3 * F.mse_loss(out[:, 1:], y[:, 1:])

    def error(model):
        with torch.no_grad():
            return sum(float(F.mse_loss(model.faint(x), y[:, 1:])) for x, y in batches) / len(batches)

    model = Net(lambda m, x: torch.cat([m.noisy(x), m.faint(x)], 1), noisy=small_mlp(), faint=small_mlp())
    nn.init.constant_(model.faint[2].bias, 500.0)
    batches = [(x, torch.cat([torch.randn_like(y), 500 + y], 1)) for x, y in linear_data()]
    best = error(plain_loop(model, batches, ADAM, loss, STEPS // 4))
    cured, unaudited = (
        trainer_for(copy.deepcopy(model), PrecisionPolicy("bf16-amp", audit=audit), loss) for audit in ("widen", "off")
    )
    for trainer in (cured, unaudited):
        trainer.fit(batches, max_steps=STEPS)
    assert cured.policy.layers == {"faint.2": "fp32"}
    assert error(cured.model) < 1.2 * best < error(unaudited.model)


@pytest.mark.parametrize("register", [nn.Module.register_buffer, setattr])
def test_a_running_average_that_starts_as_an_activation_keeps_its_updates(register):
    def forward(m, x):
        out = m.body(x)
        mean = out.detach().mean()
        m.average = mean if m.average is None else m.average + 0.001 * (mean + 8 - m.average)
        return out

    model = Net(forward, body=nn.Linear(6, 1))
    register(model, "average", None)
    nn.init.constant_(model.body.bias, 8.0)
    batches = [(x, 8 + y) for x, y in linear_data()]
    trainer = trainer_for(copy.deepcopy(model), "bf16-amp", F.mse_loss)
    trainer.fit(batches, epochs=10)
    expected = plain_loop(model, batches, ADAM, F.mse_loss, 10).average
    assert float(trainer.model.average) == pytest.approx(float(expected), abs=0.05)
