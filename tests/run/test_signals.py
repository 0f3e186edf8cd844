"""A signal at any moment ends in a checkpoint that resumes to the same bits, or leaves the last good one."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from toys import classes, mlp, precise_state, run_python, trainer_for

from prectrain import Callback
from prectrain.callbacks import EMA, BestWeights, Checkpoint, JsonLines

HOOKS = [name for name in vars(Callback) if name.startswith("on_") and name not in ("on_exception", "on_run_changed")]


class Noisy(Dataset):
    x, y = classes([12])[0]

    def __init__(self, moment):
        self.moment = moment

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index % 4 == 0 and not torch.utils.data.get_worker_info():
            self.moment()
        return self.x[index] + 0.1 * (torch.randn(6) + random.random()), self.y[index]


def run(folder, moment=lambda: None, workers=0, epochs=2):
    """Train or resume in `folder`, calling `moment` in each hook, fetch and forward pass. Return the outcome."""
    torch.manual_seed(0)
    random.seed(0)
    watch = type("Watch", (Callback,), dict.fromkeys(HOOKS, lambda *_: moment()))
    callbacks = [watch(), JsonLines(folder / "log", 1), Checkpoint(folder, every=2), EMA(0.9), BestWeights()]
    trainer = trainer_for(mlp(3, nn.Dropout(0.2), nn.BatchNorm1d(16)), callbacks=callbacks)
    trainer.model.register_forward_hook(lambda *_: moment())
    data = DataLoader(Noisy(moment), 4, shuffle=True, num_workers=workers)
    history = trainer.fit(data, DataLoader(Noisy(moment), 6, num_workers=workers), epochs, resume="auto")
    weights = {key: value.tolist() for key, value in precise_state(trainer).items()}
    return weights, history, (folder / "log").read_text()


def at(count, action):
    calls = itertools.count()

    def moment():
        if next(calls) == count:
            action()

    return moment


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def crash():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("action", "raised", "first"),
    [
        (send(signal.SIGTERM), SystemExit, 0),
        (send(signal.SIGUSR2), SystemExit, 1),
        (send(signal.SIGINT, signal.SIGINT), KeyboardInterrupt, 0),
        (crash, ZeroDivisionError, 1),
    ],
    ids=["SIGTERM", "SIGUSR2", "two Ctrl-Cs", "a crash"],
)
def test_at_every_moment(tmp_path, action, raised, first):
    moments = []
    whole = run(tmp_path / "whole", lambda: moments.append(None))
    for count in range(first, len(moments), 2):
        with pytest.raises(raised):
            run(tmp_path / str(count), at(count, action))
        assert raised is not SystemExit or (tmp_path / str(count) / "last.pt").exists()
        assert run(tmp_path / str(count)) == whole, count


def test_validation_is_cut_short(tmp_path):
    seen = []

    def loss(out, y):
        if not torch.is_grad_enabled():
            seen.append(signal.raise_signal(signal.SIGTERM))
        return nn.functional.cross_entropy(out, y)

    with pytest.raises(SystemExit):
        trainer_for(mlp(), loss=loss, callbacks=[Checkpoint(tmp_path)]).fit(classes(), classes())
    assert len(seen) == 1 and torch.load(tmp_path / "last.pt")["global_step"] == 4


@pytest.mark.parametrize("count", [1, 11])  # in the first step, and in the first validation batch
def test_a_signal_that_kills_the_workers_too(tmp_path, count):
    def whole_group():
        signal.raise_signal(signal.SIGTERM)
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
            worker.join()

    whole, others = run(tmp_path / "whole", workers=1, epochs=1), set(multiprocessing.active_children())
    with pytest.raises(SystemExit):
        run(tmp_path / "cut", at(count, whole_group), workers=1, epochs=1)
    assert (tmp_path / "cut" / "last.pt").exists() and run(tmp_path / "cut", workers=1, epochs=1) == whole


def test_a_signal_that_kills_the_workers_while_a_resumed_run_finds_its_place(tmp_path, monkeypatch):
    def killed(*_):
        signal.raise_signal(signal.SIGTERM)
        torch.rand(1)
        raise RuntimeError("DataLoader worker exited unexpectedly")

    whole = run(tmp_path / "whole")
    with pytest.raises(SystemExit):
        run(tmp_path / "cut", at(3, send(signal.SIGTERM)))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Noisy, "__getitem__", killed)
        run(tmp_path / "cut")
    assert run(tmp_path / "cut") == whole


def test_an_earlier_handler_gets_its_signal_after_the_save(tmp_path):
    saved = []
    before = signal.signal(signal.SIGUSR2, lambda *_: saved.append((tmp_path / "last.pt").exists()))
    try:
        with pytest.raises(SystemExit):
            run(tmp_path, at(3, send(signal.SIGUSR2)))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert saved == [True]


def test_a_run_leaves_the_signal_handlers_as_they_were(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)
    before = list(map(signal.getsignal, signal.valid_signals()))
    trainer_for(mlp()).fit(classes())
    assert list(map(signal.getsignal, signal.valid_signals())) == before


def test_seeded_kills_of_real_processes(tmp_path):
    result = run_python(__file__, tmp_path)
    assert result.stdout.split() == ["same"] * 3, result.stderr


def main(folder):
    chance = random.Random(0)
    run(folder / "warm-up")
    started = time.monotonic()
    whole = run(folder / "whole", epochs=6)
    span = time.monotonic() - started
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        for _ in range(5):
            if not (child := os.fork()):
                try:
                    run(folder / number.name, epochs=6)
                finally:
                    os._exit(0)
            time.sleep(0.02 + chance.uniform(0, span / 2))
            os.kill(child, number)
            os.waitpid(child, 0)
        print("same" if run(folder / number.name, epochs=6) == whole else "differs", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
