import copy
import itertools
import json
import math
import pickle
import random
import re
import shlex
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.resnet import BasicBlock, resnet18

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer, diagnose, tune
from prectrain.cli.main import main

HALF = ["bf16-amp", "fp16-amp", "bf16-pure", "fp16-pure"]
ADAM = partial(torch.optim.Adam, lr=1e-3)


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Between(nn.Module):
    """Loses its digits in its own code, between two sound children."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.b((self.a(x) + 3000) - 3000)


class Faint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 1e-12


class Tokens(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(500, 32), body, nn.Linear(32, 4)

    def forward(self, ids):
        output = self.body(self.embed(ids))
        return self.head((output[0] if isinstance(output, tuple) else output)[:, -1])


def cancel(x):
    return (x + 3000) - 3000


def variance_by_moments(x):
    x = x + 40
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(min=1e-3).sqrt()


def rms_norm(x):  # the squares overflow in place, beyond repair, and the result is a finite zero
    x = x * 2000
    return x * torch.rsqrt(x.clone().mul_(x).mean(-1, keepdim=True))


def mlp(*middle):
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), *middle, nn.Linear(32, 4))


def transformer():
    return Tokens(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2))


def resnet():
    blocks = [BasicBlock(16, 16) for _ in range(5)]
    return nn.Sequential(nn.Conv2d(3, 16, 8, 8), *blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(16, 4))


def vectors(count=2):
    return [(torch.randn(16, 32), torch.randint(4, (16,))) for _ in range(count)]


def tokens():
    return [(torch.randint(500, (8, 24)), torch.randint(4, (8,)))]


def make(model, precision, optimizer=ADAM, **options):
    return Trainer(model, nn.CrossEntropyLoss(), optimizer, precision, "cpu", **options)


def step_errors(model, policy, batch):
    """Each parameter's error in one real SGD step under `policy`, against a gradient from plain torch."""
    exact = copy.deepcopy(model)
    F.cross_entropy(exact(batch[0]), batch[1]).backward()
    trainer = make(copy.deepcopy(model), policy)
    with trainer.autocast():
        trainer.backward(trainer.compute_loss(batch))
    return {
        name: float((ours.grad.double() - wanted.grad).norm() / wanted.grad.double().norm())
        for (name, ours), wanted in zip(trainer.model.named_parameters(), exact.parameters(), strict=True)
    }


def is_sound(model, policy, batch):
    return all(error < 0.03 for error in step_errors(model, policy, batch).values())


