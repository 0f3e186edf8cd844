"""Both kernels, through the Trainer: the CPU's, and Triton's in its interpreter or on a GPU."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset
from toys import assert_same, classes, mlp, relative_error, run_python, trainer_for

from prectrain import PrecisionPolicy, Trainer
from prectrain.optim import fused, update
from prectrain.optim.variants import Variant
from prectrain.trainer import engine_of

TILE = 2048
OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, weight_decay=0.5, betas=(0.8, 0.99)),
    "Adam": partial(optim.Adam, weight_decay=0.5, maximize=True, eps=1e-2),
    "amsgrad": partial(optim.Adam, amsgrad=True, betas=(0.0, 0.5)),
    "SGD": partial(optim.SGD, weight_decay=0.5),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    "dampened": partial(optim.SGD, momentum=0.9, dampening=0.5),
}
PURE = PrecisionPolicy("bf16-pure", audit="off")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("interpreter", marks=pytest.mark.apart(TRITON_INTERPRET="1")),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def kernel(request, monkeypatch):
    """A kernel's module and device, and the number of its launches so far."""
    if request.param != "cpu":
        pytest.importorskip("triton")
    device = "cuda" if request.param == "cuda" else "cpu"
    module = fused.kernel_for(torch.device(device))
    found, launch = SimpleNamespace(module=module, device=device, launches=0), module.launch
    assert ("Triton" in module.NAME) == (request.param != "cpu")

    def counted(*args):
        found.launches += 1
        launch(*args)

    monkeypatch.setattr(module, "launch", counted)
    monkeypatch.setattr(update, "SMALLEST_FUSED", 0)
    return found


def weights_of_all_kinds(dtype, few):
    """Odd sizes, whole blocks, a scalar, an empty weight, channels-last, a tie, and some without a gradient."""
    torch.manual_seed(0)
    shapes = {"blocks": TILE + 7}
    if not few:  # the interpreter takes its time over each
        shapes |= {"unaligned": TILE, "scalar": (), "empty": 0, "image": (4, 3, 3, 3)}
        shapes |= {"sometimes": 9, "unused": 5}
    model = nn.ParameterDict({key: (1 + torch.rand(shape)).to(dtype).float() for key, shape in shapes.items()})
    if not few:
        model["image"].data = model["image"].data.contiguous(memory_format=torch.channels_last)
        model["tied"] = model["blocks"]
    return model


