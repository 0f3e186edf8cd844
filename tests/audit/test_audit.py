"""What the audit finds, what it leaves alone, and that it changes nothing."""

import copy
import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from toys import Net, assert_same, classes, mlp, precise_state, regression, relative_error, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.audit import measure
from prectrain.audit.auditor import Auditor
from prectrain.memory.measure import Meter

SGD = partial(torch.optim.SGD, lr=0.1)


def around(forward, **parts):
    """A model whose layer "odd" runs `forward`."""
    torch.manual_seed(0)
    body = Net(lambda m, x: m.head(m.odd(m.first(x))), first=nn.Linear(6, 8), head=nn.Linear(8, 3))
    body.odd = Net(forward, **parts)
    return body


def unrepaired(name, **options):
    return PrecisionPolicy(name, repair="none", audit="warn", **options)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_audit.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def cancellation(m, h):
    shifted = h + 3000
    return shifted - 3000


def positions(m, h):
    angles = torch.arange(2000, 2000 + h.numel(), dtype=h.dtype).view_as(h)
    return h + angles.sin()


def hidden_overflow(m, h):
    h = 1000 * h
    squares = h * h
    return h / squares.amax(1, keepdim=True).sqrt()


def through_views(m, h):
    out = torch.zeros_like(h)
    out[:, :6].add_(h[:, :6]).add_(3000)
    out.t()[:6].sub_(3000)
    return out


def past_dropout(m, h):
    kept, mask = torch.native_dropout(h + 3000, 0.5, True)
    return kept / 2 - 3000.0 * mask


def timesteps(m, h):
    steps = torch.arange(900, 908).to(h.dtype)
    index = steps.long()
    return h * (index % 2)


class Lossy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor / ctx.factor, None


FAULTS = {  # the forward, the policy, the operation and its line, the line where the rounding begins
    "cancellation": (cancellation, "bf16-amp", "sub", "- 3000", "+ 3000"),
    "positions": (positions, "bf16-pure", "sin", ".sin()", "arange"),
    "hidden overflow": (hidden_overflow, "fp16-amp", "mul", "h * h", "h * h"),
    "through views": (through_views, "fp16-pure", "sub", "sub_", "add_"),
    "past dropout": (past_dropout, "bf16-amp", "sub", "- 3000", "+ 3000"),
    "timesteps": (timesteps, "bf16-amp", "cast", ".long()", ".to(h.dtype)"),
    "vanishing gradient": (lambda m, h: Lossy.apply(h, 1e-13), "fp16-amp", "mul", None, None),
    "overflowing gradient": (lambda m, h: Lossy.apply(h, 1e12), "fp16-amp", "mul", None, None),
}


def gradient_error(model, policy):
    """Of one SGD step under `policy`, against plain torch in float64."""
    (batch,), exact = classes([16]), copy.deepcopy(model).double()
    torch.manual_seed(1)
    F.cross_entropy(exact(batch[0].double()), batch[1]).backward()
    trainer = trainer_for(copy.deepcopy(model), policy)
    torch.manual_seed(1)
    with trainer.autocast():
        trainer.backward(trainer.compute_loss(batch))
    ours = trainer.gradients()
    return max(relative_error(ours[name], param.grad) for name, param in exact.named_parameters())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_once_and_its_fix_cures_it(fault, caplog):
    forward, name, op, line, origin = FAULTS[fault]
    model = around(forward)
    trainer = trainer_for(copy.deepcopy(model), unrepaired(name))
    trainer.fit(classes(), classes(), max_steps=4)
    (finding,) = trainer.findings
    assert (finding.op, finding.layer) == (op, "odd") and finding.error > 0.1
    if line:
        assert finding.where.endswith(line_of(forward, line)) and finding.origin.endswith(line_of(forward, origin))
    assert caplog.text.count(finding.message) == 1 and finding.policy.name == name
    assert not gradient_error(model, unrepaired(name)) < 0.1
    assert gradient_error(model, finding.policy) < 0.03