FAULTS = {
    "overflow": (lambda: mlp(Apply(lambda x: x.clone().mul_(1e6)), nn.LayerNorm(32)), "fp16-amp", {"2"}),
    "negative overflow": (
        lambda: mlp(Apply(lambda x: (x.abs() * 400).mul_(-400)), nn.LayerNorm(32)),
        "fp16-pure",
        {"2"},
    ),
    "underflow": (lambda: mlp(Apply(Faint.apply), nn.Linear(32, 32)), "fp16-amp", {"2"}),
    "cancellation": (lambda: mlp(Apply(cancel)), "bf16-amp", {"2"}),
    "variance": (lambda: mlp(Apply(variance_by_moments)), "bf16-pure", {"2"}),
    "two norms": (lambda: mlp(Apply(rms_norm), nn.Linear(32, 32), Apply(rms_norm)), "fp16-pure", {"2", "4"}),
    "parent": (lambda: mlp(Between()), "fp16-amp", {"2"}),
    "root": (Between, "bf16-amp", {""}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_mended(fault):
    build, precision, culprits = FAULTS[fault]
    model, batches = build(), vectors()
    report = diagnose(make(copy.deepcopy(model), precision), batches)
    assert set(report.causes) == culprits
    assert {name for name, layer in report.layers.items() if layer.role == "cause"} == culprits
    assert not is_sound(model, precision, batches[0])
    assert is_sound(model, report.policy, batches[0])
    assert report.policy.name == precision
    assert list(report.policy.layers.values()).count("fp32") == len(culprits)
    assert report.override in str(report) and "nothing to change" not in str(report)


def test_widening_a_parent_leaves_its_children_and_the_users_layers():
    policy = PrecisionPolicy("bf16-amp", layers={"2.b": "fp32", "3": "bf16-pure"})
    model = mlp(Between())
    fixed = make(copy.deepcopy(model), diagnose(make(model, policy), vectors()).policy).plan.entries
    assert [fixed[f"{name}.weight"].compute for name in ("2.a", "2.b")] == [torch.bfloat16, torch.float32]
    assert fixed["3.weight"].stored == torch.bfloat16


def test_a_fault_in_the_root_that_no_child_can_mend_widens_the_root():
    class Net(Between):
        def forward(self, x):
            return self.b(self.a(x)) + cancel(F.linear(x, torch.eye(32, requires_grad=True)))

    model, batches = Net(), vectors()
    report = diagnose(make(copy.deepcopy(model), "bf16-amp"), batches)
    assert report.policy == PrecisionPolicy("fp32", layers={"a": "bf16-amp", "b": "bf16-amp"})
    assert is_sound(model, report.policy, batches[0])


def test_where_no_weight_can_stay_in_fp16_bf16_is_proposed():
    trainer = Trainer(mlp(), lambda output, y: F.cross_entropy(output, y) * 1e-14, ADAM, "fp16-amp", "cpu")
    report = diagnose(trainer, vectors())
    assert report.policy == PrecisionPolicy("bf16-amp")
    assert report.override == "precision.name=bf16-amp"
    assert report.layers["0"].underflow == 1


def test_an_error_that_only_the_policy_raises_is_a_fault():
    model = mlp(Apply(lambda x: x.masked_fill(x > 9, -1e9)))
    report = diagnose(make(model, PrecisionPolicy("fp16-amp", repair="none")), vectors())
    assert report.policy == PrecisionPolicy("fp16-amp", layers={"2": "fp32"}, repair="none")


def test_faults_in_real_architectures():
    model = resnet()
    model[2].bn1 = nn.Sequential(Apply(cancel), model[2].bn1)
    report = diagnose(make(model, "bf16-amp"), [(torch.randn(4, 3, 32, 32), torch.randint(4, (4,)))])
    assert report.policy.layers == {"2.bn1.0": "fp32"}
    assert report.layers["4.conv1"].role == "inherits"

    model = transformer()
    model.body.layers[1].linear1 = nn.Sequential(model.body.layers[1].linear1, Apply(rms_norm))
    assert diagnose(make(model, "fp16-amp"), tokens()).policy.layers == {"body.layers.1.linear1.1": "fp32"}


@pytest.mark.parametrize("precision", ["fp32", *HALF])
@pytest.mark.parametrize("kind", ["noisy", "masked", "lstm", "transformer"])
def test_a_healthy_model_has_nothing_to_change(kind, precision):
    def masked(x):
        return x.masked_fill(torch.arange(32) > 20, torch.finfo(x.dtype).min)

    model, batches = {
        "noisy": lambda: (mlp(nn.Dropout(), Apply(lambda x: x + torch.randn_like(x))), vectors()),
        "masked": lambda: (mlp(Apply(masked), nn.Softmax(-1)), vectors()),
        "lstm": lambda: (Tokens(nn.LSTM(32, 32, 2, batch_first=True, dropout=0.2)), tokens()),
        "transformer": lambda: (transformer(), tokens()),
    }[kind]()
    trainer = make(model, precision)
    report = diagnose(trainer, batches)
    assert report.healthy and report.policy == trainer.policy and "nothing to change" in str(report)
    assert report.error < 0.1


@pytest.mark.parametrize(("precision", "size"), [("bf16-pure", 4), ("fp16-amp", 2)])
def test_batch_norm_over_a_tiny_batch_is_no_alarm(precision, size):
    model = resnet18(num_classes=4)
    for conv in (each for each in (*model.layer3.modules(), *model.layer4.modules()) if isinstance(each, nn.Conv2d)):
        conv.requires_grad_(False)  # they hold nearly all of the weights, and would take most of the time
    trainer = make(model, precision)
    report = diagnose(trainer, [(torch.randn(size, 3, 32, 32), torch.randint(4, (size,)))])
    assert report.error > 0.1 and report.healthy
    assert len(pickle.dumps(report)) < 50_000


def test_the_numbers_match_plain_torch():
    model, (batch,) = mlp(), vectors(1)
    report = diagnose(make(copy.deepcopy(model), "fp16-amp"), [batch])
    exact, half = copy.deepcopy(model), copy.deepcopy(model)
    with torch.autocast("cpu", torch.float16):
        ours, output = half[0](batch[0]), half(batch[0])
    (F.cross_entropy(output.float(), batch[1]) * 65536).backward()
    F.cross_entropy(exact(batch[0]), batch[1]).backward()
    wanted, layer = exact[0](batch[0]), report.layers["0"]
    grads = [torch.cat([p.grad.flatten() for p in each[0].parameters()]) for each in (half, exact)]
    assert layer.activation_error == pytest.approx(((ours - wanted).norm() / wanted.norm()).item(), rel=0.05)
    assert layer.gradient_error == pytest.approx(
        float((grads[0] / 65536 - grads[1]).norm() / grads[1].norm()), rel=0.05
    )
    assert layer.headroom == pytest.approx(65504 / wanted.abs().max().item())
    assert layer.underflow == layer.lost_updates == 0


def test_lost_updates_match_plain_torch_and_condemn_only_nearest():
    model, (batch,), sgd = mlp(), vectors(1), partial(torch.optim.SGD, lr=0.01)
    report = diagnose(make(copy.deepcopy(model), "bf16-pure", sgd), [batch])
    rounding = diagnose(make(copy.deepcopy(model), PrecisionPolicy("bf16-pure", update="nearest"), sgd), [batch])
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    lost = [(p.bfloat16() - 0.01 * p.grad).bfloat16() == p.bfloat16() for p in model[0].parameters()]
    share = float(torch.cat([each.flatten() for each in lost]).float().mean())
    assert 0.3 < share < 0.95 and report.layers["0"].lost_updates == pytest.approx(share, abs=0.01)
    assert report.healthy
    assert rounding.policy.update == "auto" and rounding.override == "precision.update=auto"


def test_gradients_are_judged_at_the_highest_finite_scale():
    trainer = Trainer(mlp(), lambda output, y: F.cross_entropy(output, y) * 1000, ADAM, "fp16-amp", "cpu")
    batches = vectors(1)
    report = diagnose(trainer, batches)

    def is_finite(scale):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(trainer.model(batches[0][0]).float(), batches[0][1]) * 1000
        return all(each.isfinite().all() for each in torch.autograd.grad(loss * scale, trainer.model.parameters()))

    assert report.healthy and is_finite(report.loss_scale) and not is_finite(2 * report.loss_scale)


class Adversarial(Trainer):
    def __init__(self, fault, precision):
        nets = nn.ModuleDict({"G": mlp(fault), "D": nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 1)))})
        super().__init__(nets, None, {"G": ADAM, "D": ADAM}, precision, "cpu", frozen={"teacher": nn.Linear(32, 4)})
        self.G, self.D, self.calls = nets["G"], nets["D"], 0
        self.noise, self.lock = torch.Generator().manual_seed(1), threading.Lock()

    def train_step(self, batch):
        self.calls += 1
        fake, real = self.G(torch.randn(16, 32, generator=self.noise)), self.frozen["teacher"](batch[0])
        self.backward(F.softplus(self.D(fake.detach())).mean() + F.softplus(-self.D(real)).mean(), "D")
        self.step("D")
        self.backward(F.softplus(-self.D(fake)).mean(), "G")
        self.step("G")


