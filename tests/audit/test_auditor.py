"""The audit in every kind of run, `audit=widen`, and runs that stall."""

import json
import math
import shlex
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from toys import ADAM, POLICIES, Net, assert_same, classes, mlp, precise_state, regression, run_python, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.callbacks import EMA
from prectrain.cli.main import main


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


def test_a_subclass_with_two_optimizers_that_has_findings_of_its_own():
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
    trainer.findings = "mine"
    trainer.fit(classes())
    assert trainer.findings == "mine"
    del trainer.findings
    assert [finding.layer for finding in trainer.findings] == ["late"]


def test_a_fault_that_only_validation_has():
    model = mlp(3, Net(lambda m, h: h if m.training else (h + 3000) - 3000))
    trainer = trainer_for(model, "bf16-amp")
    trainer.fit(classes(), classes())
    assert [(finding.step, finding.layer) for finding in trainer.findings] == [(4, "1")]


def test_a_compiled_run_finds_a_late_fault_and_ends_on_the_bits_of_an_unaudited_one():
    def backend(graph, inputs):  # like inductor, it rounds otherwise than eager does
        run = aot_eager(graph, inputs)
        return lambda *args: [each * 1.01 for each in run(*args)]

    def run(audit):
        torch.compiler.reset()
        policy = PrecisionPolicy("bf16-amp", audit=audit)
        trainer = trainer_for(flawed(torch.zeros(())), policy, compile={"backend": backend})
        trainer.fit(classes(), max_steps=2)
        trainer.model[2].offset.fill_(3000)
        trainer.fit(classes(), max_steps=6)
        return trainer

    audited, plain = run("warn"), run("off")
    assert [finding.step for finding in audited.findings] == [4]
    assert_same(audited.model, plain.model)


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


def test_widen_cures_an_evaluation():
    exact = trainer_for(beyond_fp16(), optimizer=None).evaluate(classes())
    trainer = trainer_for(beyond_fp16(), widening("fp16-amp"), optimizer=None)
    assert trainer.evaluate(classes()) == pytest.approx(exact, rel=0.01)


def test_what_no_policy_cures_is_said_once_and_the_plan_stays(caplog):
    trainer = trainer_for(mlp(3, Net(lambda m, h: (h.half() + 3000) - 3000)), widening("fp16-amp"))
    trainer.fit(classes(), epochs=2)
    assert trainer.policy == widening("fp16-amp") and caplog.text.count("No policy cures") == 1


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


@pytest.mark.parametrize("steps", [12, 300])
def test_many_skipped_steps_are_explained_once(steps, caplog):
    batches = [(x, y * (n % 10 == 0)) for n, (x, y) in enumerate(regression([4] * steps))]
    trainer_for(nn.Linear(6, 1), "fp16-amp", lambda out, y: (out * y).abs().sqrt().mean()).fit(batches)
    (message,) = caplog.messages
    assert "steps were skipped" in message and "backward pass of the loss" in message
    assert "sqrt at" in message and "test_auditor.py" in message and ("floor" in message) == (steps > 30)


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


def test_a_fault_on_one_of_two_ranks():
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = run_python(*launch, Path(__file__).with_name("audited_ranks.py"))
    assert done.returncode == 0, done.stderr[-3000:]
