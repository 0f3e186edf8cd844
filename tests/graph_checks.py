"""What must hold of graphs. Tests run these on CUDA, and as a script on the simulated device."""

import copy
import logging
import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import ADAM, POLICIES, Net, assert_same, classes, mlp, precise_state

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer, tune
from prectrain.analysis import tuning
from prectrain.base.modules import patched
from prectrain.callbacks import EMA
from prectrain.graphs.graphed import MOST_GRAPHS
from prectrain.graphs.recording import RecordedPass
from prectrain.graphs.staleness import FIRST_INTERVAL
from prectrain.precision import fp8
from prectrain.trainer import engine_of

EPOCH = (16,) * 8
SGD = partial(torch.optim.SGD, lr=0.1)


def make(device, graph, model=mlp, kind=Trainer, policy="fp32", optimizer=SGD, callbacks=list, **options):
    torch.manual_seed(0)
    random.seed(0)
    options.setdefault("loss_fn", F.cross_entropy)
    return kind(
        model(),
        optimizer=optimizer,
        precision=policy,
        device=device,
        callbacks=callbacks(),
        cuda_graph=graph,
        **options,
    )


def replays(trainer):
    return engine_of(trainer).runner.replays


@contextmanager
def notices():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage()) if "CUDA graph" in record.msg % record.args else 0
    logging.getLogger("prectrain").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("prectrain").removeHandler(handler)


def as_eager(device, graph=True, batches=None, val=None, epochs=2, exact=True, **options):
    """Train with and without graphs, compare weights and history, and return the first with its notices."""
    batches = batches or classes(EPOCH)
    eager = make(device, False, **options)
    expected = eager.fit(batches, val, epochs)
    graphed = make(device, graph, **options)
    with notices() as said:
        history = graphed.fit(batches, val, epochs)
    tolerance = {} if exact and device == "sim" else {"rtol": 2e-2, "atol": 2e-3}
    assert_same(precise_state(graphed), precise_state(eager), **tolerance)
    assert history == [pytest.approx(row, rel=tolerance.get("rtol", 0), abs=1e-9) for row in expected]
    return graphed, said


class Logging(Trainer):
    def compute_loss(self, batch):
        output = self.forward(batch)
        self.log("size", output.abs().mean())
        self.log("constant", 3)
        return {"fit": F.cross_entropy(output, batch[1]), "penalty": 0.1 * output.float().square().mean()}


def everything(policy):
    return {
        "model": lambda: mlp(3, nn.BatchNorm1d(16), nn.Dropout(0.2)),
        "kind": Logging,
        "policy": policy,
        "optimizer": partial(SGD, momentum=0.9),
        "callbacks": lambda: [EMA(0.9)],
        "scheduler": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.95),
        "clip_norm": 1.0,
    }


def every_policy_ends_as_eager_does(device):
    for policy in POLICIES:
        trainer, said = as_eager(device, batches=classes((*EPOCH, 5)), val=classes(), **everything(policy))
        assert replays(trainer) >= 10 and not said, (policy, replays(trainer), said)


def shares_and_shapes_vary_within_windows(device):
    """Graphs of one pool take turns, and the same graph serves micro-batches of different shares."""
    sizes = (16, 8, 16, 8, 8, 16, 16, 16, 8) * 3 + (16,)
    for policy in ("fp32", "fp16-pure"):
        trainer, said = as_eager(device, batches=classes(sizes), accumulate=3, **everything(policy))
        assert replays(trainer) >= 30 and not said


def the_cache_is_bounded(device):
    trainer, _ = as_eager(device, batches=classes(tuple(range(4, 11)) * 6), epochs=1)
    assert sum(slot.recording is not None for slot in engine_of(trainer).runner._slots.values()) == MOST_GRAPHS
    _, said = as_eager(
        device,
        batches=[(x, y, str(n)) for n, (x, y) in enumerate(classes((2,) * 70))],
        epochs=1,
        loss_fn=lambda out, y, name: F.cross_entropy(out, y),
    )
    assert "batches differ" in said[0]


def overflows_are_skipped_as_eagerly(device):
    batches = classes(EPOCH * 2)
    batches[9] = (batches[9][0] * 3e3, batches[9][1])
    options = {"model": lambda: nn.Linear(6, 3), "policy": "fp16-amp", "optimizer": ADAM}
    trainer, _ = as_eager(device, batches=batches, scheduler=everything("")["scheduler"], **options)
    assert trainer.skipped_steps and replays(trainer) > 10


