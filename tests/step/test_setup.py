"""What should train, trains once: also what is added to a model later. What nothing would train is refused."""

import copy
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from toys import Net, assert_same, classes, mlp, plain_loop, trainer_for

from prectrain import Callback, PrectrainError, Trainer

SGD = partial(torch.optim.SGD, lr=0.1)


def test_a_head_that_replaces_another_trains_as_in_a_plain_loop():
    model = mlp()
    trainer = trainer_for(model, optimizer=SGD)
    model[2] = nn.Linear(16, 3)
    expected = plain_loop(model, classes(), SGD)
    trainer.fit(classes())
    assert_same(model, expected)


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_a_module_that_a_callback_adds_trains_from_the_next_step(policy):
    class Grow(Callback):
        def on_step_end(self, trainer, logs):
            if trainer.global_step == 5:
                trainer.model.append(head)

    head = nn.Linear(3, 3)
    start = head.weight.detach().clone()
    trainer = trainer_for(mlp(), policy, callbacks=[Grow()])
    trainer.fit(classes([8] * 6))
    assert head.weight.dtype == trainer.model[0].weight.dtype
    assert (trainer.weights()["3.weight"] - start).abs().mean().item() == pytest.approx(0.01, rel=0.01)  # Adam's first


def test_a_module_added_in_a_loop_of_ones_own_trains_from_its_first_step():
    model, head = mlp(), nn.Linear(3, 3)
    trainer, start = trainer_for(model), head.weight.detach().clone()
    for number, batch in enumerate(classes([4] * 6)):
        if number == 5:
            model.append(head)
        with trainer.autocast():
            trainer.backward(trainer.compute_loss(batch))
        trainer.step()
    assert (head.weight - start).abs().mean().item() == pytest.approx(0.01, rel=0.01)


class Projecting(Trainer):
    def forward(self, batch):
        return self.heads["main"](super().forward(batch))


def test_a_module_on_a_subclass_that_nothing_would_step_is_refused_before_anything_changes():
    trainer = trainer_for(mlp(), kind=Projecting)
    trainer.heads, before = UserDict(main=nn.Linear(3, 3)), copy.deepcopy(trainer.model)
    with pytest.raises(PrectrainError, match=r"in self.heads gets a gradient, but no optimizer"):
        trainer.fit(classes())
    assert_same(trainer.model, before)


def test_so_are_layers_in_a_plain_list():
    model = Net(lambda m, x: m.layers[0](m.body(x)), body=mlp(), layers=[nn.Linear(3, 3)])
    with pytest.raises(PrectrainError, match=r"in model.layers gets a gradient.*nn.ModuleList"):
        trainer_for(model).fit(classes())


@pytest.mark.parametrize("how", ["frozen", "own optimizer"])
def test_one_that_is_frozen_or_has_an_optimizer_is_left_alone(how):
    class Stepping(Callback):
        def on_step_end(self, trainer, logs):
            optimizer.step()
            optimizer.zero_grad()

    head = nn.Linear(3, 3).requires_grad_(how != "frozen")
    start, optimizer = head.weight.detach().clone(), SGD(head.parameters())
    trainer = trainer_for(mlp(), kind=Projecting, callbacks=[Stepping()])
    trainer.heads = {"main": head}
    trainer.fit(classes())
    assert torch.equal(head.weight, start) == (how == "frozen")


def test_code_that_wants_numpy_arrays_is_run_once_and_told_how_to_get_them():
    class Converting(Trainer):
        def train_step(self, batch):
            super().train_step([torch.as_tensor(each) for each in batch])
            self.log("positive", float(batch[1].astype(bool).mean()))

    class Keeping(Converting):
        def to_device(self, batch):
            return batch

    data = [(np.ones((8, 6), np.float32), np.ones(8, np.int64))]
    trainer = trainer_for(mlp(), kind=Converting)
    with pytest.raises(PrectrainError, match=r"wants a NumPy array.*override to_device"):
        trainer.fit(data)
    assert trainer.optimizers["model"].state[trainer.model[0].weight]["step"] == 1
    assert trainer_for(mlp(), kind=Keeping).fit(data)[-1]["train/positive"] == 1


def test_a_trainer_that_fails_or_only_evaluates_leaves_the_fp32_weights_for_the_next():
    model = mlp()
    expected = copy.deepcopy(model)
    with pytest.raises(PrectrainError, match="scheduler"):
        trainer_for(model, "bf16-pure", scheduler=1)
    trainer_for(model, "fp16-pure").evaluate(classes())
    assert_same(trainer_for(model).model, expected)
