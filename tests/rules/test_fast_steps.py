"""Fast steps: repairs that only a later batch needs, and what watching costs."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import Net, assert_same, classes, mlp, plain_loop, regression, trainer_for

from prectrain import PrecisionPolicy, Trainer

MIXING = torch.eye(3, dtype=torch.float64)


def test_a_branch_that_is_first_taken_later_is_repaired_and_runs_once():
    def forward(m, x):
        m.calls += 1
        return m.body(x) @ MIXING if m.calls > 5 else m.body(x)

    trainer = trainer_for(Net(forward, body=mlp(), calls=0))
    trainer.fit(classes(), epochs=2)
    assert [repair.op for repair in trainer.repairs] == ["matmul"] and trainer.model.calls == 8


def test_later_batches_are_repaired():
    model, batches = mlp(1), regression()
    expected = plain_loop(model, batches, loss=nn.MSELoss())
    batches[2] = batches[2][0], batches[2][1].flatten()  # which stock torch would broadcast
    batches[3] = batches[3][0].double(), batches[3][1]
    trainer_for(model, loss=nn.MSELoss()).fit(batches)
    assert_same(model, expected)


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
