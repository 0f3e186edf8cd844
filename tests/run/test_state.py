"""Rollbacks, second fits, assigned settings, and the order of callbacks."""

import copy
import itertools
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset
from toys import assert_same, classes, mlp, plain_loop, precise_state, trainer_for

from prectrain import Callback, PrectrainError, Trainer
from prectrain.callbacks import EMA, BestWeights, Checkpoint, EarlyStopping, JsonLines

SGD = partial(torch.optim.SGD, lr=0.1)


def seeded(*args, **options):
    torch.manual_seed(0)
    return trainer_for(mlp(3, nn.Dropout(0.2), nn.BatchNorm1d(16)), *args, **options)


def loader(size=4):
    return DataLoader(TensorDataset(*classes([24])[0]), size, shuffle=True)


class Back(Callback):
    def __init__(self, path, saved_at, hook, loaded_at):
        self.path, self.saved_at, self.loaded_at = path, saved_at, (hook, loaded_at)

    def on_step_end(self, trainer, logs):
        if trainer.global_step == self.saved_at and self.loaded_at:
            trainer.save(self.path)
        self.load(trainer, "step")

    def on_validation_end(self, trainer, logs):
        self.load(trainer, "validation")

    def on_epoch_end(self, trainer, logs):
        self.load(trainer, "epoch")

    def load(self, trainer, hook):
        if self.loaded_at == (hook, trainer.global_step):
            self.loaded_at = None
            trainer.load(self.path)


@pytest.mark.parametrize("policy", ["fp32", "fp16-pure"])
@pytest.mark.parametrize("when", [(2, "step", 5), (6, "step", 14), (8, "validation", 12), (3, "epoch", 18)])
@pytest.mark.parametrize("place", [0, 2])
def test_loading_from_a_callback_is_a_rollback(tmp_path, policy, when, place):
    def run(name, *more):
        callbacks = [JsonLines(tmp_path / name, 1), ema := EMA(0.9)]
        callbacks[place:place] = more
        trainer = seeded(policy, scheduler=CosineAnnealingLR, callbacks=callbacks)
        history = trainer.fit(loader(), loader(), epochs=3)
        return precise_state(trainer), ema.weights, history, (tmp_path / name).read_text()

    straight, back = run("a"), run("b", rollback := Back(tmp_path / "x.pt", *when))
    assert rollback.loaded_at is None and back[2:] == straight[2:]
    torch.testing.assert_close(back[:2], straight[:2], rtol=0, atol=0)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("through_a_file", [False, True])
def test_other_data_starts_from_its_beginning(kind, count, through_a_file, tmp_path, caplog):
    model, other = mlp(), classes([16] * count, seed=5)
    expected, trainer = plain_loop(model, classes()[:3] + other), trainer_for(model)
    trainer.fit(classes(), max_steps=3)
    if through_a_file:
        trainer.save(tmp_path / "a.pt")
        trainer.load(tmp_path / "a.pt")
    trainer.fit(kind(other))
    assert_same(model, expected)
    assert "other data" in caplog.text


def test_an_equal_copy_of_the_data_goes_on_where_it_stopped():
    model = mlp()
    expected, trainer = plain_loop(model, classes()), trainer_for(model)
    trainer.fit(classes(), max_steps=3)
    trainer.fit(classes())
    assert_same(model, expected)


@pytest.mark.parametrize("edit", ["load", "load_state_dict"])
def test_weights_that_are_replaced_between_fits_stand(edit, tmp_path):
    other = mlp()
    torch.save(other.state_dict(), tmp_path / "a.pt")
    trainer = trainer_for(mlp(), optimizer=SGD, callbacks=[BestWeights(), EMA(0.5)])
    trainer.fit(classes(), classes(), epochs=9)
    if edit == "load":
        trainer.load(tmp_path / "a.pt")
    else:
        trainer.model.load_state_dict(other.state_dict())
    fresh = trainer_for(other, optimizer=SGD, callbacks=[BestWeights(), EMA(0.5)])
    for each in (trainer, fresh):
        each.fit(classes(), classes())
    assert_same(trainer.model, fresh.model)


