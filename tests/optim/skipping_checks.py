"""Skipping steps without the host's knowledge, run as a script: on a GPU, or else on the simulated device."""

import logging
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from toys import ADAM, POLICIES, Net, assert_same, classes, mlp

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.base.tensors import map_tensors
from prectrain.callbacks import EMA
from prectrain.optim import scale
from prectrain.trainer import engine_of

DEVICE = "cuda" if torch.cuda.is_available() else "sim"
if DEVICE == "sim":
    from simulated_device import reads
else:
    reads = []
# The simulated device computes as the CPU does.
ALIKE = {"rtol": 0, "atol": 0} if DEVICE == "sim" else {"rtol": 0.05, "atol": 0.02}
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
        self.logs, self.reads, self.read, self.then = [], [], read, then

    def on_step_end(self, trainer, logs):
        self.logs.append(dict(logs) if self.read else logs)
        self.reads.append(len(reads))
        if self.then:
            self.then(trainer)


def make(policy, optimizer=ADAM, device=DEVICE, callbacks=(), norm=False, **options):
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


def a_healthy_step_reads_nothing():
    others = [("fp32", Odd), ("bf16-pure", optim.RMSprop), ("fp16-amp", partial(ADAM, fused=True)), ("fp16-pure", SGD)]
    for policy, optimizer in [*product(POLICIES, [ADAM]), *others]:
        record, scheduler = Record(), lr_scheduler.CosineAnnealingLR
        options = {"scheduler": scheduler, "clip_norm": 1.0, "accumulate": 1 + policy.endswith("pure")}
        trainer = make(policy, optimizer, DEVICE, [EMA(warmup=True), record], norm=True, **options)
        trainer.fit(batches(6 * options["accumulate"]))
        assert record.reads[-1] == record.reads[1], (policy, optimizer, record.reads)
        assert "waits" not in str(trainer.plan)


def other_optimizers_wait_under_loss_scaling_and_the_plan_says_so():
    for optimizer in (optim.RMSprop, Odd):
        there, here = (
            make("fp16-amp", optimizer, device, scheduler=lr_scheduler.LinearLR) for device in (DEVICE, "cpu")
        )
        assert "waits for the device once a step" in str(there.plan)
        for trainer in (there, here):
            trainer.fit(batches(6, bad=(0, 3)))
        assert there.skipped_steps == here.skipped_steps == 2
        assert_same(on_cpu(there.weights()), here.weights(), **ALIKE)


def skipped_steps_leave_what_they_leave_on_a_cpu():
    def halve(trainer):
        if trainer.global_step == 7:
            trainer.optimizers["model"].param_groups[0]["weight_decay"] = 0.5

    dampened, chained = partial(SGD, dampening=0.5), partial(lr_scheduler.ExponentialLR, gamma=0.8)
    cases = [(optim.AdamW, ONE_CYCLE, None), (SGD, ONE_CYCLE, halve), (dampened, chained, None), (ADAM, None, halve)]
    for optimizer, scheduler, then in cases:
        results = []
        for device in (DEVICE, "cpu"):
            record, ema = Record(then=then), EMA(0.9, warmup=True)
            trainer = make("fp16-amp", optimizer, device, [ema, record], scheduler=scheduler, clip_norm=0.5)
            (row,) = trainer.fit(batches(14, bad=(0, 4, 5, 13)))
            logs = [[each[key] for key in ("lr", "loss_scale", "skipped_steps")] for each in record.logs]
            results.append((on_cpu(trainer.weights()), ema.weights, row, logs))
        there, here = results
        assert here[2]["skipped_steps"] == 4 and there[3] == here[3]
        assert_same(there[0], here[0], **ALIKE)
        assert_same(there[1], here[1], rtol=1e-5 + ALIKE["rtol"], atol=1e-6 + ALIKE["atol"])
        assert there[2] == pytest.approx(here[2], rel=1e-5 + ALIKE["rtol"])


