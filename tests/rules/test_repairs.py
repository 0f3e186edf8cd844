import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import COMPUTE, HALF_POLICIES, POLICIES, Net, assert_same, classes, mlp, relative_error, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer

INDEX = torch.tensor([2, 0, 3, 1])
GRID = INDEX.expand(4, 4)
MASK = torch.eye(4, dtype=torch.bool)
MIXING = torch.randn(4, 4, generator=torch.Generator().manual_seed(0)) / 4 + torch.eye(4)


def written(destination, write):
    write(destination)
    return destination


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(b)
        return a @ b

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].T, None


def penalty(h):
    return torch.autograd.grad(Product.apply(h * h, MIXING).sum(), h, create_graph=True)[0]


# Each is right in fp32, and is handed `h` in the policy's dtype.
RIGHT_IN_FP32 = {
    "plain tensor": lambda h: h @ MIXING,
    "hard-coded float": lambda h: F.layer_norm(h.float(), (4,), h[0]),
    "autocast off": lambda h: torch.autocast("cpu", enabled=False)(F.linear)(h.float(), h),
    "mv, dot, lerp": lambda h: torch.mv(h, MIXING[0]) + torch.dot(h[0], MIXING[0]) + torch.lerp(h, MIXING, 0.3),
    "cross, tensordot": lambda h: torch.linalg.cross(h[:, :3], MIXING[:, :3]) + torch.tensordot(h, MIXING),
    "setitem": lambda h: written(torch.zeros(4, 4), lambda z: z.__setitem__(INDEX, h)),
    "setitem into half": lambda h: written(h.clone(), lambda z: z.__setitem__(MASK, MIXING[0])),
    "index_add_": lambda h: written(torch.ones(4, 4), lambda z: z.index_add_(0, INDEX, h)),
    "index_copy_": lambda h: written(torch.ones(4, 4), lambda z: z.index_copy_(0, INDEX, h)),
    "scatter_add_": lambda h: written(torch.ones(4, 4), lambda z: z.scatter_add_(1, GRID, h)),
    "scatter_reduce": lambda h: MIXING.scatter_reduce(1, GRID, h, "sum"),
    "masked_scatter_": lambda h: written(torch.ones(4, 4), lambda z: z.masked_scatter_(MASK, h)),
    "addmm_": lambda h: written(torch.ones(4, 4), lambda z: z.addmm_(h, MIXING)),
    "out=": lambda h: h + written(torch.ones(4, 4), lambda z: torch.mm(h.detach(), MIXING, out=z)),
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h)[:, :2], n=4),
    "linalg": lambda h: torch.linalg.solve(MIXING + h / 20, h) + torch.linalg.det(h) + torch.linalg.svdvals(h),
    "cdist, pdist": lambda h: torch.cdist(h, MIXING) + F.pdist(h).sum(),
    "quantile": lambda h: h.quantile(0.3, dim=1),
    "complex": lambda h: (torch.complex(h, h * h) @ torch.polar(MIXING.abs(), MIXING)).abs(),
    "view_as_complex": lambda h: torch.view_as_real(torch.view_as_complex(h.view(4, 2, 2)).exp()),
    "numpy": lambda h: h * float(np.asarray(h.detach()).std() + h.detach().numpy().max()),
    "bilinear": lambda h: F.bilinear(h, MIXING, h.expand(2, 4, 4)),
    "masked_fill": lambda h: h.masked_fill(MASK, -1e9).softmax(1),
    "masked_fill_": lambda h: h.clone().masked_fill_(MASK, torch.finfo(torch.float32).min).softmax(1),
    "fill by setitem": lambda h: written(h.clone(), lambda z: z.__setitem__(MASK, -1e9)).softmax(1),
    "where": lambda h: torch.where(torch.ones(4, 1, dtype=torch.bool) & MASK[0, :, None], -1e9, h).softmax(1),
    "full_like": lambda h: torch.where(MASK, torch.full_like(h, -1e9), h).softmax(1),
    "full with dtype": lambda h: (h + torch.full((4, 4), -1e9, dtype=h.dtype).triu(1)).softmax(1),
    "additive mask": lambda h: (h + MASK.to(h.dtype) * -1e9).softmax(1),
    "epsilon": lambda h: h + (h.detach().relu() + 1e-9).log(),
    "clamp": lambda h: h + (1 - (h.detach() * 0 + 1).clamp(1e-4, 1 - 1e-4)).log(),
    "normalize": lambda h: h + F.normalize(h.detach() * 0),
    "sum": lambda h: h * (h.detach().abs().repeat(100, 100).sum() / 1e5),
    "square": lambda h: (h * 500) * (h * 500).pow(2).mean().rsqrt(),
    "tensor constants": lambda h: h + torch.maximum(h.detach() * 0, torch.tensor(1e-9)).log(),
    "a fully masked row": lambda h: written(h * 0, lambda z: z.add_(torch.full((4, 4), -1e9))).softmax(1) + h,
    "matrix_exp, pinv": lambda h: torch.linalg.matrix_exp(h / 4) + torch.linalg.pinv(h + 4 * torch.eye(4)),
    "sparse": lambda h: torch.sparse.mm(MIXING.to_sparse(), h),
    "saturated sigmoid": lambda h: h + (1 - (h.detach() * 0 + 11).sigmoid()).log(),
    "custom function": lambda h: Product.apply(h, MIXING),
    "checkpoint": lambda h: checkpoint(lambda t: torch.fft.rfft(t @ MIXING).real * t[:, :3], h, use_reentrant=False),
    "double backward": penalty,
}


