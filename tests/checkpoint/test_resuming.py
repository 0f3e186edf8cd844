"""Resuming with other settings, and from a folder in any state."""

import cProfile
import os
import random
import resource
import signal
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim import AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from toys import assert_same, classes, mlp, plain_loop, trainer_for

from prectrain import Callback, PrectrainError, Trainer
from prectrain.callbacks import EMA, Checkpoint, JsonLines
from prectrain.callbacks.checkpoint import Metadata
from prectrain.checkpoint.file import Pickled

COSINE, PLATEAU = lr_scheduler.CosineAnnealingLR, lr_scheduler.ReduceLROnPlateau
FAST, SLOW = (partial(lr_scheduler.ExponentialLR, gamma=gamma) for gamma in (0.5, 0.9))


def make(lr=0.01, weight_decay=0.1, **options):
    return trainer_for(mlp(), optimizer=partial(AdamW, lr=lr, weight_decay=weight_decay), **options)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"lr": 1e-5}),
        ({"scheduler": FAST}, {"scheduler": FAST, "lr": 1e-5}),
        ({"scheduler": COSINE}, {"scheduler": COSINE, "lr": 1e-5, "weight_decay": 0.0}),
        ({"scheduler": FAST}, {"scheduler": SLOW}),
        ({"scheduler": COSINE}, {"scheduler": partial(COSINE, eta_min=1e-3)}),
        ({"scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1)}, {"scheduler": COSINE}),
        ({"scheduler": FAST}, {}),
        ({"scheduler": PLATEAU}, {"scheduler": COSINE}),
        ({}, {"scheduler": SLOW}),
    ],
)
def test_changed_settings_take_effect_with_a_notice(before, after, tmp_path, caplog):
    make(**before, callbacks=[Checkpoint(tmp_path, every=4)]).fit(classes(), classes(), epochs=3)
    expected, resumed = make(**after), make(**after)
    history = expected.fit(classes(), classes(), epochs=3)
    rows = resumed.fit(classes(), classes(), epochs=3, resume=tmp_path / "step-4.pt")
    assert [row["lr"] for row in rows] == pytest.approx([row["lr"] for row in history])
    for key in ("weight_decay", "betas"):
        assert resumed.optimizers["model"].param_groups[0][key] == expected.optimizers["model"].param_groups[0][key]
    assert "checkpoint" in caplog.text


def test_a_rate_that_the_run_had_changed_itself_is_kept(tmp_path, caplog):
    first, second = make(), make()
    first.fit(classes())
    first.optimizers["model"].param_groups[0]["lr"] = 0.5
    first.save(tmp_path / "a.pt")
    assert second.fit(classes(), resume=tmp_path / "a.pt")[-1]["lr"] == 0.5 and not caplog.text


@pytest.mark.parametrize(("size", "again"), [(2, 0), (16, 4), (64, 20)])
def test_another_batch_size_loses_no_examples(size, again, tmp_path, caplog):
    seen = []

    class Seeing(Trainer):
        def train_step(self, batch):
            seen.extend(batch[0][:, 0].tolist())
            return super().train_step(batch)

    examples = TensorDataset(*classes([64])[0])
    make(kind=Seeing, callbacks=[Checkpoint(tmp_path)]).fit(DataLoader(examples, 4, shuffle=True), max_steps=5)
    make(kind=Seeing).fit(DataLoader(examples, size, shuffle=True), epochs=1, resume=tmp_path / "last.pt")
    assert (len(set(seen)), len(seen)) == (64, 64 + again) and "another size" in caplog.text


@pytest.mark.parametrize("harm", [os.unlink, partial(os.truncate, length=900), lambda path: path.write_text("x")])
def test_auto_falls_back_to_the_newest_whole_checkpoint(harm, tmp_path):
    make(callbacks=[Checkpoint(tmp_path, every=2)]).fit(classes(), epochs=3)
    for name in ("last.pt", "step-12.pt"):
        harm(tmp_path / name)
    trainer = make(callbacks=[Checkpoint(tmp_path)])
    trainer.fit(classes(), epochs=1, resume="auto")
    assert trainer.global_step == 10