def test_the_error_is_that_of_plain_torch():
    model, (batch,) = around(cancellation), classes([16])
    with torch.no_grad():
        exact = model.first(batch[0])
        with torch.autocast("cpu", torch.float16):
            rounded = cancellation(None, model.first(batch[0]))
    trainer = trainer_for(model, "fp16-amp")
    trainer.fit([batch])
    assert trainer.findings[0].error == pytest.approx(relative_error(rounded, exact), rel=0.01)


def test_one_line_in_many_layers_is_one_finding_whose_fix_covers_them_all():
    model = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(6, 6), Net(cancellation))), nn.Linear(6, 3))
    trainer = trainer_for(model, "fp16-amp")
    trainer.fit(classes())
    assert [dict(finding.policy.layers) for finding in trainer.findings] == [dict.fromkeys("135", "fp32")]


def test_the_fix_is_where_the_rounding_began():
    model = nn.Sequential(nn.Linear(6, 8), Net(lambda m, h: h + 3000), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 3))
    trainer = trainer_for(copy.deepcopy(model), "fp16-amp")
    trainer.fit(classes())
    (finding,) = trainer.findings
    assert (finding.op, finding.layer, finding.policy.layers) == ("layer_norm", "3", {"1": "fp32"})
    assert gradient_error(model, finding.policy) < 0.03


@pytest.mark.parametrize("name", ["bf16-amp", "bf16-pure"])
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, lambda out, y: (out - y).square().mean()])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_loss_on_its_rounding_floor_is_a_fault_unless_the_run_has_converged(name, loss, offset):
    model = nn.Linear(6, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, -1, 0, 0, 0, 0]]), "bias": torch.tensor([offset])})
    batches = [(x, y + offset) for x, y in regression()]
    trainer = trainer_for(model, name, loss, partial(torch.optim.SGD, lr=1e-4))
    trainer.fit(batches, batches)
    assert [finding.policy.name for finding in trainer.findings] == ["fp32"] * bool(offset)


def test_a_weight_that_a_pure_policy_rounds_is_compared_at_its_full_precision():
    model = Net(lambda m, x: m.body(x + 1001 - m.centre), body=mlp(), centre=nn.Parameter(torch.full((6,), 1001.0)))
    trainer = trainer_for(model, "bf16-pure")
    trainer.fit(classes())
    assert [finding.origin.split()[0] for finding in trainer.findings] == ["weight"]


@pytest.mark.parametrize("update", ["nearest", "stochastic", "auto"])
def test_updates_that_are_rounded_away(update):
    trainer = trainer_for(mlp(), PrecisionPolicy("bf16-pure", update=update), None, partial(torch.optim.Adam, lr=1e-5))
    trainer.fit(classes())
    assert [finding.fix for finding in trainer.findings] == ["precision.update=auto"] * (update == "nearest")
    assert trainer.policy.update == update


def written_unseen(m, h):
    out = (h * 0.3).float().detach()
    out.numpy()[:] = 5  # as a Triton kernel does
    return h + out * h


def padded_attention(m, h):
    mask = torch.zeros(16, 16, dtype=h.dtype).masked_fill(torch.arange(16)[:, None] < 8, torch.finfo(h.dtype).min)
    return (h @ h.T + mask).softmax(-1) @ h


def stateful(m, h):
    m.calls += 1
    m.queue = torch.cat([m.queue[len(h) :], h.detach().float()])
    return h + m.queue.mean(0) * (m.calls % 3)


