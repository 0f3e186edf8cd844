"""`Trainer(memory=...)`: the savings leave the step the same, keep to a size, and rescue a step that ran out."""

import copy
import gc
import io
import logging
import platform
import random
import re
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Net, assert_same, classes, plain_loop, relative_error, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.memory import limits
from prectrain.memory.blocks import find_blocks
from prectrain.memory.measure import Meter
from prectrain.models import GPT, next_token_loss
from prectrain.precision.savings import Savings, budget_of

CPU = torch.device("cpu")
SGD = partial(torch.optim.SGD, lr=0.1)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True)
def quick_collections():
    """Running out of memory starts a collection, which takes a third of a second with torch's objects."""
    gc.freeze()
    yield
    gc.unfreeze()


def residual(*layers):
    return Net(lambda m, x: x + m.body(x), body=nn.Sequential(nn.Linear(16, 64), *layers, nn.Tanh(), nn.Linear(64, 16)))


def stack(*layers, depth=4):
    blocks = (residual(*(make() for make in layers)) for _ in range(depth))
    return nn.Sequential(nn.Linear(6, 16), nn.Sequential(*blocks), nn.Linear(16, 3))


def language_model():
    tokens = [torch.randint(2000, (4, 129)) for _ in range(2)]
    return GPT(16, 3, 2, 128, 2000), [(each[:, :-1], each[:, 1:]) for each in tokens]


def trained(model, batches, memory, loss=None, precision="fp32", optimizer=SGD, **options):
    trainer = trainer_for(copy.deepcopy(model), precision, loss, optimizer, memory=memory, **options)
    torch.manual_seed(0)
    random.seed(0)
    trainer.fit(batches)
    return trainer


def peak_of(model, batches, memory, **options):
    """The bytes of all tensors, from the copy of the model on."""
    with Meter(CPU) as meter:
        trainer = trained(model, batches, memory, **options)
    return trainer, meter.peak


def with_room_for(model, rows):
    """Have `model` run out of memory on more than `rows` examples."""

    def check(_, args):
        if len(args[0]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model = copy.deepcopy(model)
    model.register_forward_pre_hook(check)
    return model


def notices(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


# The setting.


def test_sizes_are_read_as_people_write_them():
    sizes = {"6GB": 6e9, "500 mb": 5e8, "1.5GiB": 1.5 * 2**30, "2g": 2e9, "800 B": 800, "auto": None}
    assert {text: budget_of(text) for text in sizes} == sizes


@pytest.mark.parametrize("memory", ["lots", "6", 6, "0GB", "-1GB", "6 GHz", True, None])
def test_a_size_that_cannot_be_read_is_refused(memory):
    with pytest.raises(PrectrainError, match=r"memory must be .*'6GB'"):
        trainer_for(stack(), memory=memory)


def test_auto_runs_no_pass_of_its_own_while_the_step_fits():
    calls, model = [], stack()
    model.register_forward_hook(lambda *_: calls.append(1))
    trainer = trained(model, classes(), "auto")
    assert len(calls) == 4 and not trainer.plan.savings
    assert_same(trainer.model, plain_loop(model, classes(), SGD))


def test_the_setting_can_be_assigned():
    trainer = trained(stack(), classes(), "off")
    for memory, saves in (("min", True), ("off", False)):
        trainer.memory = memory
        trainer.fit(classes())
        assert (trainer.memory, bool(trainer.plan.savings), "recomputed" in str(trainer.plan)) == (memory, saves, saves)


# Recomputed blocks.


def test_blocks_are_found_without_being_named():
    def names(model):
        return list(find_blocks({"": model}, {2000}))

    from torchvision.models import resnet18

    with torch.device("meta"):
        assert names(resnet18()) == [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]
    assert names(language_model()[0]) == ["blocks.0", "blocks.1", "blocks.2"]
    flat = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.ReLU(inplace=True))))
    assert names(flat) == ["[0:4]", "[4:8]"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls) * random.uniform(0.5, 1)


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64))


@pytest.mark.parametrize("layer", [partial(nn.Dropout, 0.5), partial(nn.BatchNorm1d, 64), Counting, spectral])
def test_recomputing_changes_no_bit(layer):
    model = stack(layer)
    least, off = (trained(model, classes(), memory) for memory in ("min", "off"))
    assert least.plan.savings == Savings(recomputed=("1.0", "1.1", "1.2", "1.3"))
    assert_same(least.model, off.model)
    assert getattr(least.model[1][0].body[1], "calls", 4) == 4


