"""What must hold on any accelerator."""

import copy
import dataclasses
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import ADAM, COMPUTE, POLICIES, Net, classes, mlp, output_dtypes

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.callbacks import EMA

every_policy = pytest.mark.parametrize("policy", POLICIES)


@dataclasses.dataclass(frozen=True)
class Sample:
    parts: dict


@every_policy
def test_placed_and_trained_as_on_the_cpu(accelerator, policy):
    def forward(m, sample):
        return m.body(sample.parts["x"][0].to(torch.float32))

    def make(device):
        torch.manual_seed(0)
        model = Net(forward, body=mlp(3, nn.BatchNorm1d(16), nn.LayerNorm(16)))
        built = ADAM(model.parameters())
        model.body(classes()[0][0]).square().mean().backward()
        built.step()  # so that there is state to move
        loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
        strict = PrecisionPolicy(policy, repair="strict")  # a repair would hide a tensor that was left behind
        return Trainer(model, loss, built, strict, device, [EMA(0.5)], clip_norm=1.0, accumulate=2)

    batches = [(Sample({"x": [x.double()]}), y) for x, y in classes()]
    there, here = make(accelerator), make("cpu")
    seen = output_dtypes(there.model)
    rows = [trainer.fit(batches, batches, epochs=6)[-1] for trainer in (there, here)]
    assert {tensor.device.type for tensor in there.model.state_dict().values()} == {accelerator}
    assert seen["body.0"] == COMPUTE[policy]
    assert rows[0]["val/loss"] == pytest.approx(rows[1]["val/loss"], rel=0.05)
    assert there.predict(batches)[0].is_cpu
    with tempfile.TemporaryDirectory() as folder:
        there.save(Path(folder, "a.pt"))
        for trainer in (here, make(accelerator)):
            trainer.load(Path(folder, "a.pt"))
            assert trainer.fit(batches, epochs=9)[-1]["train/loss"] < rows[0]["train/loss"]


@every_policy
def test_tensors_made_on_the_cpu_are_moved(accelerator, policy):
    def loss(out, y):
        return F.cross_entropy(out, torch.from_numpy(y.cpu().numpy()), weight=torch.ones(3))

    model = Net(lambda m, x: m.body(x * m.gain + torch.zeros(len(x), 6)), body=mlp(), gain=torch.ones(6))
    expected = Trainer(copy.deepcopy(model), loss, ADAM, policy, "cpu").fit(classes(), epochs=3)
    trainer = Trainer(model, loss, ADAM, policy, accelerator)
    assert trainer.fit(classes(), epochs=3)[-1]["train/loss"] == pytest.approx(expected[-1]["train/loss"], rel=0.05)
    assert [repair.op for repair in trainer.repairs] == ["mul", "add", "cross_entropy"]


@every_policy
def test_ties_and_layer_exceptions_survive_the_move(accelerator, policy):
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    chosen = PrecisionPolicy(policy, layers={"LayerNorm": "fp32", "3": "bf16-pure"}, update="stochastic")
    history = Trainer(model, F.cross_entropy, ADAM, chosen, accelerator).fit(classes(), epochs=8)
    assert model[2].weight is model[0].weight
    assert history[-1]["train/loss"] < 0.7 * history[0]["train/loss"]


@every_policy
def test_faults_are_explained(accelerator, policy):
    with pytest.raises(PrectrainError, match="out of the range"):
        Trainer(mlp(), F.cross_entropy, ADAM, policy, accelerator).fit([(x, y + 1) for x, y in classes()])
    trainer = Trainer(mlp(), F.cross_entropy, ADAM, policy, accelerator)
    with pytest.raises(PrectrainError, match=r"batch\[0\] holds NaN"):
        trainer.fit([(x * torch.nan, y) for x, y in classes()] * 50)
    assert trainer.global_step < 100


@pytest.mark.parametrize("policy", ["bf16-amp", "fp16-pure"])
def test_the_audit_works_as_on_the_cpu(accelerator, policy):
    divides = Net(lambda m, h: h / ((h.abs() + 3008 + 0.5) - 3008))  # the divisor rounds to zero
    model = nn.Sequential(nn.Linear(6, 8), divides, nn.Linear(8, 3))
    trainer = Trainer(copy.deepcopy(model), F.cross_entropy, ADAM, PrecisionPolicy(policy, audit="widen"), accelerator)
    assert trainer.fit(classes(), epochs=2)[-1]["train/loss"] < 1.1
    assert [finding.layer for finding in trainer.findings] == ["1"] and not trainer.skipped_steps
    assert "test_accelerators.py" in trainer.findings[0].where
    if policy == "fp16-pure":
        assert Trainer(copy.deepcopy(model), F.cross_entropy, None, policy, accelerator).evaluate(classes())["loss"] < 2
        with pytest.raises(PrectrainError, match=r"(?s)not finite.*'1'"):
            Trainer(model, F.cross_entropy, None, PrecisionPolicy(policy, audit="off"), accelerator).evaluate(classes())


@pytest.mark.apart("simulated_device")
@every_policy
def test_a_healthy_step_never_waits(policy):
    from simulated_device import reads

    class CountReads(Callback):
        def on_step_end(self, trainer, logs):
            counts.append(len(reads))

    counts = []
    Trainer(mlp(), F.cross_entropy, ADAM, policy, "sim", [CountReads()], clip_norm=1.0).fit(classes() * 5)
    assert counts[-1] == counts[9]
