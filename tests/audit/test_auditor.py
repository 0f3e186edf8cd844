"""The audit in every kind of run, `audit=widen`, and runs that stall."""

import inspect
import json
import math
import shlex
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import ADAM, POLICIES, Net, assert_same, classes, mlp, precise_state, regression, run_python, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.callbacks import EMA, Checkpoint
from prectrain.cli.main import main

AOT_EAGER = {"backend": "aot_eager"}


class Cancels(nn.Module):
    """Loses its input's digits while `offset` is large."""

    def __init__(self, offset=3000.0):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return (x + self.offset) - self.offset


def flawed(offset=3000.0):
    torch.manual_seed(0)
    return mlp(3, nn.Linear(16, 16), Cancels(offset))


def beyond_fp16(blocks=2):
    """As in T5, each block's last layer passes 65504, and a norm brings the values back."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.1)]
    for _ in range(blocks):
        up, down = nn.Linear(16, 16), nn.Linear(16, 16)
        up.weight.data *= 600
        down.weight.data *= 600
        layers.append(Net(lambda m, h: m.norm(m.down(m.up(h).relu())), up=up, down=down, norm=nn.RMSNorm(16)))
    return nn.Sequential(*layers, nn.Linear(16, 3))


def widening(name, **options):
    return PrecisionPolicy(name, audit="widen", **options)


def own_loop(trainer, steps):
    for batch in (classes() * steps)[:steps]:
        with trainer.autocast():
            loss = trainer.compute_loss(trainer.to_device(batch))
        trainer.backward(loss)
        trainer.step()


@pytest.mark.parametrize("audit", ["warn", "widen"])
def test_a_loop_of_the_users_own(audit):
    trainer = trainer_for(flawed(), PrecisionPolicy("bf16-amp", audit=audit))
    own_loop(trainer, 5)
    assert [(finding.step, finding.layer) for finding in trainer.findings] == [(1, "2")]
    assert trainer.policy.layers == ({"2": "fp32"} if audit == "widen" else {})


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("spelling", ["loss inside", "loss outside", "all inside", "custom function", "in parts"])
@pytest.mark.parametrize(("offset", "name"), [(0.0, "bf16-pure"), (0.0, "fp16-amp"), (3000.0, "bf16-amp")])
def test_each_spelling_of_an_own_loop_is_cured_or_left_to_the_bit(spelling, offset, name):
    def run(audit):
        model, running = flawed(offset).insert(1, nn.Dropout(0.1)), torch.zeros(())
        trainer = trainer_for(model, PrecisionPolicy(name, audit=audit))
        for x, y in classes():
            with trainer.autocast():
                out = model[2:](model[1](model[0](x))) if spelling == "in parts" else model(x)
                if spelling != "loss outside":
                    loss = F.cross_entropy(Doubled.apply(out) if spelling == "custom function" else out, y)
                    running += loss.detach()
                if spelling == "all inside":
                    trainer.backward(loss)
                    trainer.step()
                    continue
            trainer.backward(F.cross_entropy(out.float(), y) if spelling == "loss outside" else loss)
            trainer.step()
        return trainer, {**precise_state(trainer), "running": running}

    trainer, state = run("widen")
    assert trainer.policy.layers == ({"3": "fp32"} if offset else {})
    if not offset:
        assert_same(state, run("off")[1])


def test_an_own_loop_finds_a_fault_in_its_loss_at_its_line():
    model = mlp(1)
    nn.init.constant_(model[2].bias, 1000.0)
    trainer = trainer_for(model, "bf16-amp")
    for x, y in regression():
        with trainer.autocast():
            loss = F.mse_loss(model(x), 1000 + y)
        line = inspect.currentframe().f_lineno - 1
        trainer.backward(loss)
        trainer.step()
    assert trainer.policy.layers == {"2": "fp32"} and trainer.findings[0].where.endswith(f"test_auditor.py:{line}")


def test_an_own_loop_that_accumulates_replays_one_batch():
    model, hook = flawed(0.0), Mock(return_value=None)  # a trial would put a list back
    model.register_forward_hook(hook)
    own_loop(trainer_for(model, "bf16-amp", accumulate=12), 12)
    assert hook.call_count == 12 + 2


def test_an_own_loop_is_cured_while_a_graph_is_still_to_be_used():
    nets = nn.ModuleDict({"G": mlp(1), "D": nn.Linear(1, 1)})
    nn.init.constant_(nets["G"][2].bias, 1000.0)
    trainer = Trainer(nets, None, {"D": ADAM, "G": ADAM}, "bf16-pure", "cpu")
    for x, _ in classes():
        with trainer.autocast():
            fake = nets["G"](x) - 1000
            loss = F.softplus(nets["D"](fake.detach())).mean()
        trainer.backward(loss, "D")
        trainer.step("D")
        with trainer.autocast():
            loss = F.softplus(-nets["D"](fake)).mean()
        trainer.backward(loss, "G")
        trainer.step("G")
    assert trainer.policy.layers == {"G.2": "fp32"}


def test_an_own_loop_that_only_predicts():
    trainer = Trainer(flawed(), precision="bf16-amp", device="cpu")
    with torch.no_grad(), trainer.autocast():
        trainer.model(classes()[0][0])
    assert trainer.policy.layers == {"2": "fp32"}


def test_a_subclass_with_two_optimizers():
    class Adversarial(Trainer):
        def train_step(self, batch):
            fake = self.model["G"](batch[0])
            self.backward(F.softplus(self.model["D"](fake.detach())).mean(), "D")
            self.step("D")
            with self.autocast():
                self.backward(F.softplus(-self.model["D"](self.model["late"](fake))).mean(), "G")
            self.step("G")

    nets = nn.ModuleDict({"G": mlp(), "late": Cancels(), "D": nn.Linear(3, 1)})
    trainer = Adversarial(nets, None, {"G": ADAM, "D": ADAM}, "bf16-pure", "cpu")
    trainer.fit(classes())
    assert [finding.layer for finding in trainer.findings] == ["late"]


def test_a_fault_that_only_validation_has():
    model = mlp(3, Net(lambda m, h: h if m.training else (h + 3000) - 3000))
    trainer = trainer_for(model, "bf16-amp")
    trainer.fit(classes(), classes())
    assert [(finding.step, finding.layer) for finding in trainer.findings] == [(4, "1")]


def test_a_compiled_run_is_left_to_the_bit_until_it_has_a_fault():
    def run(audit):
        torch.compiler.reset()
        trainer = trainer_for(flawed(torch.zeros(())), PrecisionPolicy("bf16-amp", audit=audit), compile=AOT_EAGER)
        trainer.fit(classes(), max_steps=3)
        return trainer

    plain, audited = run("off"), run("widen")
    assert_same(audited.model, plain.model)
    audited.model[2].offset.fill_(3000)
    audited.fit(classes(), max_steps=6)
    assert [finding.step for finding in audited.findings] == [4] and audited.policy.layers == {"2": "fp32"}


@pytest.mark.parametrize("name", ["fp16-amp", "fp16-pure"])
def test_widen_cures_an_overflow_with_the_fewest_layers(name, caplog):
    batches = classes()
    exact = trainer_for(beyond_fp16()).fit(batches, batches, epochs=12)[-1]
    trainer = trainer_for(beyond_fp16(), widening(name))
    row = trainer.fit(batches, batches, epochs=12)[-1]
    assert trainer.policy.layers == {"3.down": "fp32", "4.down": "fp32"}
    assert row["val/loss"] == pytest.approx(exact["val/loss"], abs=0.15) and row["val/loss"] < 0.5
    assert "The run goes on with" in caplog.text


@pytest.mark.parametrize(("build", "name"), [(beyond_fp16, "fp16-pure"), (flawed, "bf16-pure"), (flawed, "fp16-amp")])
@pytest.mark.parametrize("stop", [1, 5])
def test_a_widened_run_resumes_exactly(build, name, stop, tmp_path, caplog):
    def make():
        return trainer_for(build(), widening(name), callbacks=[EMA(0.9)])

    whole = make()
    whole.fit(classes(), classes(), max_steps=10)
    first = make()
    first.fit(classes(), classes(), max_steps=stop)
    first.save(tmp_path / "last.pt")
    caplog.clear()
    resumed = make()
    resumed.fit(classes(), classes(), max_steps=10, resume=tmp_path / "last.pt")
    assert resumed.policy == whole.policy != widening(name) and not caplog.text
    assert (resumed.history, resumed.findings) == (whole.history, whole.findings)
    assert_same(precise_state(resumed), precise_state(whole))


@pytest.mark.parametrize("name", ["bf16-amp", "fp16-amp"])
def test_widen_takes_a_non_finite_step_again_as_if_the_layer_had_been_wide(name):
    def run(audit):
        torch.manual_seed(0)
        divides = Net(lambda m, h: h / ((h.abs() + m.offset + 0.5) - m.offset), offset=0.0)
        trainer = trainer_for(mlp(3, nn.Dropout(), divides, nn.BatchNorm1d(16)), PrecisionPolicy(name, audit=audit))
        trainer.fit(classes(), max_steps=6)
        divides.offset = 3008.0  # the divisor now rounds to zero
        if audit == "off":
            trainer.policy = PrecisionPolicy(name, {"2": "fp32"}, audit=audit)
        trainer.fit(classes(), max_steps=10)
        return trainer

    cured, wide = run("widen"), run("off")
    assert cured.policy.layers == {"2": "fp32"} and cured.history == wide.history
    assert_same(cured.model, wide.model)


def test_a_run_that_resumes_just_before_a_check_makes_it(tmp_path):
    def forward(m, h):
        offset = 3000 * (m.calls.add_(1) > 3)
        return (h + offset) - offset

    def run(callbacks, resume=None):
        torch.manual_seed(0)
        trainer = trainer_for(mlp(3, Net(forward, calls=nn.Buffer(torch.tensor(0)))), "bf16-amp", callbacks=callbacks)
        trainer.fit(classes(), max_steps=5, resume=resume)
        return trainer

    whole = run([Checkpoint(tmp_path, every=3, monitor=None)])
    resumed = run([], tmp_path / "step-3.pt")
    assert [finding.step for finding in whole.findings] == [4] and resumed.findings == whole.findings
    assert_same(resumed.model, whole.model)


def test_widen_cures_an_evaluation():
    exact = trainer_for(beyond_fp16(), optimizer=None).evaluate(classes())
    trainer = trainer_for(beyond_fp16(), widening("fp16-amp"), optimizer=None)
    assert trainer.evaluate(classes()) == pytest.approx(exact, rel=0.01)


def test_what_no_policy_cures_stops_the_run_or_under_warn_is_said_once(caplog):
    def build():
        return mlp(3, Net(lambda m, h: (h.half() + 3000) - 3000))

    trainer = trainer_for(build(), "fp16-amp")
    for _ in range(2):
        with pytest.raises(PrectrainError, match=r"sub at .*test_auditor.py:\d+ .*No policy cures"):
            trainer.fit(classes())
    assert trainer.global_step == 0 and trainer.policy == PrecisionPolicy("fp16-amp")
    trainer_for(build(), PrecisionPolicy("fp16-amp", audit="warn")).fit(classes(), epochs=2)
    assert caplog.text.count("No policy cures") == 1


def test_a_cure_during_validation_keeps_the_trained_weights_apart_from_their_average():
    def loss_after_fit(callbacks):
        torch.manual_seed(0)
        trainer, train = trainer_for(mlp(1, nn.ReLU()), "fp16-pure", F.mse_loss, callbacks=callbacks), regression()
        trainer.fit(train * 8, [train[0], (train[0][0] * 1e5, train[0][1])])
        assert trainer.policy.layers
        return trainer.evaluate(train)["loss"]

    assert loss_after_fit([EMA(0.999)]) == pytest.approx(loss_after_fit([]), rel=0.02)


def test_the_audit_section_of_a_released_checkpoint_loads(tmp_path):
    first = trainer_for(flawed(), "bf16-amp")
    first.fit(classes())
    first.save(tmp_path / "last.pt")
    state = torch.load(tmp_path / "last.pt")
    kept = {key: state["audit"][key] for key in ("chosen", "findings")}
    schedule = {"step": 4, "training": False, "evaluation": True, "skipped": 0}
    state["audit"] = kept | {"schedule": schedule, "samples": {}, "layers": [], "suspected": []}
    torch.save(state, tmp_path / "last.pt")
    second = trainer_for(flawed(), "bf16-amp")
    second.fit(classes(), epochs=2, resume=tmp_path / "last.pt")
    assert (second.policy, second.findings) == (first.policy, first.findings)


def with_fp8(outlier):
    torch.manual_seed(0)
    spike = Net(lambda m, h: h.index_fill(1, torch.tensor([0]), outlier))
    model = nn.Sequential(nn.Linear(6, 32), spike, nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.Linear(32, 3))
    model[2].weight.data[:, 0] = 0
    return model


@pytest.mark.parametrize("name", ["fp8-amp", "fp8-pure"])
@pytest.mark.parametrize("outlier", [1.0, 1e7])
def test_widen_takes_an_fp8_layer_with_an_outlier_back_to_bf16(name, outlier):
    trainer = trainer_for(
        with_fp8(outlier), widening(name, layers={"[24]": name}), None, partial(torch.optim.SGD, lr=0)
    )
    trainer.fit(classes())
    assert list(trainer.plan.fp8_layers) == (["4"] if outlier > 1 else ["2", "4"])
    assert trainer.plan.entries["2.weight"].compute == torch.bfloat16


def test_skipped_steps_are_explained_once(caplog):
    batches = [(x, y * (n % 4 > 0)) for n, (x, y) in enumerate(regression([4] * 20))]
    trainer_for(nn.Linear(6, 1), "fp16-amp", lambda out, y: (out * y).abs().sqrt().mean()).fit(batches)
    (message,) = caplog.messages
    assert "was skipped" in message and "backward pass of the loss" in message
    assert "sqrt at" in message and "test_auditor.py" in message and "in fp32 either" in message


@pytest.mark.parametrize("name", POLICIES)
def test_a_nan_in_a_training_or_validation_loss_is_explained(name, caplog):
    def loss(out, y):  # for a batch of class 2 alone, this is the mean of nothing
        return F.cross_entropy(out, y) + out[y != 2].mean() * 0

    batches = [*classes(), (torch.randn(4, 6), torch.full((4,), 2))]
    trainer = trainer_for(mlp(), PrecisionPolicy(name, audit="off"), loss)
    trainer.fit(batches)
    assert "training loss is not finite at step 5" in caplog.text and "in mean at" in caplog.text
    caplog.clear()
    trainer = trainer_for(mlp(), name, loss)
    assert math.isnan(trainer.fit(classes(), batches, epochs=2)[-1]["val/loss"])
    assert caplog.text.count("data to evaluate is not finite") == 1 and "in mean at" in caplog.text


def test_the_error_names_the_operation_that_matters_and_not_the_first_infinity():
    def forward(m, h):
        masked = h.masked_fill(h < -1e4, -math.inf) + torch.where(h > 1e4, (h.detach() - 50).log(), 0)
        return (masked - 100).sqrt()

    with pytest.raises(PrectrainError, match=r"forward pass of module '1' \(Net\), in sqrt at .*test_auditor.py:\d+"):
        trainer_for(mlp(3, Net(forward))).fit(classes())


def test_findings_are_in_the_summary_and_the_report_and_their_override_can_be_pasted(tmp_path, capsys):
    def run(name, *words):
        base = ["recipe=mlp_fp16_layer", "precision=bf16-pure", "max_steps=1", "callbacks=none", "optimizer.lr=1e-7"]
        assert main([*base, "precision.update=nearest", f"hydra.run.dir={tmp_path / name}", *words]) == 0
        return json.loads((tmp_path / name / "summary.json").read_text())["findings"]

    (finding,) = run("found")
    assert finding.keys() >= {"step", "op", "where", "layer", "error", "fix"}
    assert run("cured", *shlex.split(finding["fix"])) == run("off", "precision.audit=off") == []
    capsys.readouterr()
    assert main(["report", str(tmp_path)]) == 0
    assert (
        finding["message"] in capsys.readouterr().out
        and "update=nearest rounds" in (tmp_path / "report.html").read_text()
    )


def test_a_fault_on_one_of_two_ranks(tmp_path):
    done = run_python(Path(__file__).with_name("audited_ranks.py"), tmp_path / "store")
    assert done.returncode == 0, done.stderr[-3000:]