def test_a_block_that_cannot_be_repeated_is_left_out():
    noise = torch.Generator()
    blocks = [
        Net(lambda m, x: m.body(x.mul_(2)), body=nn.Linear(16, 16)),
        Net(lambda m, x: m.body(x) * torch.rand(16, generator=noise), body=nn.Linear(16, 16)),
        Net(lambda m, x: m.body(x).tanh(), body=nn.Linear(16, 16)),
    ]
    model = nn.Sequential(nn.Linear(6, 16), *blocks, nn.Linear(16, 3))
    assert trained(model, classes((3, 3)), "min").plan.savings.recomputed == ("3",)


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "cohere", "gpt2"])
def test_unmodified_language_models_take_both_savings(name):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 2000, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {} if name == "gpt2" else {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
    config = AutoConfig.for_model(name, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes)
    model, ids = AutoModelForCausalLM.from_config(config), torch.randint(2000, (3, 60))
    batches, trainers = [{"input_ids": ids, "labels": ids.masked_fill(ids < 500, -100)}], []
    for memory in ("min", "off"):
        trainers.append(Trainer(copy.deepcopy(model), None, SGD, device="cpu", memory=memory))
        torch.manual_seed(0)
        trainers[-1].fit(batches)
    least, off = trainers
    assert least.plan.savings.chunked_loss and len(least.plan.savings.recomputed) == 2
    assert least.model.config.use_cache
    assert_same(least.model, off.model, **CLOSE)
    assert least.evaluate(batches) == pytest.approx(off.evaluate(batches), rel=1e-5)
    torch.testing.assert_close(least.predict(batches)[0].logits, off.predict(batches)[0].logits, **CLOSE)


@pytest.mark.parametrize("precision", ["bf16-amp", "fp16-amp", "bf16-pure"])
def test_min_takes_the_same_step_in_far_less_memory_with_the_audit_on(precision, caplog):
    model, batches = language_model()
    runs = [peak_of(model, batches[:1], memory, loss=next_token_loss, precision=precision) for memory in ("min", "off")]
    steps = [torch.cat([(t.weights()[n] - p).flatten() for n, p in model.named_parameters()]) for t, _ in runs]
    assert relative_error(*steps) < 0.02 and runs[0][1] < 0.5 * runs[1][1]
    assert not runs[0][0].findings and sum("the loss in chunks" in each for each in notices(caplog)) == 1


def test_a_loop_of_the_users_own_gets_the_savings():
    (model, ((x, y), _)), found = language_model(), []
    for memory in ("min", "off"):
        trainer = trainer_for(copy.deepcopy(model), memory=memory)
        with Meter(CPU) as meter:
            with trainer.autocast():
                loss = next_token_loss(trainer.model(x), y)
            trainer.backward(loss)
        found.append((trainer.gradients(), meter.peak))
    assert_same(found[0][0], found[1][0], **CLOSE)
    assert found[0][1] < 0.5 * found[1][1]


def test_compiled_blocks_are_recomputed_with_the_same_masks_and_statistics():
    model, graphs = stack(partial(nn.BatchNorm1d, 64), nn.Dropout, depth=2), []
    trainer = trained(model, classes(), "min", compile={"backend": lambda graph, _: graphs.append(graph) or graph})
    assert len(graphs) >= len(trainer.plan.savings.recomputed) == 2
    assert_same(trainer.model, trained(model, classes(), "off").model, **CLOSE)


# A size.


def test_a_size_is_kept_with_no_more_savings_than_it_needs():
    model, batches, plans = stack(partial(nn.BatchNorm1d, 64), depth=8), classes((512,) * 3), []
    off, whole = peak_of(model, batches, "off", optimizer=torch.optim.Adam)
    for share in (1.2, 0.8, 0.5):
        trainer, peak = peak_of(model, batches, f"{share * whole / 1e3}kB", optimizer=torch.optim.Adam)
        assert 0.8 * min(share, 1) * whole < peak < 1.05 * share * whole
        assert_same(trainer.model, off.model)
        plans.append(len(trainer.plan.savings.recomputed))
    assert 0 == plans[0] < plans[1] < plans[2] < 8


def test_room_that_the_smallest_chunks_would_leave_goes_to_larger_ones():
    (model, batches), options = language_model(), {"loss": next_token_loss}
    batches = [tuple(each.repeat(2, 1) for each in batches[0])]
    off, whole = peak_of(model, batches, "off", **options)
    trainer, peak = peak_of(model, batches, f"{0.7 * whole / 1e3}kB", **options)
    assert 0.85 < peak / (0.7 * whole) < 1.05 and str(trainer.plan.savings) == "the loss in chunks"
    assert_same(trainer.model, off.model, **CLOSE)


def test_a_size_holds_for_a_larger_batch_that_comes_later():
    model, batches = stack(), classes((16, 16, 2048))
    trainer, peak = peak_of(model, batches, "1MB", accumulate=1)
    assert peak < 1.05e6 and trainer.plan.savings.micro_batches > 1
    assert_same(trainer.model, plain_loop(model, batches, SGD), **CLOSE)


@pytest.mark.parametrize("layers", [(), (partial(nn.BatchNorm1d, 64),)])
def test_a_size_that_cannot_be_met_names_the_least_that_would_do(layers):
    model, batches = stack(*layers), classes((16, 16))
    with pytest.raises(PrectrainError, match="memory='10kB' cannot be met") as caught:
        trained(model, batches, "10kB", optimizer=torch.optim.Adam)
    least = re.search(r'memory="(.*)", the least', str(caught.value))[1]
    trained(model, batches, least, optimizer=torch.optim.Adam)
    with pytest.raises(PrectrainError, match="cannot be met"):
        trained(model, batches, f"{0.9 * budget_of(least) / 1e3}kB", optimizer=torch.optim.Adam)


def test_a_resume_is_exact(tmp_path):
    model, batches = stack(), classes((2048, 64, 64, 64))
    whole, first = trained(model, batches, "1MB"), trainer_for(copy.deepcopy(model), optimizer=SGD, memory="1MB")
    first.fit(batches, max_steps=2)
    first.save(tmp_path / "half.pt")
    second = trainer_for(stack(), optimizer=SGD, memory="1MB")
    second.fit(batches, epochs=1, resume=tmp_path / "half.pt")
    assert second.plan.savings == whole.plan.savings != Savings()
    assert_same(second.model, whole.model)


# Running out of memory, and micro-batches.


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("layers", [(), (partial(nn.Dropout, 0.5),)])
def test_a_step_that_runs_out_is_taken_again_in_parts(layers, accumulate, caplog):
    model, batches = stack(*layers), classes((4, 4, 4, 15, 16, 3))
    batches[3][1][:5] = -100
    trainer = trained(with_room_for(model, 4), batches, "auto", accumulate=accumulate)
    off = trained(model, batches, "off", accumulate=accumulate)
    assert trainer.plan.savings == Savings(micro_batches=4, shared_draws=bool(layers))
    assert_same(trainer.model, off.model, **CLOSE)
    assert trainer.history[-1]["train/loss"] == pytest.approx(off.history[-1]["train/loss"], rel=1e-5)
    (said,) = notices(caplog)
    assert "ran out of memory" in said and "4 micro-batches" in said


def test_a_step_that_runs_out_by_chance_loses_nothing(caplog):
    model, failures = stack(partial(nn.BatchNorm1d, 64), nn.Dropout), iter([False, False, True])

    def loss(output, target):
        if next(failures, False):
            raise RuntimeError("MPS backend out of memory")
        return F.cross_entropy(output, target)

    trainer = trained(model, classes(), "auto", loss)
    assert not trainer.plan.savings and len(notices(caplog)) == 1
    assert_same(trainer.model, trained(model, classes(), "off").model)


def test_parts_are_weighed_as_a_loss_of_the_users_own_weighs_them():
    class Own(Trainer):
        def compute_loss(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

    model, batches = stack(depth=1), classes((16, 16))
    batches[1][1][:5] = -100
    trainer = trained(with_room_for(model, 8), batches, "auto", kind=Own)
    assert_same(trainer.model, plain_loop(model, batches, SGD), **CLOSE)


def test_a_pass_that_ran_out_leaves_no_tensor_for_the_next():
    held = []

    def forward(m, x):
        held.append(meter.live)
        hidden = m.body(x).repeat(1, 10_000)
        if len(x) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return hidden[:, :3].clone()

    gc.disable()
    try:
        with Meter(CPU) as meter:
            trained(Net(forward, body=nn.Linear(6, 3)), classes((16,)), "auto")
    finally:
        gc.enable()
    assert max(held) < 100_000


def contrastive(output, _):
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


def slightly_contrastive(output, target):
    """Splitting changes this by less than bf16's rounding may."""
    return F.cross_entropy(output, target) + 0.01 * contrastive(output, target)


class TwoUpdates(Trainer):
    def train_step(self, batch):
        super().train_step(batch)
        return super().train_step(batch)


@pytest.mark.parametrize(
    ("layers", "options", "reason"),
    [
        ((partial(nn.BatchNorm1d, 64),), {}, "the BatchNorm '1.0.body.1' is in training mode"),
        ((), {"loss": contrastive}, "contrastive loss"),
        ((), {"loss": contrastive, "precision": "bf16-pure"}, "contrastive loss"),
        ((), {"loss": slightly_contrastive, "precision": "bf16-amp"}, "contrastive loss"),
        ((), {"kind": TwoUpdates}, "an update of its own"),
    ],
)
def test_a_batch_whose_parts_give_another_step_is_not_split(layers, options, reason):
    with pytest.raises(torch.OutOfMemoryError, match=f"(?s)cannot be split, since .*{reason}.*a batch size of 8"):
        trained(with_room_for(stack(*layers, depth=1), 8), classes(), "auto", **options)


def test_a_split_is_given_up_when_the_examples_come_to_depend_on_each_other():
    class Late(Trainer):
        def compute_loss(self, batch):
            output = self.forward(batch)
            return F.cross_entropy(output, batch[1]) + (self.global_step >= 2) * contrastive(output, None)

    with pytest.raises(PrectrainError, match="contrastive loss"):
        trained(with_room_for(stack(depth=1), 8), classes((16,) * 5), "auto", kind=Late)


def test_evaluation_and_prediction_are_split_too():
    model, batches = stack(partial(nn.BatchNorm1d, 64)), classes((15, 16))
    batches[0][1][:5] = -100
    metrics = {"top": lambda output, _: output.max(1).values}
    short, roomy = (trainer_for(each, metrics=metrics) for each in (with_room_for(model, 4), model))
    assert short.evaluate(batches) == pytest.approx(roomy.evaluate(batches), rel=1e-5)
    torch.testing.assert_close(short.predict(batches), roomy.predict(batches))
    assert not short.plan.savings


@dataclass
class Scores:
    values: torch.Tensor


def test_a_prediction_is_split_only_if_its_parts_can_be_joined():
    def predict(wrap, rows):
        torch.manual_seed(0)
        model = Net(lambda m, x: wrap(m.body(x)), body=nn.Linear(6, 3))
        return trainer_for(with_room_for(model, rows)).predict(classes((16,)))[0]

    torch.testing.assert_close(predict(Scores, 4).values, predict(Scores, 16).values)
    with pytest.raises(torch.OutOfMemoryError, match=r"cannot be split.*Categorical"):
        predict(lambda scores: torch.distributions.Categorical(logits=scores), 4)


def test_where_nothing_helps_the_error_says_what_is_held_and_what_would():
    model = with_room_for(nn.Linear(6, 1000, bias=False), 0)
    trainer = trainer_for(model, PrecisionPolicy("bf16-amp", audit="off"), accumulate=2, memory="off")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory") as caught:
        trainer.fit(classes())
    assert isinstance(caught.value, PrectrainError)
    for words in ("24 kB of weights, 48 kB of optimizer state, 24 kB of gradients", 'memory="auto"', "bf16-pure"):
        assert words in str(caught.value)
    with pytest.raises(torch.OutOfMemoryError, match="smaller batches") as caught:
        trainer_for(model, "bf16-pure").predict(classes())
    assert "gradients" not in str(caught.value)


def test_an_allocation_that_the_cpu_refuses_is_explained_and_other_errors_are_not():
    with pytest.raises(PrectrainError, match="cpu ran out of memory"):
        trainer_for(Net(lambda m, x: torch.empty(2**60), body=nn.Linear(1, 1))).fit(classes())
    for memory in ("auto", "min", "1GB"):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            trainer_for(nn.Linear(7, 3), memory=memory).fit(classes())


def test_parts_that_fit_once_and_then_no_longer_give_way_to_smaller_ones():
    model, batches = stack(depth=1), classes((16,))
    fits = io.StringIO("yy")  # two passes of four rows. A trial would put a counter back, but not a stream

    def check(_, args):
        if len(args[0]) > 4 or (len(args[0]) == 4 and not fits.read(1)):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    tight = copy.deepcopy(model)
    tight.register_forward_pre_hook(check)
    trainer = trained(tight, batches, "auto")
    assert trainer.plan.savings.micro_batches == 8
    assert_same(trainer.model, plain_loop(model, batches, SGD), **CLOSE)


# What the process may use.

linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems swap rather than kill")
V1 = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "500", "memory.stat": "total_inactive_file 100"}
V2 = {"memory.max": "1000", "memory.current": "500", "memory.stat": "anon 400\ninactive_file 60\nactive_file 40"}


@pytest.mark.parametrize(
    ("line", "folder", "files"), [("4:memory:/a/b", "memory/a", V1), ("0::/a/b", "a/b", V2), ("0::/unseen", "", V2)]
)
def test_the_room_under_a_cgroups_limit_counts_its_cache_as_free(line, folder, files, tmp_path, monkeypatch):
    files = {f"cgroups/{folder}/{name}": text for name, text in files.items()}
    files |= {"self/cgroup": line, "meminfo": "MemAvailable: 9 kB\nSwapFree: 0 kB", "cgroups/a/memory.max": "max"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "PROC", tmp_path)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path / "cgroups")
    assert limits.available_memory() == 950 - 400


