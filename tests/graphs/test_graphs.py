"""What must hold of graphs, on CUDA and on the simulated device."""

import copy
import gc
import mmap
import os
import random
import sys
import tempfile
import time
from collections import Counter, OrderedDict
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph_checks import DEVICES, EPOCH, SGD, At, as_eager, make, notices, replays
from omegaconf import OmegaConf
from rank_jobs import free_port, start_and_wait
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint
from toys import ADAM, POLICIES, Net, assert_same, classes, mlp, plain_loop, precise_state, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer, tune
from prectrain.analysis import tuning
from prectrain.base.modules import patched
from prectrain.callbacks import EMA
from prectrain.graphs import graphed
from prectrain.graphs.passes import RecordedPass
from prectrain.graphs.trace import Tracer
from prectrain.precision import fp8
from prectrain.trainer import engine_of

simulated = pytest.mark.apart("simulated_device")
linear = partial(nn.Linear, 6, 3)


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "sim":  # which has a process of its own
        gc.freeze()  # each recording begins with a collection, which takes a third of a second with torch's objects
    return request.param


def test_auto_is_silent_off_cuda(caplog):
    model = mlp()
    expected = plain_loop(model, classes(), epochs=2)
    trainer_for(model, cuda_graph="auto").fit(classes(), epochs=2)
    assert_same(model, expected)
    assert not caplog.records


@pytest.mark.parametrize(("value", "words"), [(True, "needs a CUDA GPU"), ("yes", "'auto'"), (1, "'auto'")])
def test_what_cannot_be_is_refused_before_the_model_is_cast(value, words):
    model = mlp()
    with pytest.raises(PrectrainError, match=words):
        trainer_for(model, "bf16-pure", cuda_graph=value)
    assert model[0].weight.dtype == torch.float32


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


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_ends_as_eager_does(device, policy):
    trainer, said = as_eager(device, batches=classes((*EPOCH, 5)), val=classes(), **everything(policy))
    assert replays(trainer) >= 10 and not said


def test_shares_and_shapes_vary_within_windows(device):
    """Graphs of one pool take turns, and the same graph serves micro-batches of different shares."""
    sizes = (16, 8, 16, 8, 8, 16, 16, 16, 8) * 4 + (16,)
    for policy in ("fp32", "fp16-pure"):
        trainer, said = as_eager(device, batches=classes(sizes), epochs=1, accumulate=3, **everything(policy))
        assert replays(trainer) >= 18 and not said


def test_the_cache_is_bounded(device):
    trainer, _ = as_eager(device, batches=classes(tuple(range(4, 9)) * 6), epochs=1, model=linear)
    assert sum(slot.recording is not None for slot in engine_of(trainer).runner._slots.values()) == graphed.MOST_GRAPHS
    _, said = as_eager(
        device,
        batches=[(x, y, str(n)) for n, (x, y) in enumerate(classes((2,) * 70))],
        epochs=1,
        model=linear,
        loss_fn=lambda out, y, name: F.cross_entropy(out, y),
    )
    assert "batches differ" in said[0]


def test_an_overflow_lowers_the_scale_as_eagerly(device):
    batches = classes(EPOCH * 2)
    batches[9] = (batches[9][0] * 3e3, batches[9][1])
    options = {"model": linear, "policy": "fp16-amp", "optimizer": ADAM}
    trainer, _ = as_eager(device, batches=batches, scheduler=everything("")["scheduler"], **options)
    assert engine_of(trainer).scaler.value < 2**10 and replays(trainer) > 10


def test_a_resumed_run_ends_as_eager_does(device):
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


def test_several_optimizers_take_turns(device):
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


def test_a_step_that_reads_the_epoch_follows_it(device):
    _, said = as_eager(device, kind=Annealed, epochs=3)
    assert len(said) == 1 and "self.epoch (used at" in said[0] and "test_graphs.py" in said[0]
    assert "mul at" in said[0] and "2.0 in place of 1.0" in said[0]


def _move_weight(trainer):
    trainer.model[3].weight.data = trainer.model[3].weight.data * 0.5