def test_a_subclass_with_two_optimizers_and_a_frozen_module():
    trainer = Adversarial(Apply(cancel), "fp16-pure")
    noise = trainer.noise.get_state()
    assert diagnose(trainer, vectors()).policy.layers == {"G.2": "fp32"}
    assert tune(trainer, vectors(), goal="memory").policy.name == "fp32"
    assert trainer.calls == 0 and torch.equal(trainer.noise.get_state(), noise)
    assert diagnose(Adversarial(nn.Identity(), "bf16-pure"), vectors()).healthy


def test_without_an_optimizer_the_outputs_are_judged_on_endless_batches():
    endless = (torch.randn(16, 32) for _ in itertools.count())
    report = diagnose(Trainer(mlp(Apply(cancel)), precision="bf16-pure", device="cpu"), endless)
    assert report.policy.layers == {"2": "fp32"} and report.layers["0"].gradient_error is None


@pytest.mark.parametrize("precision", ["bf16-pure", "fp16-pure"])
def test_training_goes_on_as_if_nothing_had_looked(precision):
    class Steps(Callback):
        count = 0

        def on_step_end(self, trainer, logs):
            self.count += 1

    def run(look):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        noise = Apply(lambda x: x + 0.01 * (random.random() + np.random.rand()))
        model = mlp(nn.BatchNorm1d(32), nn.Dropout(), noise)
        data = TensorDataset(torch.randn(64, 32), torch.randint(4, (64,)))
        loader = DataLoader(data, 16, shuffle=True, generator=torch.Generator().manual_seed(0))

        def loss(output, y):  # a closure, which a copy cannot redirect
            return F.cross_entropy(output, y) + 0.01 * model[0].weight.float().square().sum()

        steps, decay = Steps(), partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)
        trainer = Trainer(model, loss, ADAM, precision, "cpu", [steps], scheduler=decay, accumulate=2)
        trainer.fit(loader, epochs=3)
        if look:
            diagnose(trainer, loader), tune(trainer, loader)
            assert all(param.grad is None for param in model.parameters())
        losses = [row["train/loss"] for row in trainer.fit(loader, epochs=6)]
        return model.state_dict(), losses, steps.count, trainer.skipped_steps, random.random()

    torch.testing.assert_close(run(look=True), run(look=False), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "empty"),
        ((torch.ones(2, 32), torch.ones(2)), "single batch"),
        (TensorDataset(torch.ones(2, 32)), "DataLoader"),
        ([(torch.full((2, 32), math.nan), torch.tensor([0, 1]))], "in fp32 too"),
    ],
)
def test_bad_batches_are_explained(batches, message):
    with pytest.raises(PrectrainError, match=message):
        diagnose(make(mlp(), "bf16-amp"), batches)


