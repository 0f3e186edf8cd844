import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset
from toys import POLICIES, assert_same, classes, environment, mlp, precise_state, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError
from prectrain.callbacks import EMA, Checkpoint, EarlyStopping

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVERY_POLICY = [PrecisionPolicy(name) for name in POLICIES[:3]] + [
    PrecisionPolicy(name, update=update)
    for name in POLICIES[3:]
    for update in ("kahan", "stochastic", "master", "nearest")
]


class Augmented(Dataset):
    x, y = classes([26])[0]

    def __len__(self):
        return 26

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), self.y[index]


def fresh(policy, seed, *callbacks):
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)
    schedule = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.02)
    model = mlp(3, nn.LayerNorm(16), nn.Dropout(0.2))
    everyone = [*callbacks, EMA(0.9, warmup=False), EarlyStopping(patience=99)]
    return trainer_for(model, policy, scheduler=schedule, accumulate=2, callbacks=everyone)


def assert_resumes(folder, policy, make_data, steps, make_val=None, **limits):
    """From each of `steps`, a trainer with other initial weights must end on the uninterrupted run's bits."""
    whole = fresh(policy, 0, Checkpoint(folder, every=1))
    history = whole.fit(make_data(), (make_val or make_data)(), epochs=3, **limits)
    for step in steps:
        resumed = fresh(policy, 9)
        assert (
            resumed.fit(make_data(), (make_val or make_data)(), epochs=3, resume=folder / f"step-{step}.pt", **limits)
            == history
        )
        assert_same(precise_state(resumed), precise_state(whole))
        assert_same(resumed.callbacks[0].weights, whole.callbacks[1].weights)


@pytest.mark.parametrize("policy", EVERY_POLICY, ids=repr)
def test_resuming_is_exact_under_every_policy(policy, tmp_path):
    assert_resumes(tmp_path, policy, lambda: DataLoader(Augmented(), 4, shuffle=True), [2, 4, 7])


@pytest.mark.parametrize("val_every", [None, 3])
def test_resuming_is_exact_from_every_step(tmp_path, val_every):
    def data():
        return DataLoader(Augmented(), 5, shuffle=True, generator=torch.Generator().manual_seed(3))

    assert_resumes(tmp_path, "fp32", data, range(1, 10), val_every=val_every)


@pytest.mark.parametrize("persistent", [False, True])
def test_resuming_is_exact_with_workers_that_augment(tmp_path, persistent):
    data = partial(DataLoader, Augmented(), 4, shuffle=True, num_workers=2, persistent_workers=persistent)
    val = partial(DataLoader, classes(), None, num_workers=1, persistent_workers=persistent)
    assert_resumes(tmp_path, "bf16-pure", data, [2, 6], val)


def test_resuming_is_exact_in_an_endless_stream_that_reshuffles(tmp_path):
    def endless():
        while True:
            yield from DataLoader(Augmented(), 8, shuffle=True)

    assert_resumes(tmp_path, "fp32", endless, [1, 7], classes, max_steps=12)


def test_sparse_momentum_and_weights_that_are_frozen_at_load_time(tmp_path):
    def start():
        model = nn.Embedding(4, 3, sparse=True).requires_grad_(False)
        return trainer_for(model, "bf16-pure", optimizer=partial(torch.optim.SGD, lr=1e-3, momentum=0.9))

    first, second, batches = start(), start(), [(torch.arange(3), torch.arange(3))]
    first.model.requires_grad_(True)
    first.fit(batches, epochs=3)
    first.save(tmp_path / "a.pt")
    second.load(tmp_path / "a.pt")
    for trainer in (first, second):
        trainer.model.requires_grad_(True)
        trainer.fit(batches, epochs=6)
    assert_same(precise_state(first), precise_state(second))


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("size", [4, 5])
def test_resuming_is_exact_with_torchdatas_loader(tmp_path, size, seeded):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def data():
        generator = torch.Generator().manual_seed(1) if seeded else None
        return StatefulDataLoader(Augmented(), size, shuffle=True, generator=generator)

    assert_resumes(tmp_path, "fp32", data, range(1, 7), classes)


class Stateful:
    """A loader whose order only its own state can restore."""

    def __init__(self):
        self.epoch = self.index = 0

    def __iter__(self):
        while self.index < 5:
            self.index += 1
            yield classes([4], seed=10 * self.epoch + self.index)[0]
        self.epoch, self.index = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_loaders_own_state_is_used(tmp_path):
    whole = trainer_for(mlp(), accumulate=2, callbacks=[Checkpoint(tmp_path, every=1)])
    whole.fit(Stateful(), epochs=3)
    for step in range(1, 9):
        resumed = trainer_for(mlp(), accumulate=2)
        resumed.fit(Stateful(), epochs=3, resume=tmp_path / f"step-{step}.pt")
        assert_same(resumed.model, whole.model)


