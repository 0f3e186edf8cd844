"""The rules off the CPU, on the simulated device: bad ids, host syncs, and calls that MPS cannot take."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import ADAM, Net, assert_same, classes, mlp, precise_state

from prectrain import Callback, PrecisionPolicy, PrectrainError, Trainer

pytestmark = pytest.mark.apart("simulated_device")
each_policy = pytest.mark.parametrize("policy", ["fp32", "bf16-pure", "fp16-amp"])


@pytest.fixture(autouse=True)
def sim(monkeypatch):
    """The simulated device, which here aborts on an error as a real accelerator does."""
    import simulated_device

    def unforgiving(func, args, kwargs, run=simulated_device.run):
        try:
            return run(func, args, kwargs)
        except (IndexError, RuntimeError) as error:
            pytest.fail(f"aborted in {func}: {error}")

    monkeypatch.setattr(simulated_device, "run", unforgiving)
    return simulated_device


def tokens(count, bad=None, id=0, label=0):
    batches = [(x.abs().long()[:, :2], y) for x, y in classes([16] * count)]
    if bad is not None:
        batches[bad][0][3, 1], batches[bad][1][3] = id, label
    return batches


def by_hand(scores, labels):
    return -scores.log_softmax(1).gather(1, labels[:, None]).mean()


def trainer(policy, loss=F.cross_entropy, callbacks=(), **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 3), nn.Flatten(), mlp())
    policy = PrecisionPolicy(policy, audit="off") if isinstance(policy, str) else policy
    return Trainer(model, loss, ADAM, policy, "sim", callbacks, **options)


@each_policy
def test_a_later_bad_batch_is_explained_with_the_weights_intact(policy):
    before = trainer(policy)
    before.fit(tokens(20)[:10])
    for loss, bad, message in [
        (F.cross_entropy, {"label": 7}, r"cross_entropy at .*labels out of the range 0 to 2 \(7"),
        (F.cross_entropy, {"id": 12}, r"(?s)Embedding\) got ids out of the range 0 to 9 \(12.*num_embeddings"),
        (F.cross_entropy, {"id": -32000}, r"(?s)\(-32000(?!.*num_embeddings).*integer overflow"),
        (by_hand, {"label": -100}, r"gather at .*test_off_the_cpu.py.*\(-100"),
    ]:
        stopped = trainer(policy, loss)
        with pytest.raises(PrectrainError, match=message):
            stopped.fit(tokens(20, 10, **bad))
        if loss is F.cross_entropy:
            assert_same(precise_state(stopped), precise_state(before))


@each_policy
def test_evaluation_and_own_loops_raise_too(policy):
    for call in (Trainer.evaluate, Trainer.predict, lambda t, data: t.fit(tokens(2), data)):
        with pytest.raises(PrectrainError, match="ids out of the range"):
            call(trainer(policy), tokens(4, 2, id=10))
    for grad in (True, False):
        own = trainer(policy)
        with pytest.raises(PrectrainError, match="labels out of the range"), torch.set_grad_enabled(grad):
            for batch in tokens(70, 3, label=3):
                with own.autocast():
                    loss = own.compute_loss(own.to_device(batch))
                if grad:
                    own.backward(loss)
                    own.step()
        assert own.evaluate(tokens(2))["loss"] > 0  # the fault is forgotten once it has been raised


def test_healthy_steps_wait_for_nothing_and_ignored_labels_stay_ignored(sim):
    counts, counter = [], Callback()
    counter.on_step_end = lambda trainer, logs: counts.append(len(sim.reads))
    guarded, stock = trainer("fp32", callbacks=[counter]), trainer(PrecisionPolicy(repair="none"))
    for each in (guarded, stock):
        each.fit(tokens(12, 5, label=-100))
    assert counts[-1] == counts[1]
    assert_same(precise_state(guarded), precise_state(stock))


@each_policy
def test_mixed_dtypes_and_doubles_are_repaired_before_they_abort(policy, sim):
    def without_doubles(func, args, kwargs, run=sim.run):
        if kwargs.get("dtype") == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 as the MPS framework doesn't support float64.")
        return run(func, args, kwargs)

    def forward(m, x):
        h = m.body(x.long())
        with torch.autocast("sim", enabled=False):
            h = h + torch.bmm(h[None].half(), torch.ones_like(h)[None, :3].float())[0]
        with mock.patch.object(sim, "run", without_doubles):
            return h.double() + h.sum(dtype=torch.float64) * 0 + h.to(torch.float64)

    there = Trainer(Net(forward, body=mlp()), F.cross_entropy, ADAM, policy, "sim")
    history = there.fit([(x * 5, y) for x, y in classes()], epochs=6)
    assert history[-1]["train/loss"] < history[0]["train/loss"]
    assert [repair.op for repair in there.repairs] == ["linear", "bmm", "double", "sum", "to"]


def test_an_overflow_is_cured_as_on_the_cpu():
    def forward(m, x):
        h = m.first(x)
        return m.head(h * (h * h).mean(1, keepdim=True).rsqrt())

    model, batches = Net(forward, first=nn.Linear(6, 8), head=nn.Linear(8, 3)), classes()
    batches = [(x * 1000, y) for x, y in batches]
    here, there = (Trainer(copy.deepcopy(model), F.cross_entropy, ADAM, "fp16-amp", d) for d in ("cpu", "sim"))
    rows = [each.fit(batches, epochs=5)[-1] for each in (here, there)]
    assert rows[1]["train/loss"] == pytest.approx(rows[0]["train/loss"], rel=0.01)
    assert there.findings


def test_a_teacher_is_stored_in_fp32_and_stays_so_under_another_policy():
    def forward(m, x):
        m.teacher.weight.data.mul_(0.999)
        return m.student(x) + m.teacher(x)

    model = Net(forward, student=nn.Linear(6, 3), teacher=nn.Linear(6, 3).requires_grad_(False))
    nn.init.ones_(model.teacher.weight), nn.init.ones_(model.teacher.bias)
    callback = Callback()
    callback.on_step_end = lambda *_: model.teacher.bias.data.lerp_(model.student.bias.data * 0, 0.001)
    change = Callback()
    policy = PrecisionPolicy("bf16-pure", layers={"student": "fp16-pure"})
    change.on_step_end = lambda trainer, _: trainer.global_step == 20 and setattr(trainer, "policy", policy)
    Trainer(model, F.cross_entropy, ADAM, "bf16-pure", "sim", [callback, change]).fit(classes() * 10)
    for param in model.teacher.parameters():
        assert float(param.cpu().mean()) == pytest.approx(0.999**40, abs=3e-3)
