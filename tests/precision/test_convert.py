"""Converting a model changes its dtypes and nothing else."""

import copy
import gc
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import ADAM, POLICIES, Net, assert_same, classes, mlp, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.base import device

VIEWS = {
    "whole": lambda w: w,
    "transposed": lambda w: w.T,
    "some rows": lambda w: w[1:3],
    "a column": lambda w: w[:, 2],
}
HOLDERS = {
    "frozen": lambda m, view: setattr(m, "tied", nn.Parameter(view, requires_grad=False)),
    "trained": lambda m, view: setattr(m, "tied", nn.Parameter(view)),
    "buffer": lambda m, view: m.register_buffer("tied", view),
    "attribute": lambda m, view: setattr(m, "tied", view),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_tie_through_shared_memory_holds_after_training(view, holder):
    model = mlp()
    HOLDERS[holder](model, VIEWS[view](model[0].weight.detach()))
    start = model.tied.detach().clone()
    trainer_for(model, "bf16-pure").fit(classes())
    assert torch.equal(model.tied, VIEWS[view](model[0].weight)) and (model.tied - start).abs().max() > 0.01
    assert model[2].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_ties_survive_a_move_and_an_upcast(policy, accelerator):
    model, teacher = mlp().half(), mlp().half()
    teacher[0].weight.data = model[0].weight.data
    for layer in (model[0], model[2]):
        layer.register_buffer("shared", model[0].shared if layer is model[2] else torch.zeros(2))
    trainer = Trainer(model, F.cross_entropy, ADAM, policy, accelerator, frozen={"teacher": teacher})
    trainer.fit(classes())
    assert torch.equal(teacher[0].weight.cpu(), model[0].weight.cpu()) and model[0].shared is model[2].shared
    assert trainer.plan.entries["0.weight"].why == "shares memory with another tensor"


def test_neighbours_in_one_flat_buffer_are_cast():
    model = mlp()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    trainer_for(model, "bf16-pure")
    assert {param.dtype for param in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("policies", [["bf16-pure"], ["fp16-pure"], ["bf16-pure", "fp16-pure", "bf16-amp"], POLICIES])
def test_trying_policies_without_an_optimizer_rounds_nothing_for_good(policies, caplog):
    model = mlp()
    exact = copy.deepcopy(model)
    for policy in policies:
        loss = Trainer(model, F.cross_entropy, precision=policy).evaluate(classes())["loss"]
        assert loss == Trainer(copy.deepcopy(exact), F.cross_entropy, precision=policy).evaluate(classes())["loss"]
    Trainer(model)
    assert_same(model, exact)
    assert "arrived" not in caplog.text


def test_training_after_an_evaluation_starts_from_the_fp32_values():
    model = mlp()
    fresh = trainer_for(copy.deepcopy(model), "bf16-pure")
    Trainer(model, F.cross_entropy, precision="bf16-pure").evaluate(classes())
    assert_same(trainer_for(model, "bf16-pure").weights(), fresh.weights())


def test_frozen_weights_come_back_when_their_layer_is_upcast():
    model, teacher = mlp(), mlp()
    model[0].requires_grad_(False)
    exact = copy.deepcopy(model[0]), copy.deepcopy(teacher)
    trainer = trainer_for(model, "bf16-pure", frozen={"teacher": teacher})
    trainer.fit(classes())
    assert model[0].weight.dtype == teacher[0].weight.dtype == torch.bfloat16
    trainer.policy = PrecisionPolicy("bf16-pure", layers={"0": "fp32", "teacher": "fp32"})
    assert_same(model[0], exact[0])
    assert_same(teacher, exact[1])


def test_a_frozen_layer_comes_back_under_amp_in_its_memory_format():
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last).requires_grad_(False)
    exact = copy.deepcopy(model)
    for policy in ("bf16-pure", "bf16-amp"):
        Trainer(model, precision=policy)
    assert_same(model, exact)
    assert model.weight.stride() == exact.weight.stride()


def test_the_fp32_values_of_an_rnn_whose_weights_are_packed_into_one_buffer(monkeypatch):
    monkeypatch.setattr(device, "uses_cudnn", lambda tensor: True)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", lambda ws, *_: pack(nn.utils.parameters_to_vector(ws), ws))
    model, pack = nn.GRU(4, 4), nn.utils.vector_to_parameters
    exact = copy.deepcopy(model)
    for policy in ("bf16-pure", "bf16-pure", "fp32"):
        Trainer(model, precision=policy)
    assert_same(model, exact)


def test_what_was_written_after_the_cast_stands():
    model = nn.Linear(4, 4)
    Trainer(model, precision="bf16-pure")
    model.weight.data[0] = 3
    written = model.weight.detach().float()
    Trainer(model)
    assert torch.equal(model.weight, written)


def test_a_frozen_base_takes_only_its_half_precision_memory():
    def fp32_copies():
        return [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (1100, 1001)]

    base = nn.Linear(1001, 1100).requires_grad_(False)
    total = base.weight.double().sum()
    trainer = trainer_for(Net(None, base=base, head=nn.Linear(2, 2)), "bf16-pure")
    assert base.weight.untyped_storage().nbytes() == 2 * 1100 * 1001 and not fp32_copies()
    trainer.policy = "fp32"
    assert base.weight.double().sum() == total


def test_with_no_room_for_the_fp32_values_nothing_is_cast(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    model = nn.Linear(1001, 1100)
    with pytest.raises(PrectrainError, match="TMPDIR"):
        Trainer(model, precision="bf16-pure")
    assert model.weight.dtype == torch.float32
