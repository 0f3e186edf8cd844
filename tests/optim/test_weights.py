"""Saving and restoring all that training changed, and keeping what half precision cannot hold."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from toys import ADAM, assert_same, classes, mlp, trainer_for

from prectrain import Callback, PrecisionPolicy, Trainer


def resumed_and_whole(make, tmp_path, **saving):
    whole, stopped, resumed = make(), make(), make()
    whole.fit(classes(), epochs=2)
    stopped.fit(classes())
    stopped.save(tmp_path / "a.pt", **saving)
    resumed.fit(classes(), epochs=2, resume=tmp_path / "a.pt")
    return resumed, whole


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_a_parameter_that_only_the_optimizer_holds_resumes(policy, tmp_path):
    def make():
        torch.manual_seed(0)
        model, temperature = mlp(), nn.Parameter(torch.ones(()))
        built = ADAM([*model.parameters(), temperature])
        return trainer_for(model, policy, lambda out, y: F.cross_entropy(out * temperature, y), built)

    resumed, whole = resumed_and_whole(make, tmp_path)
    first, second = (each.optimizers["model"].param_groups[0]["params"][-1] for each in (resumed, whole))
    assert first == second != 1
    assert_same(resumed.weights(), whole.weights())


class MeanTeacher(Trainer):
    def compute_loss(self, batch):
        teacher = self.frozen["teacher"].train()
        teacher[0].weight.lerp_(self.model[0].weight.detach().to(teacher[0].weight.dtype), 0.1)
        return super().compute_loss(batch) + F.mse_loss(self.forward(batch), teacher(batch[0]))


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_what_training_changed_in_a_frozen_module_is_saved_and_no_more(policy, tmp_path):
    def make():
        torch.manual_seed(0)
        return trainer_for(mlp(), policy, kind=MeanTeacher, frozen={"teacher": mlp(3, nn.BatchNorm1d(16))})

    resumed, whole = resumed_and_whole(make, tmp_path)
    assert_same(resumed.weights(), whole.weights())
    assert_same(resumed.frozen["teacher"], whole.frozen["teacher"])
    again = make()
    again.load(tmp_path / "a.pt")
    again.save(tmp_path / "b.pt")  # with no step in between
    statistics = {f"teacher.1.{key}" for key in ("running_mean", "running_var", "num_batches_tracked")}
    assert torch.load(tmp_path / "b.pt")["frozen"].keys() == {"teacher.0.weight", *statistics}


def test_a_checkpoint_with_a_teacher_loads_without_one(tmp_path, caplog):
    trainer = trainer_for(mlp(), kind=MeanTeacher, frozen={"teacher": mlp()})
    trainer.fit(classes())
    trainer.save(tmp_path / "a.pt")
    (student := trainer_for(mlp())).load(tmp_path / "a.pt")
    assert_same(student.weights(), trainer.weights())
    assert "no place for 1 of the checkpoint's tensors, such as 'teacher.0.weight'" in caplog.text


def test_untrained_weights_keep_their_fp32_values_through_a_checkpoint(tmp_path):
    start = mlp()
    Trainer(copy.deepcopy(start), precision="bf16-pure", device="cpu").save(tmp_path / "a.pt")
    (other := Trainer(mlp(), precision="bf16-pure", device="cpu")).load(tmp_path / "a.pt")
    assert other.model[0].weight.dtype == torch.bfloat16
    assert_same(other.weights(), start)


def test_a_weight_that_is_unfrozen_starts_from_its_fp32_value_and_resumes(tmp_path):
    class Thaw(Callback):
        def on_step_end(self, trainer, logs):
            trainer.model.requires_grad_(True) if trainer.global_step == 6 else None

    def make():
        model = copy.deepcopy(start)
        model[0].requires_grad_(False)
        return trainer_for(model, "bf16-pure", optimizer=partial(optim.SGD, lr=1e-6), callbacks=[Thaw()])

    start = mlp()
    resumed, whole = resumed_and_whole(make, tmp_path)
    assert_same(resumed.weights(), whole.weights())
    assert 0 < (whole.weights()["0.weight"] - start[0].weight).abs().max() < 1e-6


def test_a_change_of_policy_respects_weights_that_are_swapped_in():
    trainer = trainer_for(mlp(), "bf16-pure")
    trainer.fit(classes())
    trained = trainer.weights()
    trainer.swap_weights(other := {name: value + 0.123 for name, value in trained.items()})
    trainer.policy = PrecisionPolicy("bf16-pure", layers={"0": "fp32"}, update="master")
    assert_same(trainer.weights(), other, rtol=2e-7, atol=0)
    trainer.optimizers["model"].param_groups[0]["lr"] = 0.0
    trainer.fit(classes())
    assert_same(trainer.weights(), trained, rtol=2e-7, atol=0)
