"""fp16 products and sums that are infinite from finite operands."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint
from toys import Net, assert_same, classes, relative_error, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer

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
    "addcmul": lambda h: torch.addcmul(h, h, h) / 1e5,
    "a mask": lambda h: h * (h * 0 - 40 + torch.full_like(h, LOWEST)).softmax(1),
    "a mask in place": masked_in_place,
    "autocast off": lambda h: h * 1e2 / torch.autocast("cpu", enabled=False)(torch.sum)(h * 60, 0),
    "checkpointed": lambda h: checkpoint(lambda t: t * (t * t).rsqrt() * t, h, use_reentrant=False),
}


def scoped(**options):
    return Trainer(nn.Identity(), precision=PrecisionPolicy("fp16-amp", **options), device="cpu")


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_fp32s_value_and_gradient(name):
    start, trainer = (300 + 20 * torch.rand(4, 4)).half(), scoped()
    exact = start.float().requires_grad_()
    expected, weights = SPELLINGS[name](exact), 100 * torch.rand(4, 4)
    (expected * weights).sum().backward()
    for _ in range(2):  # found, and then remembered
        leaf = start.clone().requires_grad_()
        with trainer.autocast():
            result = SPELLINGS[name](leaf)
            (result * weights).sum().backward()
        assert relative_error(result, expected) < 2e-3 and relative_error(leaf.grad, exact.grad) < 0.02
    assert len(trainer.repairs) == 1 and "test_overflow.py:" in trainer.repairs[0].where
    with pytest.raises(PrectrainError, match="repair=strict"), scoped(repair="strict").autocast():
        SPELLINGS[name](start)


def test_what_is_infinite_in_fp32_too_and_masks_are_left_alone():
    h = torch.ones(4, 4).half()
    with scoped(repair="strict").autocast():
        results = [h + h * -torch.inf, h / (h * 0), h + h * LOWEST]
    assert {result.dtype for result in results} == {torch.float16}


@pytest.mark.parametrize("function", [F.normalize, lambda h: F.cosine_similarity(h, h.detach() + 1)])
def test_a_zero_vector_has_a_finite_gradient_and_the_others_keep_theirs(function):
    start = torch.randn(4, 4).half().index_fill(0, torch.tensor(0), 0)
    exact, leaf = start.float().requires_grad_(), start.clone().requires_grad_()
    function(exact).sum().backward()
    with scoped().autocast():
        function(leaf).sum().backward()
    assert relative_error(leaf.grad[1:], exact.grad[1:]) < 0.01
    assert F.cosine_similarity(leaf.grad[0].float(), exact.grad[0], 0) > 0.99


def loud_model():
    def forward(m, x):
        h = m.first(x)
        quiet = h.tanh() * h.tanh()
        assert quiet.dtype == torch.float16
        return m.head(h * (h * h).mean(1, keepdim=True).rsqrt() + quiet)

    return Net(forward, first=nn.Linear(6, 8), head=nn.Linear(8, 3))


def test_a_compiled_graph_widens_the_remembered_line_only():
    torch.compiler.reset()
    model, batches = loud_model(), [(x * 1000, y) for x, y in classes()]
    eager = trainer_for(copy.deepcopy(model), "fp16-amp")
    compiled = trainer_for(model, "fp16-amp", compile={"backend": aot_eager, "fullgraph": True})
    rows = [trainer.fit(batches, epochs=4)[-1] for trainer in (eager, compiled)]
    assert rows[1] == pytest.approx(rows[0], rel=1e-3)
    assert [repair.op for repair in compiled.repairs] == ["mul"]


def test_a_compiled_run_searches_again_after_a_skipped_step():
    def forward(m, x):
        h = m.first(x)
        return m.head((h @ h.T / 1e6).softmax(1) @ h.tanh())

    torch.compiler.reset()
    model = Net(forward, first=nn.Linear(6, 8), head=nn.Linear(8, 3))
    trainer = trainer_for(model, "fp16-amp", compile={"backend": "aot_eager"})
    trainer.fit(classes(), epochs=2)
    before = trainer.skipped_steps
    trainer.fit([(x * 1000, y) for x, y in classes()] * 5)
    assert [repair.op for repair in trainer.repairs] == ["matmul"] and trainer.skipped_steps - before < 10


def test_a_later_overflow_is_found_and_a_resumed_run_remembers_it(tmp_path):
    model = loud_model()
    batches = [(x * (1000 if index == 2 else 1), y) for index, (x, y) in enumerate(classes([16] * 12))]
    whole, first, second = (trainer_for(copy.deepcopy(model), "fp16-amp") for _ in range(3))
    whole.fit(batches)
    first.fit(batches, max_steps=5)
    first.save(tmp_path / "a.pt")
    second.fit(batches, epochs=1, resume=tmp_path / "a.pt")
    assert [repair.op for repair in whole.repairs] == ["mul"]
    assert_same(second.model, whole.model)