HARMLESS = {
    "a mean near zero": lambda m, h: h - (h - h.mean(0)).mean(0),
    "a discarded overflow": lambda m, h: torch.where(h > 1e4, h.detach() * 1e4 * 1e4, h),
    "a straight-through estimator": lambda m, h: (h - h.detach()) + h.detach().sign(),
    "quantisation": lambda m, h: h + ((h * 2).round_() / 2 - h).detach(),
    "noise": lambda m, h: F.dropout(h) + torch.randn_like(h),
    "a write that the shadow cannot see": written_unseen,
    "a fully masked row": padded_attention,
    "checkpointing": lambda m, h: checkpoint(torch.tanh, h, use_reentrant=False),
    "other derivatives under a mode": lambda m, h: h.tanh().cumprod(1) + h.tanh().prod(1, keepdim=True),
    "a gradient penalty": lambda m, h: h + torch.autograd.grad(h.tanh().sum(), h, create_graph=True)[0],
    "complex numbers": lambda m, h: torch.fft.irfft(torch.fft.rfft(h)),
    "running statistics": lambda m, h: m.norm(h),
    "a recurrent layer": lambda m, h: m.rnn(h)[0],
    "state that each step changes": stateful,
    "choices that are drawn": lambda m, h: h * torch.multinomial(h.float().softmax(1), 8) / 4,
}


@pytest.mark.parametrize("name", ["bf16-pure", "fp16-amp"])
@pytest.mark.parametrize("kind", HARMLESS)
def test_harmless_code_has_no_finding_and_ends_on_the_bits_of_an_unaudited_run(kind, name, caplog):
    def run(audit):
        torch.manual_seed(0)
        model = around(HARMLESS[kind], norm=nn.BatchNorm1d(8), rnn=nn.LSTM(8, 8), calls=0, queue=torch.zeros(32, 8))
        trainer = trainer_for(model, PrecisionPolicy(name, audit=audit))
        trainer.fit(classes(), classes([16]))
        return trainer, torch.rand(1)

    (audited, drawn), (plain, expected) = run("widen"), run("off")
    assert not audited.findings and "audit" not in caplog.text.replace("test_audit", "").replace("/audit/", "")
    assert drawn == expected
    assert_same(precise_state(audited), precise_state(plain))


@pytest.mark.parametrize("kind", ["regression", "classes", "full batch"])
def test_a_run_that_converges_is_left_alone(kind):
    torch.manual_seed(0)
    model, loss, batches = nn.Linear(6, 1), F.mse_loss, regression()
    if kind == "classes":
        model, loss, batches = mlp(), F.cross_entropy, classes()
    elif kind == "full batch":  # its gradient goes to zero, and its loss does not
        batches = [(x, y + torch.randn_like(y)) for x, y in regression([64])]
    trainer = trainer_for(model, "bf16-amp", loss, partial(torch.optim.Adam, lr=0.1))
    trainer.fit(batches, max_steps=130)
    assert not trainer.findings


def test_a_run_that_starts_converged_is_left_alone_though_its_loss_differs_from_batch_to_batch():
    model = nn.Linear(6, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, -1, 0, 0, 0, 0]]), "bias": torch.zeros(1)})
    batches = [(x, y + off) for (x, y), off in zip(regression(), (0.014, 0.014, 0.014, 0.002), strict=True)]
    trainer = trainer_for(model, "bf16-amp", F.mse_loss, partial(torch.optim.SGD, lr=1e-4))
    trainer.fit(batches)
    assert not trainer.findings


def policy_gradient(out, old):
    """As in PPO's first step, the ratios are 1 and the advantages have mean 0, so the loss is 0."""
    advantage = (torch.arange(len(out)) % 2 - 0.5)[:, None]
    return -((out - old).exp() * advantage).mean()


def decorrelation(out, _):
    """As in Barlow Twins, the loss is a small difference from 1, which the rounding of a correlation blurs."""
    first, second = (F.batch_norm(each, None, None, training=True) for each in (out, out + 0.01 * out.roll(1, 0)))
    correlations = first.T @ second / len(out)
    return (correlations.diagonal() - 1).square().sum() + 0.005 * correlations.triu(1).square().sum()


