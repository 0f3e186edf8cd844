import copy
import json
import shlex
from functools import partial

import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional as F
from toys import assert_same, precise_state

from prectrain import PrecisionPolicy, PrectrainError, Trainer, tune
from prectrain.cli.main import main
from prectrain.trainer import engine_of

NAMES = ["fp32", "bf16-amp", "fp16-amp", "bf16-pure", "fp16-pure"]


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr("prectrain.analysis.tuning._MOST_STEPS", 2)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))


@pytest.fixture
def batches():
    return [(torch.randn(8, 64), torch.randint(4, (8,)))]


def make(model, precision="fp32"):
    return Trainer(copy.deepcopy(model), F.cross_entropy, partial(torch.optim.Adam, lr=1e-3), precision, "cpu")


def test_the_fastest_within_the_budget_is_chosen_but_not_applied(model, batches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = make(model, "bf16-pure")
    result = tune(trainer, batches)
    assert list(result.measurements) == NAMES
    assert result.policy == min(result.measurements.values(), key=lambda each: each.step_time).policy
    assert trainer.policy.name == "bf16-pure" and trainer.model[0].weight.dtype == torch.bfloat16
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["fp32", "bf16-pure"])
def test_a_run_goes_on_as_if_nothing_had_been_measured(model, batches, precision):
    model, ends = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.2), model), []
    for tunes in (True, False):
        torch.manual_seed(0)
        trainer = make(model, precision)
        trainer.fit(batches * 2)
        if tunes:
            tune(trainer, batches)
        ends.append((trainer.fit(batches * 2)[-1]["train/loss"], trainer.global_step, precise_state(trainer)))
    assert ends[0][:2] == ends[1][:2]
    assert_same(ends[0][2], ends[1][2])


def test_each_policy_is_measured_with_the_savings_that_it_needs(model):
    trainer = Trainer(model, F.cross_entropy, torch.optim.Adam, device="cpu", memory="90kB")
    result = tune(trainer, [(torch.randn(4, 64), torch.randint(4, (4,)))])
    assert "cannot be met" in result.measurements["fp32"].problem and "fp32 cannot run" in str(result)


def test_without_an_optimizer_the_outputs_are_compared(model, batches):
    result = tune(Trainer(model, device="cpu"), batches)
    assert 1e-3 < result.measurements["bf16-pure"].error < 1e-2 and "output error" in str(result)


def test_error_and_memory_match_plain_torch(model, batches):
    measured = tune(make(model), batches).measurements
    (x, y), grads = batches[0], []
    for half in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            output = model(x)
        parts = torch.autograd.grad(F.cross_entropy(output.float(), y), list(model.parameters()))
        grads.append(torch.cat([part.flatten() for part in parts]))
    error = float((grads[0] - grads[1]).norm() / grads[1].norm())
    assert measured["bf16-amp"].error == pytest.approx(error, rel=0.05)
    assert measured["fp32"].error == 0
    # Adam holds 16 bytes a parameter, or 10 with compensation. torch's own has a temporary for each.
    size = len(grads[0])
    assert measured["fp32"].memory == pytest.approx(20 * size + 2 * x.nbytes, rel=0.01)
    assert 10 * size + x.nbytes < measured["bf16-pure"].memory < 10 * size + 4 * x.nbytes  # and the batch's activations


def test_the_budget_rules_policies_out(model, batches):
    assert tune(make(model), batches, goal="memory").policy.name == "bf16-pure"
    strict = tune(make(model), batches, goal="memory", budget=0)
    assert strict.policy.name == "fp32" and "fp32 wins" in str(strict) and "over budget" in str(strict)


def test_policies_that_overflow_or_raise_are_rows(model, batches):
    model[0].weight.data *= 1e6
    measured = tune(make(model), batches, budget=float("inf")).measurements
    assert measured["fp16-amp"].error == float("inf")
    model = nn.Sequential(nn.Linear(64, 4), nn.Threshold(-9, -1e9))
    model[1].forward = lambda x: x.masked_fill(x > 9, -1e9)
    result = tune(make(model, PrecisionPolicy(repair="none")), batches)
    assert "overflow" in result.measurements["fp16-amp"].problem and "cannot run" in str(result)


def test_the_file_keeps_the_users_layers_and_options(model, batches, tmp_path):
    own = PrecisionPolicy("fp16-amp", layers={"2": "fp32"}, fp32_ops=["tanh"])
    result = tune(make(model, own), batches, goal="memory", path=tmp_path / "pin.yaml")
    pinned = PrecisionPolicy(**yaml.safe_load((tmp_path / "pin.yaml").read_text()))
    assert pinned == result.policy == PrecisionPolicy("bf16-pure", layers={"2": "fp32"}, fp32_ops=["tanh"])


@pytest.mark.parametrize("options", [{"goal": "cheap"}, {"budget": -1}, {"budget": "5%"}, {"limit": 0}])
def test_bad_options_are_named(model, batches, options):
    with pytest.raises(PrectrainError, match=next(iter(options))):
        tune(make(model), batches, **options)


def test_the_task_writes_a_file_that_a_run_can_pin(tmp_path, capsys):
    recipe = "recipe=mlp_fp16_layer"
    options = ["task=tune", "tune.goal=memory", "tune.limit=1"]
    assert main([recipe, *options, f"hydra.run.dir={tmp_path / 'tune'}"]) == 0
    (pin,) = shlex.split(capsys.readouterr().out.partition("to pin it")[2])
    tuning = json.loads((tmp_path / "tune" / "summary.json").read_text())["tuning"]
    assert list(tuning["measurements"]) == [*NAMES, "fp32 with its layers"]
    assert main([recipe, pin, "max_steps=1", f"hydra.run.dir={tmp_path / 'run'}"]) == 0
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["policy"] == tuning["policy"] and summary["precision"] == "bf16-pure"
    assert main([recipe, "task=tune", "+tune.gaol=memory", f"hydra.run.dir={tmp_path / 'typo'}"]) == 1
    assert "Did you mean 'goal'" in capsys.readouterr().err


def test_compiling_is_a_row_when_asked_for(model, batches, monkeypatch):
    def step_time(bench, watch, warm_up):
        trainer = bench.trainer
        return {"bf16-amp": 2.0}.get(trainer.policy.name, 3.0) - bool(engine_of(trainer).settings.compile)

    monkeypatch.setattr("prectrain.analysis.tuning._Bench._step_time", step_time)
    monkeypatch.setattr("prectrain.analysis.tuning._Bench._take_steps", lambda *_: [])
    result = tune(make(model), batches, compile=True)
    assert list(result.measurements) == [*NAMES, "bf16-amp + compile"]
    assert (result.policy.name, result.options) == ("bf16-amp", {"compile": True})
    assert str(result).count("chosen") == 1 and str(result).endswith(", compile=True.")