@pytest.mark.parametrize(
    ("policy", "mode", "name", "accumulate"),
    [
        ("bf16-pure", "kahan", "AdamW", 1),
        ("bf16-pure", "master", "Adam", 2),
        ("bf16-pure", "stochastic", "SGD", 1),
        ("bf16-pure", "nearest", "dampened", 1),
        ("fp16-pure", "master", "amsgrad", 1),
        ("fp16-pure", "kahan", "nesterov", 2),
        ("fp16-pure", "stochastic", "AdamW", 1),
        ("fp16-pure", "nearest", "Adam", 1),
        ("fp16-amp", "master", "AdamW", 1),
    ],
)
def test_a_kernel_follows_float64(kernel, policy, mode, name, accumulate):
    dtype = torch.bfloat16 if policy.startswith("bf16") else torch.float16
    few = "Triton" in kernel.module.NAME and (mode, name) != ("kahan", "AdamW")
    model, exact = weights_of_all_kinds(dtype, few), weights_of_all_kinds(dtype, few).double()
    start = {key: value.detach().clone() for key, value in exact.items()}
    # The compensated modes get updates far below a unit in the last place.
    optimizer = partial(OPTIMIZERS[name], lr=1e-4 if mode in ("kahan", "master") else 0.3)
    scheduler = partial(optim.lr_scheduler.ExponentialLR, gamma=0.7)
    options = {"scheduler": scheduler, "clip_norm": 5.0, "accumulate": accumulate}
    trainer = Trainer(model, None, optimizer, PrecisionPolicy(policy, update=mode), kernel.device, **options)
    assert kernel.module.NAME in str(trainer.plan)
    if (weight := model.get("unaligned")) is not None:
        weight.data = torch.cat([weight.data[:1], weight.data])[1:]
    reference = optimizer(exact.parameters())
    schedule, before = scheduler(reference), kernel.launches
    for step in range(4):
        used = [key for key in model if key not in ("unused", "tied") and (key != "sometimes" or step % 2)]
        reference.zero_grad()
        for _ in range(accumulate):
            slopes = {key: (torch.randn(model[key].shape) / 4 + 0.1).to(dtype).clamp(-0.9, 0.9) for key in used}
            trainer.backward(sum((model[key].float() * slopes[key].to(kernel.device)).sum() for key in used))
            moved = trainer.step()
            (sum((exact[key] * slopes[key]).sum() for key in used) / accumulate).backward()
        assert moved
        nn.utils.clip_grad_norm_(exact.parameters(), 5.0)
        reference.step()
        schedule.step()
    assert kernel.launches - before >= 4 - (name == "dampened")
    limit = {"master": 2e-3, "kahan": 1e-2, "stochastic": 0.1, "nearest": 0.1}[mode]
    for key, value in trainer.weights().items():
        if key in ("unused", "empty"):
            assert torch.equal(value.cpu().double(), start[key])
        else:
            error = relative_error(value.cpu() - start[key], exact[key] - start[key])
            assert error < limit * (1 if value.numel() > 99 else 5), key


@pytest.mark.parametrize("policy", ["bf16-pure", "fp16-pure"])
@pytest.mark.parametrize("sign", [1, -1])
def test_stochastic_rounding_has_no_bias(kernel, policy, sign):
    model = nn.ParameterList([torch.full((2 * TILE,), 1.0 * sign)])
    chosen = PrecisionPolicy(policy, update="stochastic")
    trainer = Trainer(model, None, partial(optim.SGD, lr=1e-3), chosen, kernel.device)
    for _ in range(5):
        trainer.backward(model[0].float().sum() * -0.5)
        trainer.step()
    assert model[0].double().mean().item() - sign == pytest.approx(2.5e-3, rel=0.05)


@pytest.mark.parametrize("mode", ["kahan", "master"])
def test_edited_weights_stay_edited(kernel, mode):
    model = nn.Sequential(nn.Linear(6, 3, bias=False))
    chosen = PrecisionPolicy("bf16-pure", update=mode, audit="off")
    trainer = Trainer(model, nn.CrossEntropyLoss(), partial(optim.Adam, lr=1e-6), chosen, kernel.device)
    trainer.fit(classes([8]))
    model[0].weight.data.zero_()
    trainer.fit(classes([8]))
    assert model[0].weight.abs().max() < 1e-4
    model[0].weight.data.fill_(torch.nan)
    trainer.backward(model[0].weight.float().sum())
    trainer.step()
    assert model[0].weight.isnan().all()


def make(device, with_kernel=True, policy=PURE):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3))
    with pytest.MonkeyPatch.context() as patch:
        if not with_kernel:
            patch.setattr(fused, "_module_name", lambda device: "")
        return Trainer(model, nn.CrossEntropyLoss(), partial(optim.AdamW, lr=1e-2), policy, device)


def flat(trainer):
    return torch.cat([value.flatten() for value in trainer.weights().values()])


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_checkpoints_move_between_the_paths(kernel, first, second, tmp_path):
    whole, stopped, resumed = (make(kernel.device, each) for each in (True, first, second))
    start, batches, before = flat(whole), classes([16] * 2), kernel.launches
    whole.fit(batches, epochs=2)
    assert kernel.launches - before == 2 * 4  # a step: one for the bf16 weights, and one for BatchNorm's
    assert ("in chunks" in str(stopped.plan)) != first
    stopped.fit(batches)
    stopped.save(tmp_path / "a.pt")
    resumed.fit(batches, epochs=2, resume=tmp_path / "a.pt")
    assert relative_error(flat(resumed) - start, flat(whole) - start) <= (0 if first and second else 0.03)
    if second:  # into a Trainer whose kernel knows the old state's addresses
        whole.load(tmp_path / "a.pt")
        whole.fit(batches, epochs=2)
        assert torch.equal(flat(whole), flat(resumed))