def a_resumed_run_ends_as_eager_does(device):
    options, batches = everything("bf16-pure"), classes(EPOCH * 2)
    eager = make(device, False, **options)
    eager.fit(batches, epochs=2)
    with tempfile.TemporaryDirectory() as folder:
        first = make(device, True, **options)
        first.fit(batches, max_steps=11)
        first.save(Path(folder, "a.pt"))
        first.fit(batches, max_steps=14)
        for trainer in (first, make(device, True, **options)):  # one loads under its graphs
            before = replays(trainer)
            trainer.fit(batches, epochs=2, resume=Path(folder, "a.pt"))
            assert replays(trainer) > before + 10
            assert_same(precise_state(trainer), precise_state(eager))


class Adversarial(Trainer):
    def train_step(self, batch):
        generator, critic = self.model["generator"], self.model["critic"]
        fake = generator(torch.randn_like(batch[0]))
        critic_loss = F.softplus(-critic(batch[0])).mean() + F.softplus(critic(fake.detach())).mean()
        self.backward(critic_loss, "critic")
        self.step("critic")
        generator_loss = F.softplus(-critic(fake)).mean()
        self.backward(generator_loss, "generator")
        self.log("moved", self.step("generator"))
        return {"critic": critic_loss, "generator": generator_loss}


def several_optimizers_take_turns(device):
    options = {
        "model": lambda: nn.ModuleDict({"generator": mlp(6), "critic": mlp(1)}),
        "optimizer": {"generator": SGD, "critic": SGD},
    }
    for policy, accumulate in (("fp32", 2), ("fp16-amp", 1)):
        trainer, said = as_eager(
            device, batches=classes(EPOCH * 2), kind=Adversarial, policy=policy, accumulate=accumulate, **options
        )
        assert replays(trainer) >= 15 and not said


