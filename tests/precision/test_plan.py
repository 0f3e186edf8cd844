import copy
import pickle
from fnmatch import fnmatchcase

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from toys import COMPUTE, POLICIES, Net, classes, mlp, output_dtypes, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer

STORED = {name: COMPUTE[name] if "pure" in name else torch.float32 for name in POLICIES}


class Products(TorchDispatchMode):
    """Records the dtype in which each matrix product really runs."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.addmm, torch.ops.aten.mm):
            self.dtypes.append(result.dtype)
        return result


def product_dtypes(trainer):
    with Products() as products, trainer.autocast():
        trainer.model(torch.randn(4, 6))
    return products.dtypes


@pytest.mark.parametrize("inner", POLICIES)
@pytest.mark.parametrize("outer", POLICIES)
def test_any_layer_policy_inside_any_other(outer, inner):
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    keys = list(model.state_dict())
    trainer = trainer_for(model, PrecisionPolicy(outer, layers={"1": inner}, repair="strict", audit="off"))
    history = trainer.fit(classes(), epochs=8)
    assert product_dtypes(trainer) == [COMPUTE[outer], COMPUTE[inner], COMPUTE[outer]]
    assert (model[0].weight.dtype, model[1].weight.dtype) == (STORED[outer], STORED[inner])
    assert trainer.plan.loss_scaling == ("fp16" in outer + inner)
    assert history[-1]["train/loss"] < 0.6 * history[0]["train/loss"]
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    ("outer", "layers", "first"),
    [
        ("fp32", {"w": "fp16-pure", "b": "fp16-pure"}, torch.float16),
        ("fp32", {"w": "fp16-pure"}, torch.float16),
        ("fp32", {"b": "fp16-pure"}, torch.float32),
        ("fp32", {"w": "bf16-amp"}, torch.bfloat16),
        ("bf16-pure", {"w": "fp32"}, torch.float32),
        ("bf16-pure", {"b": "fp32"}, torch.bfloat16),
        ("fp16-amp", {"w": "bf16-pure"}, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("use", [lambda m, x: F.linear(x, m.w, m.b), lambda m, x: x @ m.w.T + m.b])
def test_bare_parameters(outer, layers, first, use):
    parts = {"w": nn.Parameter(torch.randn(8, 6) / 3), "b": nn.Parameter(torch.zeros(8)), "head": nn.Linear(8, 3)}
    model = Net(lambda m, x: m.head(use(m, x).tanh()), **parts)
    trainer = trainer_for(model, PrecisionPolicy(outer, layers=layers, repair="strict"))
    history = trainer.fit(classes(), epochs=12)
    assert product_dtypes(trainer) == [first, COMPUTE[outer]]
    assert all(getattr(model, name).dtype == STORED[policy] for name, policy in layers.items())
    assert history[-1]["train/loss"] < 0.6 * history[0]["train/loss"]
    assert model.b.abs().sum() > 0


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.dictionaries(
        st.sampled_from(["0", "0.*", "*.bias", "0.1", "Linear", "1.weight", "*"]), st.sampled_from(POLICIES)
    )
)
def test_the_last_matching_pattern_wins(layers):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2))
    Trainer(model, precision=PrecisionPolicy("bf16-pure", layers=layers), device="cpu")
    for name, param in model.named_parameters():
        hits = [v for k, v in layers.items() if k == "Linear" or fnmatchcase(name, k) or name.startswith(k + ".")]
        assert param.dtype == STORED[["bf16-pure", *hits][-1]]


def test_a_pattern_that_matches_nothing_lists_near_names_and_changes_nothing():
    model = Net(None, encoder=nn.Linear(2, 2))
    with pytest.raises(PrectrainError, match=r"'encodr' matches no.*'encoder'"):
        trainer_for(model, PrecisionPolicy("bf16-pure", layers={"encodr": "fp32"}))
    assert model.encoder.weight.dtype == torch.float32


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(3, 8), nn.Linear(8, 3, bias=False))
    model[1].weight = model[0].weight
    seen = output_dtypes(model)
    trainer_for(model, PrecisionPolicy("bf16-pure", layers={"1": "fp32"})).fit([(torch.arange(3),) * 2])
    assert model[1].weight is model[0].weight
    assert model[0].weight.dtype == seen["1"] == torch.float32


def test_what_every_policy_leaves_alone():
    model = mlp(3, nn.BatchNorm1d(16))
    model.register_buffer("rates", torch.tensor([1.001]))
    model.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    trainer_for(model, "bf16-pure").fit(classes())
    assert model[1].weight.dtype == model[1].running_mean.dtype == torch.float32
    assert model.rates == torch.tensor(1.001)
    assert model.phase.dtype == torch.complex64


def test_frozen_half_weights_keep_their_dtype_under_amp(caplog):
    model = mlp().bfloat16()
    model[0].requires_grad_(False)
    trainer_for(model, "bf16-amp").fit(classes())
    assert (model[0].weight.dtype, model[2].weight.dtype) == (torch.bfloat16, torch.float32)
    assert "from bf16 to fp32" in caplog.text


def test_no_scaling_when_nothing_is_left_in_fp16():
    assert not trainer_for(mlp(), PrecisionPolicy("fp16-amp", layers={"Linear": "fp32"})).plan.loss_scaling


@pytest.mark.parametrize("through", [False, True])
def test_a_frozen_fp16_module_turns_scaling_on_only_if_gradients_pass_through_it(through):
    model, judge = nn.Linear(6, 6), mlp()
    policy = PrecisionPolicy(layers={"judge": "fp16-pure"})

    def loss(out, y):
        return 1e-7 * (judge(out) if through else out[:, :3] - judge(out.detach())).square().mean()

    before = model.weight.detach().clone()
    trainer = trainer_for(model, policy, loss, lambda p: torch.optim.SGD(p, lr=1e6), frozen={"judge": judge})
    trainer.fit(classes())
    assert trainer.plan.loss_scaling == through and (model.weight - before).abs().max() > 1e-4


def test_a_copy_made_during_a_step_has_its_own_weights():
    model = mlp()
    with trainer_for(model, PrecisionPolicy("bf16-amp", layers={"2": "fp32"})).autocast():
        twin = copy.deepcopy(model)
        nn.init.zeros_(twin[2].weight)
        assert torch.equal(twin(torch.ones(1, 6))[0], twin[2].bias)


def test_a_model_that_another_trainer_has_cast_is_refused():
    first = trainer_for(mlp())
    trainer_for(first.model, "bf16-pure")
    with pytest.raises(PrectrainError, match="Another Trainer"):
        first.fit(classes())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_torchscript(policy):
    history = trainer_for(torch.jit.script(mlp()), policy).fit(classes(), epochs=10)
    assert history[-1]["train/loss"] < 0.6 * history[0]["train/loss"]


def test_fp32_ops():
    model = mlp(3, nn.GELU(), nn.Linear(16, 16))
    seen = output_dtypes(model)
    trainer_for(model, PrecisionPolicy("bf16-pure", fp32_ops=["gelu"])).fit(classes())
    assert (seen["0"], seen["1"], seen["2"]) == (torch.bfloat16, torch.float32, torch.bfloat16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_hold_when_a_checkpointed_block_is_recomputed(reentrant):
    model = Net(lambda m, x: checkpoint(m.rest, m.first(x), use_reentrant=reentrant), first=nn.Linear(6, 6), rest=mlp())
    seen = []
    model.rest[0].register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    trainer_for(model, PrecisionPolicy("bf16-pure", layers={"rest.0": "fp32"})).fit(classes([8]))
    assert len(seen) >= 2 and set(seen) == {torch.float32}


def test_nothing_stays_on_the_model_or_the_process_after_ctrl_c():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = mlp()
    attributes = [set(vars(module)) for module in model.modules()]
    with model[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trainer_for(model, PrecisionPolicy("bf16-amp", layers={"0": "fp16-amp"})).fit(classes())
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.overrides._get_current_function_mode_stack()
    assert pickle.loads(pickle.dumps(copy.deepcopy(model)))(torch.ones(1, 6)).dtype == torch.float32


def test_the_table_of_a_deep_model_is_short_and_shows_the_exception():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)) for _ in range(150)))
    table = str(trainer_for(model, PrecisionPolicy("bf16-pure", layers={"77.0": "fp32"})).plan)
    assert len(table.splitlines()) < 10
    assert any(line.startswith("77.0") and "fp32" in line for line in table.splitlines())
    assert "149 layers" in table and "kahan" in table
