import copy
import dataclasses
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from toys import (
    ADAM,
    COMPUTE,
    POLICIES,
    Net,
    assert_same,
    classes,
    mlp,
    output_dtypes,
    plain_loop,
    run_python,
    trainer_for,
)

from prectrain import Callback, PrectrainError, Trainer

SGD = partial(optim.SGD, lr=0.1)


def joined(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def accuracy(out, y):
    return (out.argmax(1) == y).float().mean()


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("built", [False, True])
def test_fp32_equals_a_plain_loop_bit_for_bit(built, clip):
    model = mlp(3, nn.BatchNorm1d(16), nn.Dropout(0.3))
    loader = DataLoader(TensorDataset(*joined(classes())), 10, shuffle=True)
    torch.manual_seed(5)
    clipping = clip and (lambda m: nn.utils.clip_grad_norm_(m.parameters(), clip))
    expected = plain_loop(model, loader, epochs=3, before_step=clipping)
    torch.manual_seed(5)
    trainer_for(model, optimizer=ADAM(model.parameters()) if built else ADAM, clip_norm=clip).fit(loader, epochs=3)
    assert_same(model, expected)


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True, "maximize": True}, {"lr": torch.tensor(0.01)}, {"fused": True}, {"foreach": False}],
    ids=str,
)
@pytest.mark.parametrize("shared", [False, True])
def test_fp32_adam_keeps_its_bits_and_its_options_whichever_way_it_is_called(kind, options, shared):
    def made():
        torch.manual_seed(0)
        model = mlp(3, nn.Linear(16, 16), nn.Linear(16, 16))
        if shared:
            model[2].bias = nn.Parameter(model[1].bias.data)
        return model, kind(model.parameters(), weight_decay=0.3, **options)

    (model, optimizer), (expected, by_hand) = made(), made()
    for x, y in classes() * 3:
        by_hand.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        by_hand.step()
    trainer_for(model, optimizer=optimizer).fit(classes(), epochs=3)
    assert_same(model, expected)
    assert optimizer.param_groups[0]["foreach"] is options.get("foreach")


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_computes_in_its_dtype_and_learns(policy):
    model = mlp()
    seen = output_dtypes(model)
    trainer = trainer_for(model, policy, optimizer=ADAM(model.parameters()), metrics={"accuracy": accuracy})
    history = trainer.fit(classes(), classes(), epochs=20)
    assert set(seen.values()) == {COMPUTE[policy]}
    assert trainer.plan.loss_scaling == ("loss_scale" in history[-1]) == policy.startswith("fp16")
    assert (history[-1]["epoch"], history[-1]["step"], len(history)) == (20, 80, 20)
    assert history[-1]["val/accuracy"] > 0.9
    assert trainer.predict(classes())[0].dtype == torch.float32


@pytest.mark.parametrize("own_loop", [False, True])
def test_accumulation_equals_large_batches(own_loop):
    model, batches = mlp(), classes([3, 11, 6, 9, 2, 5] + [7, 1] * (not own_loop))
    expected = plain_loop(model, [joined(batches[start : start + 3]) for start in range(0, len(batches), 3)], SGD)
    trainer = trainer_for(model, optimizer=SGD, accumulate=3)
    if own_loop:
        moved = []
        for batch in batches:
            with trainer.autocast():
                loss = trainer.compute_loss(trainer.to_device(batch))
            trainer.backward(loss)
            moved.append(trainer.step())
        assert moved == [False, False, True] * 2
    else:
        trainer.fit(batches)
    assert trainer.global_step == (2 if own_loop else 3)
    assert_same(model, expected, rtol=1e-5, atol=1e-7)


def test_batch_weight_counts_labels_and_passes_over_a_batch_without_any():
    class ByLabel(Trainer):
        def batch_weight(self, batch):
            return (batch[1] != -100).sum()

    model, batches = mlp(), classes([8, 8, 8])
    batches[0][1][:6] = batches[2][1][:] = -100
    expected, loss = (
        plain_loop(model, [joined(batches)], SGD),
        F.cross_entropy(model(joined(batches)[0]), joined(batches)[1]),
    )
    history = trainer_for(model, optimizer=SGD, kind=ByLabel, accumulate=3).fit(batches)
    assert history[0]["train/loss"] == pytest.approx(loss.item())
    assert_same(model, expected, rtol=1e-5, atol=1e-7)


def test_evaluate_weighs_examples_runs_the_model_once_and_restores_modes():
    class Count:
        def reset(self):
            self.n = 0

        def update(self, out, y):
            self.n += len(y)

        def compute(self):
            return self.n

    calls = []
    model = Net(lambda m, x: (m.body(x), calls.append(m.training)), body=mlp(3, nn.Dropout(), nn.BatchNorm1d(16)))
    model.body[2].eval()
    x, y = joined(batches := classes([9, 2]))
    trainer = Trainer(model, F.cross_entropy, device="cpu", metrics={"accuracy": accuracy, "n": Count()})
    scores = trainer.evaluate(batches)
    assert calls == [False, False] and model.training and not model.body[2].training
    out = model.eval().body(x)
    assert scores == pytest.approx(
        {"loss": F.cross_entropy(out, y).item(), "accuracy": accuracy(out, y).item(), "n": 11}
    )
    assert trainer.evaluate(batches)["n"] == 11


