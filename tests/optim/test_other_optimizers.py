"""Optimizers with a closure, with `train()` and `eval()`, or with state in a dtype or class of their own."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from toys import (
    HALF_POLICIES,
    POLICIES,
    assert_same,
    classes,
    mlp,
    plain_loop,
    precise_state,
    relative_error,
    trainer_for,
)

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer, diagnose
from prectrain.callbacks import BestWeights

LBFGS = partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")


class SAM(optim.Optimizer):
    """As it is usually written: the gradient is there already, and the closure looks optional."""

    def __init__(self, params):
        super().__init__(params, {"rho": 0.5})
        self.base = optim.SGD(self.param_groups, lr=0.2, momentum=0.5)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        for p in params:
            self.state[p]["old"] = p.data.clone()
            p.add_(p.grad * 0.5 / norm)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for p in params:
            p.data = self.state[p]["old"]
        self.base.step()


def closure_loop(model, batches, optimizer):
    model = copy.deepcopy(model)
    built = optimizer(model.parameters())
    for x, y in batches:

        def closure(x=x, y=y):
            built.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        if optimizer is SAM:
            closure()
        built.step(closure)
    return model


def moved(weights, start):
    return torch.cat([(weights[name] - value).flatten() for name, value in start.named_parameters()])


@pytest.mark.parametrize("optimizer", [LBFGS, SAM])
def test_a_closure_optimizer_has_a_plain_loops_bits_and_evaluations(optimizer):
    model = mlp(3, nn.BatchNorm1d(16))  # whose statistics count the evaluations
    expected = closure_loop(model, classes(), optimizer)
    trainer_for(model, optimizer=optimizer).fit(classes())
    assert_same(model, expected)


@pytest.mark.parametrize("optimizer", [partial(optim.LBFGS, lr=0.5, max_iter=3), SAM])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_closure_covers_the_whole_window_under_every_policy(policy, optimizer):
    start, batches = mlp(), classes([24, 8])
    expected = closure_loop(start, [tuple(map(torch.cat, zip(*batches, strict=True)))] * 2, optimizer)
    trainer = trainer_for(copy.deepcopy(start), policy, optimizer=optimizer, accumulate=2)
    trainer.fit(batches, epochs=2)
    error = relative_error(moved(trainer.weights(), start), moved(expected.state_dict(), start))
    assert error < (1e-4 if policy == "fp32" else 0.1)


@pytest.mark.parametrize("optimizer", [LBFGS, SAM, optim.Adam])
@pytest.mark.parametrize("backward", ["none", "trainer", "loss"])
def test_a_closure_in_ones_own_loop(optimizer, backward):
    model = mlp()
    expected = closure_loop(model, classes(), optimizer)
    trainer = trainer_for(model, optimizer=optimizer)
    for x, y in classes():

        def closure(x=x, y=y):
            loss = F.cross_entropy(model(x), y)
            {"none": id, "trainer": trainer.backward, "loss": torch.Tensor.backward}[backward](loss)
            return loss

        assert trainer.step(closure=closure) is True
    assert_same(model, expected)
    assert trainer.global_step == 4


def test_an_optimizer_that_needs_no_closure_gets_none():
    class Clipping(optim.Adam):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.grad.clamp_(-0.01, 0.01)
            return super().step(closure)

    model = mlp()
    expected = plain_loop(model, classes(), Clipping)
    trainer_for(model, optimizer=Clipping).fit(classes())
    assert_same(model, expected)


def test_a_missing_or_partial_closure_is_refused():
    trainer = trainer_for(mlp(), optimizer=LBFGS)
    trainer.backward(trainer.compute_loss(classes()[0]))
    with pytest.raises(PrectrainError, match=r"LBFGS evaluates the loss several times.*closure="):
        trainer.step()
    with pytest.raises(PrectrainError, match="accumulate is 2"):
        trainer_for(mlp(), optimizer=LBFGS, accumulate=2).step(closure=lambda: None)


def second_evaluation_times(gain):
    calls = []

    def loss(out, y):
        calls.append(None)
        return F.cross_entropy(out, y) * (gain if len(calls) > 3 else 1)

    return loss


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_a_non_finite_later_evaluation_leaves_the_weights_of_the_step_before(policy):
    model, policy = mlp(), PrecisionPolicy(policy, audit="off")  # which would evaluate the loss too
    trainer, expected = (
        trainer_for(copy.deepcopy(model), policy, second_evaluation_times(torch.nan), SAM) for _ in range(2)
    )
    with pytest.raises(PrectrainError, match="not finite at step 2"):
        trainer.fit(classes())
    expected.fit(classes(), max_steps=1)
    assert_same(trainer.weights(), expected.weights())


def test_a_later_evaluation_that_overflows_is_retried_at_a_smaller_scale():
    start = mlp()
    half, full = (
        trainer_for(copy.deepcopy(start), policy, second_evaluation_times(100.0), SAM)
        for policy in (PrecisionPolicy("fp16-pure", audit="off"), "fp32")
    )
    for trainer in (half, full):
        trainer.fit(classes(), max_steps=2)
    assert half.skipped_steps == 0
    assert relative_error(moved(half.weights(), start), moved(full.weights(), start)) < 0.01


def test_evaluating_again_leaves_another_optimizers_gradients_alone():
    def run(first):
        torch.manual_seed(0)
        model = nn.ModuleDict({"a": nn.Linear(6, 3), "b": nn.Linear(6, 3)})

        class Both(Trainer):
            def compute_loss(self, batch):
                return sum(F.cross_entropy(part(batch[0]), batch[1]) for part in model.values())

        Both(model, None, {"a": first, "b": optim.Adam}, "fp32", "cpu").fit(classes())
        return model["b"]

    assert_same(run(LBFGS), run(optim.SGD))


@pytest.fixture
def schedule_free():
    return partial(pytest.importorskip("schedulefree").AdamWScheduleFree, lr=0.05)


class Modes(Callback):
    """What a user of the optimizer would write, not knowing that it is done for them."""

    def on_fit_start(self, trainer):
        trainer.optimizers["model"].train()

    def on_validation_start(self, trainer):
        trainer.optimizers["model"].eval()

    def on_validation_end(self, trainer, logs):
        trainer.optimizers["model"].train()


@pytest.mark.parametrize("own_calls", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_train_and_eval_are_called_as_in_a_plain_loop(schedule_free, policy, own_calls):
    start, (x, y) = mlp(), classes([32], seed=2)[0]
    model, losses = copy.deepcopy(start), []
    built = schedule_free(model.parameters())
    for _ in range(3):
        built.train()
        for batch in classes():
            built.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            built.step()
        built.eval()
        losses.append(F.cross_entropy(model(x), y).item())
    trainer = trainer_for(copy.deepcopy(start), policy, optimizer=schedule_free, callbacks=[Modes()] * own_calls)
    history = trainer.fit(classes(), [(x, y)], epochs=3)
    assert [row["val/loss"] for row in history] == pytest.approx(losses, rel=0.02)
    limit = 0.03 if policy != "fp32" else 1e-6 * own_calls
    assert relative_error(moved(trainer.weights(), start), moved(model.state_dict(), start)) <= limit


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure", PrecisionPolicy("bf16-pure", update="stochastic")])
def test_saving_and_evaluating_use_the_evaluated_weights_and_leave_no_trace(schedule_free, policy, tmp_path):
    def make(*callbacks):
        torch.manual_seed(0)
        return trainer_for(mlp(), policy, optimizer=schedule_free, callbacks=callbacks)

    class Save(Callback):
        def on_step_end(self, trainer, logs):
            if trainer.global_step == 6:
                self.loss = trainer.evaluate(classes())["loss"]
                trainer.save(tmp_path / "a.pt")

    whole, saving, stopped, resumed = make(), make(save := Save()), make(), make()
    whole.fit(classes(), epochs=3)
    saving.fit(classes(), epochs=3)
    stopped.fit(classes(), max_steps=6)
    assert_same(torch.load(tmp_path / "a.pt")["model"], precise_state(stopped))
    assert stopped.evaluate(classes())["loss"] == save.loss
    stopped.fit(classes(), epochs=3)
    resumed.fit(classes(), epochs=3, resume=tmp_path / "a.pt")
    for other in (saving, stopped, resumed):
        assert_same(other.weights(), whole.weights())


def test_the_best_weights_are_those_that_were_scored_and_training_goes_on_from_the_latest(schedule_free):
    def make(*callbacks):
        torch.manual_seed(0)
        return trainer_for(mlp(), optimizer=schedule_free, callbacks=callbacks)

    trainer, plain = make(BestWeights(mode="max")), make()
    history = trainer.fit(classes(), classes(), epochs=2)
    assert trainer.evaluate(classes())["loss"] == history[0]["val/loss"]
    plain.fit(classes(), classes(), epochs=3)
    assert trainer.fit(classes(), classes(), epochs=3)[-1] == plain.history[-1]


def test_optimizers_with_modes_or_a_closure_can_be_diagnosed(schedule_free):
    for optimizer in (schedule_free, SAM):
        assert "bf16-pure" in str(diagnose(trainer_for(mlp(), "bf16-pure", optimizer=optimizer), classes()[:2]))


class HalfMomentum(optim.Optimizer):
    """Keeps its momentum in bf16 by design, and makes other state in its constructor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})
        for p in self.param_groups[0]["params"]:
            self.state[p]["square"] = torch.ones_like(p)

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            momentum = state.setdefault("momentum", torch.zeros_like(p, dtype=torch.bfloat16))
            momentum.lerp_(p.grad.bfloat16(), 0.5)
            p.addcdiv_(momentum.float(), state["square"].lerp_(p.grad.square(), 0.5).sqrt(), value=-0.01)


