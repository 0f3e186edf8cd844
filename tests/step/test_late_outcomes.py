"""Off the CPU the host learns late that a step was not finite. The run must end as it does on a CPU."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from toys import ADAM, POLICIES, Net, assert_same, classes, mlp, precise_state

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.base.tensors import map_tensors
from prectrain.callbacks import EMA
from prectrain.optim import scale
from prectrain.step import readback
from prectrain.trainer import engine_of

SGD = partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)
ONE_CYCLE = partial(lr_scheduler.OneCycleLR, max_lr=0.05)  # which cycles the momentum too


class Odd(optim.Optimizer):
    """Replaces its tensors, holds some outside `state`, and counts in Python."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01, "count": 0})
        self.outside = {"sums": {}}

    @torch.no_grad()
    def step(self, closure=None):
        (group,), sums = self.param_groups, self.outside["sums"]
        group["count"] += 1
        for index, param in enumerate(group["params"]):
            self.state[param]["mean"] = self.state[param].get("mean", 0) * 0.9 + param.grad
            sums.setdefault(index, torch.ones_like(param)).add_(param.grad.square() + 0.01)
            param.mul_(0.999).sub_(self.state[param]["mean"] / sums[index].sqrt(), alpha=group["lr"])


class Record(Callback):
    def __init__(self, read=False, then=None):
        self.logs, self.read, self.then = [], read, then

    def on_step_end(self, trainer, logs):
        self.logs.append(dict(logs) if self.read else logs)
        if self.then:
            self.then(trainer)


def make(policy, optimizer, device, callbacks=(), norm=False, **options):
    torch.manual_seed(0)
    model = mlp(3, *[nn.BatchNorm1d(16)] * norm)

    def loss(out, y, gain):
        return F.cross_entropy(out, y) * gain

    policy = policy if isinstance(policy, PrecisionPolicy) else PrecisionPolicy(policy, emulate="never", audit="off")
    return Trainer(model, loss, optimizer, policy, device, callbacks, **options)


def batches(count, bad=(), gain=1e6):
    return [(x, y, torch.tensor(gain if n in bad else 0.5)) for n, (x, y) in enumerate(classes([8] * count))]


def on_cpu(values):
    return {name: value.cpu() for name, value in values.items()}


@pytest.fixture
def alike(accelerator):
    """The simulated device computes as the CPU does."""
    return {"rtol": 0, "atol": 0} if accelerator == "sim" else {"rtol": 0.05, "atol": 0.02}


OTHERS = [("fp32", Odd), ("bf16-pure", optim.RMSprop), ("fp16-amp", optim.RMSprop), ("fp16-pure", SGD)]


@pytest.mark.apart("simulated_device")
@pytest.mark.parametrize(("policy", "optimizer"), [*product(POLICIES, [ADAM]), *OTHERS])
def test_a_healthy_step_reads_nothing(policy, optimizer):
    from simulated_device import reads

    counts = []
    record, accumulate = Record(then=lambda _: counts.append(len(reads))), 1 + policy.endswith("pure")
    options = {"scheduler": lr_scheduler.CosineAnnealingLR, "clip_norm": 1.0, "accumulate": accumulate}
    trainer = make(policy, optimizer, "sim", [EMA(), record], norm=True, **options)
    trainer.batch_weight = lambda batch: 8  # or trials would look for what this loss is a mean over
    trainer.fit(batches(10 * accumulate))
    assert counts[-1] == counts[1] and "waits" not in str(trainer.plan)


def halve(trainer):
    if trainer.global_step == 7:
        trainer.optimizers["model"].param_groups[0]["weight_decay"] /= 2