CHANGES = {
    "a new attribute of self": lambda trainer: setattr(trainer, "beta", 0.25),
    "requires_grad": lambda trainer: trainer.model.requires_grad_(True),
    "self.model.1.training": lambda trainer: trainer.model[1].eval(),
    "self.model.1.p": lambda trainer: setattr(trainer.model[1], "p", 0.5),
    "_forward_hooks": lambda trainer: trainer.model[1].register_forward_hook(lambda _, __, out: out * 2),
    "a hook on": lambda trainer: trainer.model[3].weight.register_hook(lambda grad: grad * 2),
    "self.loss_fn": lambda trainer: setattr(trainer, "loss_fn", partial(F.cross_entropy, reduction="sum")),
    "another tensor": _move_weight,
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_to_the_trainer_or_the_model_is_recorded_anew(device, cause):
    def frozen():
        model = mlp(3, nn.Dropout(0.2))
        model[0].requires_grad_(False)
        return model

    if (device, cause) == ("sim", "another tensor"):
        pytest.skip("a simulated tensor has no address")
    trainer, said = as_eager(device, kind=Annealed, model=frozen, callbacks=lambda: [At(6, CHANGES[cause])])
    assert len(said) == 1 and cause in said[0] and replays(trainer) >= 7


SCALE, SETTING = 1.0, ContextVar("setting")


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Reversal.strength


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


@dataclass
class Config:
    scale: float = 1.0


def places():
    """By where a number is kept, a function that scales a tensor by it, and one that sets it."""
    cell, box, items, array, tensor = 1.0, {"a": {"b": 1.0}}, [1.0], np.ones(3), torch.ones(())
    nested, slotted, config = SimpleNamespace(loss=SimpleNamespace(weight_1=1.0)), Slotted(), Config()
    omega, keywords, shared = OmegaConf.create({"loss": {"scale": 1.0}}), partial(torch.mul, other=1.0), cache(Config)

    raw, objects, ordered = bytearray(1), np.array([Config()]), OrderedDict({1.0: None, 0.25: None})

    def set_cell(value):
        nonlocal cell
        cell = value

    def with_default(h, scale=1.0):
        return h * scale

    def imported(h):
        import toys

        return h * toys.SCALE

    return {
        "global": (lambda h: h * SCALE, lambda value: globals().update(SCALE=value)),
        "closure": (lambda h: h * cell, set_cell),
        "decorated closure": (torch.enable_grad()(lambda h: h * cell), set_cell),
        "branch": (lambda h: h if cell > 0.5 else h.tanh(), set_cell),
        "nested dict": (lambda h: h * box["a"]["b"], lambda value: box["a"].update(b=value)),
        "list": (lambda h: h * items[-1], items.append),
        "namespace": (lambda h: h * nested.loss.weight_1, partial(setattr, nested.loss, "weight_1")),
        "computed name": (
            lambda h: h * getattr(nested.loss, f"weight_{len(h.shape) - 1}"),
            partial(setattr, nested.loss, "weight_1"),
        ),
        "all fields": (lambda h: h * sum(asdict(config).values()), partial(setattr, config, "scale")),
        "slot": (lambda h: h * slotted.scale, partial(setattr, slotted, "scale")),
        "omegaconf": (lambda h: h * omega.loss.scale, partial(setattr, omega.loss, "scale")),
        "partial": (keywords, lambda value: keywords.keywords.update(other=value)),
        "cached function": (lambda h: h * shared().scale, partial(setattr, shared(), "scale")),
        "backward": (Reversal.apply, partial(setattr, Reversal, "strength")),
        "module": (imported, partial(setattr, sys.modules["toys"], "SCALE")),
        "array": (lambda h: h * float(array[1]), array.fill),
        "cpu tensor": (lambda h: h * tensor, tensor.fill_),
        "default": (with_default, lambda value: setattr(with_default, "__defaults__", (value,))),
        "library": (lambda h: h * torch.nn.SCALE, partial(setattr, torch.nn, "SCALE")),
        "bytes": (lambda h: h * raw[0], lambda value: raw.__setitem__(0, int(4 * value))),
        "array of objects": (lambda h: h * objects[0].scale, partial(setattr, objects[0], "scale")),
        "order": (lambda h: h * [*ordered][-1], ordered.move_to_end),
        "context variable": (lambda h: h * SETTING.get(), SETTING.set),
        "environment": (lambda h: h * float(os.getenv("SCALE")), lambda value: os.environ.update(SCALE=str(value))),
    }


@pytest.mark.parametrize("place", places())
def test_a_replay_is_never_stale(device, place):
    scale, assign = places()[place]

    def model():
        assign(1.0)
        return Net(lambda m, x: scale(m.body(x)), body=nn.Linear(6, 3))

    callbacks = lambda: [At(6, lambda _: assign(0.25))]  # noqa: E731
    trainer, said = as_eager(device, "auto", classes((4,) * 12), epochs=1, model=model, callbacks=callbacks)
    assert replays(trainer) >= 6 and len(said) == 1 and "recorded anew" in said[0]


def test_a_change_in_the_middle_of_a_traced_step_is_followed(device):
    settings = {}

    class Annealing(Callback):
        def on_before_step(self, trainer):
            settings.update({6: {"unused": 1}, 7: {"scale": 0.25}}.get(trainer.global_step, {}))

    def model():
        settings.update(scale=1.0, unused=0)
        return Net(lambda m, x: m.body(x) * settings["scale"], body=nn.Linear(6, 3))

    trainer, said = as_eager(device, "auto", model=model, callbacks=lambda: [Annealing()])
    assert replays(trainer) >= 8 and len(said) == 1 and "settings['scale']" in said[0]


@pytest.mark.parametrize("cause", ["Annealing.on_before_step", "a scheduler"])
def test_a_step_that_goes_on_after_a_change_inside_its_update_stays_eager(device, cause):
    class Annealing(Callback):
        def on_before_step(self, trainer):
            trainer.weight = 1.0 if trainer.global_step < 7 else 0.25

    class Reading(Trainer):
        weight = 1.0

        def train_step(self, batch):
            loss = super().train_step(batch)
            if cause == "a scheduler":
                self.log("rate", self.optimizers["model"].param_groups[0]["lr"])
            self.log("weight", self.weight)
            return loss

    added = {"callbacks": lambda: [At(5, lambda trainer: trainer.callbacks.append(Annealing()))]}
    scheduled = {"scheduler": partial(torch.optim.lr_scheduler.StepLR, step_size=7)}
    options = scheduled if cause == "a scheduler" else added
    _, said = as_eager(device, "auto", classes((4,) * 9), epochs=1, kind=Reading, **options)
    assert cause in said[-1] and "goes on after step" in said[-1]


def test_a_change_that_no_guard_sees_is_found_at_an_interval(device, monkeypatch):
    monkeypatch.setattr(graphed, "RETRACE_INTERVAL", 10)
    state = mmap.mmap(-1, 1)
    state[0] = 1
    trainer = make(device, "auto", loss_fn=lambda out, y: F.cross_entropy(out, y) * state[0])
    trainer.callbacks.append(At(6, lambda _: state.write_byte(2)))
    with notices() as said:
        trainer.fit(classes((4,) * 20))
    assert "up to 10 replays" in said[0] and "2 in place of 1" in said[0] and replays(trainer) == 10


def test_the_lengths_of_a_packed_sequence_are_not_frozen(device):
    def forward(m, packed):
        steps = m.body(packed.data).split(packed.batch_sizes.tolist())
        return sum(F.pad(step, (0, 0, 0, 2 - len(step))) for step in steps)

    lengths = [(4, 4)] * 6 + [(7, 1)] * 6
    batches = [(pack_sequence([torch.randn(n, 6) for n in each]), torch.tensor([0, 2])) for each in lengths]
    trainer, said = as_eager(device, batches=batches, epochs=1, model=lambda: Net(forward, body=nn.Linear(6, 3)))
    assert replays(trainer) >= 5 and not said


def test_the_weights_of_a_cudnn_rnn_are_traced_without_being_read(monkeypatch):
    """cuDNN's RNNs call `set_` with the storage of their weights. The CPU stands in for the device."""
    weights, tracer = torch.zeros(8), Tracer(torch.device("cpu"), lambda: True, strict=True)
    monkeypatch.setattr(torch.UntypedStorage, "__getitem__", lambda *_: pytest.fail("a host sync"), raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    tracer.paused = False
    with tracer:
        torch.empty(0).set_(weights.untyped_storage())
    assert [op.name for op in tracer.ops] == ["set_"] and tracer.survivor([]) is None


def _spoil_last_result(graph):
    for output in graph.calls[-1][-1]:
        output.mul_(1.05)


def _crash(graph):
    raise RuntimeError("an illegal instruction")


@simulated
@pytest.mark.parametrize(("fault", "words"), [(_spoil_last_result, "differs from the eager"), (_crash, "illegal")])
def test_a_replay_that_is_wrong_on_this_device_is_never_used(fault, words, monkeypatch):
    from simulated_device import Graph

    replay = Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: (replay(graph), fault(graph)))
    trainer, said = as_eager("sim", "auto", **everything("fp32"))
    assert not replays(trainer) and len(said) == 1 and words in said[0]
    with pytest.raises(PrectrainError, match=words):
        make("sim", True).fit(classes(EPOCH))


def test_the_comparison_does_not_move_a_momentum_teacher(device):
    class Distilling(Trainer):
        def train_step(self, batch):
            teacher = self.frozen["teacher"]
            self.backward(self.compute_loss(batch) + (self.model(batch[0]) - teacher(batch[0])).square().mean())
            if self.step():
                for slow, fast in zip(teacher.parameters(), self.model.parameters(), strict=True):
                    slow.lerp_(fast.detach(), 0.1)

    teachers = [nn.Linear(6, 3)]
    teachers.append(copy.deepcopy(teachers[0]))
    for graph, teacher in zip((False, True), teachers, strict=True):
        trainer = make(device, graph, linear, Distilling, frozen={"teacher": teacher})
        trainer.fit(classes(EPOCH))
    assert replays(trainer) >= 4
    assert_same(*(each.cpu() for each in teachers), rtol=1e-5, atol=1e-6)


def test_bookkeeping_and_full_batches_are_replayed(device):
    class Counting(Callback):
        def on_step_end(self, trainer, logs):
            trainer.count = trainer.global_step

    trainer, said = as_eager(device, batches=classes((16,)), epochs=20, callbacks=lambda: [Counting()])
    assert replays(trainer) >= 10 and not said


def obstacles():
    """By the words that must name it, a forward that cannot be recorded."""
    kept, generator, steps, rng = [], torch.Generator(), count(), np.random.default_rng(0)

    def recurrent(m, h):
        m.state = (h + getattr(m, "state", 0)).detach()
        return h + m.state

    def counting(m, h):
        m.calls = getattr(m, "calls", 0) + 1
        return h * (2 if m.calls % 7 == 0 else 1)

    def keeping(m, h):
        setattr(sys, f"kept_{h.ndim}", (h * 2).detach())  # out of any guard's sight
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
        "changes kept": decaying,
        "calls synchronize": lambda m, h: torch.accelerator.synchronize() or h,
        "looks at a file": lambda m, h: h * Path(__file__).exists(),
        "calls print": lambda m, h: print(end="") or h,
        "time (used at": lambda m, h: h * (time.time() > 0),
        "steps (used at": lambda m, h: h * (next(steps) >= 0),
        "rng (used at": lambda m, h: h * (rng.random() < 2),
    }