@pytest.mark.parametrize(
    ("terms", "keys", "optimised"),
    [
        (lambda a, b: (a, b), {"loss_0", "loss_1"}, lambda a, b: a + b),
        (lambda a, b: {"fit": a, "size": b}, {"fit", "size"}, lambda a, b: a + b),
        (lambda a, b: {"loss": a, "size": b}, {"size"}, lambda a, b: a),
    ],
)
def test_loss_terms(terms, keys, optimised):
    def loss(combine):
        return lambda out, y: combine(F.cross_entropy(out, y), out.square().mean())

    model = mlp()
    expected = plain_loop(model, classes(), loss=loss(optimised))
    row = trainer_for(model, loss=loss(terms)).fit(classes(), classes())[0]
    assert set(row) == {"epoch", "step", "lr", "grad_norm"} | {
        f"{s}/{key}" for s in ("train", "val") for key in {"loss", *keys}
    }
    assert_same(model, expected)


@pytest.mark.parametrize("built", [False, True])
def test_a_loss_modules_parameters_are_trained_in_fp32(built):
    loss = Net(lambda m, out, y: F.cross_entropy(out * m.heat, y), heat=nn.Parameter(torch.ones(())))
    model = mlp()
    trainer_for(model, "bf16-pure", loss, ADAM(model.parameters()) if built else ADAM).fit(classes())
    assert loss.heat.dtype == torch.float32 and loss.heat != 1


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("forward", "arrange", "loss"),
    [
        (lambda m, a, b: m.body(a + b), lambda x, y: ({"a": x, "b": x * 0}, y), F.cross_entropy),
        (lambda m, sample: m.body(sample.x), lambda x, y: [Sample(x), y], F.cross_entropy),
        (lambda m, x, y: F.cross_entropy(m.body(x), y), lambda x, y: {"x": x, "y": y}, None),
        (lambda m, x, y: {"out": x, "loss": F.cross_entropy(m.body(x), y)}, lambda x, y: {"x": x, "y": y}, None),
    ],
)
def test_batch_layouts(forward, arrange, loss):
    body = mlp()
    expected = plain_loop(body, classes())
    Trainer(Net(forward, body=body), loss, ADAM, device="cpu").fit([arrange(*batch) for batch in classes()])
    assert_same(body, expected)


def test_a_tuple_of_inputs_is_spread_when_forward_takes_several():
    model = nn.Bilinear(6, 6, 3)
    x, _ = classes()[0]
    assert torch.equal(trainer_for(model).predict([((x, x), None)])[0], model(x, x))


def test_callbacks_val_every_and_an_endless_stream():
    events = []

    class Record(Callback):
        def on_validation_end(self, trainer, logs):
            events.append(logs["step"])

        def on_step_end(self, trainer, logs):
            trainer.should_stop = logs["step"] == 9

    def endless():
        while True:
            yield from classes()

    model, stream = mlp(), endless()
    expected = plain_loop(model, (classes() * 3)[:9])
    trainer = trainer_for(model, callbacks=[Record()])
    trainer.fit(stream, classes(), max_steps=5, val_every=4)
    history = trainer.fit(stream, classes(), max_steps=100, val_every=4)
    assert events == [4, 5, 8, 9] and [row["step"] for row in history] == [4, 8, 9]
    assert_same(model, expected)


def test_the_order_of_hooks():
    events = []
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    record = type("Record", (Callback,), {name: lambda *_, name=name: events.append(name[3:]) for name in hooks})
    trainer = trainer_for(mlp(), callbacks=[record()])
    trainer.fit(classes([4]), classes([4]))
    with pytest.raises(PrectrainError):
        trainer.fit([])
    assert events == [
        "fit_start",
        "before_step",
        "step_end",
        "validation_start",
        "validation_end",
        "epoch_end",
        "fit_end",
        "fit_start",
        "exception",
    ]


@pytest.mark.parametrize(
    ("factory", "total", "interval"),
    [
        (partial(lr_scheduler.OneCycleLR, max_lr=0.1), {"total_steps": 6}, "step"),
        (lr_scheduler.CosineAnnealingLR, {"T_max": 3}, "epoch"),
        (partial(lr_scheduler.StepLR, step_size=2), {}, "step"),
    ],
)
def test_schedulers(factory, total, interval):
    reference = ADAM(mlp().parameters())
    schedule = factory(reference, **total)
    trainer = trainer_for(mlp(), scheduler=factory, scheduler_interval=interval, accumulate=3)
    trainer.fit(classes(), epochs=3)
    for _ in range(6 if interval == "step" else 3):
        reference.step()
        schedule.step()
    assert trainer.optimizers["model"].param_groups[0]["lr"] == reference.param_groups[0]["lr"]