class Annealed(Trainer):
    beta = 1.0

    def compute_loss(self, batch):
        return super().compute_loss(batch) * (self.beta + self.epoch // 2)


class At(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, trainer, logs):
        if trainer.global_step == self.step:
            self.act(trainer)


def changes_are_recorded_anew(device):
    def frozen():
        model = mlp(3, nn.Dropout(0.2))
        model[0].requires_grad_(False)
        return model

    def moved(trainer):
        trainer.model[3].weight.data = trainer.model[3].weight.data * 0.5

    _, said = as_eager(device, kind=Annealed, epochs=3)
    assert len(said) == 1 and "mul at" in said[0] and "graph_checks.py" in said[0] and "2.0 in place of 1.0" in said[0]
    changes = {
        "0.25 in place of 1.0": lambda trainer: setattr(trainer, "beta", 0.25),
        "was unfrozen": lambda trainer: trainer.model.requires_grad_(True),
        "in place of native_dropout": lambda trainer: trainer.model[1].eval(),
        "in place of": lambda trainer: setattr(trainer, "loss_fn", partial(F.cross_entropy, reduction="sum")),
        "another tensor": moved,
    }
    if device == "sim":  # its tensors have no addresses
        del changes["another tensor"]
    for cause, act in changes.items():
        callbacks = partial(lambda act: [At(6, act)], act)
        trainer, said = as_eager(device, kind=Annealed, model=frozen, callbacks=callbacks)
        assert len(said) == 1 and cause in said[0] and replays(trainer) >= 7, (cause, said)


def a_change_out_of_sight_is_found_at_an_interval(device):
    weight = [1.0]
    trainer = make(device, True, loss_fn=lambda out, y: F.cross_entropy(out, y) * weight[0])
    trainer.callbacks.append(At(10, lambda _: weight.insert(0, 0.0)))
    with notices() as said:
        history = trainer.fit(classes((4,) * (FIRST_INTERVAL + 20)))
    assert f"Up to {FIRST_INTERVAL} replays" in said[0] and "0.0 in place of 1.0" in said[0]
    assert history[0]["train/loss"] > 0.3  # the replays had frozen the weight, which shows that they were replays


def bookkeeping_and_full_batches_are_replayed(device):
    class Counting(Callback):
        def on_step_end(self, trainer, logs):
            trainer.count = trainer.global_step

    trainer, said = as_eager(device, batches=classes((16,)), epochs=20, callbacks=lambda: [Counting()])
    assert replays(trainer) >= 10 and not said


def obstacles(device):
    """By the words that must name it, a forward that cannot be recorded."""
    kept, generator = [], torch.Generator()

    def recurrent(m, h):
        m.state = (h + getattr(m, "state", 0)).detach()
        return h + m.state

    def counting(m, h):
        m.calls = getattr(m, "calls", 0) + 1
        return h * (2 if m.calls % 7 == 0 else 1)

    def keeping(m, h):
        kept.append((h * 2).detach())
        return h

    def decaying(m, h):
        kept.append(0)
        return h / (len(kept) - m.__dict__.setdefault("start", len(kept) - 1))

    return {
        "wait for the device": lambda m, h: h * (2 if h.sum() > 0 else 1),
        "index at": lambda m, h: h + h[h > 0].mean(),
        "from Python values": lambda m, h: h * torch.tensor([1.0, 2.0, 3.0], device=h.device),
        "is on cpu": lambda m, h: h * torch.ones(3).to(h.device),
        "random numbers on the CPU": lambda m, h: h * (1 + torch.rand((), generator=generator) * 0),
        "Python's or NumPy's": lambda m, h: h * (2 if random.random() < 0.05 else 1),
        "preserve_rng_state=False": lambda m, h: checkpoint(torch.tanh, h, use_reentrant=False),
        ".state": recurrent,
        ".calls": counting,
        "is kept after the step": keeping,
        "differs from step to step: div at": decaying,
    }


def obstacles_are_named(device):
    for words, fn in obstacles(device).items():
        model = partial(lambda fn: Net(lambda m, x: fn(m, m.body(x)), body=mlp()), fn)
        trainer, said = as_eager(device, "auto", model=model, epochs=1)
        assert not replays(trainer) and len(said) == 1, (words, said)
        assert words in said[0] and "graph_checks.py:" in said[0], (words, said)
        with pytest.raises(PrectrainError, match=r"(?s)cannot be recorded.*graph_checks.py:.*cuda_graph=auto"):
            make(device, True, model).fit(classes(EPOCH))


def steps_that_do_the_hosts_work_are_named(device):
    def kind(between):
        class Own(Trainer):
            def train_step(self, batch):
                self.backward(self.compute_loss(batch))
                between(self)
                self.step()

        return Own

    def by_hand(trainer):
        trainer.optimizers["model"].param_groups[0]["lr"] *= 0.9

    for words, between in {
        "uses a gradient": lambda trainer: nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1),
        "sets .grad": lambda trainer: trainer.model[0].zero_grad(),
        "['lr']": by_hand,
        "reads self.global_step": lambda trainer: trainer.global_step % 7 or trainer.log("seventh", 1),
    }.items():
        trainer, said = as_eager(device, "auto", kind=kind(between), epochs=1)
        assert not replays(trainer) and words in said[0], (words, said)
    trainer, said = as_eager(device, "auto", optimizer=partial(torch.optim.LBFGS, max_iter=2), epochs=1)
    assert not replays(trainer) and "closure" in said[0]


def a_failed_capture_changes_nothing(device):
    def forward(m, x):
        h = m.body(x)
        if isinstance(getattr(engine_of(current[-1]).runner, "_pass", None), RecordedPass):
            h.sum().item()
        return h

    class Noting(Callback):
        def on_fit_start(self, trainer):
            current.append(trainer)

    current, model = [], lambda: Net(forward, body=mlp(3, nn.BatchNorm1d(16), nn.Dropout(0.2)))
    trainer, said = as_eager(device, "auto", model=model, callbacks=lambda: [Noting()])
    assert not replays(trainer) and "wait for the device" in said[0]


def faults_in_a_replay_are_explained(device):
    for spoil, words in ((lambda x, y: (x * torch.nan, y), "NaN"), (lambda x, y: (x, y + 5), "out of the range")):
        batches = classes(EPOCH * 2)
        healthy = make(device, False)
        healthy.fit(batches[:10])
        batches[10] = spoil(*batches[10])
        trainer = make(device, True)
        with pytest.raises(PrectrainError, match=words):
            trainer.fit(batches)
        assert replays(trainer) > 5
        assert_same(precise_state(trainer), precise_state(healthy))


def fp8_layers_are_recorded(device):
    def model():
        return nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 3))

    emulate = "always" if device == "sim" or not fp8.is_native(torch.device(device)) else "auto"
    policy = PrecisionPolicy("bf16-pure", layers={"1": "fp8-pure"}, emulate=emulate)
    trainer, said = as_eager(device, model=model, policy=policy, epochs=1)
    assert trainer.plan.fp8_layers and replays(trainer) >= 4 and not said


