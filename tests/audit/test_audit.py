"""What the audit finds, what it leaves alone, and that it changes nothing."""

import copy
import inspect
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from toys import HALF_POLICIES, Net, assert_same, classes, mlp, precise_state, regression, relative_error, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer
from prectrain.audit import recorder, store
from prectrain.audit.shadow import Shadow
from prectrain.callbacks import EMA

SGD = partial(torch.optim.SGD, lr=0.1)


def around(forward, **parts):
    """A model whose layer "odd" runs `forward`."""
    torch.manual_seed(0)
    body = Net(lambda m, x: m.head(m.odd(m.first(x))), first=nn.Linear(6, 8), head=nn.Linear(8, 3))
    body.odd = Net(forward, **parts)
    return body


def unrepaired(name, **options):
    return PrecisionPolicy(name, repair="none", **options)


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
    "vanishing gradient": (lambda m, h: Lossy.apply(h, 1e-13), "fp16-amp", "clone", None, None),
    "overflowing gradient": (lambda m, h: Lossy.apply(h, 1e12), "fp16-amp", "clone", None, None),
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
    trainer.fit(classes(), classes(), max_steps=5)
    (finding,) = trainer.findings
    assert (finding.op, finding.layer) == (op, "odd") and finding.error > 0.1
    if line:
        assert finding.where.endswith(line_of(forward, line)) and finding.origin.endswith(line_of(forward, origin))
    assert caplog.text.count(finding.fix) == 1 and finding.policy.name == name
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


@pytest.mark.parametrize("spelling", ["in place", "assigned"])
def test_a_teacher_that_stops_moving(spelling):
    def forward(m, x):
        for slow, fast in zip(m.teacher.parameters(), m.student.parameters(), strict=True):
            if spelling == "in place":
                slow.data.mul_(0.999).add_(fast.detach(), alpha=0.001)
            else:
                slow.data = slow.data * 0.999 + fast.detach() * 0.001
        return m.student(x)

    student = nn.Linear(6, 3)
    model = Net(forward, student=student, teacher=copy.deepcopy(student).requires_grad_(False))
    trainer = trainer_for(copy.deepcopy(model), unrepaired("bf16-pure"))
    trainer.fit(classes(), epochs=4)
    assert [dict(finding.policy.layers) for finding in trainer.findings] == [{"teacher": "fp32"}]
    cured = trainer_for(model, trainer.findings[0].policy)
    cured.fit(classes(), epochs=4)
    repaired = trainer_for(copy.deepcopy(trainer.model), "bf16-pure")
    repaired.fit(classes(), epochs=4)
    assert not cured.findings and not repaired.findings


def test_a_teacher_that_was_never_frozen():
    def forward(m, x):
        m.teacher.update_parameters(m.student)
        return m.student(x)

    student, average = nn.Linear(6, 3), torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    model = Net(forward, student=student, teacher=torch.optim.swa_utils.AveragedModel(student, multi_avg_fn=average))
    trainer = trainer_for(model, PrecisionPolicy("bf16-pure", audit="widen"))
    trainer.fit(classes(), epochs=4)
    assert (model.teacher.module.weight.dtype, student.weight.dtype) == (torch.float32, torch.bfloat16)


class Follow(Callback):
    """Moves a target network that was never frozen, and keeps beside it what its first weight should be."""

    def __init__(self, rate, every=1):
        self.rate, self.every, self.exact = rate, every, None

    def on_step_end(self, trainer, logs):
        target, online = trainer.model.target, trainer.model.online
        if self.exact is None:
            self.start = self.exact = target[0].weight.detach().double()
        if trainer.global_step % self.every == 0:
            self.exact = self.exact.lerp(online[0].weight.detach().double(), self.rate)
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.data.copy_(self.rate * fast.data + (1 - self.rate) * slow.data)


def with_target(audit, callback, lr=1e-3, **options):
    def forward(m, x):
        return m.online(x) + 0.1 * m.target(x).detach()

    torch.manual_seed(0)
    online = nn.Sequential(nn.Linear(6, 256), nn.LayerNorm(256), nn.Tanh(), nn.Linear(256, 3))
    model = Net(forward, online=online, target=copy.deepcopy(online))
    optimizer = partial(torch.optim.Adam, lr=lr)
    return trainer_for(
        model, PrecisionPolicy("bf16-pure", audit=audit), None, optimizer, callbacks=[callback], **options
    )