@pytest.mark.parametrize("gain", [100.0, torch.nan], ids=["overflow", "skip"])
@pytest.mark.parametrize(
    ("optimizer", "scheduler", "then"),
    [
        (optim.AdamW, ONE_CYCLE, None),
        (SGD, ONE_CYCLE, halve),
        (partial(SGD, dampening=0.5), partial(lr_scheduler.ExponentialLR, gamma=0.8), None),
        (Odd, lr_scheduler.LinearLR, None),
    ],
)
def test_steps_are_taken_again_as_a_cpu_takes_them(accelerator, alike, optimizer, scheduler, then, gain):
    def run(device):
        record, ema = Record(then=then), EMA(0.9)
        trainer = make("fp16-amp", optimizer, device, [ema, record], True, scheduler=scheduler, clip_norm=0.5)
        (row,) = trainer.fit(batches(14, bad=(4, 5, 13), gain=gain))
        logs = {each["step"]: [each[key] for key in ("lr", "loss_scale", "skipped_steps")] for each in record.logs}
        return on_cpu(trainer.weights()), on_cpu(ema.weights) | precise_state(trainer), row, logs

    there, here = run(accelerator), run("cpu")
    assert here[2]["skipped_steps"] == (0 if gain == 100 else 3) and there[3] == here[3]
    assert (here[2]["loss_scale"] < scale.START) == (gain == 100)
    assert_same(there[0], here[0], **alike)
    assert_same(there[1], here[1], rtol=1e-5 + alike["rtol"], atol=1e-6 + alike["atol"])
    assert there[2] == pytest.approx(here[2], rel=1e-5 + alike["rtol"])


def test_reading_logs_or_resuming_changes_no_bit(accelerator, tmp_path):
    policy, data = PrecisionPolicy("fp16-pure", update="stochastic", audit="off"), batches(10, bad=(2, 7), gain=100.0)
    quiet, read, stopped, resumed = (
        make(policy, ADAM, accelerator, [Record(read=n == 1)], scheduler=ONE_CYCLE) for n in range(4)
    )
    quiet.fit(data)
    read.fit(data)
    stopped.callbacks[0].then = lambda trainer: setattr(trainer, "should_stop", trainer.global_step >= 5)
    stopped.fit(data)
    stopped.save(tmp_path / "a.pt")
    resumed.fit(data, epochs=1, resume=tmp_path / "a.pt")
    for other in (read, resumed):
        assert_same(on_cpu(other.weights()), on_cpu(quiet.weights()))
        assert other.history[-1] == pytest.approx(quiet.history[-1], rel=1e-5)


@pytest.mark.apart("simulated_device")
def test_outcomes_may_arrive_while_later_steps_run(monkeypatch):
    """As on CUDA, where the host reads some outcomes without waiting for the rest."""
    data = batches(24, bad=(1, 6, 11, 12), gain=100.0)
    expected = make("fp16-pure", ADAM, "sim", scheduler=ONE_CYCLE)
    expected.fit(data)
    monkeypatch.setattr(readback, "period", lambda device, step: 2)
    monkeypatch.setattr(readback, "overlaps", lambda device: True)
    record = Record()
    polling = make("fp16-pure", ADAM, "sim", [record], scheduler=ONE_CYCLE)
    polling.fit(data)
    steps = [each["step"] for each in record.logs]
    assert steps[: steps.index(24)] != list(range(1, 24)), "steps were taken again before the run's end"
    assert_same(on_cpu(polling.weights()), on_cpu(expected.weights()))
    assert polling.history == expected.history


def test_the_scale_grows_and_batchnorm_recovers(accelerator, monkeypatch):
    data = batches(12)
    data[6] = (torch.full_like(data[6][0], 6e4), *data[6][1:])  # overflows in the forward pass
    monkeypatch.setattr(scale, "GROWTH_INTERVAL", 4)
    policy = PrecisionPolicy("fp16-amp", emulate="never", audit="off", repair="none")
    there, here = (make(policy, ADAM, device, norm=True) for device in (accelerator, "cpu"))
    for trainer in (there, here):
        trainer.model[0].weight.data.abs_()
        engine_of(trainer).scaler.set(16.0)
        trainer.fit(data)
    assert there.history[-1]["loss_scale"] == here.history[-1]["loss_scale"] == 64 and there.skipped_steps == 1
    assert there.history[-1]["train/loss"] == pytest.approx(here.history[-1]["train/loss"], rel=0.01)
    assert_same(on_cpu(there.model.state_dict()), here.model.state_dict(), rtol=0.05, atol=0.02)