@pytest.mark.parametrize("spelt_cast", [False, True])
@pytest.mark.parametrize("loss", [policy_gradient, decorrelation])
def test_a_loss_near_zero_with_a_sound_gradient_is_left_alone(loss, spelt_cast):
    body = mlp(8)
    model = Net(lambda m, x: m.loss(m.body(x.half().float() if spelt_cast else x), m.old), body=body)
    x = torch.randn(32, 6)
    model.loss, model.old = loss, body(x).detach()
    trainer = trainer_for(model, "bf16-amp", lambda out, _: out)
    trainer.fit([(x, x)], max_steps=4)
    assert not trainer.findings


def test_random_numbers_that_a_trial_cannot_repeat_are_no_fault():
    generator = torch.Generator().manual_seed(0)
    trainer = trainer_for(around(lambda m, h: h + 3 * torch.randn(8, generator=generator)), "bf16-amp")
    trainer.fit(classes())
    assert not trainer.findings


def test_an_operator_with_no_fp32_form_is_never_called_in_fp32():
    dtypes = set()

    def kernel(q, k, v, *rest, **options):
        dtypes.add(q.dtype)
        none = torch.zeros(0)
        return v.clone(), none, none.int(), none.int(), 8, 8, none.long(), none.long(), none

    def attend(m, h):
        q = h.detach()[None, None]
        return cancellation(m, h) + torch.ops.aten._scaled_dot_product_cudnn_attention(q, q, q, None, True)[0][0, 0]

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", kernel, "CPU")
        with pytest.raises(PrectrainError, match=r"sub at .*No policy cures"):
            trainer_for(around(attend), "bf16-amp").fit(classes())
    assert dtypes == {torch.bfloat16}


def test_a_sketch_keeps_norms_and_distances_even_of_a_few_rows():
    first, second = torch.zeros(2, 5000, 64)
    first[[3, 4000]], second[[3, 77]] = torch.randn(2, 2, 64)
    for ours, theirs in ((first, second), (first + torch.randn(64), second + torch.randn_like(second))):
        sketches = measure.sketch(ours), measure.sketch(theirs)
        assert len(sketches[0]) < 2600
        assert float(sketches[0].norm()) == pytest.approx(float(ours.norm()), rel=0.25)
        assert float(torch.dist(*sketches)) == pytest.approx(float(ours.dist(theirs)), rel=0.1)


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = torch.randint(50, (2, 300))
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)), None, {"input_ids": ids, "labels": ids}


def images(model):
    return model, F.cross_entropy, (torch.randn(4, 3, 32, 32), torch.randint(4, (4,)))


ARCHITECTURES = {  # scripts/false_alarms.py has many more
    "shufflenet": lambda: images(torchvision.models.shufflenet_v2_x0_5(num_classes=4)),
    "vit": lambda: images(torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=4)),
    "llama": small_llama,
}


