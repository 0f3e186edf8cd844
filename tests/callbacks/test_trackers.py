"""Against the real libraries: Weights & Biases offline, and MLflow with a SQLite store."""

import json
import sqlite3
import struct
import sys
from functools import partial

import pytest
import torch
from torch import nn

from prectrain import Callback, PrectrainError, Trainer
from prectrain.callbacks import Checkpoint, MLflow, WeightsAndBiases

DATA = [(torch.full((2, 3), number / 4), torch.ones(2, 1)) for number in range(4)]


@pytest.fixture(scope="module", autouse=True)
def no_host_is_reached(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, home)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(home)
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"


class Crash(Callback):
    def on_step_end(self, trainer, logs):
        if trainer.global_step == 7:
            raise RuntimeError("crash")


def fit(*callbacks, **options):
    torch.manual_seed(0)
    trainer = Trainer(nn.Linear(3, 1), nn.MSELoss(), partial(torch.optim.SGD, lr=0.1), callbacks=callbacks)
    return trainer.fit(DATA, DATA, 3, **options)


def crash_and_resume(make, folder):
    """Return both loggers, and the history. Step 6 is logged, and then trained again from step 4."""
    first, second = make(), make()
    with pytest.raises(RuntimeError, match="crash"):
        fit(first, Checkpoint(folder), Crash())
    return first, second, fit(second, Checkpoint(folder), resume="auto")


def wandb_records(path):
    """A run's file is a LevelDB log: a header, then blocks of 32 kB with the parts of each record."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, parts = path.read_bytes(), 7, b""
    while at < len(raw):
        _, size, kind = struct.unpack_from("<IHB", raw, at)
        parts += raw[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_weights_and_biases_continues_its_run(tmp_path):
    folders = iter([tmp_path / "first", tmp_path / "second"])
    first, second, history = crash_and_resume(
        lambda: WeightsAndBiases("tests", next(folders), every=2, config={"width": 3}), tmp_path / "saved"
    )
    assert first.run_id == second.run_id
    rows = {}
    for name, exit_code in (("first", 1), ("second", 0)):
        [path] = (tmp_path / name).glob(f"wandb/offline-run-*/run-{first.run_id}.wandb")
        records = list(wandb_records(path))
        config = values(next(each.run for each in records if each.HasField("run")).config.update)
        assert (config["width"], config["precision"]) == (3, "fp32")
        assert [each.exit.exit_code for each in records if each.HasField("exit")] == [exit_code]
        logged = [values(each.history.item) for each in records if each.HasField("history")]
        rows |= {row["_step"]: row for row in logged}  # the service keeps one row for each _step
    assert [row["step"] for row in rows.values() if "step/loss" in row] == [2, 4, 6, 8, 10, 12]
    scores = [(row["step"], row["val/loss"]) for row in rows.values() if "val/loss" in row]
    assert scores == [(row["step"], row["val/loss"]) for row in history]


def logged(logger, key):
    from mlflow import MlflowClient

    metrics = MlflowClient(logger.tracking_uri).get_metric_history(logger.run_id, key)
    return sorted((metric.step, metric.value) for metric in metrics)


def test_mlflow_continues_its_run_and_repeats_no_row(tmp_path, store):
    from mlflow import MlflowClient

    widths = iter([3, 4])
    first, second, history = crash_and_resume(
        lambda: MLflow("resumed", store, every=2, config={"layers.*": next(widths)}), tmp_path
    )
    client = MlflowClient(store)
    [run] = client.search_runs([client.get_experiment_by_name("resumed").experiment_id])
    assert run.info.run_id == first.run_id == second.run_id
    assert (run.info.status, run.data.params) == ("FINISHED", {"precision": "fp32", "layers._": "3"})
    assert [step for step, _ in logged(second, "step/loss")] == [2, 4, 6, 8, 10, 12]
    assert logged(second, "val/loss") == [(row["step"], row["val/loss"]) for row in history]

    client.delete_run(second.run_id)
    fit(third := MLflow("resumed", store), resume=tmp_path / "last.pt")
    assert third.run_id != second.run_id


def test_mlflow_sends_later_what_its_store_refused(store, caplog):
    class Outage(Callback):
        def on_step_end(self, trainer, logs):
            names = {2: ("metrics", "away"), 9: ("away", "metrics")}.get(trainer.global_step)
            if names:
                with sqlite3.connect(store.removeprefix("sqlite:///")) as database:
                    database.execute("ALTER TABLE {} RENAME TO {}".format(*names))

    history = fit(logger := MLflow("outage", store), Outage())
    assert caplog.text.count("MLflow could not write") == 1
    assert logged(logger, "val/loss") == [(row["step"], row["val/loss"]) for row in history]


@pytest.mark.parametrize("make", [partial(MLflow, tracking_uri="unknown://store"), partial(WeightsAndBiases, "a/b")])
def test_a_tracker_that_cannot_start_does_not_cost_the_run(make, caplog):
    assert fit(make()) == fit()
    assert "could not write" in caplog.text


def test_mistakes_are_found_before_training(monkeypatch):
    with pytest.raises(PrectrainError, match="Did you mean 'entity'"):
        WeightsAndBiases(entiy="me")
    for name, logger in (("wandb", WeightsAndBiases), ("mlflow", MLflow)):
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(PrectrainError, match=f"pip install {name}"):
            logger()
