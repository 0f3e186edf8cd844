"""Small tensors that stay in fp32: each spelling gives fp32's value, is reported once, and widens no activation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint
from toys import COMPUTE, HALF_POLICIES, Net, classes, relative_error, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer

POSITIONS = torch.arange(4000, 4016)
TIMES = torch.linspace(4000.3, 4900.7, 16)
RATES = 0.9 ** torch.arange(8.0)
SCHEDULE = (1 - torch.linspace(1e-5, 1e-4, 1000)).cumprod(0)
BOXES = torch.tensor([[4001.0, 4003, 4402, 4406], [3001, 3001, 3004, 3006]]).repeat(20000, 1)
IMAGE = 100 + torch.rand(2, 1, 12, 12, generator=torch.Generator().manual_seed(0))
WINDOW = torch.full((1, 1, 3, 3), 1 / 9)
BLUR = nn.Conv2d(1, 1, 3, bias=False).requires_grad_(False)
BLUR.weight.copy_(WINDOW)


def variance(blur):
    return blur(IMAGE * IMAGE) - blur(IMAGE) ** 2


def area(boxes):
    x1, y1, x2, y2 = boxes.unbind(1)
    return 1 / ((x2 - x1) * (y2 - y1))


# Each is handed an activation, of which it uses the dtype.
MADE = {
    "arange": lambda h: torch.arange(5000, dtype=h.dtype).sin(),
    "linspace": lambda h: (torch.linspace(0, 1, 999, dtype=h.dtype, device=h.device) * 5000).cos(),
    "logspace": lambda h: torch.logspace(3, 4, 9, dtype=h.dtype).sin(),
    "meshgrid": lambda h: sum(torch.meshgrid([torch.arange(4090, 4099, dtype=h.dtype)] * 2, indexing="ij")).sin(),
    "tensor": lambda h: torch.tensor([4001.0, 4003.0], dtype=h.dtype).sin(),
    "as_tensor": lambda h: torch.as_tensor(TIMES, dtype=h.dtype).sin(),
    "new_tensor": lambda h: 1 - h.new_tensor([0.9999, 0.9998]),
    "full": lambda h: torch.full((4,), 4001, dtype=h.dtype).sin(),
    "new_full": lambda h: 1 - h.new_full((4,), 0.9999),
    "rand": lambda h: (torch.rand(200000, dtype=h.dtype) < 1e-4).sum() + 1,
    "rand_like": lambda h: (torch.rand_like(h.repeat(50, 50)) < 1e-4).sum() + 1,
    "randint": lambda h: torch.randint(4000, 5000, (16,), dtype=h.dtype) % 2,
}
CAST = {
    "to": lambda h: 1 - SCHEDULE.to(h.dtype)[:4],
    "to, by keyword": lambda h: 1 - SCHEDULE[:4].to(device=h.device, dtype=h.dtype),
    "to a tensor": lambda h: 1 - SCHEDULE[:4].to(h),
    "type_as": lambda h: TIMES.type_as(h).sin(),
    "type": lambda h: TIMES.type(h.dtype).sin(),
    "type by name": lambda h: TIMES.type(h.type()).sin(),
    "half": lambda h: getattr(TIMES, {torch.float16: "half", torch.bfloat16: "bfloat16"}.get(h.dtype, "float"))().sin(),
    "integers": lambda h: ((POSITIONS + 1).to(h.dtype)[:, None] * RATES.to(h.dtype)).sin(),
    "float64": lambda h: TIMES.double().to(h.dtype).sin(),
    "as an index": lambda h: (POSITIONS + 1).to(h.dtype).long() % 2,
    "many boxes": lambda h: area(BOXES.to(h.dtype)),
    "boxes moved by a prediction": lambda h: area(BOXES[:8].to(h.dtype) + h[:, :4] * 0),
    "a decay": lambda h: (h * 0 + 1) * SCHEDULE[6].to(h.dtype).expand(8) - 1,
    "frequencies that are weights": lambda h: (TIMES.to(h.dtype)[:, None] * (h[0] * 0 + 1)).sin(),
}
PRODUCTS = {
    "matmul": lambda h: (TIMES[:, None] @ RATES[None]).sin(),
    "mm": lambda h: torch.mm(TIMES[:, None], RATES[None]).sin(),
    "bmm": lambda h: torch.bmm(TIMES[None, :, None], RATES[None, None]).sin(),
    "einsum": lambda h: torch.einsum("...ik,kj->...ij", TIMES.view(1, 8, 2), RATES.view(2, 4)).sin(),
    "tensordot": lambda h: torch.tensordot(TIMES, RATES, dims=0).sin(),
    "linear": lambda h: F.linear(TIMES[:, None], RATES[:, None]).sin(),
    "learnt rates": lambda h: ((TIMES + h.float().sum() * 0)[:, None] @ (RATES + h.float()[0] * 0)[None]).sin(),
    "a fixed projection": lambda h: (BOXES[:8] @ RATES.view(4, 2)).sin(),
    "conv2d": lambda h: variance(lambda image: F.conv2d(image, WINDOW)),
    "conv1d": lambda h: variance(lambda image: F.conv1d(image[:, 0, :1], WINDOW[0, :, :1] * 3)),
    "a frozen blur": lambda h: variance(BLUR),
}
SPELLINGS = MADE | CAST | PRODUCTS


def activation(policy, *shape):
    return torch.randn(shape or (8, 8)).to(COMPUTE[policy]).requires_grad_()


def under(policy, function, h, **options):
    trainer = Trainer(nn.Identity(), precision=PrecisionPolicy(policy, **options), device="cpu")
    torch.manual_seed(0)
    with trainer.autocast():
        return function(h), trainer.repairs


@pytest.mark.parametrize("policy", ["bf16-pure", "fp16-amp"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_fp32s_value_and_is_reported(name, policy):
    function, h = SPELLINGS[name], activation(policy)
    torch.manual_seed(0)
    expected = function(h.float())
    result, repairs = under(policy, lambda h: [function(h), function(h)][0], h)
    assert relative_error(result, expected) < 1e-4
    assert 1 <= len(repairs) <= 2 and all("test_kept.py:" in repair.where for repair in repairs)
    assert not relative_error(under(policy, function, h, repair="none")[0], expected) < 0.02
    with pytest.raises(PrectrainError, match="repair=strict"):
        under(policy, function, h, repair="strict")


@pytest.mark.parametrize("draw", [lambda t: t.uniform_(), lambda t: (-t.exponential_()).exp()])
def test_a_draw_in_place_is_neither_0_nor_1_too_often(draw):
    drawn, repairs = under("bf16-amp", lambda h: draw(h.new_empty(100000)), activation("bf16-amp"))
    assert (drawn == 0).sum() == 0 and (drawn == 1).sum() == 0 and len(repairs) == 1
    assert (drawn < 1e-3).sum() == pytest.approx(100, abs=35)


def written(destination, write):
    write(destination)
    return destination


def kept(h):
    return torch.linspace(0.5, 1, h.shape[-1]).to(h.dtype)


# Each is right in stock torch, where `kept(h)` has the dtype of `h`.
CONSUMERS = {
    "add": lambda h: h + kept(h),
    "mul": lambda h: kept(h).sqrt()[None] * h,
    "div": lambda h: h / kept(h),
    "where": lambda h: torch.where(h > 0, h, kept(h)),
    "cat": lambda h: torch.cat([h, kept(h)[None]]),
    "lerp": lambda h: torch.lerp(h, h * 2, kept(h)),
    "addcmul": lambda h: torch.addcmul(h, h, kept(h)),
    "noise": lambda h: h + 0 * torch.randn_like(h),
    "linear": lambda h: F.linear(kept(h).expand_as(h), h),
    "norm": lambda h: h + F.layer_norm(kept(h).expand_as(h), h.shape[-1:], h[0]),
    "in place": lambda h: h.clone().mul_(kept(h)),
    "assigned": lambda h: written(h.clone(), lambda z: z.__setitem__(torch.tensor([0]), kept(h))),
    "as a destination": lambda h: h + torch.zeros(h.shape).to(h).index_add_(0, torch.arange(len(h)), h),
    "type_as": lambda h: h.type_as(kept(h)),
    "autocast off": lambda h: torch.autocast("cpu", enabled=False)(torch.matmul)(h, kept(h).diag()),
    "bits": lambda h: h * (kept(h).view(torch.int16) > 0),
    "its own minimum": lambda h: h + torch.full_like(kept(h), torch.finfo(kept(h).dtype).min) + h * 0,
}


@pytest.mark.parametrize("policy", ["bf16-pure", "fp16-amp"])
@pytest.mark.parametrize("name", CONSUMERS)
def test_a_large_activation_keeps_its_dtype_and_nothing_is_reported(name, policy):
    h = activation(policy, 128, 128)
    result, _ = under(policy, CONSUMERS[name], h, repair="strict")
    assert result.dtype == h.dtype
    assert relative_error(result, CONSUMERS[name](h).double()) < 0.01


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h.float().to(h.dtype),  # it needs a gradient
        lambda h: torch.ones(300, 300).to(h.dtype),
        lambda h: torch.ones(1, 128, 64).to(h.dtype),
        lambda h: torch.cat([torch.tensor([], dtype=h.dtype), h]),  # as a key-value cache starts
        lambda h: (h > 0).to(h.dtype),
        lambda h: h.float() @ h.float().T,
        lambda h: F.linear(torch.ones(1, 8), nn.Parameter(torch.ones(8, 8), requires_grad=False)),
        lambda h: torch.ones(8, 1) @ nn.Parameter(torch.ones(8, 1)).T,
    ],
)
def test_activations_masks_attention_and_weights_are_narrowed_as_ever(function):
    assert under("bf16-amp", function, activation("bf16-amp"))[0].dtype == torch.bfloat16


def test_a_tensor_asked_for_in_fp32_widens_and_a_cast_is_a_copy():
    def function(h):
        SCHEDULE.to(h.dtype).zero_()
        return h + kept(h).float()

    assert under("bf16-amp", function, activation("bf16-amp", 128, 128))[0].dtype == torch.float32
    assert SCHEDULE.all()


LISTED = {
    "softmax": lambda h: h.softmax(1),
    "log_softmax": lambda h: F.log_softmax(h, dim=1),
    "logsumexp": lambda h: h.logsumexp(1),
    "sum": lambda h: torch.sum(h, dim=(0, 1)),
    "prod": lambda h: h.prod(1),
    "cumsum": lambda h: h.cumsum(0),
    "cumprod": lambda h: torch.cumprod(input=h, dim=0),
    "exp": lambda h: h.exp(),
    "log": lambda h: h.abs().log(),
    "pow": lambda h: h**2 + 2**h,
    "torch.norm": torch.norm,
    "norm": lambda h: h.norm() + torch.linalg.vector_norm(h) + torch.linalg.norm(h),
    "var": lambda h: h.var(1),
    "nansum": lambda h: h.nansum(),
    "trace": lambda h: h.trace(),
}


@pytest.mark.parametrize("policy", HALF_POLICIES[:3])
@pytest.mark.parametrize("name", LISTED)
def test_cudas_fp32_list_is_part_of_the_policy(name, policy):
    h = activation(policy)
    assert torch.equal(under(policy, LISTED[name], h, repair="none")[0], LISTED[name](h.float()))


def test_the_list_respects_a_dtype_and_autocast_being_off():
    off = torch.autocast("cpu", enabled=False)(torch.exp)
    results, _ = under("bf16-amp", lambda h: [h.sum(dtype=h.dtype), off(h)], activation("bf16-amp"))
    assert {result.dtype for result in results} == {torch.bfloat16}


@pytest.mark.parametrize("policy", ["bf16-pure", "fp16-amp"])
def test_compiled_in_one_graph_with_the_eager_result(policy):
    def block(h):
        position = torch.arange(4000, 4000 + len(h), dtype=h.dtype)
        angle = position[:, None] @ RATES.to(h)[None] + TIMES[:, None] @ RATES[None]
        first, second = angle.chunk(2, 1)
        rows = torch.arange(len(h)).flip(0)
        return h.index_select(0, rows) + torch.cat([first.sin(), second.cos()], 1).repeat(1, 64)

    def forward(m, x):
        h = checkpoint(block, m.first(x), use_reentrant=False) * (1 - SCHEDULE.to(COMPUTE[policy])[3]) * 1e4
        assert h.dtype == COMPUTE[policy] and torch.randn_like(h).dtype == torch.float32
        return m.head(h * h.softmax(1).cumsum(1))

    torch.compiler.reset()
    model = Net(forward, first=nn.Linear(6, 512), head=nn.Linear(512, 3))
    unaudited = PrecisionPolicy(policy, audit="off")
    eager = trainer_for(copy.deepcopy(model), unaudited)
    compiled = trainer_for(model, unaudited, compile={"backend": aot_eager, "fullgraph": True})
    rows = [trainer.fit(classes(), epochs=2)[-1] for trainer in (eager, compiled)]
    assert rows[1] == pytest.approx(rows[0], rel=1e-3)
    assert [repair.op for repair in compiled.repairs] == [repair.op for repair in eager.repairs] != []


def test_a_repair_that_matters_only_later_is_reported_at_the_next_audited_step():
    def forward(m, x):
        h = m.first(x)
        return h + torch.arange(len(h), dtype=h.dtype)[:, None].sin()

    trainer = trainer_for(Net(forward, first=nn.Linear(6, 3)), "bf16-amp")
    trainer.fit(classes([16] * 2))
    assert not trainer.repairs
    trainer.fit(classes([600] * 4))
    assert [repair.op for repair in trainer.repairs] == ["arange"]