def test_auto_does_not_start_afresh_over_damaged_checkpoints(tmp_path):
    (tmp_path / "last.pt").write_bytes(b"")
    with pytest.raises(PrectrainError, match="truncated"):
        make(callbacks=[Checkpoint(tmp_path)]).fit(classes(), resume="auto")


def test_a_fresh_run_moves_anothers_checkpoints_aside(tmp_path):
    (tmp_path / "pretrained.pt").touch()
    for epochs in (3, 2, 1):
        make(callbacks=[Checkpoint(tmp_path)]).fit(classes(), epochs=epochs)
    paths = [tmp_path / folder / "last.pt" for folder in ("previous-1", "previous-2", "")]
    assert [torch.load(path)["epoch"] for path in paths] == [3, 2, 1] and (tmp_path / "pretrained.pt").exists()


def test_the_folder_is_expanded_and_checked_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make(callbacks=[Checkpoint("~/run")]).fit(classes())
    trainer = make(callbacks=[Checkpoint(tmp_path / "run" / "last.pt" / "inside")])
    with pytest.raises(PrectrainError, match="cannot be written"):
        trainer.fit(classes())
    assert trainer.global_step == 0 and (tmp_path / "run" / "last.pt").is_file()


def test_keep(tmp_path):
    make(callbacks=[Checkpoint(tmp_path, every=1, keep=2)]).fit(classes(), classes(), epochs=3)
    assert {path.stem for path in tmp_path.iterdir()} == {"best", "last", "step-11", "step-12"}


