import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import classes, mlp, relative_error, trainer_for

from prectrain import PrecisionPolicy, Trainer
from prectrain.base import device
from prectrain.precision import emulation

OPERATIONS = {
    "conv1d": (F.conv1d, [(2, 8, 20), (4, 8, 3), (4,)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=2), [(4, 8, 9, 9), (6, 4, 3, 3)]),
    "conv_transpose3d": (F.conv_transpose3d, [(1, 4, 3, 3, 3), (4, 2, 2, 2, 2), (2,)]),
    "linear": (F.linear, [(16, 300), (8, 300), (8,)]),
    "linear, in slices": (F.linear, [(4, 1100), (1000, 1100), (1000,)]),
    "mm": (torch.mm, [(16, 300), (300, 8)]),
    "bmm": (torch.bmm, [(3, 8, 200), (3, 200, 8)]),
    "baddbmm": (torch.baddbmm, [(3, 8, 8), (3, 8, 200), (3, 200, 8)]),
    "addbmm": (torch.addbmm, [(8, 8), (3, 8, 200), (3, 200, 8)]),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(2, 2, 40, 16)] * 3),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPERATIONS)
def test_results_and_gradients_are_float64s_rounded_once(name, dtype):
    function, shapes = OPERATIONS[name]
    narrow = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in narrow]
    reference = function(*exact)
    gradient = torch.randn(reference.shape).to(dtype)
    reference.backward(gradient.double())
    with emulation.emulate([dtype]):
        result = function(*narrow)
        result.backward(gradient)
    for value, expected in zip([result, *(t.grad for t in narrow)], [reference, *(t.grad for t in exact)], strict=True):
        assert value.dtype == dtype
        assert relative_error(value, expected) < torch.finfo(dtype).eps / 2
    assert (result == reference.to(dtype)).float().mean() > 0.98


@pytest.mark.parametrize("emulate", ["always", "never"])
@pytest.mark.parametrize(("name", "dtype"), [("bf16-pure", torch.bfloat16), ("fp16-amp", torch.float16)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_rnns_against_float64(kind, name, dtype, emulate):
    rnn, x = kind(6, 12, 2, bidirectional=True), torch.randn(7, 4, 6)
    exact = copy.deepcopy(rnn).double()
    reference = exact(x.double())[0]
    reference.sum().backward()
    trainer = Trainer(rnn, precision=PrecisionPolicy(name, emulate=emulate, repair="strict"), device="cpu")
    with trainer.autocast():
        result = rnn(x)[0]
        result.float().sum().backward()
    assert result.dtype == dtype
    assert relative_error(result, reference) < 3 * torch.finfo(dtype).eps
    assert relative_error(rnn.weight_ih_l0.grad, exact.weight_ih_l0.grad) < 3 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "look_up",
    [
        F.embedding,
        lambda ids, table: F.embedding_bag(ids[:, None], table),
        lambda ids, table: table[ids],
        lambda ids, table: table.index_select(0, ids),
        lambda ids, table: table[:, 0].gather(0, ids),
    ],
)
@pytest.mark.parametrize("native", [False, True])
def test_a_frequent_rows_gradient_is_summed_in_fp32(look_up, native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    table = nn.Embedding(4, 2)
    trainer = Trainer(table, None, torch.optim.SGD, "bf16-pure", "cpu")
    with trainer.autocast():
        loss = look_up(torch.zeros(4096, dtype=torch.long), table.weight).float().sum()
    trainer.backward(loss)
    assert table.weight.grad[0, 0] == 4096


def test_out_arguments_and_mixed_operands_behave_as_in_stock_torch():
    a, b, out = (torch.randn(4, 5).bfloat16(), torch.randn(5, 3).bfloat16(), torch.empty(0, dtype=torch.bfloat16))
    with emulation.emulate([torch.bfloat16]):
        assert torch.mm(a, b, out=out) is out
        with pytest.raises(RuntimeError, match="dtype"):
            torch.mm(a, b.float())
    assert torch.equal(out, (a.float() @ b.float()).bfloat16())


@pytest.mark.parametrize(
    ("native", "emulate", "emulated"),
    [(True, "auto", False), (False, "auto", True), (True, "always", True), (False, "never", False)],
)
def test_it_runs_only_where_needed_and_only_during_a_call(monkeypatch, native, emulate, emulated):
    def installed():
        return "CPU (inactive)" in torch._C._dispatch_dump("aten::mm")

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    model, seen = mlp(), []
    model.register_forward_hook(lambda *_: seen.append(installed()))
    trainer = trainer_for(model, PrecisionPolicy("bf16-amp", emulate=emulate))
    trainer.fit(classes([4]))
    assert set(seen) == {emulated} and not installed()
    assert ("emulated" in trainer.plan.kernels) == emulated


@pytest.mark.parametrize("policy", ["bf16-amp", "fp16-amp", "bf16-pure"])
@pytest.mark.parametrize("options", [{}, {"proj_size": 3, "bidirectional": True, "bias": False}])
def test_an_rnns_half_weights_reach_its_kernel_in_one_buffer(policy, options, monkeypatch):
    def flatten(weights, *layout):
        """What cuDNN's does, apart from the order."""
        layouts.append(layout)
        flat = torch.cat([weight.flatten() for weight in weights]).split([w.numel() for w in weights])
        for weight, part in zip(weights, flat, strict=True):
            weight.data = part.view_as(weight)

    class Kernel(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.lstm:
                storages.append(len({weight.untyped_storage().data_ptr() for weight in args[2]}))
            return func(*args, **(kwargs or {}))

    layouts, storages, rnn = [], [], nn.LSTM(6, 12, 2, **options)
    monkeypatch.setattr(device, "uses_cudnn", lambda tensor: True)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", flatten)
    exact, x = copy.deepcopy(rnn), torch.randn(7, 4, 6)
    exact(x)[0].sum().backward()
    trainer = Trainer(rnn, precision=PrecisionPolicy(policy, emulate="never", audit="off"), device="cpu")
    with Kernel(), trainer.autocast():
        rnn(x)[0].sum().backward()
    per_layer, mode = len(rnn.all_weights[0]), int(torch._C._cudnn.RNNMode.lstm)
    assert layouts == [(per_layer, 6, mode, 12, rnn.proj_size, 2, False, rnn.bidirectional)] and storages == [1]
    assert relative_error(rnn.weight_ih_l0.grad, exact.weight_ih_l0.grad) < 0.03