@pytest.mark.parametrize("name", ["bf16-pure", "fp16-amp"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_real_architectures_have_no_finding(kind, name):
    model, loss, batch = ARCHITECTURES[kind]()
    trainer = Trainer(model, loss, partial(torch.optim.AdamW, lr=1e-4), name, "cpu")
    trainer.fit([batch], [batch])
    assert not trainer.findings


def test_a_fault_deep_in_a_network_that_drifts_is_found():
    model, loss, batch = ARCHITECTURES["shufflenet"]()
    model.conv5.insert(0, Net(lambda m, h: (h + 100) - 100))
    trainer = Trainer(model, loss, SGD, "bf16-amp", "cpu")
    trainer.fit([batch])
    assert [finding.layer for finding in trainer.findings] == ["conv5.0"]
    assert trainer.policy.layers == {"conv5.0": "fp32"}


@pytest.fixture
def checked(monkeypatch):
    """The steps that are checked, with the checks left out."""
    steps = []
    monkeypatch.setattr(Auditor, "_audit", lambda self, step, history, number, world: steps.append(number))
    return steps


@pytest.mark.parametrize("name", ["fp32", "bf16-amp"])
def test_checks_come_at_growing_intervals_and_fp32_has_none(name, checked):
    trainer = trainer_for(nn.Linear(6, 3), name, optimizer=partial(torch.optim.SGD, lr=0), accumulate=2)
    trainer.fit(classes([2]) * 140, classes(), epochs=2)
    assert checked == ([] if name == "fp32" else [1, 4, 31, 66, 70, 125])


@pytest.mark.parametrize(("target", "length", "expected"), [(11.0, 1, []), (11.0, 100, [43]), (30.0, 1, [42])])
def test_a_jump_in_the_loss_that_lasts_or_is_large_brings_a_check_forward(target, length, expected, checked):
    x = torch.randn(16, 6)
    batches = [(x, torch.full((16, 1), target if 40 <= n < 40 + length else 9.0)) for n in range(60)]
    trainer_for(nn.Linear(6, 1), "bf16-amp", F.mse_loss, partial(torch.optim.SGD, lr=0)).fit(batches)
    assert checked == [1, 4, 31, *expected]


def test_jumps_without_end_cost_only_a_few_checks(checked):
    x = torch.randn(16, 6)
    batches = [(x, torch.full((16, 1), 9.0 if n // 20 % 2 else 1.0)) for n in range(500)]
    trainer_for(nn.Linear(6, 1), "bf16-amp", F.mse_loss, partial(torch.optim.SGD, lr=0)).fit(batches)
    assert len(checked) == 6 + 4


def peak_and_findings(build, batches, name, audit):
    torch.manual_seed(0)
    with Meter(torch.device("cpu")) as meter:
        trainer = trainer_for(build(), PrecisionPolicy(name, audit=audit), memory="off")
        trainer.fit(batches)
    return meter.peak, len(trainer.findings)


def test_a_large_batch_is_checked_on_fewer_rows_within_its_memory():
    def build():
        blocks = [part for _ in range(8) for part in (nn.Linear(64, 64), nn.GELU())]
        return nn.Sequential(nn.Linear(6, 64), *blocks, Net(cancellation), nn.Linear(64, 3))

    (audited, found), (plain, _) = (peak_and_findings(build, classes([2**15]), "bf16-pure", a) for a in ("warn", "off"))
    assert found == 1 and plain > 2**26 and audited < 1.3 * plain


def test_the_check_keeps_no_second_copy_of_a_model_that_is_mostly_weights():
    def build():
        return nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(40)), nn.Linear(256, 3))

    audited, plain = (peak_and_findings(build, classes([2] * 4), "bf16-pure", a)[0] for a in ("widen", "off"))
    assert audited < 1.05 * plain


def test_a_check_that_runs_out_of_memory_says_so_once_and_the_run_goes_on(caplog):
    class NoRoomForFp32(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.tanh.default and args[0].dtype == torch.float32:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return func(*args, **kwargs or {})

    model = mlp()
    audited, plain = (trainer_for(copy.deepcopy(model), PrecisionPolicy("bf16-amp", audit=a)) for a in ("widen", "off"))
    with NoRoomForFp32():
        audited.fit(classes())
    plain.fit(classes())
    assert caplog.text.count("ran out of memory") == 1
    assert_same(audited.model, plain.model)


def test_raise_stops_the_run_and_off_says_nothing(caplog):
    with pytest.raises(PrectrainError, match=r"sub at .*layer 'odd'.*\{odd:fp32\}"):
        trainer_for(around(cancellation), PrecisionPolicy("bf16-amp", audit="raise")).fit(classes())
    trainer = trainer_for(around(cancellation), PrecisionPolicy("bf16-amp", audit=False))  # YAML's `off`
    trainer.fit(classes())
    assert not trainer.findings and not caplog.text
    with pytest.raises(PrectrainError, match="Did you mean 'widen'"):
        PrecisionPolicy(audit="wide")