def test_a_plateau_scheduler_follows_the_validation_loss():
    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.5)
    worsening = [(x, (y + 1) % 3) for x, y in classes()]
    history = trainer_for(mlp(), scheduler=plateau).fit(classes(), worsening, epochs=4)
    assert [row["lr"] for row in history] == [0.01, 0.01, 0.005, 0.0025]


@pytest.mark.parametrize("policy", ["fp32", "fp16-pure"])
def test_backward_and_step_touch_only_the_named_optimizer(policy):
    class First(Trainer):
        def train_step(self, batch):
            self.backward(self.compute_loss(batch), self.optimizers["0"])
            assert self.model[2].weight.grad is None
            self.step("0")

    model = mlp().to(COMPUTE[policy])
    before = copy.deepcopy(model)
    trainer_for(model, policy, optimizer={"0": ADAM, "2": ADAM}, kind=First).fit(classes())
    assert_same(model[2], before[2])
    assert not torch.equal(model[0].weight, before[0].weight)


def test_a_loss_that_takes_a_gradient_can_be_validated():
    class Penalised(Trainer):
        def compute_loss(self, batch):
            x = batch[0].clone().requires_grad_()
            return torch.autograd.grad(self.model(x).sum(), x, create_graph=True)[0].square().mean()

    model = nn.Linear(6, 1)
    loss = Penalised(model, device="cpu").evaluate(classes())["loss"]
    assert loss == pytest.approx(model.weight.square().mean().item())


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_lazy_modules(policy):
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))
    history = trainer_for(model, policy).fit(classes(), epochs=10)
    assert history[-1]["train/loss"] < 0.7 * history[0]["train/loss"]
    assert model[0].weight.dtype == COMPUTE[policy]


@pytest.mark.parametrize("policy", ["bf16-amp", "fp16-pure"])
def test_lazy_modules_that_a_checkpoint_has_shaped_go_on_exactly(policy, tmp_path):
    def lazy():
        torch.manual_seed(0)
        return trainer_for(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3)), policy)

    whole = lazy()
    whole.fit(classes(), max_steps=6)
    first = lazy()
    first.fit(classes(), max_steps=3)  # the next step is a checked one
    first.save(tmp_path / "a.pt")
    second = lazy()
    second.fit(classes(), max_steps=6, resume=tmp_path / "a.pt")
    assert_same(second.model, whole.model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trainer_for(mlp()).fit([]), "empty"),
        (lambda: trainer_for(mlp()).fit(iter(classes()), epochs=2), "only once"),
        (lambda: trainer_for(mlp()).evaluate([]), "empty"),
        (lambda: trainer_for(mlp()).fit(TensorDataset(*classes()[0])), "DataLoader"),
        (lambda: trainer_for(mlp()).fit(classes(), epochs=-1), "epochs must be"),
        (lambda: trainer_for(mlp()).fit([({"x": x}, y) for x, y in classes()]), "does not fit Sequential.forward"),
        (lambda: trainer_for(mlp()).fit([(x, y, y) for x, y in classes()]), "does not fit CrossEntropyLoss"),
        (lambda: trainer_for(mlp(), loss=nn.CrossEntropyLoss).fit(classes()), "class CrossEntropyLoss itself"),
        (lambda: trainer_for(mlp(), loss=nn.CrossEntropyLoss(reduction="none")).fit(classes()), r"shape \(16,\)"),
        (lambda: trainer_for(mlp(), loss=lambda out, y: out.detach().sum()).fit(classes()), "no gradient"),
        (lambda: trainer_for(mlp(), loss=lambda out, y: out.sum().item()).fit(classes()), "no gradient"),
        (lambda: Trainer(mlp(), None, ADAM).fit(classes()), "no loss_fn"),
        (lambda: trainer_for(mlp(), optimizer=None).fit(classes()), "no optimizer"),
        (lambda: trainer_for(mlp(), optimizer=ADAM(mlp().parameters())), "none of the model's parameters"),
        (lambda: trainer_for(mlp(), optimizer={"G": ADAM}), "no submodule"),
        (lambda: trainer_for(mlp(), accumulate=0), "accumulate"),
        (lambda: trainer_for(mlp(), strategy="dpp"), "Did you mean 'ddp'"),
        (lambda: trainer_for(mlp(), scheduler=lr_scheduler.CosineAnnealingLR).fit(iter(classes())), "T_max"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(PrectrainError, match=message):
        call()


@pytest.mark.parametrize("policy", ["fp32", "bf16-amp", "fp16-pure"])
def test_a_trainer_and_its_weights_are_freed_without_a_collection(policy):
    def run():
        trainer = trainer_for(mlp(), policy)
        trainer.fit(classes(), classes())
        return [weakref.ref(each) for each in (trainer, trainer.model, trainer.optimizers["model"])]

    run()  # the frames of a first import hold what called it
    gc.disable()
    try:
        assert [alive() for alive in run()] == [None] * 3
    finally:
        gc.enable()


def test_the_import_is_light():
    heavy = "{'hydra', 'torchvision', 'matplotlib', 'tensorboard'} & set(sys.modules)"
    assert run_python("-c", f"import sys, prectrain; print({heavy})").stdout.strip() == "set()"
