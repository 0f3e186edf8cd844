"""Fast steps: repairs that only a later batch needs, and what watching costs."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Net, assert_same, classes, mlp, plain_loop, regression, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.rules import bypass

MIXING = torch.eye(3, dtype=torch.float64)


def test_a_branch_that_is_first_taken_later_is_repaired_and_runs_once():
    def forward(m, x):
        m.calls += 1
        return m.body(x) @ MIXING if m.calls > 5 else m.body(x)

    trainer = trainer_for(Net(forward, body=mlp(), calls=0))
    trainer.fit(classes(), epochs=2)
    assert [repair.op for repair in trainer.repairs] == ["matmul"] and trainer.model.calls == 8


def test_later_batches_are_repaired():
    model, batches = mlp(1), regression([16] * 10)
    expected = plain_loop(model, batches, loss=nn.MSELoss())
    batches[6] = batches[6][0], batches[6][1].flatten()  # which stock torch would broadcast
    batches[8] = batches[8][0].double(), batches[8][1]
    trainer_for(model, loss=nn.MSELoss()).fit(batches)
    assert_same(model, expected)


def modes_by_step(model, batches, policy="fp32", **options):
    """Train, and return whether each step's first layer ran under a function mode."""
    seen = []
    next(model.children()).register_forward_hook(lambda *_: seen.append(torch._C._len_torch_function_stack() > 0))
    trainer_for(model, PrecisionPolicy(policy, audit="off"), **options).fit(batches)
    return seen


def cnn():
    return nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 3, 6), nn.BatchNorm1d(3), nn.ReLU(), nn.Flatten())


@pytest.mark.parametrize("policy", ["fp32", "bf16-amp", "fp16-amp", "bf16-pure"])
@pytest.mark.parametrize("make", [mlp, cnn, lambda: Net(lambda m, x: m.body(x[:, :6]).relu(), body=mlp())])
def test_steps_that_need_no_rule_run_with_no_mode_and_to_the_same_bits(make, policy, monkeypatch):
    model, batches = make(), classes() * 4
    watched = copy.deepcopy(model)
    assert not any(modes_by_step(model, batches, policy)[-8:])
    monkeypatch.setattr(bypass, "_MOST_PROBES", 0)
    assert all(modes_by_step(watched, batches, policy))
    assert_same(model, watched)


@pytest.mark.parametrize(
    ("forward", "policy"),
    [
        (lambda m, x: m.body(x.double()), "fp32"),
        (lambda m, x: m.body(x).sigmoid(), "bf16-amp"),
        (lambda m, x: m.body(x) + m.eps, "fp16-amp"),  # which may later be one that fp16 cannot hold
        (lambda m, x: [m.body][m.task](x), "fp32"),
    ],
)
def test_the_mode_stays_where_a_rule_acts_or_might(forward, policy):
    assert all(modes_by_step(Net(forward, body=mlp(), eps=0.1, task=0), classes() * 2, policy))


def test_a_hook_that_is_added_in_mid_run_is_repaired():
    model, callback = mlp(), Callback()
    callback.on_step_end = lambda t, _: t.global_step == 6 and model.register_forward_hook(lambda *x: x[2] @ MIXING)
    trainer = trainer_for(model, callbacks=[callback])
    trainer.fit(classes() * 3)
    assert [repair.op for repair in trainer.repairs] == ["matmul"]


def test_a_tensor_that_is_assigned_in_mid_run_is_repaired():
    loss, callback = nn.CrossEntropyLoss(), Callback()
    callback.on_step_end = lambda t, _: t.global_step == 6 and setattr(loss, "weight", MIXING.sum(0))
    trainer = trainer_for(mlp(), loss=loss, callbacks=[callback])
    trainer.fit(classes() * 3)
    assert [repair.what for repair in trainer.repairs] == ["cast the weight from fp64 to fp32"]


@pytest.mark.parametrize(
    ("part", "message"), [(0, r"layer '0', Embedding\) got ids .* 0 to 9 \(12"), (1, r"labels .* 0 to 2 \(12")]
)
def test_a_bad_id_in_a_step_with_no_mode_is_explained(part, message):
    batches = [(x.abs().long()[:, :2], y) for x, y in classes([16] * 8)]
    batches[7][part][3] = 12
    with pytest.raises(PrectrainError, match=message):
        trainer_for(nn.Sequential(nn.Embedding(10, 3), nn.Flatten(), mlp())).fit(batches)


def python_calls(trainer, function):
    calls = []
    for counted in (False, True):
        with trainer.autocast():
            sys.setprofile(lambda _, event, __, on=counted: calls.append(event) if on and event == "call" else None)
            function()
            sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(("policy", "most"), [("fp32", 2), ("bf16-pure", 6)])
def test_a_call_that_needs_no_repair_costs_a_few_python_calls(policy, most):
    layer = nn.Linear(4, 4)
    trainer = Trainer(layer, precision=PrecisionPolicy(policy, emulate="never", audit="off"), device="cpu")
    h = torch.ones(4, 4, dtype=layer.weight.dtype)
    for function, *args in [(F.linear, h, layer.weight), (h.add, h), (h.view, 16), (h.tanh,), (h.to, h.dtype)]:
        assert python_calls(trainer, partial(function, *args)) <= most


def saved_bytes(model, inputs):
    stored = {param.untyped_storage().data_ptr() for param in model.parameters()}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(inputs)
    return sum(size for address, size in saved.items() if address not in stored)


def language_model(kind, **options):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes, **options)
    return transformers.AutoModel.from_config(config, attn_implementation="eager"), torch.randint(50, (4, 64))


def vision_transformer():
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 4, 1, 2, 64, 128), torch.randn(4, 3, 32, 32)


@pytest.mark.parametrize(
    "make",
    [partial(language_model, "llama", intermediate_size=128), partial(language_model, "gpt2"), vision_transformer],
)
def test_bf16_pure_saves_no_more_than_a_model_cast_by_hand(make):
    model, inputs = make()
    trainer = Trainer(model.train(), precision=PrecisionPolicy("bf16-pure", emulate="never"), device="cpu")
    by_hand = saved_bytes(model, inputs.bfloat16() if inputs.is_floating_point() else inputs)
    with trainer.autocast():
        assert saved_bytes(model, inputs) < 1.02 * by_hand
    assert not trainer.repairs