def compiled_steps_are_recorded(device):
    options = {"backend": "eager"} if device == "sim" else True  # the others compute on the CPU tensors inside
    trainer, said = as_eager(device, exact=False, compile=options, policy="bf16-amp")
    assert replays(trainer) >= 6 and not said


def a_language_model_is_recorded(device):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    tokens = torch.randint(16, (8, 2, 5))
    batches = [{"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens]
    model = partial(transformers.LlamaForCausalLM, copy.copy(config))
    trainer, said = as_eager(device, batches=batches, epochs=1, exact=False, model=model, loss_fn=None)
    assert replays(trainer) >= 4 and not said


def tune_measures_graphs(device):
    with patched([(tuning, "_SECONDS", 0.0), (tuning, "_LEAST_STEPS", 1)]):
        rows = tune(make(device, False), classes((4,)), budget=0, compile=False).measurements
        waiting = make(device, False, loss_fn=lambda out, y: F.cross_entropy(out, y) * bool(out.sum()))
        refused = tune(waiting, classes((4,)), budget=0, compile=False).measurements
    assert rows["fp32 + cuda_graph"].step_time and rows["fp32 + cuda_graph"].options == {"cuda_graph": True}
    assert "wait for the device" in refused["fp32 + cuda_graph"].problem


def counted_step(depth, graph, policy):
    """Return the host syncs, the launches before and in the update, and our Python calls, of a late step."""
    import simulated_device

    from prectrain.step.gradients import Gradients

    counts, calls, step = Counter(), [], Gradients.step

    def counting_step(*args):
        before, profile = len(simulated_device.launches), sys.getprofile()
        sys.setprofile(None)
        result = step(*args)
        sys.setprofile(profile)
        counts["update"] = len(simulated_device.launches) - before
        return result

    def profile(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("prectrain."):
            calls.append(frame.f_code.co_name)

    def start(_):
        simulated_device.reads.clear(), simulated_device.launches.clear()
        sys.setprofile(profile)

    def stop(_):
        sys.setprofile(None)
        launches = len(simulated_device.launches) - counts["update"]
        counts.update(syncs=len(simulated_device.reads), launches=launches, calls=len(calls))

    def model():
        return mlp(3, *(nn.Linear(16, 16) for _ in range(depth)))

    trainer = make("sim", graph, model, policy=policy, callbacks=lambda: [At(6, start), At(7, stop)], clip_norm=1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gradients, "step", counting_step)
        trainer.fit(classes(EPOCH))
    return counts


def a_replayed_step_costs_the_host_little(device):
    for policy in ("bf16-pure", "fp16-amp"):
        small, deep, eager = (
            counted_step(0, True, policy),
            counted_step(6, True, policy),
            counted_step(6, False, policy),
        )
        assert small["syncs"] == deep["syncs"] == eager["syncs"] == 0
        assert small["launches"] == deep["launches"] <= 20 and eager["launches"] > 50
        assert small["calls"] == deep["calls"] <= 250 and deep["calls"] < eager["calls"] / 2
        assert deep["update"] == eager["update"] <= 70


SIMULATED_ONLY = [a_replayed_step_costs_the_host_little]
CHECKS = [
    every_policy_ends_as_eager_does,
    shares_and_shapes_vary_within_windows,
    the_cache_is_bounded,
    overflows_are_skipped_as_eagerly,
    a_resumed_run_ends_as_eager_does,
    several_optimizers_take_turns,
    changes_are_recorded_anew,
    a_change_out_of_sight_is_found_at_an_interval,
    bookkeeping_and_full_batches_are_replayed,
    obstacles_are_named,
    steps_that_do_the_hosts_work_are_named,
    a_failed_capture_changes_nothing,
    faults_in_a_replay_are_explained,
    fp8_layers_are_recorded,
    compiled_steps_are_recorded,
    a_language_model_is_recorded,
    tune_measures_graphs,
]

if __name__ == "__main__":
    import simulated_device  # noqa: F401

    for check in CHECKS + SIMULATED_ONLY:
        if check.__name__ in sys.argv or len(sys.argv) == 1:
            try:
                check("sim")
                print(check.__name__, "holds")
            except (Exception, pytest.fail.Exception):
                print(check.__name__, "fails", traceback.format_exc())