@pytest.mark.parametrize("policy", POLICIES)
def test_state_keeps_the_dtype_that_the_optimizer_chose(policy, tmp_path):
    start = mlp()
    whole, stopped, resumed = (trainer_for(copy.deepcopy(start), policy, optimizer=HalfMomentum) for _ in range(3))
    whole.fit(classes(), epochs=2)
    stopped.fit(classes())
    stopped.save(tmp_path / "a.pt")
    resumed.fit(classes(), epochs=2, resume=tmp_path / "a.pt")
    assert_same(resumed.weights(), whole.weights())
    expected = plain_loop(start, classes(), HalfMomentum, epochs=2).state_dict()
    assert relative_error(moved(whole.weights(), start), moved(expected, start)) <= 0.03 * (policy in HALF_POLICIES)


def test_an_optimizer_inside_another_resumes_with_fp32_state(tmp_path):
    lookahead = pytest.importorskip("timm.optim").Lookahead

    def make():
        torch.manual_seed(0)
        return trainer_for(mlp(), "bf16-pure", optimizer=lambda params: lookahead(optim.Adam(params), k=3))

    whole, stopped, resumed = make(), make(), make()
    whole.fit(classes(), epochs=2)
    stopped.fit(classes())
    stopped.save(tmp_path / "a.pt")
    resumed.fit(classes(), epochs=2, resume=tmp_path / "a.pt")
    assert_same(resumed.weights(), whole.weights())


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_state_that_is_a_tensor_subclass_saves_and_loads(kind, policy, tmp_path):
    optimizer = getattr(pytest.importorskip("torchao.optim"), kind)

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 1024), nn.Linear(1024, 3))
        return trainer_for(model, policy, optimizer=optimizer, scheduler=optim.lr_scheduler.LinearLR)

    whole, stopped, resumed = make(), make(), make()
    with torch.compiler.set_stance("force_eager"):  # it compiles its step
        whole.fit(classes(), epochs=2)
        stopped.fit(classes())
        stopped.save(tmp_path / "a.pt")
        resumed.fit(classes(), epochs=2, resume=tmp_path / "a.pt")
    assert_same(resumed.weights(), whole.weights())
    assert "OptimState" in type(resumed.optimizers["model"].state[resumed.model[0].weight]["exp_avg"]).__name__
    with pytest.MonkeyPatch.context() as patch:  # as in a process that has not imported the library
        patch.setattr(torch._weights_only_unpickler, "_marked_safe_globals_set", set())
        torch.load(tmp_path / "a.pt", weights_only=True)