def test_waiting_gradients_follow_the_scale(accelerator, alike):
    def run(device):
        torch.manual_seed(0)
        model = nn.ModuleDict({"a": nn.Linear(6, 1), "b": nn.Linear(6, 1)})
        policy, moved = PrecisionPolicy("fp16-amp", emulate="never", audit="off"), []
        trainer = Trainer(model, None, {"a": SGD, "b": SGD}, policy, device)
        for x, _, gain in map(trainer.to_device, batches(3, bad=(1,))):
            with trainer.autocast():
                trainer.backward(model["b"](x).float().mean() / 8, "b")
                trainer.backward(model["a"](x).float().mean() * gain / 8, "a")
            moved += [trainer.step("a"), trainer.step("b")]
        assert [bool(each) for each in moved] == [True, True, False, True, True, True]
        return on_cpu(trainer.weights())

    assert_same(run(accelerator), run("cpu"), **alike)


def everything_in(trainer):
    optimizer = trainer.optimizers["model"]
    state, (group,) = optimizer.state_dict()["state"], optimizer.param_groups
    held = [trainer.weights(), state, group["lr"], group.get("count", 0), getattr(optimizer, "outside", 0)]
    return map_tensors(torch.Tensor.cpu, held)


@pytest.mark.parametrize(
    ("policy", "optimizer", "at"),
    [
        *product(["fp32", "bf16-pure"], [optim.AdamW, SGD, optim.NAdam, optim.Adafactor, Odd], [2]),
        (PrecisionPolicy("bf16-pure", update="stochastic", audit="off"), ADAM, 2),
        ("bf16-amp", partial(ADAM, fused=True), 2),
        ("fp32", SGD, 0),
        ("bf16-pure", optim.NAdam, 0),
    ],
)
def test_a_non_finite_step_changes_nothing(accelerator, policy, optimizer, at):
    options = {"scheduler": partial(lr_scheduler.ExponentialLR, gamma=0.9), "clip_norm": 1.0}
    trainer, expected = (make(policy, optimizer, accelerator, **options) for _ in range(2))
    with pytest.raises(PrectrainError, match=f"not finite at step {at + 1}"):
        trainer.fit(batches(5, bad=(at,), gain=torch.nan))
    expected.fit(batches(5), max_steps=at)
    torch.testing.assert_close(everything_in(trainer), everything_in(expected), rtol=0, atol=0)
    for each in (trainer, expected):  # and both go on alike
        each.fit(batches(2))
    torch.testing.assert_close(everything_in(trainer), everything_in(expected), rtol=0, atol=0)


def test_the_error_names_the_module_and_fp32_keeps_its_bits(accelerator, alike):
    def run(device):
        torch.manual_seed(0)
        model = nn.Sequential(Net(lambda _, x: (x + 9).log()), mlp())
        trainer, data = Trainer(model, F.cross_entropy, ADAM, "fp32", device), classes([8] * 12)
        data[6][0][0, 0] = -10
        with pytest.raises(PrectrainError) as error:
            trainer.fit(data)
        return str(error.value), on_cpu(trainer.weights())

    there, here = run(accelerator), run("cpu")
    assert all("at step 7" in said and "module '0' (Net), in log" in said for said, _ in (there, here))
    assert_same(there[1], here[1], **alike)


def test_an_overflow_that_is_read_late_is_cured_and_loses_no_step(accelerator):
    def forward(m, x):
        big = torch.full_like(out := m.body(x), 1.0 if trainer.global_step < 5 else 300.0)
        return out * (big * big / big / big)

    trainer = Trainer(Net(forward, body=nn.Linear(6, 3)), F.cross_entropy, optim.SGD, "fp16-amp", accelerator)
    (row,) = trainer.fit(classes([8] * 14))
    assert row["skipped_steps"] == 0 and row["loss_scale"] >= 2**14 and row["train/loss"] < 2


def test_data_that_stays_bad_stops_the_run(accelerator):
    data = [(x * torch.nan if n > 4 else x, y) for n, (x, y) in enumerate(classes([8] * 30))]
    trainer = Trainer(
        nn.Linear(6, 3), F.cross_entropy, optim.SGD, PrecisionPolicy("fp16-amp", audit="off"), accelerator
    )
    with pytest.raises(PrectrainError, match="holds NaN"):
        trainer.fit(data)
    assert trainer.global_step == 25