@pytest.mark.parametrize("limit", [{"max_steps": 5}, {"max_steps": 7}, {"epochs": 1}])
def test_a_run_that_ended_continues_as_if_it_had_not(tmp_path, limit):
    def start(seed):
        torch.manual_seed(seed)
        return trainer_for(mlp(3, nn.Dropout(), nn.BatchNorm1d(16)), "bf16-pure")

    data = DataLoader(list(zip(Augmented.x, Augmented.y, strict=True)), 4, shuffle=True)
    whole = start(0)
    history = whole.fit(data, data, epochs=3)
    first = start(0)
    first.fit(data, data, **limit)
    first.save(tmp_path / "a.pt")
    second = start(1)
    second.load(tmp_path / "a.pt")
    assert second.fit(data, data, epochs=3) == history
    assert_same(second.model, whole.model)


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.sampled_from(EVERY_POLICY), st.sampled_from(EVERY_POLICY))
def test_any_policy_loads_under_any_other(saved_under, loaded_under):
    first, second = trainer_for(mlp(), saved_under), trainer_for(mlp(), loaded_under)
    first.fit(classes(), epochs=2)
    with tempfile.TemporaryDirectory() as folder:
        first.save(Path(folder, "a.pt"))
        second.load(Path(folder, "a.pt"))
    for key, value in precise_state(second).items():
        torch.testing.assert_close(value, precise_state(first)[key].to(value.dtype), rtol=3e-7, atol=1e-7)
    assert second.fit(classes(), epochs=6)[-1]["train/loss"] < first.history[-1]["train/loss"]


def test_compensation_reaches_an_fp32_model_with_a_notice(tmp_path, caplog):
    model = mlp()
    exact = {key: value.clone() for key, value in model.state_dict().items()}
    trainer_for(model, "bf16-pure").save(tmp_path / "a.pt")
    trainer = trainer_for(mlp())
    trainer.load(tmp_path / "a.pt")
    assert_same(trainer.model, exact)
    assert "saved under bf16-pure" in caplog.text


def test_a_plain_state_dict_loads(tmp_path, caplog):
    model, trainer = mlp(), trainer_for(mlp(), "bf16-pure")
    torch.save({f"module.{key}": value for key, value in model.state_dict().items()}, tmp_path / "a.pt")
    trainer.load(tmp_path / "a.pt")
    assert_same(trainer.model, model.bfloat16())
    assert "only weights" in caplog.text


def test_persistent_workers_resume_from_an_epochs_short_last_window(tmp_path):
    def data():
        return DataLoader(Augmented(), 10, shuffle=True, num_workers=1, persistent_workers=True)

    assert_resumes(tmp_path, "fp32", data, [2, 4], classes)


def test_format_1_still_opens_and_resumes():
    """The fixture is step 6 of `fresh("bf16-pure", 0).fit(classes([4] * 7), classes(), epochs=3)`. Never rewrite it."""
    path = FIXTURES / "format-1.pt"
    saved, trainer = torch.load(path, weights_only=True), fresh("bf16-pure", 5)
    trainer.load(path)
    assert_same(precise_state(trainer), saved["model"])
    assert (saved["version"], trainer.epoch, trainer.global_step) == (1, 1, 6)
    resumed = trainer.fit(classes([4] * 7), classes(), epochs=3)
    whole = fresh("bf16-pure", 0).fit(classes([4] * 7), classes(), epochs=3)
    for row in resumed + whole:
        row.pop("grad_norm", None)  # which format 1 does not hold
    assert resumed == [pytest.approx(row, rel=0.02) for row in whole]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["model"]["0.weight"].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_a_byte, "damaged"),
        (lambda path: path.write_text("hello"), "not a prectrain checkpoint"),
        (
            lambda path: torch.save({"state_dict": {}, "epoch": 1}, path),
            "not a prectrain checkpoint.*state_dict, epoch",
        ),
        (lambda path: torch.save(mlp(), path), "not a prectrain checkpoint"),
        (lambda path: torch.save({"format": "prectrain", "version": 99}, path), "newer"),
        (lambda path: trainer_for(mlp(4)).save(path), r"another model.*\(4, 16\) there and \(3, 16\) here"),
        (Path.unlink, "no checkpoint"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, spoil, message):
    trainer_for(mlp()).save(tmp_path / "a.pt")
    spoil(tmp_path / "a.pt")
    trainer = trainer_for(mlp())
    before = trainer.model[0].weight.clone()
    with pytest.raises(PrectrainError, match=message):
        trainer.load(tmp_path / "a.pt")
    assert torch.equal(trainer.model[0].weight, before)


