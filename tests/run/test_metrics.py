import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset
from toys import assert_same, classes, mlp, trainer_for

from prectrain import PrectrainError, Trainer
from prectrain.callbacks import BestWeights, EarlyStopping
from prectrain.callbacks.monitor import direction
from prectrain.models import accuracy


def test_a_collection_and_vectors_by_element():
    model, batches = mlp(), classes([9, 4])
    x, y = map(torch.cat, zip(*batches, strict=True))
    collection = torchmetrics.MetricCollection({"cm": torchmetrics.ConfusionMatrix("multiclass", num_classes=3)})
    scores = trainer_for(model, metrics=collection).evaluate(batches)
    chosen = model(x).argmax(1)
    counts = {f"cm/{i}/{j}": ((y == i) & (chosen == j)).sum().item() for i in range(3) for j in range(3)}
    assert scores == {"loss": scores["loss"], **counts}


def test_a_function_gives_a_value_for_each_class_or_for_each_example():
    model, batches = mlp(), classes([9, 3])
    x, y = map(torch.cat, zip(*batches, strict=True))
    metrics = {"logit": lambda out, y: out.mean(0), "right": lambda out, y: out.argmax(1) == y}
    scores = trainer_for(model, metrics=metrics).evaluate(batches)
    assert [scores[f"logit/{n}"] for n in range(3)] == pytest.approx(model(x).mean(0).tolist(), abs=1e-6)
    assert scores["right"] == pytest.approx(accuracy(model(x), y).item())


def test_a_metric_that_cannot_work_fails_before_training():
    trainer = trainer_for(mlp(), metrics={"odd": lambda out, y, z: 0})
    with pytest.raises(PrectrainError, match="does not fit"):
        trainer.fit(classes(), classes())
    assert trainer.global_step == 0


def test_trying_the_metrics_leaves_no_trace():
    def run(**options):
        torch.manual_seed(0)
        data = DataLoader(TensorDataset(*classes()[0]), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
        trainer = trainer_for(mlp(3, torch.nn.Dropout()), **options)
        trainer.fit(data, data, epochs=2)
        return trainer.model

    assert_same(run(metrics={"accuracy": accuracy}), run())


def test_named_validation_sets():
    trainer, sets = (trainer_for(mlp(), metrics={"accuracy": accuracy}), {"a": classes(), "b": classes([5], seed=7)})
    row = trainer.fit(classes(), sets)[-1]
    for name, batches in sets.items():
        assert {key: row[f"val/{name}/{key}"] for key in ("loss", "accuracy")} == trainer.evaluate(batches)
    assert row["val/loss"] == (row["val/a/loss"] + row["val/b/loss"]) / 2


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "min") for name in ("val/mape", "val/top1_error", "val/RMSE", "val/valLoss", "val/score/loss")),
        *((name, "max") for name in ("val/mAP", "val/top5", "val/macro_f1", "val/lower_set/accuracy", "val/r2")),
        *((name, None) for name in ("val/vaccine", "val/stop", "val/certainty")),
    ],
)
def test_the_direction_comes_from_whole_words(name, mode):
    assert direction(name) == mode


def test_a_metrics_own_direction_beats_its_name():
    metric = torchmetrics.HammingDistance("multiclass", num_classes=3)
    trainer = trainer_for(mlp(), metrics={"score": metric}, callbacks=[BestWeights("val/score")])
    scores = [row["val/score"] for row in trainer.fit(classes(), classes(), epochs=4)]
    assert trainer.evaluate(classes())["score"] == min(scores) < max(scores)


@pytest.mark.parametrize(("mode", "epochs", "kept"), [("max", 3, 0), ("min", 5, 4)])
def test_a_mode_that_is_given_is_followed(mode, epochs, kept):
    trainer = trainer_for(mlp(), callbacks=[BestWeights(mode=mode), EarlyStopping(patience=2, mode=mode)])
    history = trainer.fit(classes(), classes(), epochs=5)  # the loss falls in each epoch
    assert len(history) == epochs and trainer.evaluate(classes())["loss"] == history[kept]["val/loss"]


def _f1(out, y):
    said, true = out.argmax(-1) == 0, y == 0
    return (2 * (said & true).sum() / (said.sum() + true.sum()).clamp(min=1)).item()


def _token_loss(out, y):
    return torch.nn.functional.cross_entropy(out.flatten(0, -2), y.flatten())


FUNCTIONS = {
    "f1": _f1,
    "median": lambda out, y: out[..., 0].median(),
    "rmse": lambda out, y: (out[..., 0] - y)[y >= 0].square().mean().sqrt(),
    "perplexity": lambda out, y: _token_loss(out, y).exp(),
    "errors": lambda out, y: ((out.argmax(-1) != y) & (y >= 0)).sum(),
    "by_name": lambda out, y: {"top": out.max(), "right": (out.argmax(-1) == y)[y >= 0].float().mean()},
    "accuracy": accuracy,
}


