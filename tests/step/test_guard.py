"""Loss scaling, and runs that go non-finite."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from toys import POLICIES, Net, assert_same, classes, mlp, precise_state, relative_error, trainer_for

from prectrain import PrectrainError
from prectrain.callbacks import Checkpoint
from prectrain.optim import scale


def with_module(forward):
    return Net(lambda m, x: m.head(m.odd(m.first(x))), first=nn.Linear(6, 8), odd=Net(forward), head=nn.Linear(8, 3))


@pytest.mark.parametrize("policy", ["fp16-amp", "fp16-pure"])
def test_a_skipped_step_changes_nothing_but_the_scale(policy):
    def state():
        weights = {key: value for key, value in precise_state(trainer).items() if "tracked" not in key}
        return copy.deepcopy([weights, trainer.optimizers["model"].state_dict()["state"]])

    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)
    trainer = trainer_for(mlp(3, nn.BatchNorm1d(16)), policy, scheduler=schedule)
    last, before = trainer.fit(classes())[-1], state()
    with trainer.model[0].weight.register_hook(lambda grad: grad * torch.inf):
        trainer.model.eval().training = True
        row = trainer.fit(classes([4]))[-1]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (row["lr"], row["loss_scale"]) == (last["lr"], last["loss_scale"] / 2)
    assert row["skipped_steps"] == last["skipped_steps"] + 1


def test_one_bad_batch_under_fp16_spoils_neither_batchnorm_nor_the_average():
    batches = classes()
    batches[1][0][0, 0] = torch.nan
    row = trainer_for(mlp(3, nn.BatchNorm1d(16)), "fp16-amp").fit(batches, classes())[-1]
    assert row["skipped_steps"] >= 1 and row["train/loss"] < 2 and row["val/loss"] < 2


def test_gradients_that_bypassed_the_scale_are_refused():
    trainer = trainer_for(mlp(), "fp16-amp")
    with trainer.autocast():
        trainer.compute_loss(classes()[0]).backward()
    with pytest.raises(PrectrainError, match="lack the loss scale"):
        trainer.step()


def test_clipping_scaled_gradients_by_hand_gets_a_notice_and_an_own_loop_keeps_batchnorm(caplog):
    trainer = trainer_for(mlp(3, nn.BatchNorm1d(16)), "fp16-amp")
    x, y = classes()[0]
    with trainer.autocast():
        trainer.backward(trainer.compute_loss((x * torch.inf, y)))
    nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
    assert not trainer.step() and "use clip_norm" in caplog.text
    assert trainer.model[1].running_mean.isfinite().all()


def test_the_scale_has_a_floor_and_grows_back():
    state = scale.LossScale()
    for finite in [False] * 99 + [True] * scale.GROWTH_INTERVAL:
        state.update(finite)
    assert state.value == 2 * scale.FLOOR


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
    assert ("{odd:fp32}" in str(raised.value)) == (policy != "fp32")


def test_an_overflow_is_traced_to_the_module_and_a_short_run_does_not_hide_it():
    trainer = trainer_for(with_module(lambda m, h: h.float() * 1e6), "fp16-amp")
    for call in (trainer.fit, trainer.evaluate, trainer.predict):
        with pytest.raises(PrectrainError, match=r"'head'.*after module 'odd'.*65504"):
            call(classes([4]))


@pytest.mark.parametrize(("policy", "value", "message"), [("fp32", torch.nan, "NaN"), ("fp16-amp", 1e6, "65504")])
def test_a_bad_input_is_named(policy, value, message):
    batches = classes()
    batches[2][0][0] = value
    with pytest.raises(PrectrainError, match=rf"step 3.*batch\[0\].*{message}"):
        trainer_for(nn.Linear(6, 3), policy).fit(batches)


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