@pytest.mark.parametrize("words", obstacles())
def test_obstacles_are_named(device, words):
    def model():
        fn = obstacles()[words]
        return Net(lambda m, x: fn(m, m.body(x)), body=linear())

    trainer, said = as_eager(device, "auto", model=model, epochs=1)
    assert not replays(trainer) and len(said) == 1 and words in said[0]
    assert "test_graphs.py:" in said[0] or "the code up to" in said[0]
    with pytest.raises(PrectrainError, match=r"(?s)cannot be recorded.*\.py:.*cuda_graph=auto"):
        make(device, True, model).fit(classes(EPOCH))


def test_steps_that_do_the_hosts_work_are_named(device):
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
        "self.global_step (used at": lambda trainer: trainer.global_step % 7 or trainer.log("seventh", 1),
    }.items():
        trainer, said = as_eager(device, "auto", kind=kind(between), epochs=1)
        assert not replays(trainer) and words in said[0], (words, said)
    trainer, said = as_eager(device, "auto", optimizer=partial(torch.optim.LBFGS, max_iter=2), epochs=1)
    assert not replays(trainer) and "closure" in said[0]


def test_a_failed_capture_changes_nothing(device):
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


def test_faults_in_a_replay_are_explained(device):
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


def test_fp8_layers_are_recorded(device):
    def model():
        return nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 3))

    emulate = "always" if device == "sim" or not fp8.is_native(torch.device(device)) else "auto"
    policy = PrecisionPolicy("bf16-pure", layers={"1": "fp8-pure"}, emulate=emulate)
    trainer, said = as_eager(device, model=model, policy=policy, epochs=1)
    assert trainer.plan.fp8_layers and replays(trainer) >= 4 and not said


