"""The callbacks that watch a metric or keep weights."""

import copy

import pytest
import torch
from toys import assert_same, classes, mlp, precise_state, trainer_for

from prectrain import Callback, PrectrainError, Trainer
from prectrain.callbacks import EMA, BestWeights, Checkpoint, EarlyStopping


class Scripted(Trainer):
    def eval_step(self, batch):
        return {"loss": [3, 1, 2, 1.5, 4, 0][self.epoch]}


class Snapshots(Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, trainer, logs):
        self.steps.append(copy.deepcopy(precise_state(trainer)))


def test_best_last_and_early_stopping(tmp_path):
    best, snapshots = BestWeights(), Snapshots()
    callbacks = [Checkpoint(tmp_path, every=8), EarlyStopping(patience=3), best, snapshots]
    trainer = trainer_for(mlp(), kind=Scripted, callbacks=callbacks)
    assert len(trainer.fit(classes(), classes([2]), epochs=6)) == 5
    assert {path.name for path in tmp_path.iterdir()} == {"best.pt", "last.pt", "step-8.pt", "step-16.pt"}
    for weights in (best.weights, trainer.model, torch.load(tmp_path / "best.pt")["model"]):
        assert_same(weights, snapshots.steps[7])


def test_a_longer_run_goes_on_from_the_latest_weights_and_not_the_best():
    plain, snapshots = trainer_for(mlp(), kind=Scripted), Snapshots()
    trainer = trainer_for(copy.deepcopy(plain.model), kind=Scripted, callbacks=[BestWeights(), snapshots])
    for epochs in (3, 5):
        trainer.fit(classes(), classes([2]), epochs=epochs)
    plain.fit(classes(), epochs=5)
    assert_same(snapshots.steps[-1], plain.model)


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_ema_equals_float64_and_is_used_only_for_validation(policy):
    model, ema, snapshots = mlp(), EMA(0.999, warmup=False), Snapshots()
    average = {key: value.double() for key, value in model.state_dict().items()}
    without = trainer_for(copy.deepcopy(model), policy)
    history = trainer_for(model, policy, callbacks=[ema, snapshots]).fit(classes(), classes(), epochs=5)
    for weights in snapshots.steps:
        average = {key: 0.999 * value + 0.001 * weights[key].double() for key, value in average.items()}
    assert_same(ema.weights, {key: value.float() for key, value in average.items()}, rtol=0, atol=1e-6)
    without.fit(classes(), epochs=5)
    assert_same(model, without.model)
    without.model.load_state_dict(ema.weights)
    assert history[-1]["val/loss"] == without.evaluate(classes())["loss"]


def test_a_monitor_that_is_not_logged_is_explained():
    with pytest.raises(PrectrainError, match="Did you mean 'val/loss'"):
        trainer_for(mlp(), callbacks=[EarlyStopping("val_loss")]).fit(classes(), classes())


def test_emas_warmup_forgets_the_initial_weights_sooner():
    model, ema, snapshots = mlp(), EMA(0.5), Snapshots()
    average = {key: value.double() for key, value in model.state_dict().items()}
    trainer_for(model, callbacks=[ema, snapshots]).fit(classes(), epochs=3)
    for count, weights in enumerate(snapshots.steps, start=1):
        decay = min(0.5, count / (count + 9))
        average = {key: decay * value + (1 - decay) * weights[key] for key, value in average.items()}
    assert_same(ema.weights, {key: value.float() for key, value in average.items()}, rtol=0, atol=1e-6)
