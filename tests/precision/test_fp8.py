"""fp8 policies, in torchao's emulation."""

import copy
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_same, classes, precise_state, relative_error, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer, diagnose, tune
from prectrain.callbacks import Checkpoint
from prectrain.precision.plan import Plan

SGD = partial(torch.optim.SGD, lr=0.1)
NAMES = ["fp8-amp", "fp8-pure"]


def small(seed=0):
    torch.manual_seed(seed)
    inner = nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(inplace=True), nn.Linear(64, 32))
    return nn.Sequential(nn.Linear(6, 32), inner, nn.Linear(32, 3))


def forced(name, **options):
    return PrecisionPolicy(name, layers={"1": name}, **options)


def test_the_plan_picks_the_layers_that_gain_and_says_why():
    with torch.device("meta"):
        sizes = [(4096, 4096), (4096, 512), (512, 4100), (4096, 32000)]
        model = nn.Sequential(
            *(nn.Linear(*size) for size in sizes[:3]), nn.MultiheadAttention(4096, 8), nn.Linear(*sizes[3])
        )

    def plan(**layers):
        return Plan.of(PrecisionPolicy("fp8-pure", layers), {"": model}, torch.device("cpu"))

    rows = {line.split()[0]: " ".join(line.split()[4:]) for line in str(plan()).splitlines()}
    assert [rows[name] for name in ("0", "1", "2", "3.out_proj", "4")] == [
        "fp8 large enough to gain",
        "bf16 not fp8: 4096 x 512 is too small to gain",
        "bf16 not fp8: 512 x 4100 is not in multiples of 16",
        "bf16 not fp8: MultiheadAttention does not call it",
        "bf16 not fp8: the output head",
    ]
    assert "fp8 emulated in 1 linear" in plan().kernels
    assert list(plan(**{"0": "bf16-pure", "[124]": "fp8-pure"}).fp8_layers) == ["1", "4"]


def test_a_llamas_head_and_small_projections_stay_in_bf16():
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_key_value_heads=8, intermediate_size=14336))
    for root, count in ((model, 10), (model.model.layers, 10)):
        chosen = Plan.of(PrecisionPolicy("fp8-amp"), {"": root}, torch.device("cpu")).fp8_layers
        assert len(chosen) == count and not any(name.endswith(("k_proj", "v_proj", "lm_head")) for name in chosen)


def test_a_step_equals_torchaos_own_layers():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, (x, y) = small(), classes([13])[0]
    expected = copy.deepcopy(model)
    expected[1][1].inplace = False
    convert_to_float8_training(expected[1], config=Float8LinearConfig(emulate=True))
    with torch.autocast("cpu", torch.bfloat16):
        F.cross_entropy(expected(x).float(), y).backward()
    SGD(expected.parameters()).step()
    in_bf16 = copy.deepcopy(model)
    trainer_for(model, forced("fp8-amp", emulate="always"), optimizer=SGD).fit([(x, y)])
    trainer_for(in_bf16, "bf16-amp", optimizer=SGD).fit([(x, y)])
    start = small()[1][0].weight
    ours, theirs, wider = (each[1][0].weight - start for each in (model, expected, in_bf16))
    assert relative_error(ours, theirs) < 0.005 and relative_error(wider, theirs) > 0.03


@pytest.mark.parametrize("name", NAMES)
def test_it_learns_resumes_exactly_and_loads_under_bf16(name, tmp_path, caplog):
    whole = trainer_for(small(), forced(name), accumulate=2, callbacks=[Checkpoint(tmp_path, every=3)])
    history = whole.fit(classes(), epochs=8)
    assert history[-1]["train/loss"] < 0.3 * history[0]["train/loss"] and "compile=True" in caplog.text
    resumed, other = (
        trainer_for(small(1), forced(name), accumulate=2),
        trainer_for(small(2), name.replace("fp8", "bf16")),
    )
    resumed.fit(classes(), epochs=8, resume=tmp_path / "step-3.pt")
    other.load(tmp_path / "last.pt")
    for trainer in (resumed, other):
        assert_same(precise_state(trainer), precise_state(whole))
    assert type(whole.model[1][0]) is nn.Linear and "forward" not in vars(whole.model[1][0])


def test_compiled_in_one_graph():
    torch.compiler.reset()
    options = ({}, {"compile": {"backend": "aot_eager", "fullgraph": True}})
    eager, compiled = (trainer_for(small(), forced("fp8-pure"), **each).fit(classes()) for each in options)
    assert compiled[-1]["train/loss"] == pytest.approx(eager[-1]["train/loss"], rel=1e-4)


def test_fp8_layers_in_an_fp32_model_and_a_batch_without_rows():
    trainer = trainer_for(small(), PrecisionPolicy(layers={"1": "fp8-amp"}))
    x = classes()[0][0]
    outputs = trainer.predict([x, x[:0]])
    assert 0.005 < relative_error(outputs[0], small()(x)) < 0.1 and outputs[1].shape == (0, 3)


def test_a_model_in_which_no_layer_gains_is_told_so(caplog):
    models = [small(), small()]
    for model, name in zip(models, ("fp8-pure", "bf16-pure"), strict=True):
        trainer_for(model, name).fit(classes())
    assert_same(*models)
    assert "no layer of this model gains" in caplog.text


def test_where_it_cannot_run_it_is_refused(monkeypatch):
    with pytest.raises(PrectrainError, match="cpu cannot compute in fp8"):
        trainer_for(small(), forced("fp8-amp", emulate="never"))
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(PrectrainError, match=r"cannot compute in fp8.*8\.9"):
        Plan.of(forced("fp8-amp"), {"": small()}, torch.device("cuda", 0))
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(PrectrainError, match=r"prectrain\[fp8\]"):
        trainer_for(small(), "fp8-amp")


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_the_users_own_float8_tensors_are_left_alone_and_saved(policy, tmp_path):
    def make(seed):
        model = small(seed)
        model.register_buffer("cache", torch.randn(4).to(torch.float8_e4m3fn))
        model.table = nn.Parameter(torch.randn(4).to(torch.float8_e5m2), requires_grad=False)
        return Trainer(model, F.cross_entropy, SGD, policy, "cpu", [Checkpoint(tmp_path)])

    first, second = make(0), make(1)
    first.fit(classes(), classes())
    second.load(tmp_path / "last.pt")
    for name, dtype in (("cache", torch.float8_e4m3fn), ("table", torch.float8_e5m2)):
        saved, loaded = (getattr(each.model, name) for each in (first, second))
        assert loaded.dtype == dtype and torch.equal(saved.float(), loaded.float())


def test_diagnose_and_tune():
    trainer = trainer_for(small(), forced("fp8-pure"))
    report = diagnose(trainer, classes([64]))
    assert report.healthy and report.error > 0.01
    rows = tune(trainer_for(small(), "fp8-pure"), classes(), limit=1).measurements
    assert list(rows) == ["fp32", "bf16-amp", "fp16-amp", "bf16-pure", "fp16-pure"]