@pytest.mark.parametrize(("every", "accumulate"), [(1, 1), (2, 1), (1, 2)])
def test_a_target_network_that_a_callback_cannot_move(every, accumulate):
    trainer = with_target("warn", Follow(0.002, every), accumulate=accumulate)
    trainer.fit(classes(), max_steps=20)
    (finding,) = trainer.findings
    assert finding.layer == "target"
    assert dict(finding.policy.layers) == dict.fromkeys(["target.0", "target.1", "target.3"], "fp32")


def test_widening_moves_the_target_network_and_resumes_exactly(tmp_path):
    whole = with_target("widen", follow := Follow(0.002))
    whole.fit(classes(), max_steps=100)
    assert relative_error(whole.model.target[0].weight.double() - follow.start, follow.exact - follow.start) < 0.1

    first, second = with_target("widen", Follow(0.002)), with_target("widen", Follow(0.002))
    first.fit(classes(), max_steps=2)
    first.save(tmp_path / "a.pt")
    second.fit(classes(), max_steps=100, resume=tmp_path / "a.pt")
    assert_same(second.weights(), whole.weights())


@pytest.mark.parametrize(
    ("callback", "lr"), [(Follow(1.0), 1e-5), (Follow(1.0, 10), 1e-3), (Follow(0.3), 1e-3), (EMA(), 1e-3)]
)
def test_a_target_network_that_is_copied_moves_fast_or_stands_is_no_fault(callback, lr):
    trainer = with_target("warn", callback, lr)
    trainer.fit(classes(), classes(), max_steps=20)
    assert not trainer.findings


@pytest.mark.parametrize("update", ["nearest", "stochastic", "auto"])
def test_updates_that_are_rounded_away(update):
    trainer = trainer_for(mlp(), PrecisionPolicy("bf16-pure", update=update), None, partial(torch.optim.Adam, lr=1e-5))
    trainer.fit(classes())
    assert [finding.fix for finding in trainer.findings] == ["precision.update=auto"] * (update == "nearest")


def written_unseen(m, h):
    out = (h * 0.3).float().detach()
    out.numpy()[:] = 5  # as a Triton kernel does
    return h + out * h


def padded_attention(m, h):
    mask = torch.zeros(16, 16, dtype=h.dtype).masked_fill(torch.arange(16)[:, None] < 8, torch.finfo(h.dtype).min)
    return (h @ h.T + mask).softmax(-1) @ h


HARMLESS = {
    "a mean near zero": lambda m, h: h - (h - h.mean(0)).mean(0),
    "a discarded overflow": lambda m, h: torch.where(h > 1e4, h.detach() * 1e4 * 1e4, h),
    "a straight-through estimator": lambda m, h: (h - h.detach()) + h.detach().sign(),
    "quantisation": lambda m, h: h + ((h * 2).round_() / 2 - h).detach(),
    "a repaired overflow": hidden_overflow,
    "noise": lambda m, h: F.dropout(h) + torch.randn_like(h),
    "a write that the shadow cannot see": written_unseen,
    "a fully masked row": padded_attention,
    "checkpointing": lambda m, h: checkpoint(torch.tanh, h, use_reentrant=False),
    "other derivatives under a mode": lambda m, h: h.tanh().cumprod(1) + h.tanh().prod(1, keepdim=True),
    "a gradient penalty": lambda m, h: h + torch.autograd.grad(h.tanh().sum(), h, create_graph=True)[0],
    "complex numbers": lambda m, h: torch.fft.irfft(torch.fft.rfft(h)),
    "running statistics": lambda m, h: m.norm(h),
    "a recurrent layer": lambda m, h: m.rnn(h)[0],
}