@linux
@pytest.mark.apart  # what earlier tests have left on the heap would count as room
def test_a_step_stays_within_what_the_host_has_and_leaves_no_limit_behind(monkeypatch):
    import resource

    monkeypatch.setattr(limits, "available_memory", lambda: 6 * 2**26)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    model = Net(lambda m, x: m.body(x) + torch.empty(len(x), 2**26, dtype=torch.uint8)[:, :1] * 0, body=nn.Linear(6, 3))
    trainer = trained(model, classes((64,)), "auto")
    assert trainer.plan.savings.micro_batches == 16 and resource.getrlimit(resource.RLIMIT_DATA) == before
    assert_same(trainer.model, plain_loop(model, classes((64,)), SGD), **CLOSE)


@linux
def test_the_allocator_is_left_alone_until_the_host_runs_short(monkeypatch):
    thresholds = []
    monkeypatch.setattr(limits, "_map_from", thresholds.append)
    monkeypatch.setattr(limits, "available_memory", lambda: 2**40)
    monkeypatch.setattr(limits, "_ulimit_rooms", list)
    for memory in ("auto", "min"):
        trained(with_room_for(stack(depth=1), 8) if memory == "auto" else stack(depth=1), classes(), memory)
    assert not thresholds

    def forward(m, x):
        torch.empty(2**60 * (len(x) > 8), dtype=torch.uint8)
        return m.body(x)

    trained(Net(forward, body=nn.Linear(6, 3)), classes(), "auto")
    assert set(thresholds[::2]) == {2**20} and set(thresholds[1::2]) == {2**25}
    for room, steps in ((2**30, 1), (2**20, len(classes()))):  # tight for an untried step, and then for each update
        thresholds.clear()
        monkeypatch.setattr(limits, "_ulimit_rooms", [room].copy)
        trained(nn.Linear(6, 10_000), classes(), "auto", optimizer=torch.optim.Adam)
        assert thresholds == [2**20, 2**25] * steps


@linux
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep no such heap")
@pytest.mark.apart(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))  # so that the heap keeps all
def test_freed_tensors_leave_the_resident_size_while_a_step_saves_memory(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 2**40)
    monkeypatch.setattr(limits, "_ulimit_rooms", list)
    trained(stack(depth=1), classes((2,)), "min")  # which imports all that a step needs
    threads, before = threading.active_count(), limits._sizes().resident
    blocks = [torch.ones(2**22, dtype=torch.uint8) for _ in range(100)]
    del blocks
    assert limits._sizes().resident > before + 300e6

    def loss(output, target):
        for _ in range(60_000):
            if limits._sizes().resident < before + 200e6:
                return F.cross_entropy(output, target)
            time.sleep(0.001)
        pytest.fail("the heap was not trimmed")

    trainer_for(nn.Linear(6, 3), "fp32", loss, SGD, memory="min").fit(classes((2,)))
    assert threading.active_count() == threads