@pytest.mark.parametrize("validates", [False, True])
def test_a_second_task_does_not_end_on_the_first_ones_best_weights(validates):
    model, other = mlp(), [(x, (y + 1) % 3) for x, y in classes(seed=5)]
    expected = plain_loop(model, classes() * 5 + other)
    trainer = trainer_for(model, callbacks=[BestWeights()])
    trainer.fit(classes(), classes(), epochs=5)
    trainer.fit(other, other if validates else None)
    assert_same(model, expected)


def test_callbacks_that_served_another_trainer_start_afresh():
    def callbacks():
        return [EMA(0.9), BestWeights(), EarlyStopping(patience=1)]

    seeded(callbacks=(used := callbacks())).fit(classes(), classes(), epochs=9)
    trainers = [seeded(callbacks=each) for each in (used, callbacks())]
    for trainer in trainers:
        torch.manual_seed(1)
        trainer.fit(classes(), classes(), epochs=2)
    assert_same(trainers[0].model, trainers[1].model)


@pytest.mark.parametrize(
    ("attribute", "argument", "value"),
    [
        ("clip_norm", "clip_norm", 1e-3),
        ("accumulate", "accumulate", 3),
        ("policy", "precision", "bf16-pure"),
        ("policy", "precision", "fp16-amp"),
        ("loss_fn", "loss", nn.MultiMarginLoss()),
    ],
)
def test_assigning_a_setting_takes_effect(attribute, argument, value):
    def run(trainer):
        torch.manual_seed(1)
        trainer.fit(classes())
        return precise_state(trainer)

    assigned = seeded(optimizer=SGD)
    setattr(assigned, attribute, value)
    assert_same(run(assigned), run(seeded(optimizer=SGD, **{argument: value})))


def test_a_policy_assigned_in_mid_run_keeps_the_weights_and_the_optimizer(tmp_path):
    assigned, loaded = trainer_for(mlp(), "bf16-pure"), trainer_for(mlp(), "fp32")
    assigned.fit(classes())
    assigned.save(tmp_path / "a.pt")
    loaded.load(tmp_path / "a.pt")
    assigned.policy = "fp32"
    for trainer in (assigned, loaded):
        trainer.fit(classes())
    assert_same(assigned.model, loaded.model)


def test_assignments_that_cannot_take_effect_are_refused():
    trainer = trainer_for(mlp())
    with pytest.raises(PrectrainError, match="accumulate must be"):
        trainer.accumulate = 0
    trainer.model = mlp()
    with pytest.raises(PrectrainError, match="not the model"):
        trainer.fit(classes())
    trainer.device = "meta"
    with pytest.raises(PrectrainError, match="runs on cpu"):
        trainer.evaluate(classes())


def test_a_subclass_may_use_the_names_of_arguments_and_override_save(tmp_path):
    class Mine(Trainer):
        def __init__(self, *args, **options):
            self.inputs = 1
            super().__init__(*args, **options)
            self.targets = self.param_groups = 2

        def save(self, path):
            super().save(path)
            path.with_suffix(".uploaded").touch()

    trainer = trainer_for(mlp(), kind=Mine, callbacks=[EMA(), BestWeights(), Checkpoint(tmp_path)])
    assert len(trainer.fit(classes(), classes())) == 1 and (trainer.inputs, trainer.targets) == (1, 2)
    assert (tmp_path / "last.uploaded").exists()


class Clamp(Callback):
    def on_step_end(self, trainer, logs):
        trainer.model[0].weight.data.clamp_(-0.2, 0.2)


class Halve(Callback):
    def on_validation_start(self, trainer):
        trainer.swap_weights({"0.weight": trainer.weights()["0.weight"] / 2})