@pytest.mark.parametrize("policy", HALF_POLICIES[:2])
@pytest.mark.parametrize("name", RIGHT_IN_FP32)
def test_code_that_is_right_in_fp32_gives_the_same_values_and_gradients(name, policy):
    function, start = RIGHT_IN_FP32[name], torch.randn(4, 4).to(COMPUTE[policy])
    exact, leaf = start.float().clone().requires_grad_(), start.clone().requires_grad_()
    expected = function(exact)
    weights = torch.randn(expected.shape)
    (expected * weights).sum().backward()
    with Trainer(nn.Identity(), precision=policy, device="cpu").autocast():
        result = function(leaf)
        (result * weights).sum().backward()
    assert relative_error(result, expected) < 0.02
    assert relative_error(leaf.grad, exact.grad) < 0.04


# Each takes a tensor that stock torch accepts in one dtype only.
WRONG_DTYPE = {
    "embedding": (lambda i: F.embedding(i, MIXING), INDEX),
    "embedding_bag": (lambda i: F.embedding_bag(i, MIXING, i[1:2]), INDEX),
    "one_hot": (lambda i: F.one_hot(i, 4), INDEX),
    "gather": (lambda i: MIXING.gather(1, index=i), GRID),
    "index_select": (lambda i: torch.index_select(MIXING, 0, i), INDEX),
    "scatter_": (lambda i: torch.zeros(4, 4).scatter_(1, i, MIXING), GRID),
    "take_along_dim": (lambda i: torch.take_along_dim(MIXING, i, 1), GRID),
    "masked_fill": (lambda m: MIXING.masked_fill(m, 0.0), MASK),
    "masked_select": (lambda m: MIXING.masked_select(m), MASK),
    "where": (lambda m: torch.where(m, MIXING, 0.0) + MIXING.where(m, 1.0), MASK),
    "linear": (lambda x: F.linear(x, MIXING), GRID.float()),
    "conv": (lambda x: F.conv1d(x, MIXING[..., None]), GRID.float()),
    "batch_norm": (lambda x: F.batch_norm(x, MIXING[0], MIXING[1].abs()), GRID.float()),
    "layer_norm": (lambda x: F.layer_norm(x, (4,), MIXING[0]), GRID.float()),
    "matmul": (lambda x: x @ MIXING, GRID.float()),
}


@pytest.mark.filterwarnings("ignore:where received a uint8")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float64])
@pytest.mark.parametrize("name", WRONG_DTYPE)
def test_inputs_indices_and_masks_of_the_wrong_dtype(name, dtype):
    function, right = WRONG_DTYPE[name]
    with Trainer(nn.Identity(), device="cpu").autocast():
        result = function(right.to(dtype))
    assert torch.equal(result, function(right))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8])
