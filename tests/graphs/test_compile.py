import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from toys import COMPUTE, POLICIES, Net, assert_same, classes, mlp, precise_state, trainer_for

from prectrain import PrecisionPolicy, PrectrainError, Trainer
from prectrain.passes import compiler, verification


class Awkward(nn.Module):
    """Needs a repair of each kind."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3)
        self.weight = nn.Parameter(torch.eye(8))
        self.mask = torch.tensor([1, 0, 0, 0, 0, 0, 0, 0], dtype=torch.uint8)

    def forward(self, x):
        h = self.first(x)
        h = h + h.masked_fill(self.mask, -1e9).softmax(1)
        out = torch.zeros(len(x), 8)
        out[torch.arange(len(x))] = F.linear(h, self.weight)
        return self.head(self.norm(out))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", POLICIES)
def test_one_graph_with_repairs_and_layers_trains_as_eager_does(name):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    layers = {"head": "fp32", "weight": "bf16-amp"} if name == "bf16-pure" else {}
    policy, model = PrecisionPolicy(name, layers=layers, emulate="always"), Awkward()
    batches, keys = [(x.double(), y.float()) for x, y in classes()], list(model.state_dict())
    eager = trainer_for(copy.deepcopy(model), policy)
    compiled = trainer_for(model, policy, compile={"backend": backend, "fullgraph": True})
    rows = [trainer.fit(batches, epochs=3)[-1] for trainer in (eager, compiled)]
    assert len(graphs) == 1 and list(model.state_dict()) == keys
    products = [node.meta["example_value"].dtype for node in graphs[0].graph.nodes if node.target is F.linear]
    assert products == [COMPUTE[name], COMPUTE[name], torch.float32 if layers else COMPUTE[name]]
    assert rows[1] == pytest.approx(rows[0], rel=1e-3)
    assert [repair.what for repair in compiled.repairs] == [repair.what for repair in eager.repairs]


def test_graph_breaks_change_nothing():
    def forward(m, x):
        h = m.rnn(x[:, None])[0][:, 0]  # the compiler leaves RNNs out
        return m.head(h * (1 if h.sum() > 0 else 2) + torch.zeros(h.ndim, dtype=h.dtype).sum())

    model = Net(forward, rnn=nn.LSTM(6, 8), head=nn.Linear(8, 3))
    expected = trainer_for(copy.deepcopy(model), "bf16-pure").fit(classes(), epochs=2)[-1]
    row = trainer_for(model, "bf16-pure", compile={"backend": "eager"}).fit(classes(), epochs=2)[-1]
    assert row == pytest.approx(expected, rel=1e-3)


def test_the_default_compiler_with_emulation():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))
    policy = PrecisionPolicy("bf16-pure", emulate="always")
    expected = trainer_for(copy.deepcopy(model), policy).fit(classes(), epochs=2)[-1]
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    assert trainer_for(model, policy, compile=True).fit(classes(), epochs=2)[-1] == pytest.approx(expected, rel=0.01)
    assert counts["unique_graphs"] == before + 1


class Shifted(Trainer):
    def compute_loss(self, batch):
        logits = self.model(batch[0])
        self.log("top", logits.amax())
        return F.cross_entropy(logits.roll(1, 0), batch[1].roll(1))


@pytest.mark.parametrize("kind", [Trainer, Shifted])
def test_the_loss_is_in_the_models_graph(kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append({node.target for node in graph.graph.nodes})
        return graph

    options = {"precision": "bf16-amp", "kind": kind, "metrics": {"top": lambda out, y: out.amax()}}
    model = nn.Linear(6, 3)
    expected = trainer_for(copy.deepcopy(model), **options).fit(classes(), classes() * 3, epochs=2)
    history = trainer_for(model, compile={"backend": backend}, **options).fit(classes(), classes() * 3, epochs=2)
    assert history == [pytest.approx(row, rel=1e-5) for row in expected]
    with_loss = [{F.linear, F.cross_entropy} <= targets for targets in graphs]
    assert with_loss.count(True) == 2  # for training, and for evaluation


def test_the_default_compiler_makes_no_fp32_copy_of_the_logits():
    from torch._inductor.utils import run_and_get_code

    trainer = trainer_for(nn.Linear(6, 1000), PrecisionPolicy("bf16-amp", audit="off"), compile=True)
    code = "".join(run_and_get_code(trainer.fit, classes((16, 16)))[1])
    assert "(16, 1000), (1000, 1), torch.bfloat16" in code
    assert "(16, 1000), (1000, 1), torch.float32" not in code


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_loss_that_cannot_be_traced_still_trains(fullgraph, caplog):
    def loss(out, y):
        return F.cross_entropy(out, y) * (2 if out.sum() > 0 else 1)

    model, options = nn.Linear(6, 3), {"backend": "eager", "fullgraph": fullgraph}
    expected = trainer_for(copy.deepcopy(model), loss=loss).fit(classes(), epochs=2)[-1]
    assert trainer_for(model, loss=loss, compile=options).fit(classes(), epochs=2)[-1] == pytest.approx(expected)
    assert ("only the model is compiled" in caplog.text) == fullgraph


def test_a_gradient_penalty_is_explained():
    """This provokes the error of torch's whose text the runner looks for."""

    class Penalised(Trainer):
        def train_step(self, batch):
            x = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
            self.backward(slope.square().mean())
            self.step()

    with pytest.raises(PrectrainError, match="differentiates through a gradient"):
        trainer_for(mlp(), kind=Penalised, compile={"backend": "aot_eager"}).fit(classes())


