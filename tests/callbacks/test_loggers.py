import json
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from prectrain import Trainer
from prectrain.callbacks import Checkpoint, JsonLines, Progress, TensorBoard, progress

BATCHES = [(torch.full((2, 1), float(index)), torch.ones(2, 1)) for index in range(4)]


def make(*callbacks):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return Trainer(model, torch.nn.MSELoss(), optimizer=optimizer, device="cpu", callbacks=callbacks)


def step_losses(steps):
    """The losses of the same training, by hand."""
    torch.manual_seed(0)
    weight, bias = (param.item() for param in torch.nn.Linear(1, 1).parameters())
    for step in range(steps):
        error = weight * (step % 4) + bias - 1
        yield error**2
        weight, bias = weight - 0.02 * error * (step % 4), bias - 0.02 * error


def train_then_resume_from_step_6(folder, logger):
    make(logger(), Checkpoint(folder, every=6)).fit(BATCHES, BATCHES, epochs=2)
    return make(logger(), Checkpoint(folder)).fit(BATCHES, BATCHES, epochs=3, resume=folder / "step-6.pt")


def test_json_lines_hold_each_step_once_after_a_resume(tmp_path):
    path = tmp_path / "logs" / "metrics.jsonl"
    history = train_then_resume_from_step_6(tmp_path, lambda: JsonLines(path, every=2))
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    losses = [row["train/loss"] for row in rows if row["event"] == "step"]
    assert losses == pytest.approx(list(step_losses(12))[1::2], rel=1e-4)
    assert [row for row in rows if row.pop("event") == "history"] == history


def test_resuming_into_another_runs_log_keeps_that(tmp_path):
    path = tmp_path / "b" / "metrics.jsonl"
    make(JsonLines(path)).fit(BATCHES, epochs=4)
    before = path.read_text()
    make(Checkpoint(tmp_path / "a")).fit(BATCHES)
    make(JsonLines(path)).fit(BATCHES, epochs=2, resume=tmp_path / "a" / "last.pt")
    assert (tmp_path / "b" / "previous-1" / "metrics.jsonl").read_text() == before
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [4, 8]


def test_another_runs_log_is_kept_however_little_it_is_ahead(tmp_path):
    path = tmp_path / "b" / "metrics.jsonl"
    make(JsonLines(path)).fit(BATCHES[::-1], epochs=2)
    before = path.read_text()
    make(Checkpoint(tmp_path / "a")).fit(BATCHES)
    make(JsonLines(path)).fit(BATCHES, epochs=2, resume=tmp_path / "a" / "last.pt")
    assert (tmp_path / "b" / "previous-1" / "metrics.jsonl").read_text() == before
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [8]


def test_a_fresh_run_keeps_what_the_file_held(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 70}\n{"step": 8')
    make(JsonLines(path)).fit(BATCHES, epochs=1)
    *old, new = path.read_text().splitlines()
    assert old == ['{"step": 70}', '{"step": 8'] and json.loads(new)["step"] == 4


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    history = train_then_resume_from_step_6(tmp_path, lambda: TensorBoard(tmp_path / "board", every=2))
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    losses = [event.value for event in events.Scalars("step/loss")]
    assert losses == pytest.approx(list(step_losses(12))[1::2], rel=1e-4)
    shown = [(event.step, event.value) for event in events.Scalars("val/loss")]
    assert shown == [(row["step"], pytest.approx(row["val/loss"])) for row in history]


def test_piped_progress_is_plain_lines(capsys, monkeypatch):
    make(Progress()).fit(BATCHES, BATCHES, epochs=2)
    out, err = capsys.readouterr()
    assert [line[:15] for line in out.splitlines()] == ["epoch 1  step 4", "epoch 2  step 8"] and not err
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    make(Progress()).fit(BATCHES, epochs=1)
    assert f"step 1/4  train/loss {next(step_losses(1)):.4g}" in capsys.readouterr().out


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    make(Progress()).fit(BATCHES, epochs=2)
    assert "4/8" in capsys.readouterr().err