def no_compiler(*args):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(("launch", "says"), [(no_compiler, "no C compiler"), (lambda *args: None, "differs")])
def test_a_bad_kernel_is_replaced_and_the_run_says_why_once(kernel, launch, says, monkeypatch, caplog):
    expected = make(kernel.device, with_kernel=False)
    expected.fit(classes())
    monkeypatch.setattr(kernel.module, "launch", launch)
    monkeypatch.setattr(fused, "_remembered_problem", fused._problem)
    trainer = make(kernel.device)
    trainer.fit(classes())
    assert "in chunks" in str(trainer.plan) and torch.equal(flat(trainer), flat(expected))
    assert [says in message for message in caplog.messages] == [True]
    assert all(says in problem for problem in fused.check_kernel(torch.device(kernel.device)).values())


def test_the_usual_variants_agree_with_the_optimizer(kernel):
    assert set(fused.check_kernel(torch.device(kernel.device)).values()) == {None}


@pytest.mark.parametrize("variant", [("amsgrad", "kahan", torch.float16), ("adam", "nearest", torch.float32)])
def test_8_bit_state_is_the_general_paths(kernel, variant):
    rule, weights, dtype = variant
    with torch.no_grad():
        assert fused._update_error(torch.device(kernel.device), Variant(rule, weights, "8bit", dtype, dtype)) < 2e-3


@pytest.mark.parametrize("state", ["auto", "8bit"])
def test_a_masked_step_that_is_taken_back_leaves_no_trace(kernel, state):
    trainer = make(kernel.device, policy=PrecisionPolicy("bf16-pure", state=state, audit="off"))
    trainer.fit(classes([8]))
    (own,) = engine_of(trainer).updates.values()
    before = copy.deepcopy([trainer.weights(), own.state_dict()["state_dict"]["state"], own.steps])
    grads = {param: torch.full_like(param, torch.nan) for param in own.params}
    undone = [own.step(grads, 1.0, torch.tensor(False, device=kernel.device)) for _ in range(2)]
    for each in reversed(undone):
        own.take_back(each)
    after = [trainer.weights(), own.state_dict()["state_dict"]["state"], own.steps]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_state_of_another_shape_is_an_error_and_no_write_out_of_bounds():
    trainer = make("cpu")
    trainer.fit(classes([8]))
    trainer.optimizers["model"].state[trainer.model[0].weight]["exp_avg"] = torch.zeros(2, 2, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="size of tensor"):
        trainer.fit(classes([8]))


# The CPU's kernel.