def test_state_that_could_not_be_loaded_is_refused_when_saving(tmp_path):
    odd = type("Odd", (Callback,), {"state_dict": lambda self: {"where": tmp_path}})
    with pytest.raises(PrectrainError, match="PosixPath"):
        trainer_for(mlp(), callbacks=[odd()]).save(tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_finishes_the_step_and_saves(tmp_path, number, raised):
    def data():
        return DataLoader(Augmented(), 4, shuffle=True)

    whole = fresh("bf16-pure", 0)
    whole.fit(data(), epochs=3)
    handler, once = signal.getsignal(number), [number]
    first = fresh("bf16-pure", 0, Checkpoint(tmp_path))
    first.model.register_forward_hook(
        lambda *_: signal.raise_signal(once.pop()) if once and first.global_step == 5 else None
    )
    with pytest.raises(raised):
        first.fit(data(), epochs=3, resume="auto")
    assert torch.load(tmp_path / "last.pt")["global_step"] == 6 and signal.getsignal(number) is handler
    second = fresh("bf16-pure", 1, Checkpoint(tmp_path))
    second.fit(data(), epochs=3, resume="auto")
    assert_same(second.model, whole.model)


SAVER = """
import resource, signal, sys, torch
from prectrain import PrectrainError
from prectrain import Trainer
trainer = Trainer(torch.nn.Linear(1500, 1500), device="cpu")
trainer.save(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))  # the disk is full after a megabyte
try:
    trainer.save(sys.argv[1])
except PrectrainError as error:
    print(error, flush=True)
sys.stdin.readline()
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
while True:
    trainer.save(sys.argv[1])
"""


def test_the_last_checkpoint_survives_a_full_disk_and_a_kill_in_mid_write(tmp_path):
    path, reader = tmp_path / "a.pt", trainer_for(nn.Linear(1500, 1500))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SAVER, path], env=environment(), **pipes) as saver:
        try:
            assert "earlier checkpoint there is intact" in saver.stdout.readline()
            assert list(tmp_path.iterdir()) == [path]
            reader.load(path)
            print(file=saver.stdin, flush=True)
            for _ in range(2000):  # a stopped process leaves on disk what a killed one would
                time.sleep(0.005)
                saver.send_signal(signal.SIGSTOP)
                os.waitpid(saver.pid, os.WUNTRACED)
                reader.load(path)
                if list(tmp_path.glob(".*.partial")):
                    break
                saver.send_signal(signal.SIGCONT)
        finally:
            saver.kill()
    assert list(tmp_path.glob(".*.partial"))
    reader.load(path)
    reader.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_two_monitors_may_not_share_a_best_file(tmp_path):
    callbacks = [Checkpoint(tmp_path), Checkpoint(tmp_path, monitor="train/loss")]
    with pytest.raises(PrectrainError, match="train/loss and val/loss would replace each other's"):
        trainer_for(mlp(), callbacks=callbacks).fit(classes(), classes())


def test_a_base_with_the_same_values_in_another_order_is_another_base(tmp_path):
    trainer = trainer_for(mlp(), param_groups={"0": {"frozen": True}})
    trainer.save(tmp_path / "a.pt", trainable_only=True)
    trainer.model[0].weight.copy_(trainer.model[0].weight.flip(0))
    with pytest.raises(PrectrainError, match="not those that it was trained with"):
        trainer.load(tmp_path / "a.pt")


@pytest.mark.parametrize("val_every", [None, 5])
def test_a_stream_that_reshuffles_long_after_validation_drew_resumes_exactly(val_every, tmp_path):
    class Shards:
        def __iter__(self):
            for seed in range(3):
                shard = classes(seed=seed)
                yield from (shard[index] for index in torch.randperm(4))

    def run(**options):
        torch.manual_seed(0)
        trainer = trainer_for(mlp(), callbacks=[] if options else [Checkpoint(tmp_path, every=9)])
        val = DataLoader(classes(), None)  # which draws a seed
        trainer.fit(Shards(), val, val_every=val_every, epochs=1, **options)
        return trainer.model

    assert_same(run(), run(resume=tmp_path / "step-9.pt"))
