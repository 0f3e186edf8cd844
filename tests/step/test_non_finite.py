"""Loss scaling, and runs that go non-finite."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from toys import POLICIES, Net, assert_same, classes, mlp, precise_state, regression, relative_error, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.callbacks import Checkpoint
from prectrain.optim import scale
from prectrain.trainer import engine_of

SGD = partial(torch.optim.SGD, lr=0.1)


def with_module(forward):
    return Net(lambda m, x: m.head(m.odd(m.first(x))), first=nn.Linear(6, 8), odd=Net(forward), head=nn.Linear(8, 3))


@pytest.mark.parametrize("policy", ["fp16-amp", "fp16-pure"])
def test_a_step_that_no_scale_makes_finite_changes_nothing(policy):
    def state():
        weights = {key: value for key, value in precise_state(trainer).items() if "tracked" not in key}
        return copy.deepcopy([weights, trainer.optimizers["model"].state_dict()["state"]])

    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)
    trainer = trainer_for(mlp(3, nn.BatchNorm1d(16)), PrecisionPolicy(policy, audit="off"), scheduler=schedule)
    last, before = trainer.fit(classes())[-1], state()
    with trainer.model[0].weight.register_hook(lambda grad: grad * torch.inf):
        trainer.model.eval().training = True
        row = trainer.fit(classes([4]))[-1]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (row["lr"], row["loss_scale"]) == (last["lr"], last["loss_scale"])
    assert row["skipped_steps"] == last["skipped_steps"] + 1


def test_one_bad_batch_under_fp16_spoils_neither_batchnorm_nor_the_average():
    batches = classes()
    batches[1][0][0, 0] = torch.nan
    row = trainer_for(mlp(3, nn.BatchNorm1d(16)), "fp16-amp").fit(batches, classes())[-1]
    assert row["loss_scale"] == scale.START, "the forward pass is no fault of the scale's"
    assert row["skipped_steps"] == 1 and row["train/loss"] < 2 and row["val/loss"] < 2


def test_gradients_that_bypassed_the_scale_are_refused():
    trainer = trainer_for(mlp(), "fp16-amp")
    with trainer.autocast():
        trainer.compute_loss(classes()[0]).backward()
    with pytest.raises(PrectrainError, match="lack the loss scale"):
        trainer.step()


def test_an_own_loop_skips_a_bad_batch_and_keeps_batchnorm_and_the_scale():
    trainer = trainer_for(mlp(3, nn.BatchNorm1d(16)), "fp16-amp")
    x, y = classes()[0]
    with trainer.autocast():
        trainer.backward(trainer.compute_loss((x * torch.inf, y)))
    assert not trainer.step() and trainer.skipped_steps == 1
    assert trainer.model[1].running_mean.isfinite().all() and engine_of(trainer).scaler.value == scale.START


def train(trainer, batches, own_loop):
    if not own_loop:
        return trainer.fit(batches)
    for batch in batches:
        with trainer.autocast():
            trainer.train_step(trainer.to_device(batch))


class Clipping(Trainer):
    def train_step(self, batch):
        self.backward(self.compute_loss(batch))
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        self.step()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("policy", ["fp16-amp", "fp16-pure"])
def test_clipping_between_backward_and_step_sees_true_gradients(policy, own_loop, accumulate):
    def moved(policy):
        torch.manual_seed(0)
        trainer = trainer_for(mlp(), policy, optimizer=SGD, kind=Clipping, accumulate=accumulate)
        start = trainer.weights()["0.weight"]
        train(trainer, classes(), own_loop)
        return trainer.weights()["0.weight"] - start

    assert relative_error(moved(policy), moved("fp32")) < 0.01


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("policy", ["fp16-amp", "fp16-pure"])
def test_no_batch_is_lost_while_the_scale_comes_down(policy, own_loop):
    def run(policy):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Linear(6, 1))
        trainer = trainer_for(model, PrecisionPolicy(policy, audit="off"), nn.MSELoss(), partial(SGD, lr=0.01))
        train(trainer, [(x, 40 + y) for x, y in regression([16] * 8)], own_loop)
        return trainer

    half, exact = run(policy), run("fp32")
    assert half.skipped_steps == 0 and engine_of(half).scaler.value < scale.START / 16
    assert_same(precise_state(half), precise_state(exact), rtol=0.02, atol=0.02)


def test_a_gan_whose_second_update_overflows_applies_each_update_once():
    class Staged(Trainer):
        def train_step(self, batch):
            x, gain = batch
            for name, factor in (("a", 0.1), ("b", gain)):
                self.backward(self.model[name](x).float().mean() * factor, name)
                self.step(name)

    class Count(Callback):
        ends = 0

        def on_step_end(self, trainer, logs):
            self.ends += 1

    def run(policy):
        torch.manual_seed(0)
        model, count = nn.ModuleDict({"a": nn.Linear(6, 1), "b": nn.Linear(6, 1)}), Count()
        trainer = Staged(model, None, {"a": SGD, "b": SGD}, PrecisionPolicy(policy, audit="off"), "cpu", [count])
        trainer.fit([(x, gain) for (x, _), gain in zip(classes(), (0.1, 0.1, 100.0, 0.1), strict=True)])
        assert (count.ends, trainer.skipped_steps) == (4, 0)
        return trainer.weights()

    assert_same(run("fp16-amp"), run("fp32"), rtol=0.01, atol=0.01)


def test_a_step_that_a_doubled_scale_spoils_changes_once_what_few_steps_change(monkeypatch):
    class Sometimes(Trainer):
        def train_step(self, batch):
            if self.global_step in (2, 6):  # before the third step and the seventh
                self.seen.append(self.global_step)
            self.backward(self.model(batch).float().mean() * 0.75)
            self.step()

    monkeypatch.setattr(scale, "GROWTH_INTERVAL", 6)
    trainer = Sometimes(nn.Linear(1, 1), None, SGD, PrecisionPolicy("fp16-amp", audit="off"), "cpu")
    trainer.seen = []
    (row,) = trainer.fit([torch.ones(1, 1)] * 8)
    assert (trainer.seen, row["loss_scale"], row["skipped_steps"]) == ([2, 6], scale.START, 0)


def test_the_scale_grows_after_a_run_of_finite_steps():
    scaler = scale.LossScaler(enabled=True)
    scaler.set(0.0)
    for _ in range(scale.GROWTH_INTERVAL):
        scaler.count_step()
    assert scaler.value == 2 * scale.FLOOR and scaler.is_untested


@pytest.mark.parametrize("limit", [2.0**power for power in range(-9, 16)])
def test_the_search_finds_a_finite_scale_near_the_highest(limit):
    found = scale.highest_finite(scale.START, lambda value: value <= limit)
    assert found is None if limit < scale.FLOOR else limit / 2 <= found <= limit


@pytest.mark.parametrize("clip", [None, 1e-8])
@pytest.mark.parametrize("policy", ["fp16-amp", "fp16-pure"])
def test_tiny_and_complex_gradients_survive_and_are_clipped_after_unscaling(policy, clip):
    def run(policy):
        torch.manual_seed(0)
        model = Net(lambda m, x: (m.body(x) * m.phase).real, body=mlp(), phase=nn.Parameter(torch.ones(3) + 1j))
        start = copy.deepcopy(model.state_dict())

        def loss(out, y):
            return nn.functional.cross_entropy(out, y) * 1e-7

        trainer = trainer_for(model, policy, loss, partial(torch.optim.SGD, lr=1e6), clip_norm=clip)
        trainer.fit(classes())
        moved = [value - start[key] for key, value in precise_state(trainer).items()]
        return torch.view_as_real(moved[0]), moved[1]

    assert all(relative_error(*pair) < 0.02 for pair in zip(run(policy), run("fp32"), strict=True))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("forward", "direction"), [(lambda m, h: (h - 100).log(), "forward"), (lambda m, h: (h * 0).sqrt(), "backward")]
)
def test_the_error_names_the_module_and_the_direction(policy, forward, direction):
    model = with_module(forward)
    trainer = trainer_for(model, policy)
    with pytest.raises(PrectrainError, match=f"{direction} pass of module 'odd'") as raised:
        trainer.fit(classes(), epochs=100)
    assert trainer.global_step < 100 and all(param.isfinite().all() for param in model.parameters())
    assert ("not finite in fp32 either" in str(raised.value)) == (policy != "fp32")


def test_an_overflow_is_traced_to_the_module_and_a_short_run_does_not_hide_it():
    trainer = trainer_for(with_module(lambda m, h: h.float() * 1e6), PrecisionPolicy("fp16-amp", audit="off"))
    for call in (trainer.fit, trainer.evaluate, trainer.predict):
        with pytest.raises(PrectrainError, match=r"'head'.*after module 'odd'.*65504"):
            call(classes([4]))


@pytest.mark.parametrize(("policy", "value", "message"), [("fp32", torch.nan, "NaN"), ("fp16-amp", 1e6, "65504")])
def test_a_bad_input_is_named(policy, value, message):
    batches = classes()
    batches[2][0][0] = value
    with pytest.raises(PrectrainError, match=rf"step 3.*batch\[0\].*{message}"):
        trainer_for(nn.Linear(6, 3), PrecisionPolicy(policy, audit="off")).fit(batches)


def test_a_good_checkpoint_is_not_replaced_by_a_bad_one(tmp_path):
    model = mlp()
    trainer = trainer_for(model, callbacks=[Checkpoint(tmp_path)])
    trainer.fit(classes())
    good = copy.deepcopy(model)
    model[0].bias.data[0] = torch.nan
    with pytest.raises(PrectrainError, match=r"'0'.*bias is not finite"):
        trainer.fit(classes())
    with pytest.raises(PrectrainError, match="nothing was written"):
        trainer.save(tmp_path / "last.pt")
    trainer.load(tmp_path / "last.pt")
    assert_same(model, good)


def test_another_optimizers_waiting_gradients_follow_the_scale():
    sgd = partial(torch.optim.SGD, lr=0.1)

    def moved(policy, spoil):
        torch.manual_seed(0)
        trainer = trainer_for(mlp(), policy, optimizer={"0": sgd, "2": sgd})
        before = trainer.weights()["2.weight"]
        with trainer.autocast():
            trainer.backward(trainer.compute_loss(classes()[0]) / 16)
        trainer.model[0].weight.grad.data *= spoil
        assert [trainer.step("0"), trainer.step("2")] == [spoil == 1, True]
        return trainer.weights()["2.weight"] - before

    assert relative_error(moved("fp16-amp", torch.inf), moved("fp32", 1)) < 0.01


@pytest.mark.parametrize("period", [5, 6])
def test_twenty_bad_losses_in_a_hundred_steps_stop_the_run(period):
    x, y = classes()[0]
    batches = [(x * torch.nan if step % period == 0 else x, y) for step in range(1, 131)]
    trainer = trainer_for(mlp(), "fp16-amp")
    with pytest.raises(PrectrainError, match="in 20 of the steps up to 100") if period == 5 else nullcontext():
        trainer.fit(batches)
    assert trainer.global_step == (100 if period == 5 else 130)