def reading_logs_or_resuming_changes_no_bit():
    policy, data = PrecisionPolicy("fp16-pure", update="stochastic"), batches(10, bad=(1, 2, 7))
    quiet, read, stopped, resumed = (
        make(policy, callbacks=[Record(read=n == 1)], scheduler=ONE_CYCLE) for n in range(4)
    )
    quiet.fit(data)
    read.fit(data)
    stopped.callbacks[0].then = lambda trainer: setattr(trainer, "should_stop", trainer.global_step == 5)
    stopped.fit(data)
    with tempfile.TemporaryDirectory() as folder:
        stopped.save(Path(folder, "a.pt"))
        resumed.fit(data, epochs=1, resume=Path(folder, "a.pt"))
    for other in (read, resumed):
        assert_same(on_cpu(other.weights()), on_cpu(quiet.weights()))
        assert other.history[-1] == pytest.approx(quiet.history[-1], rel=1e-5)


def outcomes_may_arrive_while_later_steps_run():
    """As on CUDA, where the host reads some outcomes without waiting for the rest."""

    class Event:
        def record(self, stream):
            self.answers = iter([False, True])

        def query(self):
            return next(self.answers)

    seen, data = [], batches(16, bad=(0, 1, 6, 11, 12))
    expected = make("fp16-pure", scheduler=ONE_CYCLE)
    record = Record(then=lambda trainer: seen.append(engine_of(trainer).step_state.skipped))
    polling = make("fp16-pure", callbacks=[record], scheduler=ONE_CYCLE)
    expected.fit(data)
    engine_of(polling).outcomes.readback.device = torch.device("cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "Event", Event)
        patch.setattr(torch.cuda, "current_stream", lambda device: None)
        polling.fit(data)
    assert seen[1] == 0 < seen[8] < seen[-1]
    assert_same(on_cpu(polling.weights()), on_cpu(expected.weights()))
    assert polling.history == expected.history


def the_scale_grows_and_batchnorm_recovers():
    data = batches(12)
    data[6] = (torch.full_like(data[6][0], 6e4), *data[6][1:])  # overflows in the forward pass
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scale, "GROWTH_INTERVAL", 4)
        there, here = (make("fp16-amp", device=device, norm=True) for device in (DEVICE, "cpu"))
        for trainer in (there, here):
            trainer.model[0].weight.data.abs_()
            engine_of(trainer).step_state.set_scale(16.0)
            trainer.fit(data)
    assert there.history[-1]["loss_scale"] == here.history[-1]["loss_scale"] == 32 and there.skipped_steps == 1
    assert there.history[-1]["train/loss"] == pytest.approx(here.history[-1]["train/loss"], rel=0.01)
    assert_same(on_cpu(there.model.state_dict()), here.model.state_dict(), rtol=0.05, atol=0.02)


def waiting_gradients_follow_the_scale():
    def run(device):
        torch.manual_seed(0)
        model = nn.ModuleDict({"a": nn.Linear(6, 1), "b": nn.Linear(6, 1)})
        trainer, moved = (
            Trainer(model, None, {"a": SGD, "b": SGD}, PrecisionPolicy("fp16-amp", emulate="never"), device),
            [],
        )
        for x, _, gain in map(trainer.to_device, batches(3, bad=(1,))):
            with trainer.autocast():
                trainer.backward(model["b"](x).float().mean() / 8, "b")
                trainer.backward(model["a"](x).float().mean() * gain / 8, "a")
            moved += [trainer.step("a"), trainer.step("b")]
        assert [bool(each) for each in moved] == [True, True, False, True, True, True]
        return on_cpu(trainer.weights())

    assert_same(run(DEVICE), run("cpu"), **ALIKE)


def everything_in(trainer):
    optimizer = trainer.optimizers["model"]
    state, (group,) = optimizer.state_dict()["state"], optimizer.param_groups
    held = [trainer.weights(), state, group["lr"], group.get("count", 0), getattr(optimizer, "outside", 0)]
    return map_tensors(torch.Tensor.cpu, held)