@pytest.mark.parametrize("state", ["auto", "8bit"])
def test_threads_change_no_bit_and_forked_workers_do_no_harm(state, monkeypatch):
    monkeypatch.setattr(fused.kernel_for(torch.device("cpu")), "_GRAIN", 100)
    data, results = TensorDataset(*classes([32])[0]), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 3001), nn.Linear(3001, 3))
        trainer = trainer_for(model, PrecisionPolicy("bf16-pure", update="stochastic", state=state, audit="off"))
        trainer.fit(DataLoader(data, 16, num_workers=int(threads > 1)), epochs=2)
        results.append(trainer.weights())
    assert_same(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_norms_are_those_of_float64(dtype, monkeypatch):
    module = fused.kernel_for(torch.device("cpu"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    tensors = [(torch.randn(size) * 300).to(dtype) for size in (0, 1, 17, 2_000_003)]
    expected = torch.stack([tensor.double().norm() for tensor in tensors]).float()
    torch.testing.assert_close(module.norms(tensors), expected, rtol=1e-5, atol=0)
    tensors[1][0], tensors[2][16], tensors[3][1_999_000] = torch.inf, torch.nan, -torch.inf
    assert module.norms(tensors).isfinite().tolist() == [True, False, False, False]


def test_machine_code_is_cached_and_needs_no_sound_cache(tmp_path, monkeypatch):
    from llvmlite.binding import TargetMachine

    module, emitted, emit = fused.kernel_for(torch.device("cpu")), [], TargetMachine.emit_object
    monkeypatch.setattr(TargetMachine, "emit_object", lambda *args: emitted.append(None) or emit(*args))

    def compilations(folder):
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        module._add_squares.cache_clear()
        emitted.clear()
        assert module.norms([torch.tensor([3.0, 4.0])]).item() == 5
        return len(emitted)

    assert [compilations(tmp_path), compilations(tmp_path)] == [1, 0]
    (file,) = (tmp_path / "prectrain").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [compilations(tmp_path), compilations(tmp_path), compilations(file)] == [1, 0, 1]


def test_an_fp32_run_does_not_load_llvm():
    program = (
        "import sys, torch, prectrain\n"
        "data = [(torch.ones(1, 400), torch.ones(1, 400))]\n"
        "prectrain.Trainer(torch.nn.Linear(400, 400), torch.nn.MSELoss(), torch.optim.Adam, 'fp32').fit(data)\n"
        "sys.exit('llvmlite' in sys.modules)"
    )
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr


def test_under_amp_only_a_model_that_gains_takes_the_kernel():
    assert "kernel" not in trainer_for(mlp(), "bf16-amp").plan.updates.get("model", "")
    assert "one-pass kernel" in trainer_for(nn.Linear(400, 400), "bf16-amp").plan.updates["model"]


# Triton's kernel, compiled for cards that are not here.


def compiled(variant, capability=80, **options):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from prectrain.optim import triton_kernel

    names, kinds = triton_kernel.update.arg_names, ["*i64", "*i32", "*i64", "*fp32", "*fp32", "*u1", "i32", "i32"]
    constants = dict(zip(names[len(kinds) :], triton_kernel.constants(variant), strict=True))
    signature = dict(zip(names, kinds + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(triton_kernel.update, signature, constants)
    return triton.compile(source, GPUTarget("cuda", capability, 32), triton_kernel.OPTIONS | options).asm


@pytest.mark.parametrize(
    ("variant", "capability"),
    [
        (Variant("adam", "kahan", "bf16", torch.bfloat16, torch.bfloat16), 90),
        (Variant("adam", "stochastic", "8bit", torch.bfloat16, torch.bfloat16), 80),
        (Variant("amsgrad", "nearest", "8bit", torch.float32, torch.float32), 90),
        (Variant("amsgrad", "master", "fp32", torch.float16, torch.float32), 80),
        (Variant("nesterov", "stochastic", "bf16", torch.float16, torch.float16), 90),
        (Variant("sgd", "nearest", "fp32", torch.float32, torch.float32), 80),
    ],
    ids=lambda value: "-".join(value[:3]) if isinstance(value, Variant) else f"sm{value}",
)
def test_the_triton_kernel_compiles_to_wide_loads(variant, capability, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = compiled(variant, capability)
    assert code["cubin"] and "ld.global.v4" in code["ptx"] and "st.global.v4" in code["ptx"]


def test_triton_debug_puts_no_overflow_assertion_in_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    variant = Variant("sgd", "stochastic", "bf16", torch.bfloat16, torch.bfloat16)
    assert "tt.assert" not in compiled(variant, debug=True)["ttir"]
    assert "tt.assert" in compiled(variant, debug=True, sanitize_overflow=True)["ttir"]
