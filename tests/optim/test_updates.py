import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from toys import assert_same, classes, mlp, precise_state, relative_error, trainer_for

from prectrain import PrecisionPolicy, Trainer
from prectrain.optim import flat, fused, general
from prectrain.trainer import engine_of


class Normalised(optim.Optimizer):
    """A third party's optimizer that looks across tensors, and keeps state outside `self.state`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.momenta = {}

    @torch.no_grad()
    def step(self, closure=None):
        params = [p for group in self.param_groups for p in group["params"]]
        norm = torch.cat([p.grad.flatten() for p in params]).square().mean().sqrt()
        for p in params:
            self.momenta.setdefault(p, torch.zeros_like(p)).lerp_(p.grad, 0.1)
            p.sub_(self.momenta[p] / norm, alpha=self.defaults["lr"])


LR = 3e-6  # a thousandth of a bf16 unit at 1
OPTIMIZERS = {
    kind.__name__: partial(kind, lr=LR) for kind in (*general.ELEMENTWISE, optim.Adafactor, optim.Muon, Normalised)
}
OPTIMIZERS |= {
    "SGD": partial(optim.SGD, lr=LR / 10, momentum=0.9, nesterov=True, weight_decay=0.5),
    "AdamW": partial(optim.AdamW, lr=LR, weight_decay=1.0, amsgrad=True),
    "Rprop": partial(optim.Rprop, lr=LR, step_sizes=(1e-7, LR)),
    "Adadelta": partial(optim.Adadelta, lr=1e-3),
    "Adagrad": partial(optim.Adagrad, lr=1e-4),
}


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setattr(fused, "_module_name", lambda device: "")


def drift(policy, optimizer, steps, shape=(12, 8)):
    """Return how far weights near 1 move under gradients that every policy can represent."""
    generator = torch.Generator().manual_seed(0)
    start = (1 + torch.rand(shape, generator=generator)).bfloat16().float()
    slopes = [(torch.randn(shape, generator=generator) + 1).bfloat16().float() for _ in range(7)]
    model = nn.ParameterList([start.clone()])
    if policy is None:
        built = optimizer(model.parameters())
        for step in range(steps):
            model[0].grad = slopes[step % 7].clone()
            built.step()
        return model[0].detach() - start
    trainer = Trainer(model, None, optimizer, policy, "cpu")
    with engine_of(trainer).session():
        for step in range(steps):
            trainer.backward((model[0] * slopes[step % 7]).sum())
            trainer.step()
    return precise_state(trainer)["0"].float() - start


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_kahan_follows_fp32_through_a_thousand_tiny_updates(name):
    assert relative_error(drift("bf16-pure", OPTIMIZERS[name], 1000), drift(None, OPTIMIZERS[name], 1000)) < 0.05


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_masters_in_small_chunks_equal_fp32(name, monkeypatch, no_kernel):
    monkeypatch.setattr(flat, "CPU_CHUNK", 40)
    optimizer = partial(OPTIMIZERS[name], lr=1e-2)
    moved = drift(PrecisionPolicy("bf16-pure", update="master"), optimizer, 12)
    assert relative_error(moved, drift(None, optimizer, 12)) < 1e-3


@pytest.mark.parametrize("name", ["bf16-pure", "fp16-pure"])
def test_nearest_stalls_where_the_other_modes_move(name):
    sgd = partial(optim.SGD, lr=3e-5)
    moved = {
        update: drift(PrecisionPolicy(name, update=update), sgd, 300, (40, 40)).mean().item()
        for update in ("kahan", "stochastic", "master", "nearest")
    }
    expected = drift(None, sgd, 300, (40, 40)).mean().item()
    assert abs(moved.pop("nearest")) < 0.01 * abs(expected)
    assert list(moved.values()) == pytest.approx([expected] * 3, rel=0.05)


def test_stochastic_rounding_repeats_and_leaves_the_random_stream_alone():
    def run(seed):
        torch.manual_seed(seed)
        before = torch.get_rng_state()
        moved = drift(PrecisionPolicy("bf16-pure", update="stochastic"), partial(optim.SGD, lr=1e-3), 5)
        assert torch.equal(torch.get_rng_state(), before)
        return moved

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))


@pytest.mark.parametrize(("update", "limit"), [("kahan", 10), ("stochastic", 8), ("master", 16)])
def test_bytes_a_parameter(update, limit):
    model = nn.Linear(6, 50_000)
    trainer = trainer_for(model, PrecisionPolicy("bf16-pure", update=update))
    trainer.fit(classes([2, 2]))
    trainer.backward(model.weight.sum() + model.bias.sum())
    held = [t for p in model.parameters() for t in (p, p.grad, *trainer.optimizers["model"].state[p].values())]
    held += engine_of(trainer).weights.extra.values()
    assert sum(t.untyped_storage().nbytes() for t in held) / 350_000 == pytest.approx(limit, abs=0.01)


def test_scratch_memory_does_not_grow_with_the_model(no_kernel):
    model = nn.Linear(1000, 2000)
    trainer = trainer_for(model, "bf16-pure")
    for _ in range(2):
        trainer.backward(model.weight.sum())
        with torch.profiler.profile(profile_memory=True) as profile:
            trainer.step()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * flat.CPU_CHUNK


@pytest.mark.parametrize("optimizer", [optim.SparseAdam, optim.SGD, optim.Adagrad])
@pytest.mark.parametrize("name", ["bf16-pure", "fp16-pure"])
def test_sparse_gradients(optimizer, name):
    def run(policy):
        torch.manual_seed(0)
        model = nn.Embedding(9, 3, sparse=True)
        start = model.weight.detach().clone()
        trainer = trainer_for(model, policy, optimizer=partial(optimizer, lr=1e-3), clip_norm=5.0)
        trainer.fit([(torch.tensor([1, 4, 4, 7]), torch.tensor([0, 2, 2, 1]))], epochs=20)
        return precise_state(trainer)["weight"] - start

    assert relative_error(run(name), run("fp32")) < 0.03


@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_built_optimizer_with_groups_hooks_state_and_channels_last(in_chunks, monkeypatch, request):
    if in_chunks:
        request.getfixturevalue("no_kernel")
    monkeypatch.setattr(flat, "CPU_CHUNK", 50)
    batches = [(torch.randn(4, 3, 5, 5), torch.randint(3, (4,))) for _ in range(4)]
    start = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3))
    moved, calls = [], []
    for policy in ("fp32", "bf16-pure"):
        model = copy.deepcopy(start).to(memory_format=torch.channels_last)
        groups = [
            {"params": model[:2].parameters(), "weight_decay": 5.0},
            {"params": model[3].parameters(), "lr": 1e-5},
        ]
        built = optim.AdamW(groups, lr=1e-4)
        model(batches[0][0]).square().sum().backward()
        built.step()
        built.register_step_post_hook(lambda optimizer, *_, built=built: calls.append(optimizer is built))
        trainer = trainer_for(
            model, policy, optimizer=built, scheduler=partial(optim.lr_scheduler.StepLR, step_size=15)
        )
        trainer.fit(batches, epochs=5)
        state = precise_state(trainer)
        moved.append([state[name] - param for name, param in start.named_parameters()])
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
        assert built.param_groups[0]["params"][0] is model[0].weight
    assert calls == [True] * 40
    assert all(relative_error(half, full) < 0.05 for full, half in zip(*moved, strict=True))


@pytest.mark.parametrize("update", ["kahan", "master"])
def test_weights_that_the_user_changes_between_steps_stay_changed(update):
    model = mlp()
    trainer = trainer_for(model, PrecisionPolicy("bf16-pure", update=update), optimizer=partial(optim.SGD, lr=1e-6))
    trainer.fit(classes())
    model[0].weight.data.zero_()
    trainer.fit(classes())
    assert model[0].weight.abs().max() < 1e-4


def test_accumulation_keeps_small_batches_beside_a_large_one():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    batches = [(torch.tensor([[size]]), None) for size in [256.0] + [0.25] * 255]
    trainer_for(model, "bf16-pure", lambda out, _: out.sum(), partial(optim.SGD, lr=1), accumulate=256).fit(batches)
    assert model.weight.item() == pytest.approx(-(256 + 255 / 4) / 256, rel=0.005)


def test_the_plan_names_the_path():
    assert "Normalised steps on whole fp32 copies" in str(
        trainer_for(mlp(), "bf16-pure", None, OPTIMIZERS["Normalised"]).plan
    )


@pytest.mark.parametrize("policy", ["bf16-amp", "fp16-amp"])
def test_amp_equals_torchs_own_autocast_and_scaler(policy):
    model, batches = mlp(), [(x * 30, y) for x, y in classes()]
    reference = copy.deepcopy(model)
    built, scaler = (optim.Adam(reference.parameters(), lr=1e-2), torch.amp.GradScaler("cpu", enabled="fp16" in policy))
    for x, y in batches * 4:
        before = None
        while scaler.get_scale() != before:  # a step that overflows is taken again
            before = scaler.get_scale()
            built.zero_grad()
            with torch.autocast("cpu", torch.float16 if "fp16" in policy else torch.bfloat16):
                out = reference(x)
            scaler.scale(nn.functional.cross_entropy(out.float(), y)).backward()
            scaler.step(built)
            scaler.update()
    history = trainer_for(model, PrecisionPolicy(policy, emulate="never")).fit(batches, epochs=4)
    assert_same(model, reference)
    assert history[-1].get("loss_scale", 1.0) == scaler.get_scale()


@pytest.mark.parametrize("optimizer", [partial(optim.SGD, lr=1e-3), partial(optim.RMSprop, lr=1e-3)])
def test_weights_that_share_memory_get_both_their_updates(optimizer):
    def moved(policy):
        model = nn.ParameterList([torch.ones(4, 4)])
        model.append(nn.Parameter(model[0].data.T))
        trainer = Trainer(model, None, optimizer, policy, "cpu")
        for _ in range(40):
            trainer.backward(model[0].float().sum() + 2 * model[1].float().sum())
            trainer.step()
        return model[0].float().mean().item() - 1

    assert moved("bf16-pure") == pytest.approx(moved("fp32"), rel=0.05)


def test_a_weight_that_grows_in_place_goes_on_training():
    model = nn.ParameterList([torch.ones(40)])
    trainer = Trainer(model, None, optim.SGD, "bf16-pure", "cpu")
    for size in (40, 4000):
        model[0].data = torch.ones(size, dtype=torch.bfloat16)
        trainer.backward(model[0].sum())
        trainer.step()
    torch.testing.assert_close(trainer.weights()["0"], torch.full((4000,), 0.999))