@pytest.mark.parametrize("kept_bytes", [2**27, 1500])
@pytest.mark.parametrize("lengths", [[5] * 8, [5, 2, 9, 5, 7, 3, 9, 4]], ids=["one length", "ragged"])
def test_a_function_gives_its_value_on_the_whole_set(lengths, kept_bytes, monkeypatch):
    monkeypatch.setattr("prectrain.run.metrics._KEPT_BYTES", kept_bytes)
    torch.manual_seed(0)
    model = mlp()
    batches = [
        (torch.randn(4 + n % 3, length, 6), torch.randint(3, (4 + n % 3, length))) for n, length in enumerate(lengths)
    ]
    for n, (_, y) in enumerate(batches):
        y[: n % 4, 1:] = -100
    x, y = (torch.cat([part.flatten(0, 1) for part in parts]) for parts in zip(*batches, strict=True))
    expected = {name: function(model(x).detach(), y) for name, function in FUNCTIONS.items()}
    expected |= {f"by_name/{key}": value for key, value in expected.pop("by_name").items()}
    scores = trainer_for(model, loss=_token_loss, metrics=FUNCTIONS).evaluate(batches)
    assert scores == pytest.approx(
        {"loss": _token_loss(model(x), y).item()} | {k: float(v) for k, v in expected.items()}, rel=1e-4
    )


def test_ragged_batches_are_pooled_by_sequence_or_refused():
    torch.manual_seed(0)
    model, batches = mlp(), [(torch.randn(n, n, 6), torch.randint(3, (n, n))) for n in (4, 5, 7)]
    last = torch.cat([model(x)[:, -1, 0] for x, _ in batches])
    trainer = trainer_for(model, loss=_token_loss, metrics={"last": lambda out, y: out[:, -1, 0].mean()})
    assert trainer.evaluate(batches)["last"] == pytest.approx(last.mean().item())
    trainer.metrics = {"last": lambda out, y: out[:, -1, 0].median()}
    with pytest.raises(PrectrainError, match=r"'last'. is no mean over batches.*update, compute and reset"):
        trainer.evaluate(batches)


def test_what_eval_step_makes_of_a_metric_stands():
    class Percent(Trainer):
        def eval_step(self, batch):
            values = super().eval_step(batch)
            return values | {"accuracy": 100 * values["accuracy"]}

    model, metrics = mlp(), {"accuracy": accuracy, "f1": _f1}
    plain, percent = (trainer_for(model, kind=kind, metrics=metrics).evaluate(classes()) for kind in (Trainer, Percent))
    assert percent == pytest.approx(plain | {"accuracy": 100 * plain["accuracy"]})


def test_a_function_gets_lists_by_example_and_outputs_by_name():
    class Detecting(Trainer):
        def forward(self, batch):
            return {"scores": self.model(batch[0]), "gate": batch[0].mean()}

        def compute_loss(self, batch):
            return self.forward(batch)["scores"].mean()

    def metric(out, boxes, names):
        return {"boxes": len(boxes), "most": max(map(len, boxes)), "names": len(set(names)), "gate": out["gate"]}

    batches = [(x, [torch.ones(n, 4) for n in range(4)], list(map(str, x[:, 0].tolist()))) for x, _ in classes([4] * 3)]
    scores = trainer_for(mlp(), kind=Detecting, metrics={"m": metric}).evaluate(batches)
    assert [scores[f"m/{key}"] for key in ("boxes", "most", "names")] == [12, 3, 12]
    assert scores["m/gate"] == pytest.approx(torch.cat([batch[0] for batch in batches]).mean().item())


def test_a_function_need_only_have_a_value_on_the_whole_set():
    def ratio(out, y):
        return (y == 0).sum().item() / (y == 1).sum().item()

    trainer, x = trainer_for(mlp(), metrics={"ratio": ratio}), torch.zeros(4, 6)
    zeros, mixed = (x, torch.tensor([0, 0, 0, 0])), (x, torch.tensor([0, 0, 1, 1]))
    assert trainer.evaluate([zeros, mixed])["ratio"] == 3
    for batches in ([zeros], [zeros, zeros]):
        with pytest.raises(ZeroDivisionError):
            trainer.evaluate(batches)
    trainer.metrics = {"first": lambda out, y: y[y > 0][0]}
    assert trainer.evaluate([zeros, mixed])["first"] == 1


@pytest.mark.parametrize("share", [lambda count: 1 / count.item(), lambda count: count.float().pow(-1)])
def test_a_loss_may_multiply_by_the_reciprocal_of_its_count(share):
    def loss(out, y):
        return 0.3 * (out[:, 0] * y).sum() * share((y > 0).sum())

    model, (x, _), y = mlp(), classes([8])[0], torch.tensor([0, 0, 0, 1, 1, 1, 1, 1])
    scores = trainer_for(model, loss=loss).evaluate(list(zip(x.split(4), y.split(4), strict=True)))
    assert scores["loss"] == pytest.approx(loss(model(x), y).item())