def broken(graph, inputs):
    raise OSError("no C++ compiler")


def with_other_activations(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
        node.target = torch.sigmoid
    graph.recompile()
    return graph


class Halving(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def with_wrong_gradients(graph, inputs):
    return lambda *args: [Halving.apply(each) if each.requires_grad else each for each in graph(*args)]


@pytest.mark.parametrize(
    ("backend", "policy", "words"),
    [
        (broken, "fp32", "no C.. compiler"),
        (with_other_activations, "fp16-amp", "differs from the eager one in the"),
        (with_wrong_gradients, "bf16-pure", "differs from the eager one in the .*gradient"),
    ],
)
def test_compiled_code_that_is_wrong_here_never_touches_the_run(backend, policy, words, monkeypatch, caplog):
    def fit(**options):
        torch.manual_seed(0)
        trainer = trainer_for(mlp(3, nn.BatchNorm1d(16), nn.Dropout(0.1)), policy, accumulate=2, **options)
        trainer.fit(classes(), epochs=2)
        return precise_state(trainer)

    with pytest.raises(PrectrainError, match=f"(?s){words}.*compile=auto"):
        fit(compile={"backend": backend})
    compiled = compiler.compiled
    monkeypatch.setattr(compiler, "compiled", lambda call, _, assigns: compiled(call, {"backend": backend}, assigns))
    assert_same(fit(compile="auto"), fit())
    assert caplog.text.count("goes on without torch.compile") == 1


def test_auto_never_runs_compiled_code_that_it_could_not_compare(monkeypatch, caplog):
    def no_room(*_):
        raise verification.Undecided("there is too little memory for that")

    monkeypatch.setattr(verification, "disagreement", no_room)
    monkeypatch.setattr(compiler, "compiled", lambda *_: lambda *_: pytest.fail("it ran"))
    trainer_for(mlp(), compile="auto").fit(classes((2,) * 12))
    assert "goes on without torch.compile, since the compiled step could not be compared" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_other_random_numbers_are_no_fault(seed):
    def drawing_others(graph, inputs):
        return lambda *args: (torch.rand(99), graph(*args))[1]

    torch.manual_seed(seed)
    model = Net(lambda m, x: m.body(x) * torch.randn(()).exp(), body=mlp(3, nn.Dropout(0.5)))
    trainer = trainer_for(model, compile={"backend": drawing_others})
    trainer.fit(classes((2, 2, 2)))
    assert trainer.global_step == 3