def test_the_page_is_self_contained_and_keeps_names_as_text(tmp_path):
    model = mlp()
    model.add_module("<script>$x$", Apply(cancel))
    diagnose(make(model, "fp16-amp"), vectors()).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page and "&lt;script&gt;$x$" in page
    assert "<script" not in page and "src=" not in page and 'href="http' not in page


def test_importing_prectrain_leaves_the_heavy_libraries_alone():
    code = "import sys, prectrain; print({'hydra', 'torchvision', 'matplotlib', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("start", ["precision=fp32 precision.name=fp16-amp", "precision.layers.w*=fp16-amp"])
def test_the_task_reads_a_checkpoint_and_its_override_can_be_pasted(tmp_path, start):
    def run(name, *words):
        base = ["recipe=mlp_fp16_layer", "task=diagnose", *start.split()]
        assert main([*base, "diagnose.limit=1", f"hydra.run.dir={tmp_path / name}", *words]) == 0
        return json.loads((tmp_path / name / "summary.json").read_text())["diagnosis"]

    assert run("fresh")["healthy"]
    assert main(["recipe=mlp_fp16_layer", "precision=fp32", "max_steps=1", f"hydra.run.dir={tmp_path}"]) == 0
    weights = torch.load(tmp_path / "checkpoints" / "last.pt")["model"]
    weights["weight"] *= 1e5
    torch.save(weights, tmp_path / "large.pt")
    found = run("large", f"resume={tmp_path / 'large.pt'}")
    assert not found["healthy"] and "<svg" in (tmp_path / "large" / "diagnosis.html").read_text()
    mended = run("mended", f"resume={tmp_path / 'large.pt'}", *shlex.split(found["override"]))
    assert mended["healthy"] and mended["policy"] == found["policy"]


def test_a_cause_names_its_operation_and_line():
    (cause,) = diagnose(make(mlp(Apply(cancel)), "bf16-amp"), vectors()).causes.values()
    assert re.match(rf"sub at .*test_diagnose.py:{cancel.__code__.co_firstlineno + 1} is 100% off", cause)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("whole", [False, True])
def test_scripted_models(whole):
    def build(bias):
        model = mlp(nn.Linear(32, 32), nn.LayerNorm(32))
        nn.init.constant_(model[2].bias, bias)
        scripted = torch.jit.script(model)
        return scripted if whole else nn.Sequential(scripted, nn.Linear(4, 4))

    healthy = diagnose(make(build(0), "fp16-amp"), vectors())
    assert healthy.healthy and 0 < healthy.error < 0.01
    report = diagnose(make(build(3000), "fp16-amp"), vectors())
    assert report.policy == (PrecisionPolicy("fp32") if whole else PrecisionPolicy("fp16-amp", {"0": "fp32"}))


def test_a_subclass_with_slots_callbacks_and_a_model_that_cannot_be_copied():
    class Counts(Callback):
        seen = 0

    class Unusual(Trainer):
        __slots__ = ("net",)

        def __init__(self, model):
            super().__init__(model, nn.CrossEntropyLoss(), ADAM, "bf16-amp", "cpu", [Counts()])
            self.net, self._wanted, self.parts = model, PrecisionPolicy(), [model, threading.Lock()]

        def compute_loss(self, batch):
            self.callbacks[0].seen += 1
            assert self._wanted.name == "fp32" and self.parts[0] is self.net is self.model
            return F.cross_entropy(self.net(batch[0]), batch[1])

    model = mlp(Apply(cancel))
    model[2].lock = threading.Lock()
    trainer = Unusual(model)
    assert diagnose(trainer, vectors()).policy.layers == {"2": "fp32"}
    assert trainer.callbacks[0].seen == 0