def test_a_log_that_cannot_be_written_does_not_cost_the_run(tmp_path, caplog):
    trainer = make(callbacks=[JsonLines(tmp_path / "log", 1)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        trainer.fit(classes(), epochs=5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert trainer.global_step == 20 and (tmp_path / "log").read_text().endswith("}\n")
    assert caplog.text.count(f"could not write to {tmp_path / 'log'}") == 1


def test_persistent_workers_do_not_make_checkpoints_grow(tmp_path):
    def data():
        return DataLoader(TensorDataset(*classes([4])[0]), 2, shuffle=True, num_workers=1, persistent_workers=True)

    whole, resumed = make(callbacks=[Checkpoint(tmp_path, every=21)]), make()
    whole.fit(data(), epochs=16)
    resumed.fit(data(), epochs=16, resume=tmp_path / "step-21.pt")
    assert (tmp_path / "last.pt").stat().st_size < 1.02 * (tmp_path / "step-21.pt").stat().st_size
    assert_same(resumed.model, whole.model)


def test_persistent_workers_are_seeded_for_each_pass_and_not_restarted(tmp_path):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            draws = int(torch.randint(1, 4, ()))
            return x + torch.rand(draws).sum() + random.random() + np.random.rand(), y, os.getpid()

    def run(**options):
        def loss(out, y, pid):
            workers.update(pid.tolist())
            return torch.nn.functional.cross_entropy(out, y)

        torch.manual_seed(0)
        data = [
            DataLoader(Noisy(*classes([8])[0]), 4, n, num_workers=1, persistent_workers=True) for n in (True, False)
        ]
        trainer = make(lr=0.0, loss=loss, callbacks=[] if options else [Checkpoint(tmp_path, every=1)])
        return trainer.fit(*data, epochs=4, **options)

    workers = set()
    history = run()
    assert len(workers) == 2 and len({row["val/loss"] for row in history}) == 4
    for step in (1, 2, 5):
        assert run(resume=tmp_path / f"step-{step}.pt") == history


def test_persistent_workers_leave_the_order_as_in_a_plain_loop():
    def data():
        torch.manual_seed(0)
        return DataLoader(TensorDataset(*classes([16])[0]), 4, shuffle=True, num_workers=1, persistent_workers=True)

    trainer = trainer_for(mlp())
    expected = plain_loop(trainer.model, data(), epochs=3)
    trainer.fit(data(), epochs=3)
    assert_same(trainer.model, expected)


# Who owns a folder.


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*.pt")}


def test_resuming_from_another_folder_keeps_what_this_one_held(tmp_path):
    for name, epochs in (("a", 1), ("b", 5)):
        make(callbacks=[Checkpoint(tmp_path / name)]).fit(classes(), classes(), epochs=epochs)
    before = contents(tmp_path)
    make(callbacks=[Checkpoint(tmp_path / "b")]).fit(classes(), classes(), epochs=2, resume=tmp_path / "a" / "last.pt")
    assert before < contents(tmp_path) and torch.load(tmp_path / "b" / "last.pt")["epoch"] == 2


def test_resuming_from_an_earlier_step_keeps_a_better_best_and_the_later_steps(tmp_path):
    make(callbacks=[Checkpoint(tmp_path, every=4)]).fit(classes(), classes(), epochs=5)
    before, best = contents(tmp_path), (tmp_path / "best.pt").read_bytes()
    trainer = make(lr=0.005, callbacks=[Checkpoint(tmp_path, every=4)])
    trainer.fit(classes(), classes(), epochs=3, resume=tmp_path / "step-4.pt")
    assert before < contents(tmp_path) and (tmp_path / "best.pt").read_bytes() == best
    assert trainer.fit(classes(), classes(), epochs=15)[-1] == torch.load(tmp_path / "best.pt")["history"][-1]
    assert [path.name for path in tmp_path.glob("previous-*")] == ["previous-1"]


def test_two_trainers_that_take_turns_in_a_folder_lose_nothing(tmp_path):
    first, second = (make(callbacks=[Checkpoint(tmp_path)]) for _ in range(2))
    first.fit(classes(), classes())
    second.fit(classes(), classes())
    before = contents(tmp_path)
    first.fit(classes(), classes())
    assert before < contents(tmp_path)


def test_metadata_is_read_without_a_model(tmp_path):
    make(callbacks=[Metadata({"classes": ["cat", "dog"], "note": 1})]).save(tmp_path / "a.pt")
    assert Metadata.read(tmp_path / "a.pt") == {"classes": ["cat", "dog"], "note": 1}
    make(callbacks=[facts := Metadata({"note": 2})]).load(tmp_path / "a.pt")
    assert facts.values == {"classes": ["cat", "dog"], "note": 2}


def test_a_save_does_no_work_for_the_rows_of_the_history_that_it_has_seen(tmp_path):
    trainer, calls = make(), []
    trainer.fit(classes())
    trainer.save(tmp_path / "a.pt")
    for rows in (1, 1000, 1000):
        trainer.history[:] = [dict(trainer.history[0], step=n) for n in range(rows)]
        with cProfile.Profile() as profile:
            trainer.save(tmp_path / "a.pt")
        calls.append(sum(entry.callcount for entry in profile.getstats()))
        assert torch.load(tmp_path / "a.pt")["history"] == trainer.history
    assert calls[2] < calls[0] + 100
    trainer.history[3]["note"] = 1.0
    with mock.patch.object(Pickled, "of", wraps=Pickled.of) as pickling:
        trainer.save(tmp_path / "a.pt")
    assert sum(len(call.args[0]) for call in pickling.call_args_list) < 300  # only the block that has changed
    for weights_only in (True, False):
        assert torch.load(tmp_path / "a.pt", weights_only=weights_only)["history"] == trainer.history
    trainer.history[-1]["mine"] = np.float32(0.5)
    trainer.save(tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt")["history"][-1]["mine"] == 0.5


@pytest.mark.parametrize(
    "hook", ["step_end", "validation_start", "validation_end", "epoch_end", "fit_end", "exception"]
)
def test_an_error_in_a_callback_costs_no_checkpoint(hook, tmp_path):
    def fail(self, trainer, *_):
        if trainer.global_step == 8:
            raise ConnectionError("the upload failed")

    def preempt(self, trainer, logs):
        if trainer.global_step == 8 and hook == "exception":
            signal.raise_signal(signal.SIGTERM)

    def start(*callbacks):
        torch.manual_seed(0)
        return make(callbacks=[*callbacks, EMA(0.5)])

    failing = type("Failing", (Callback,), {"on_step_end": preempt, f"on_{hook}": fail})
    with pytest.raises(ConnectionError):
        start(failing(), Checkpoint(tmp_path)).fit(classes(), classes(), epochs=2)
    assert torch.load(tmp_path / "last.pt")["global_step"] == 8
    history = start(Checkpoint(tmp_path)).fit(classes(), classes(), epochs=2, resume="auto")
    assert history == start().fit(classes(), classes(), epochs=2) == torch.load(tmp_path / "best.pt")["history"]
