"""Which optimizer, and which of its groups, gets a parameter that it was not built for."""

import pytest
from torch import nn, optim
from toys import ADAM, assert_same, classes, mlp, trainer_for


def options_by_name(trainer):
    """By parameter, its optimizer's name and its group's weight decay."""
    names = {param: name for name, param in trainer.model.named_parameters()}
    return {
        names[param]: (owner, group["weight_decay"])
        for owner, optimizer in trainer.optimizers.items()
        for group in optimizer.param_groups
        for param in group["params"]
    }


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_a_new_head_takes_the_old_ones_place_with_fresh_state_and_all_its_precision(policy):
    model = mlp()
    trainer = trainer_for(model, policy, param_groups={"2": {"weight_decay": 0.5, "lr": 1e-7}})
    trainer.fit(classes())
    model[2] = nn.Linear(16, 5)
    start = model[2].weight.detach().clone()
    trainer.fit(classes())
    assert [options[1] for options in options_by_name(trainer).values()] == [0, 0, 0.5, 0.5]
    assert [int(trainer.optimizers["model"].state[param]["step"]) for param in model.parameters()] == [8, 8, 4, 4]
    assert 0 < (trainer.weights()["2.weight"] - start).abs().max() < 1e-6


def test_a_new_layer_joins_its_nearest_relatives():
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 6)), nn.Sequential(nn.Linear(6, 3)))
    groups = {"*.bias": {"weight_decay": 0.0}}
    trainer = trainer_for(model, optimizer={"0": optim.AdamW, "1": optim.AdamW}, param_groups=groups)
    model[1].append(nn.Linear(3, 3))
    trainer.fit(classes())
    found = options_by_name(trainer)
    assert (found["1.1.weight"], found["1.1.bias"]) == (("1", 0.01), ("1", 0.0))


def test_a_parameter_that_the_user_left_out_stays_out():
    model = mlp()
    trainer = trainer_for(model, optimizer=ADAM(model[2].named_parameters()))
    model.append(nn.Linear(3, 3))
    trainer.fit(classes())
    assert list(options_by_name(trainer)) == ["2.weight", "2.bias", "3.weight", "3.bias"]
    assert len(trainer.optimizers["model"].param_groups[0]["param_names"]) == 4


def test_a_grown_model_resumes_in_a_trainer_that_has_it_from_the_start(tmp_path):
    def body():
        return nn.Sequential(nn.Sequential(nn.Linear(6, 6)), nn.Linear(6, 6))

    grown, other = trainer_for(body()), body()
    grown.fit(classes())
    for model in (grown.model, other):
        model[0].append(nn.Linear(6, 6))
    grown.fit(classes())
    grown.save(tmp_path / "a.pt")
    grown.fit(classes())
    trainer_for(other).fit(classes(), epochs=3, resume=tmp_path / "a.pt")
    assert_same(other, grown.model)
