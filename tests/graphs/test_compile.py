import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from toys import COMPUTE, POLICIES, Net, classes, trainer_for

from prectrain import PrecisionPolicy, Trainer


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
        return F.cross_entropy(logits[1:], batch[1][1:])


@pytest.mark.parametrize("kind", [Trainer, Shifted])
def test_the_loss_is_in_the_models_graph(kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append({node.target for node in graph.graph.nodes})
        return graph

    options = {"precision": "bf16-amp", "kind": kind, "metrics": {"top": lambda out, y: out.amax()}}
    model = nn.Linear(6, 3)
    expected = trainer_for(copy.deepcopy(model), **options).fit(classes(), classes(), epochs=2)
    history = trainer_for(model, compile={"backend": backend}, **options).fit(classes(), classes(), epochs=2)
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