@pytest.mark.parametrize("name", ["bf16-pure", "fp16-amp"])
@pytest.mark.parametrize("kind", HARMLESS)
def test_harmless_code_has_no_finding_and_ends_on_the_bits_of_an_unaudited_run(kind, name, caplog):
    def run(audit):
        torch.manual_seed(0)
        model = around(HARMLESS[kind], norm=nn.BatchNorm1d(8), rnn=nn.LSTM(8, 8))
        calls = []
        model.register_forward_hook(lambda *_: calls.append(None))
        trainer = trainer_for(model, PrecisionPolicy(name, audit=audit))
        trainer.fit(classes(), classes([16]))
        return trainer, len(calls), torch.rand(1)

    (audited, *effects), (plain, *expected) = run("warn"), run("off")
    assert not audited.findings and "shadow" not in caplog.text
    assert effects == expected
    assert_same(precise_state(audited), precise_state(plain))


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
def test_real_architectures_have_no_finding(kind, name, caplog):
    model, loss, batch = ARCHITECTURES[kind]()
    trainer = Trainer(model, loss, partial(torch.optim.AdamW, lr=1e-4), name, "cpu")
    trainer.fit([batch] * 2, [batch])
    assert not trainer.findings and "shadow" not in caplog.text


def test_a_fault_deep_in_a_network_that_drifts_is_found():
    model, loss, batch = ARCHITECTURES["shufflenet"]()
    model.conv5.insert(0, Net(lambda m, h: (h + 100) - 100))
    trainer = Trainer(model, loss, SGD, "bf16-amp", "cpu")
    trainer.fit([batch])
    assert [finding.layer for finding in trainer.findings] == ["conv5.0"]


@pytest.mark.parametrize("name", ["fp32", *HALF_POLICIES[:1]])
def test_audits_come_at_growing_intervals_and_fp32_has_none(name, monkeypatch):
    steps = []
    monkeypatch.setattr(Shadow, "finish", lambda self, result: steps.append(trainer.global_step + 1))
    trainer = trainer_for(nn.Linear(6, 3), name, accumulate=2)
    trainer.fit(classes([2] * 140), classes(), epochs=2)
    assert steps == ([] if name == "fp32" else [1, 4, 16, 64, 71])


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of all live tensors. Entered first, it sees the shadow's operations too."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_the_shadows_keep_within_their_share_of_memory_and_still_find_a_fault(monkeypatch):
    monkeypatch.setattr(store, "_LEAST_BUDGET", 0)

    def run(audit):
        blocks = [part for _ in range(8) for part in (nn.Linear(32, 32), nn.GELU())]
        model = nn.Sequential(nn.Linear(6, 32), *blocks, Net(cancellation), nn.Linear(32, 3))
        trainer = trainer_for(model, PrecisionPolicy("bf16-pure", audit=audit))
        with PeakMemory() as memory:
            trainer.fit(classes([16384]))
        return memory.peak, len(trainer.findings)

    (audited, found), (plain, _) = run("warn"), run("off")
    assert found == 1 and plain < audited < 1.3 * plain


def test_the_audit_keeps_the_memory_figure_of_a_model_that_is_mostly_weights(monkeypatch):
    monkeypatch.setattr(store, "_LEAST_BUDGET", 2**18)

    def peak(audit):
        with PeakMemory() as memory:
            model = nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(60)), nn.Linear(256, 3))
            policy = PrecisionPolicy("bf16-pure", audit=audit)
            Trainer(model, F.cross_entropy, torch.optim.Adam, policy, "cpu").fit(classes([2] * 4))
        return memory.peak

    assert peak("warn") < 1.03 * peak("off")


@pytest.mark.parametrize("failing", ["shadow", "real"])
def test_running_out_of_memory_is_said_once_and_the_run_goes_on(failing, monkeypatch, caplog):
    def refuse(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    class FullOnce(TorchDispatchMode):
        is_full = failing == "real"

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.tanh.default and self.is_full:
                self.is_full = False
                refuse()
            return func(*args, **kwargs or {})

    if failing == "shadow":
        monkeypatch.setattr(recorder, "rerun", refuse)
    model = mlp()
    audited, plain = (trainer_for(copy.deepcopy(model), PrecisionPolicy("bf16-amp", audit=a)) for a in ("warn", "off"))
    with FullOnce():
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
