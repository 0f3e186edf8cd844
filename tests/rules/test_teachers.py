"""A momentum teacher in half precision follows its student, however the update is spelt and wherever it runs."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from toys import Net, assert_same, classes, mlp, trainer_for

from prectrain import Callback, PrecisionPolicy, PrectrainError
from prectrain.callbacks import EMA, Checkpoint

RATE = 0.001


def each(write):
    def update(teacher, student):
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            write(slow, fast)

    return update


def by_state_dict(teacher, student):
    for slow, fast in zip(teacher.state_dict().values(), student.state_dict().values(), strict=True):
        slow.mul_(1 - RATE)
        slow.add_(RATE * fast)


def by_foreach(teacher, student):
    slow, fast = [p.data for p in teacher.parameters()], list(student.parameters())
    torch._foreach_mul_(slow, 1 - RATE)
    torch._foreach_add_(slow, fast, alpha=RATE)


def by_loading(teacher, student):
    fast = student.state_dict()
    teacher.load_state_dict({k: v * (1 - RATE) + fast[k] * RATE for k, v in teacher.state_dict().items()})


UPDATES = {
    "mul_, add_": each(lambda slow, fast: slow.mul_(1 - RATE).add_(fast, alpha=RATE)),
    ".data": each(lambda slow, fast: slow.data.mul_(1 - RATE).add_(RATE * fast.data)),
    ".data =": each(lambda slow, fast: setattr(slow, "data", slow.data * (1 - RATE) + fast.data * RATE)),
    "lerp_": each(lambda slow, fast: slow.data.lerp_(fast, RATE)),
    "copy_": each(lambda slow, fast: slow.copy_(slow * (1 - RATE) + fast * RATE)),
    "[...] =": each(lambda slow, fast: slow.__setitem__(..., torch.lerp(slow, fast, RATE))),
    "a view": each(lambda slow, fast: slow.view(-1).sub_(RATE * (slow - fast).view(-1))),
    ".float()": each(lambda slow, fast: slow.data.float().lerp_(fast.float(), RATE)),
    "out=": each(lambda slow, fast: torch.lerp(slow, fast, RATE, out=slow)),
    "state_dict": by_state_dict,
    "foreach": by_foreach,
    "foreach lerp": lambda slow, fast: torch._foreach_lerp_([*slow.parameters()], [*fast.parameters()], RATE),
    "load_state_dict": by_loading,
}


class Run:
    """Trains a student, and keeps beside its teacher what the teacher should be, in float64."""

    def __init__(self, update, where, precision="bf16-pure", callbacks=(), requires_grad=False, **options):
        torch.manual_seed(0)
        self.student, self.teacher = nn.Linear(6, 3), nn.Linear(6, 3).bfloat16().float()
        self.teacher.requires_grad_(requires_grad)
        self.update, self.where = torch.no_grad()(update), where
        self.start = self.teacher.weight.detach().double()
        parts = {} if where == "frozen=" else {"teacher": self.teacher}
        self.model = Net(self.forward, student=self.student, exact=self.start.clone(), **parts)
        callback = Callback()
        if where in ("callback", "frozen="):
            callback.on_step_end = lambda trainer, logs: self.follow()
        frozen = {"teacher": self.teacher} if where == "frozen=" else None
        self.trainer = trainer_for(self.model, precision, callbacks=[callback, *callbacks], frozen=frozen, **options)

    def forward(self, _, x):
        if self.where == "forward":
            self.follow()
        return self.student(x) + 0.1 * self.teacher(x).detach()

    def follow(self):
        self.update(self.teacher, self.student)
        self.model.exact = self.model.exact.lerp(self.student.weight.detach().double(), RATE)

    def train(self, steps=100):
        if self.where != "own loop":
            self.trainer.fit(classes() * (steps // 4))
            return self
        for x, y in classes() * (steps // 4):
            with self.trainer.autocast():
                loss = F.cross_entropy(self.model(x), y)
            self.trainer.backward(loss)
            self.trainer.step()
            self.follow()
        return self

    def share_missed(self):
        exact = self.model.exact
        return float((self.teacher.weight.detach() - exact).norm() / (exact - self.start).norm())


@pytest.mark.parametrize("where", ["forward", "callback"])
@pytest.mark.parametrize("name", UPDATES)
def test_each_spelling_follows_the_student(name, where):
    run = Run(UPDATES[name], where, PrecisionPolicy("bf16-pure", audit="off")).train()
    assert run.share_missed() < 0.04
    assert run.teacher.weight.dtype == torch.float32 and run.student.weight.dtype == torch.bfloat16
    assert len(run.trainer.repairs) == 1 and "'teacher'" in run.trainer.repairs[0].what
    assert run.trainer.plan.entries["teacher.weight"].stored == torch.float32
    run.train(4)  # the Trainer does not take it for a cast behind its back


@pytest.mark.parametrize(
    ("where", "options"),
    [
        ("frozen=", {}),
        ("own loop", {}),
        ("forward", {"requires_grad": True}),
        ("callback", {"requires_grad": True}),
        ("own loop", {"requires_grad": True}),
        ("callback", {"precision": "fp16-pure"}),
        ("forward", {"compile": {"backend": "eager"}}),
        ("callback", {"compile": {"backend": "eager"}}),
    ],
)
def test_wherever_it_runs(where, options):
    torch.compiler.reset()
    run = Run(UPDATES["lerp_"], where, **options).train()
    assert run.share_missed() < 0.04 and run.teacher.weight.dtype == torch.float32


def test_none_loses_the_updates_and_strict_raises():
    assert Run(UPDATES[".data"], "forward", PrecisionPolicy("bf16-pure", repair="none")).train().share_missed() > 0.5
    with pytest.raises(PrectrainError, match=r"layers=\{'teacher': 'fp32'\}"):
        Run(UPDATES[".data"], "callback", PrecisionPolicy("bf16-pure", repair="strict")).train()
    fixed = PrecisionPolicy("bf16-pure", layers={"teacher": "fp32"}, repair="strict")
    assert Run(UPDATES[".data"], "callback", fixed).train().share_missed() < 0.01


def test_a_weight_that_backward_still_needs():
    def forward(m, x):
        out = m.codes(m.first(x))
        m.codes.weight.data.mul_(1 - RATE)
        return out

    model = Net(forward, first=nn.Linear(6, 8), codes=nn.Linear(8, 3).requires_grad_(False))
    start = model.codes.weight.clone()
    trainer_for(model, "bf16-pure").fit(classes() * 25)
    assert float(model.codes.weight.norm() / start.norm()) == pytest.approx((1 - RATE) ** 100, abs=2e-3)


@pytest.mark.parametrize("where", ["forward", "callback"])
@pytest.mark.parametrize("steps", [1, 2, 9])
def test_a_resumed_run_ends_on_the_same_bits(where, steps, tmp_path):
    whole, first, second = (Run(UPDATES["lerp_"], where) for _ in range(3))
    whole.trainer.fit(classes() * 4)
    first.trainer.fit(classes() * 4, max_steps=steps)
    first.trainer.save(tmp_path / "a.pt")
    second.trainer.fit(classes() * 4, epochs=1, resume=tmp_path / "a.pt")
    assert_same(second.model, whole.model)


def test_reading_saving_and_loading_frozen_weights_widens_nothing(tmp_path):
    model = Net(lambda m, x: m.student(x) + m.base(x), student=mlp(), base=mlp().requires_grad_(False))
    trainer = trainer_for(model, "bf16-pure", callbacks=[EMA(0.9), Checkpoint(tmp_path, every=1)])
    trainer.fit(classes(), classes(), epochs=2, val_every=1)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    trainer.fit(classes())
    trainer.load(tmp_path / "last.pt")
    trainer.fit(classes())
    assert {param.dtype for param in model.parameters()} == {torch.bfloat16} and not trainer.repairs


@pytest.mark.parametrize("policy", ["bf16-pure", "fp16-pure"])
@pytest.mark.parametrize("where", ["forward", "callback"])
def test_torchs_averaged_model_moves_as_in_fp32(where, policy):
    def moved(policy):
        torch.manual_seed(0)
        student = nn.Linear(6, 3)
        teacher, start = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.998)), student.weight.clone()
        model, callback = Net(lambda m, x: m.student(x), student=student, teacher=teacher), Callback()
        if where == "forward":
            model.register_forward_pre_hook(lambda m, _: m.teacher.update_parameters(m.student))
        else:
            callback.on_step_end = lambda *_: teacher.update_parameters(student)
        trainer = trainer_for(model, policy, callbacks=[callback])
        trainer.fit(classes() * 25)
        assert "update_parameters" not in vars(teacher)
        return trainer.weights()["teacher.module.weight"] - start.detach()

    exact = moved("fp32")
    assert (moved(policy) - exact).norm() < 0.05 * exact.norm()


def test_a_teacher_in_one_flat_half_precision_buffer():
    teacher = mlp().bfloat16().requires_grad_(False)
    nn.utils.vector_to_parameters(torch.ones(163).bfloat16(), teacher.parameters())
    model = Net(lambda m, x: (m.teacher[0].bias.mul_(1 - RATE), m.student(x))[1], student=mlp(), teacher=teacher)
    trainer_for(model, "bf16-pure").fit(classes() * 10)
    assert [param.dtype == torch.float32 for param in teacher.parameters()] == [False, True, False, False]
    assert float(teacher[0].bias.mean()) == pytest.approx((1 - RATE) ** 40, abs=2e-3)


def test_views_that_the_code_has_kept_still_reach_the_teacher():
    views = []

    def update(teacher, student):
        views[:] = views or teacher.state_dict().values()
        for slow, fast in zip(views, student.parameters(), strict=True):
            slow.mul_(1 - RATE).add_(fast, alpha=RATE)

    for where in ("forward", "callback"):
        views.clear()
        assert Run(update, where).train().share_missed() < 0.04


@pytest.mark.parametrize("compile", [False, {"backend": "eager"}])
@pytest.mark.parametrize("upcast", [lambda w: w.data.float(), lambda w: w.detach().to(torch.float32)[:]])
def test_a_trained_weight_that_is_clamped_through_float_is_clamped_and_stays_in_half(upcast, compile):
    def forward(m, x):
        upcast(m.body.weight).clamp_(-0.125, 0.125)
        return m.body(x)

    model = Net(forward, body=nn.Linear(6, 3))
    trainer_for(model, "bf16-pure", compile=compile).fit(classes() * 5)
    assert model.body.weight.dtype == torch.bfloat16 and model.body.weight.abs().max() < 0.14


def test_float_is_a_copy_of_a_weight_that_the_user_gave_in_half():
    model = Net(lambda m, x: m.head(x @ m.base.float().mul_(2)), head=mlp())
    model.base = nn.Parameter(torch.eye(6).bfloat16(), requires_grad=False)
    trainer_for(model, "bf16-pure").fit(classes())
    assert torch.equal(model.base, torch.eye(6).bfloat16())


def test_an_own_loops_teacher_is_copied_and_saved_as_plain_tensors_and_is_plain_once_the_trainer_is_gone():
    run = Run(UPDATES["lerp_"], "own loop").train(8)
    teacher, file = run.teacher, io.BytesIO()
    torch.save([teacher.state_dict(), teacher.weight], file)
    file.seek(0)
    state, weight = torch.load(file, weights_only=True)
    assert type(state["bias"]) is type(copy.deepcopy(teacher.state_dict())["bias"]) is torch.Tensor
    assert type(weight) is type(copy.deepcopy(teacher).weight) is nn.Parameter and torch.equal(weight, teacher.weight)
    del run
    gc.collect()
    assert type(teacher.weight) is nn.Parameter