@pytest.mark.parametrize("swapper", [partial(EMA, 0.8), Halve])
def test_the_scored_weights_are_kept_in_any_order_of_callbacks(swapper, tmp_path):
    results = []
    for n, order in enumerate(list(itertools.permutations(range(4)))[::3]):
        callbacks = [swapper(), BestWeights(), Checkpoint(tmp_path / str(n)), Clamp()]
        trainer = seeded(callbacks=[callbacks[index] for index in order])
        best = min(row["val/loss"] for row in trainer.fit(classes([8]), classes([8]), epochs=2))
        served = seeded()
        served.load(tmp_path / str(n) / "best.pt")
        assert trainer.evaluate(classes([8]))["loss"] == served.evaluate(classes([8]))["loss"] == best
        results.append(trainer.model)
        assert_same(results[0], results[-1])


def test_training_goes_on_from_best_pt_with_the_raw_weights(tmp_path):
    whole = seeded(callbacks=[EMA(0.9)])
    whole.fit(classes(), classes(), epochs=3)
    seeded(callbacks=[EMA(0.9), Checkpoint(tmp_path)]).fit(classes(), classes())
    resumed = seeded(callbacks=[EMA(0.9)])
    resumed.fit(classes(), classes(), epochs=3, resume=tmp_path / "best.pt")
    assert_same(resumed.model, whole.model)


def test_a_run_that_cannot_advance_says_so(caplog):
    trainer = trainer_for(mlp())
    for _ in range(2):
        trainer.fit(classes(), epochs=1)
    assert "nothing left to train" in caplog.text
    masked = [(x, torch.full_like(y, -100)) for x, y in classes()]
    for data in (masked, itertools.cycle(masked)):
        with pytest.raises(PrectrainError, match="cannot advance"):
            trainer_for(mlp()).fit(data, max_steps=2)


@pytest.mark.parametrize("claimed", [3, 99])
def test_a_length_is_an_estimate(claimed):
    class Stream:
        def __len__(self):
            return claimed

        def __iter__(self):
            return iter(classes() * 3)

    model = mlp()
    expected = plain_loop(model, (classes() * 3)[:7])
    history = trainer_for(model).fit(Stream(), classes(), max_steps=7, val_every=3)
    assert [row["step"] for row in history] == [3, 6, 7]
    assert_same(model, expected)
    schedule = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1)
    assert trainer_for(mlp(), scheduler=schedule).fit(Stream())[-1]["step"] == 12


def test_weights_are_copies_at_the_best_precision_held():
    model = mlp()
    exact, trainer = copy.deepcopy(model), trainer_for(model, "bf16-pure")
    before = trainer.weights()
    trainer.fit(classes())
    assert_same(before, exact)


def test_a_callback_that_is_added_in_mid_run_is_called(tmp_path):
    class Add(Callback):
        def on_step_end(self, trainer, logs):
            trainer.callbacks = [JsonLines(tmp_path / "log", 1)]

    trainer_for(mlp(), callbacks=[Add()]).fit(classes())
    assert [json.loads(line)["step"] for line in (tmp_path / "log").read_text().splitlines()] == [2, 3, 4, 4]


@pytest.mark.parametrize("way", ["closure", "hook", "own loop"])
def test_a_head_that_only_code_reaches_is_refused_unless_it_is_in_eval_mode(way):
    def train(head):
        model = mlp()
        if way == "hook":
            model.register_forward_hook(lambda module, args, out: head(out))
        loss = None if way == "hook" else lambda out, y: nn.functional.cross_entropy(head(out), y)
        trainer = trainer_for(model, loss=loss)
        if way != "own loop":
            return trainer.fit(classes())[-1]["step"]
        for batch in classes():
            with trainer.autocast():
                trainer.train_step(batch)
        return trainer.global_step

    with pytest.raises(PrectrainError, match="no optimizer holds it"):
        train(nn.Linear(3, 3))
    assert train(nn.Linear(3, 3).eval()) == 4
