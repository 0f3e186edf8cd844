"""Resuming with other settings, and from a folder in any state."""

import os
import resource
from functools import partial

import pytest
import torch
from torch.optim import AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from toys import assert_same, classes, mlp, trainer_for

from prectrain import PrectrainError, Trainer
from prectrain.callbacks import Checkpoint, JsonLines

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

    whole, resumed = make(callbacks=[Checkpoint(tmp_path, every=91)]), make()
    whole.fit(data(), epochs=60)
    resumed.fit(data(), epochs=60, resume=tmp_path / "step-91.pt")
    assert (tmp_path / "last.pt").stat().st_size < 1.02 * (tmp_path / "step-91.pt").stat().st_size
    assert_same(resumed.model, whole.model)