def test_an_rnn_takes_any_input_and_a_state_made_in_forward(policy, dtype):
    model = Net(lambda m, x: m.rnn(x, (torch.zeros(1, 2, 3),) * 2)[0][-1], rnn=nn.LSTM(4, 3))
    x = GRID[:, None].repeat(1, 2, 1)
    expected = model(x.float())
    assert relative_error(trainer_for(model, policy).predict([x.to(dtype)])[0], expected) < 0.02


def test_a_repair_is_reported_once_with_its_line(caplog):
    def forward(model, x):
        return model.body(x @ torch.eye(6, dtype=torch.float64))

    trainer = trainer_for(Net(forward, body=mlp()))
    batches = [(x, y.float()) for x, y in classes()]
    trainer.fit(batches, batches, epochs=2)
    trainer.evaluate(batches)
    product, loss = trainer.repairs
    assert (product.op, product.what, loss.op) == ("matmul", "cast fp64 to fp32", "cross_entropy")
    assert f"test_repairs.py:{forward.__code__.co_firstlineno + 1}" in product.where
    assert caplog.text.count("repaired") == 2 and "target.long()" in caplog.text


@pytest.mark.parametrize("spoil", [lambda x, y: (x.double(), y), lambda x, y: (x, y.float())])
def test_strict_raises_and_none_is_stock_torch(spoil):
    batches = [spoil(*batch) for batch in classes()]
    with pytest.raises(PrectrainError, match=r"test_repairs\.py.*repair=strict"):
        trainer_for(mlp(), PrecisionPolicy(repair="strict")).fit(batches)
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        trainer_for(mlp(), PrecisionPolicy(repair="none")).fit(batches)


@pytest.mark.parametrize("policy", POLICIES)
def test_right_code_is_untouched(policy):
    def forward(m, x):
        h = m.first(x).masked_fill(x > 1, -100.0)
        return m.body(h.softmax(1) * h.sigmoid().sum(1, keepdim=True) / (h.pow(2).mean() + 1e-3).sqrt())

    models = [Net(forward, first=nn.Linear(6, 6), body=mlp(3, nn.LayerNorm(16)))]
    models.append(copy.deepcopy(models[0]))
    for model, repair in zip(models, ["strict", "none"], strict=True):
        trainer_for(model, PrecisionPolicy(policy, repair=repair)).fit(classes(), epochs=3)
    assert_same(*models)


def attend(x, mask):
    return nn.MultiheadAttention(4, 1, batch_first=True)(x, x, x, key_padding_mask=mask)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: F.embedding(INDEX + 1, MIXING), r"ids out of the range 0 to 3 \(4"),
        (lambda: F.embedding(INDEX / 2, MIXING), r"indices with fractions \(1.5"),
        (lambda: MIXING.masked_fill(GRID, 0), "mask with values other than 0 and 1"),
        (lambda: MIXING[MASK[0].float()], "mask or indices"),
        (lambda: INDEX.clone().index_add_(0, INDEX, MIXING[0]), "cannot hold"),
        (lambda: F.scaled_dot_product_attention(MIXING, MIXING, MIXING, MASK.long()), "integer mask"),
        (lambda: attend(MIXING[None], MASK[:1].long()), "integer mask"),
    ],
)
def test_what_has_no_single_meaning_is_explained(function, message):
    with pytest.raises(PrectrainError, match=message) as raised, Trainer(nn.Identity(), device="cpu").autocast():
        function()
    assert "test_repairs.py:" in str(raised.value)


def test_a_wrong_shape_stays_torchs_own_error_even_behind_a_wrong_dtype():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer_for(mlp()).fit([(x[:, :5].double(), y) for x, y in classes()])


@pytest.mark.parametrize("policy", HALF_POLICIES)
def test_inputs_and_targets_are_not_rounded_on_arrival(policy):
    seen = []
    model = Net(lambda m, x: (seen.append(x), m.body(x))[1], body=mlp(1))
    x, y = torch.rand(4, 6) + 600, torch.rand(4, 1) + 1000
    trainer_for(model, policy, lambda out, y: (seen.extend([y, out]), out.mean())[1]).fit([(x, y)])
    assert torch.equal(seen[0], x) and torch.equal(seen[1], y) and seen[2].dtype == torch.float32


@torch.library.custom_op("test_repairs::count", mutates_args=["total"])
def count(x: torch.Tensor, total: torch.Tensor) -> None:
    total.add_(torch.dot(x, total * 0 + 1))


