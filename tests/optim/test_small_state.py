"""`state="8bit"`: Adam's moments in a byte each."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from toys import assert_same, classes, mlp, relative_error, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.optim import flat, fused
from prectrain.optim.formats import ByteMoments, unpack
from prectrain.trainer import engine_of


def small(name, **options):
    return PrecisionPolicy(name, state="8bit", audit="off", **options)


@pytest.fixture(params=["kernel", "general path"])
def path(request, monkeypatch):
    if request.param != "kernel":
        monkeypatch.setattr(fused, "_module_name", lambda device: "")
        monkeypatch.setattr(flat, "CPU_CHUNK", 512)


SCALES = {  # of two neighbours' gradients, at a step. The second is the one judged.
    "all alike": lambda step: [1.0, 1.0],
    "half of them fall 100-fold": lambda step: [1.0, 1.0 if step < 100 else 0.01],
    "beside neighbours 1,000 times larger": lambda step: [1.0, 1e-3],
    "beside neighbours 10,000 times larger": lambda step: [1.0, 1e-4],
    "all near 3e-7": lambda step: [3e-7, 3e-7],
}


def test_small_gradients_keep_their_step_size():
    model = nn.ParameterList([torch.zeros(len(SCALES), 1024)])
    exact = nn.Parameter(model[0].detach().clone())
    (update,) = engine_of(Trainer(model, None, optim.Adam, small("fp32"), "cpu")).updates.values()
    reference, totals = optim.Adam([exact]), torch.zeros(2, len(SCALES))
    for step in range(3000):
        scales = torch.tensor([scale(step) for scale in SCALES.values()]).repeat(1, 512)
        exact.grad = (torch.randn_like(scales) + 0.3) * scales
        update.step({model[0]: exact.grad}, 1.0)
        reference.step()
        for total, weight in zip(totals, (model[0].data, exact.data), strict=True):
            total += weight[:, 1::2].abs().mean(1) * (step >= 2500)
            weight.zero_()
    assert (totals[0] / totals[1]).tolist() == pytest.approx([1] * len(SCALES), abs=0.05)


def image_model():
    torch.manual_seed(0)
    body = nn.Linear(6, 72), nn.Unflatten(1, (8, 3, 3)), nn.Conv2d(8, 9, 3), nn.Flatten(), nn.Linear(9, 3)
    return nn.Sequential(*body)


def moved(trainer):
    start = image_model().state_dict()
    return torch.cat([(value - start[name]).flatten() for name, value in trainer.weights().items()])


@pytest.mark.parametrize("name", ["fp32", "bf16-amp", "bf16-pure", "fp16-pure"])
@pytest.mark.parametrize("optimizer", [optim.AdamW, partial(optim.Adam, amsgrad=True, weight_decay=0.1, fused=True)])
def test_training_follows_fp32_state(name, optimizer, path):
    ours, expected = (trainer_for(image_model(), each, optimizer=optimizer) for each in (small(name), "fp32"))
    for trainer in (ours, expected):
        trainer.fit(classes(), epochs=5)
    assert relative_error(moved(ours), moved(expected)) < 0.08
    assert "8bit state" in str(ours.plan)
    states = ours.optimizers["model"].state.values()
    assert {value.itemsize for state in states for key, value in state.items() if key != "step"} == {1}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", ["fp32", "bf16-pure"])
def test_a_run_resumes_to_the_same_bits(name, layout, path, tmp_path):
    whole, stopped, resumed = (trainer_for(image_model().to(memory_format=layout), small(name)) for _ in range(3))
    whole.fit(classes(), epochs=3)
    stopped.fit(classes(), epochs=2)
    stopped.save(tmp_path / "a.pt")
    resumed.fit(classes(), epochs=3, resume=tmp_path / "a.pt")
    assert_same(resumed.weights(), whole.weights())


@pytest.mark.parametrize("name", ["fp32", "bf16-pure"])
@pytest.mark.parametrize("states", [("auto", "8bit"), ("8bit", "auto"), ("8bit", "8bit")])
def test_checkpoints_convert_both_ways_and_between_layouts(name, states, tmp_path):
    first, second = (PrecisionPolicy(name, state=state) for state in states)
    whole, stopped = (trainer_for(image_model(), first, optimizer=optim.AdamW) for _ in range(2))
    resumed = trainer_for(image_model().to(memory_format=torch.channels_last), second, optimizer=optim.AdamW)
    whole.fit(classes(), epochs=3)
    stopped.fit(classes(), epochs=2)
    stopped.save(tmp_path / "a.pt")
    resumed.fit(classes(), epochs=3, resume=tmp_path / "a.pt")
    assert relative_error(moved(resumed) - moved(stopped), moved(whole) - moved(stopped)) < 0.1
    state = resumed.optimizers["model"].state[resumed.model[2].weight]
    assert (state["exp_avg"].itemsize == 1) == (states[1] == "8bit") and state["step"] == 12


def test_the_state_follows_a_change_of_policy():
    trainer, expected = (trainer_for(image_model(), optimizer=optim.AdamW) for _ in range(2))
    for policy in (small("fp32"), small("bf16-pure"), PrecisionPolicy("fp32")):
        trainer.policy = policy
        for each in (trainer, expected):
            each.fit(classes())
        state = trainer.optimizers["model"].state[trainer.model[0].weight]
        assert state["exp_avg"].dtype == (torch.int8 if policy.state == "8bit" else torch.float32)
    assert relative_error(moved(trainer), moved(expected)) < 0.08


@pytest.mark.parametrize("size", [0.0, 1e-40, 1e-12, 1.0, 1e37, torch.inf])
def test_moments_of_any_size_decode_to_finite_values_that_encode_to_themselves(size):
    square = torch.rand(300).pow(8) * size
    state, weight = {"exp_avg": torch.randn(300).clamp(-2, 2) * square.sqrt(), "exp_avg_sq": square}, torch.zeros(300)
    ByteMoments().convert(state, weight)
    decoded = unpack(copy.copy(state))
    assert all(value.isfinite().all() for value in decoded.values())
    if 1e-20 < size < 1e38:
        torch.testing.assert_close(decoded["exp_avg_sq"], square, rtol=1 / 16, atol=size * 2.0**-30)
    ByteMoments().convert(unpack(state, torch.bfloat16), weight)
    assert_same(unpack(state), decoded)


@pytest.mark.parametrize(
    ("name", "update", "limit"), [("bf16-pure", "kahan", 8), ("bf16-pure", "stochastic", 6), ("bf16-amp", "auto", 10)]
)
def test_bytes_a_parameter(name, update, limit, tmp_path):
    model = nn.Linear(6, 50_000)
    trainer = trainer_for(model, small(name, update=update))
    trainer.fit(classes([2, 2]))
    trainer.backward(model.weight.sum() + model.bias.sum())
    held = [t for p in model.parameters() for t in (p, p.grad, *trainer.optimizers["model"].state[p].values())]
    held += engine_of(trainer).weights.extra.values()
    assert sum(t.untyped_storage().nbytes() for t in held) / 350_000 == pytest.approx(limit, abs=0.01)
    trainer.save(tmp_path / "a.pt")
    assert (tmp_path / "a.pt").stat().st_size / 350_000 < 6.2


@pytest.mark.parametrize("optimizer", [partial(optim.SGD, momentum=0.9), type("Mine", (optim.AdamW,), {})])
def test_another_optimizer_is_refused(optimizer):
    with pytest.raises(PrectrainError, match=r"state='8bit' stores the moments of torch.optim.Adam and AdamW, but"):
        trainer_for(mlp(), small("bf16-amp"), optimizer=optimizer)