def test_compiled_steps_are_recorded(device):
    options = {"backend": "eager"} if device == "sim" else True  # the others compute on the CPU tensors inside
    trainer, said = as_eager(device, exact=False, compile=options, policy="bf16-amp")
    assert replays(trainer) >= 6 and not said


def test_a_function_that_the_user_has_compiled_is_recorded_and_guarded(device):
    config = Config()

    def model():
        config.scale = 1.0
        return mlp()

    loss = torch.compile(lambda out, y: F.cross_entropy(out, y) * (2 if config.scale > 0.5 else 3), backend="eager")
    callbacks = lambda: [At(8, lambda _: setattr(config, "scale", 0.0))]  # noqa: E731
    trainer, said = as_eager(device, model=model, loss_fn=loss, callbacks=callbacks)
    assert replays(trainer) >= 8 and len(said) == 1


def test_a_language_model_is_recorded(device):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    tokens = torch.randint(16, (8, 2, 5))
    batches = [{"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens]
    model = partial(transformers.LlamaForCausalLM, copy.copy(config))
    trainer, said = as_eager(device, batches=batches, epochs=1, exact=False, model=model, loss_fn=None)
    assert replays(trainer) >= 4 and not said


def test_tune_measures_graphs(device):
    with patched([(tuning, "_SECONDS", 0.0), (tuning, "_LEAST_STEPS", 1)]):
        rows = tune(make(device, False), classes((4,)), budget=0, compile=False).measurements
        waiting = make(device, False, loss_fn=lambda out, y: F.cross_entropy(out, y) * bool(out.sum()))
        refused = tune(waiting, classes((4,)), budget=0, compile=False).measurements
    assert rows["fp32 + cuda_graph"].step_time and rows["fp32 + cuda_graph"].options == {"cuda_graph": True}
    assert "wait for the device" in refused["fp32 + cuda_graph"].problem


def counted_step(depth, graph, policy):
    """Return the host syncs, the launches before and in the update, and our Python calls, of a late step."""
    import simulated_device

    from prectrain.step.update import Updater

    counts, calls, step = Counter(), [], Updater.step

    def counting_step(*args, **kwargs):
        before, profile = len(simulated_device.launches), sys.getprofile()
        sys.setprofile(None)
        result = step(*args, **kwargs)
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

    trainer = make("sim", graph, model, policy=policy, callbacks=lambda: [At(10, start), At(11, stop)], clip_norm=1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "step", counting_step)
        trainer.fit(classes(EPOCH * 2))
    return counts


@simulated
def test_a_replayed_step_costs_the_host_little():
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


def test_two_ranks_whose_fast_paths_do_not_fare_alike():
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    program = [Path(__file__).with_name("graphed_ranks.py")]
    for status, output in start_and_wait(
        [(program, job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}) for rank in (0, 1)]
    ):
        assert not status and "holds" in output, output[-4000:]