def fake_quantise(x):
    with warnings.catch_warnings(action="ignore"):
        quantiser = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
    quantiser(x)
    return torch.stack([quantiser.zero_point[0], quantiser.scale[0], quantiser.activation_post_process.max_val])


def with_state(dtype, write):
    return lambda x: written(torch.ones(4, dtype=dtype if x.dtype != torch.float32 else None), lambda s: write(x, s))


WRITES_STATE = {
    "fake quantiser": fake_quantise,
    "batch_norm": with_state(torch.float64, lambda x, s: F.batch_norm(x, s, s.clone(), training=True, momentum=1)),
    "instance_norm": with_state(torch.float16, lambda x, s: F.instance_norm(x[None], s, s.clone(), momentum=1)),
    "custom operator": with_state(torch.float64, lambda x, s: count(x[0], s)),
    "foreach": with_state(torch.float16, lambda x, s: torch._foreach_lerp_([s], [x[0]], 0.5)),
    "out= of two": with_state(torch.float16, lambda x, s: torch.max(x, 0, out=(s, INDEX.clone()))),
}


@pytest.mark.parametrize("name", WRITES_STATE)
def test_a_repair_keeps_what_the_operator_writes(name):
    x = torch.randn(4, 4).bfloat16()
    expected = WRITES_STATE[name](x.float())
    with Trainer(nn.Identity(), precision="bf16-amp", device="cpu").autocast():
        result = WRITES_STATE[name](x)
    torch.testing.assert_close(result.float(), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("slope_of", [lambda y, x: torch.autograd.grad(y, x)[0], lambda y, x: y.backward() or x.grad])
def test_an_inner_backward_pass_follows_the_layer_overrides(slope_of):
    model, x = Net(lambda m, x: m.body(x), body=nn.Linear(6, 1)), torch.randn(4, 6, requires_grad=True)
    with Trainer(model, precision=PrecisionPolicy("fp16-amp", layers={"body": "fp32"}), device="cpu").autocast():
        slope = slope_of(model(x).sum() * 1e-10, x)
    assert relative_error(slope, 1e-10 * model.body.weight.expand(4, 6)) < 1e-6


# Whether a call is tried again goes by the words of torch's error.
STOCK_ERRORS = {
    "same dtype": lambda: MIXING @ MIXING.double(),
    "Input type": lambda: F.conv1d(GRID.byte(), MIXING[..., None], MIXING[0]),
    "mixed dtype": lambda: F.layer_norm(MIXING.double(), (4,), MIXING[0]),
    "scalar types: Long, Int": lambda: F.embedding(INDEX.short(), MIXING),
    "used as indices": lambda: MIXING[INDEX.short()],
    "boolean masks": lambda: MIXING.masked_fill(MASK.byte(), 0),
    "dtypes match": lambda: MIXING.clone().index_put_((INDEX,), MIXING.half()),
    "not implemented for": lambda: torch.pdist(MIXING.half()),
    "Unsupported dtype": lambda: torch.fft.rfft(MIXING.bfloat16()),
    "only supported for": lambda: torch.view_as_complex(MIXING.bfloat16().view(8, 2)),
    "unsupported ScalarType": lambda: MIXING.bfloat16().numpy(),
    "could not infer output dtype": lambda: MASK.mean(),
    "device": lambda: MIXING + MIXING.to("meta"),
}


@pytest.mark.parametrize("words", STOCK_ERRORS)
def test_each_kind_of_error_that_torch_really_raises_is_repaired(words):
    with pytest.raises((RuntimeError, TypeError, IndexError), match=words):
        STOCK_ERRORS[words]()
    trainer = Trainer(nn.Identity(), device="cpu")
    with trainer.autocast():
        STOCK_ERRORS[words]()
    assert len(trainer.repairs) == 1


def test_torchs_own_complaint_about_an_integer_mask_is_recognised():
    with pytest.raises(PrectrainError) as raised, Trainer(nn.Identity(), device="cpu").autocast():
        attend(MIXING[None], MASK[:1].long())
    assert isinstance(raised.value.__cause__, AssertionError)


@pytest.mark.gpu("mps")
def test_the_real_complaint_of_mps_about_float64_is_recognised():
    with Trainer(nn.Identity(), device="mps").autocast():
        assert MIXING.to("mps").double().dtype == torch.float32