def a_non_finite_step_changes_nothing():
    stochastic = PrecisionPolicy("bf16-pure", update="stochastic")
    cases = [*product(["fp32", "bf16-pure"], [optim.AdamW, SGD, optim.NAdam, optim.Adafactor]), (stochastic, ADAM)]
    cases += [("fp32", Odd), ("bf16-pure", Odd), ("bf16-amp", partial(ADAM, fused=True))]
    for (policy, optimizer), at in [*product(cases, [2]), (("fp32", SGD), 0), (("bf16-pure", optim.NAdam), 0)]:
        options = {"scheduler": partial(lr_scheduler.ExponentialLR, gamma=0.9), "clip_norm": 1.0}
        trainer, expected = (make(policy, optimizer, **options) for _ in range(2))
        with pytest.raises(PrectrainError, match=f"not finite at step {at + 1}"):
            trainer.fit(batches(5, bad=(at,), gain=torch.nan))
        expected.fit(batches(5), max_steps=at)
        torch.testing.assert_close(everything_in(trainer), everything_in(expected), rtol=0, atol=0)
        for each in (trainer, expected):  # and both go on alike
            each.fit(batches(2))
        torch.testing.assert_close(everything_in(trainer), everything_in(expected), rtol=0, atol=0)


def the_error_names_the_module_and_fp32_keeps_its_bits():
    def run(device):
        torch.manual_seed(0)
        model = nn.Sequential(Net(lambda _, x: (x + 9).log()), mlp())
        trainer, data = Trainer(model, F.cross_entropy, ADAM, "fp32", device), classes([8] * 12)
        data[6][0][0, 0] = -10
        with pytest.raises(PrectrainError) as error:
            trainer.fit(data)
        return str(error.value), on_cpu(trainer.weights())

    there, here = run(DEVICE), run("cpu")
    assert all("at step 7" in said and "module '0' (Net), in log" in said for said, _ in (there, here))
    assert_same(there[1], here[1], **ALIKE)


def an_overflow_that_is_read_late_is_still_repaired():
    def forward(m, x):
        big = torch.full_like(out := m.body(x), 1.0 if trainer.global_step < 5 else 300.0)
        return out * (big * big / big / big)

    torch.manual_seed(0)
    trainer, data = (
        Trainer(Net(forward, body=nn.Linear(6, 3)), F.cross_entropy, optim.SGD, "fp16-amp", DEVICE),
        classes([8] * 30),
    )
    rows = trainer.fit(data, max_steps=34)  # at the latest, the end of the first epoch reads 25 bad losses
    assert rows[1]["skipped_steps"] <= 25 and rows[1]["loss_scale"] >= 2**14
    data = [(x * torch.nan if n > 4 else x, y) for n, (x, y) in enumerate(classes([8] * 30))]
    for epochs in (1, 2):
        trainer = Trainer(nn.Linear(6, 3), F.cross_entropy, optim.SGD, "fp16-amp", DEVICE)
        with pytest.raises(PrectrainError, match="holds NaN"):
            trainer.fit(data, epochs=epochs)
        assert trainer.global_step <= 31


CHECKS = [
    an_overflow_that_is_read_late_is_still_repaired,
    a_healthy_step_reads_nothing,
    other_optimizers_wait_under_loss_scaling_and_the_plan_says_so,
    skipped_steps_leave_what_they_leave_on_a_cpu,
    reading_logs_or_resuming_changes_no_bit,
    *[outcomes_may_arrive_while_later_steps_run] * (DEVICE == "sim"),
    the_scale_grows_and_batchnorm_recovers,
    waiting_gradients_follow_the_scale,
    a_non_finite_step_changes_nothing,
    the_error_names_the_module_and_fp32_keeps_its_bits,
]

if __name__ == "__main__":
    logging.getLogger("prectrain").setLevel(logging.ERROR)
    for check in CHECKS:
        if check.__name__ in sys.argv or len(sys.argv) == 1:
            check()
            print(check.__name__, "holds")
