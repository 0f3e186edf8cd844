import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from toys import POLICIES, assert_same, classes, mlp, relative_error, trainer_for

from prectrain import Callback, PrectrainError, Trainer


class Watch(Callback):
    def __init__(self, edit=None):
        self.edit, self.gradients, self.own_norms, self.logged = edit, [], [], []

    def on_before_step(self, trainer):
        self.gradients.append(trainer.gradients())
        self.own_norms.append(flat(p.grad.float() for p in trainer.model.parameters()).norm().item())
        if self.edit:
            self.edit(trainer.model)

    def on_step_end(self, trainer, logs):
        self.logged.append(logs["grad_norm"])


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def exact_gradient(model, batches):
    model, (x, y) = copy.deepcopy(model).double(), map(torch.cat, zip(*batches, strict=True))
    return flat(torch.autograd.grad(F.cross_entropy(model(x.double()), y), model.parameters()))


@pytest.mark.parametrize("sizes", [[16], [24, 8]])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_callback_sees_true_gradients_and_changes_no_bit(policy, sizes):
    model, batches, watch = mlp(), classes(sizes), Watch()
    exact, options = exact_gradient(model, batches), {"accumulate": len(sizes), "clip_norm": 0.1}
    watched = trainer_for(copy.deepcopy(model), policy, callbacks=[watch], **options)
    unwatched = trainer_for(model, policy, **options)
    rows = [trainer.fit(batches * 3)[-1] for trainer in (watched, unwatched)]
    assert {grad.dtype for grad in watch.gradients[0].values()} == {torch.float32}
    assert relative_error(flat(watch.gradients[0].values()), exact) < (1e-6 if policy == "fp32" else 0.02)
    assert watch.logged == pytest.approx([flat(each.values()).norm().item() for each in watch.gradients])
    assert watch.own_norms == pytest.approx(watch.logged, rel=0.005)
    assert rows[0]["grad_norm"] == pytest.approx(sum(watch.logged) / 3) and rows[0] == rows[1]
    assert_same(watched.weights(), unwatched.weights())


@pytest.mark.parametrize("policy", POLICIES)
def test_a_callbacks_changes_to_gradients_take_effect(policy):
    def edit(model):
        model[0].weight.grad = None
        model[0].bias.grad.zero_()
        model[2].weight.grad.mul_(2)

    watch = Watch(edit)
    trainer = trainer_for(mlp(), policy, optimizer=partial(optim.SGD, lr=1), callbacks=[watch], accumulate=2)
    before = trainer.weights()
    trainer.fit(classes([8, 8]))
    after, (grads,) = trainer.weights(), watch.gradients
    for name, times in {"0.weight": 0, "0.bias": 0, "2.weight": 2, "2.bias": 1}.items():
        torch.testing.assert_close(before[name] - after[name], grads[name] * times, rtol=0.005, atol=1e-6)


@pytest.mark.parametrize("policy", ["fp32", "fp16-pure"])
def test_gradients_in_ones_own_loop(policy):
    model, batches = mlp(), classes([24, 8])
    exact, trainer = exact_gradient(model, batches), trainer_for(model, policy, accumulate=2)
    assert trainer.gradients() == {}
    for batch in batches:
        with trainer.autocast():
            trainer.backward(trainer.compute_loss(trainer.to_device(batch)))
        seen = trainer.gradients()
        trainer.step()
    assert relative_error(flat(seen.values()), exact) < 0.005 and trainer.gradients() == {}


def test_a_skipped_step_is_left_out_of_the_mean_norm():
    watch, batches = Watch(), classes([16] * 3)
    batches[1][0][0, 0] = torch.nan
    (row,) = trainer_for(mlp(), "fp16-amp", callbacks=[watch]).fit(batches)
    assert row["skipped_steps"] == 1 and row["grad_norm"] == pytest.approx(sum(watch.logged[::2]) / 2)


def test_accumulation_sums_in_fp32_and_holds_one_gradient_for_each_weight():
    def during(trainer):
        held.append(sum(param.grad.nbytes for param in trainer.model.parameters()) / 163)

    held, model, batches = [], mlp(), classes([1] * 64)
    exact, watch = exact_gradient(model, batches), Watch(lambda _: during(trainer))
    trainer = trainer_for(model, "bf16-pure", callbacks=[watch], accumulate=64)
    trainer.fit(batches)
    assert held == [4] and relative_error(flat(watch.gradients[0].values()), exact) < 0.005


def stepping_in_backward(policy, **options):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step(param):
        optimizer.step()
        param.grad = None

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(step)
    schedule = partial(optim.lr_scheduler.ExponentialLR, gamma=0.5)
    return trainer_for(model, policy, optimizer=optimizer, scheduler=schedule, **options)


@pytest.mark.parametrize("policy", ["fp32", "bf16-amp"])
def test_the_scheduler_follows_an_optimizer_that_steps_in_the_backward_pass(policy):
    assert stepping_in_backward(policy).fit(classes())[-1]["lr"] == 0.1 / 16


@pytest.mark.parametrize(
    ("policy", "options", "reason"),
    [("fp16-amp", {}, "loss scale"), ("bf16-pure", {}, "small updates"), ("fp32", {"accumulate": 2}, "accumulated")],
)
def test_stepping_in_the_backward_pass_is_refused_where_it_would_be_wrong(policy, options, reason):
    trainer = stepping_in_backward(policy, **options)
    before = trainer.weights()
    with pytest.raises(PrectrainError, match=reason):
        trainer.fit(classes())
    assert_same(trainer.weights(), before)


def test_each_optimizer_has_a_norm_of_its_own():
    model = mlp()
    exact = exact_gradient(model, classes([16]))
    (row,) = trainer_for(model, optimizer={"0": optim.Adam, "2": optim.SGD}).fit(classes([16]))
    assert [row["grad_norm/0"], row["grad_norm/2"]] == pytest.approx([part.norm().item() for part in exact.split(112)])


def test_finite_gradients_whose_norm_is_beyond_fp32_are_applied():
    model = nn.ParameterList([torch.zeros(2)])
    trainer = Trainer(model, None, partial(optim.SGD, lr=1e-30), "fp32", "cpu")
    trainer.backward(model[0].sum() * 1e30)
    assert trainer.step() and model[0].tolist() == pytest.approx([-1, -1])
