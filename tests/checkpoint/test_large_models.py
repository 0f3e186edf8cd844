"""Leaving out frozen weights, loading part of a file, and saving in little memory."""

import copy
import sys

import pytest
import torch
from torch import nn
from toys import assert_same, classes, mlp, precise_state, run_python, trainer_for

from prectrain import Callback, PrectrainError
from prectrain.callbacks import EMA, BestWeights, Checkpoint


def adapted(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(6, 500), nn.Linear(500, 500)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(500, 3))


@pytest.mark.parametrize("policy", ["fp32", "bf16-pure"])
def test_a_checkpoint_without_frozen_weights_is_small_and_resumes_exactly(policy, tmp_path, caplog):
    def make(*more):
        return trainer_for(adapted(), policy, callbacks=[EMA(0.9), BestWeights(), *more])

    whole, resumed = make(Checkpoint(tmp_path, every=3, trainable_only=True)), make()
    whole.fit(classes(), classes(), epochs=2)
    resumed.fit(classes(), classes(), epochs=2, resume=tmp_path / "step-6.pt")
    assert_same(precise_state(resumed), precise_state(whole))
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 100_000 and not caplog.text
    best = resumed.callbacks[1].weights
    assert best["0.1.weight"].data_ptr() == resumed.model[0][1].weight.data_ptr()
    adapted().load_state_dict(best)


@pytest.mark.parametrize("saved_under", ["fp32", "bf16-pure", "fp16-pure"])
@pytest.mark.parametrize("loaded_under", ["fp32", "bf16-pure", "fp16-pure"])
def test_an_adapter_loads_only_onto_its_base(saved_under, loaded_under, tmp_path):
    trainer_for(adapted(), saved_under).save(tmp_path / "a.pt", trainable_only=True)
    trainer_for(adapted(), loaded_under).load(tmp_path / "a.pt")
    other = adapted(1)
    if {saved_under, loaded_under} != {"bf16-pure", "fp16-pure"}:
        other[0] = adapted()[0]
        other[0][1].weight[-1] *= 1.1  # as after a little more training
    trainer = trainer_for(other, loaded_under)
    head = other[1].weight.clone()
    with pytest.raises(PrectrainError, match="same base model"):
        trainer.load(tmp_path / "a.pt")
    assert other[1].weight.equal(head)
    trainer.load(tmp_path / "a.pt", strict=False)
    assert not other[1].weight.equal(head)


@pytest.mark.parametrize("lacking", ["0.0.weight", "running_", "0.", "2.running_"])
def test_strict_refuses_a_file_that_lacks_anything_but_a_whole_base(lacking, tmp_path):
    base = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).requires_grad_(False)  # whose statistics still move
    model = nn.Sequential(base, nn.Linear(6, 3), nn.BatchNorm1d(3))
    torch.save({key: value for key, value in model.state_dict().items() if lacking not in key}, tmp_path / "a.pt")
    with pytest.raises(PrectrainError, match="it lacks"):
        trainer_for(model).load(tmp_path / "a.pt")
    if lacking == "0.":
        base.eval()
        trainer_for(model).load(tmp_path / "a.pt")


def test_frozen_weights_that_have_changed_are_kept(tmp_path):
    class Teacher(Callback):
        def on_step_end(self, trainer, logs):
            trainer.model[0][0].bias.data += 1
            trainer.model[0][0].weight.requires_grad_(trainer.global_step == 1)

    first, second = trainer_for(adapted(), callbacks=[Teacher()]), trainer_for(adapted())
    first.fit(classes())
    first.save(tmp_path / "a.pt", trainable_only=True)
    second.load(tmp_path / "a.pt")
    assert_same(second.model, first.model)
    assert "0.1.weight" not in torch.load(tmp_path / "a.pt")["model"]


def test_the_best_weights_survive_unfreezing():
    class Thaw(Callback):
        def on_epoch_end(self, trainer, logs):
            self.first = getattr(self, "first", None) or copy.deepcopy(trainer.model.state_dict())
            trainer.model.requires_grad_(True)

    model, thaw = mlp(), Thaw()
    model[0].requires_grad_(False)
    trainer_for(model, callbacks=[BestWeights(mode="max"), thaw]).fit(classes(), classes(), epochs=3)
    assert_same(model, thaw.first)


def test_a_file_with_every_trainable_weight_loads(tmp_path):
    source, model = adapted(1), adapted()
    adapter = {key: value for key, value in source.state_dict().items() if key.startswith("1.")}
    torch.save(adapter, tmp_path / "a.pt")
    trainer_for(model).load(tmp_path / "a.pt")
    assert_same(model, adapted().state_dict() | adapter)
    torch.save({"1.bias": adapter["1.bias"]}, tmp_path / "a.pt")
    with pytest.raises(PrectrainError, match=r"lacks.*strict=False"):
        trainer_for(model).load(tmp_path / "a.pt")


def test_without_strict_a_new_head_stays_new(tmp_path, caplog):
    source, trainer = trainer_for(mlp(4)), trainer_for(mlp())
    source.fit(classes())
    source.save(tmp_path / "a.pt")
    head = copy.deepcopy(trainer.model[2])
    trainer.load(tmp_path / "a.pt", strict=False)
    assert_same(trainer.model, nn.Sequential(*source.model[:2], head))
    assert trainer.global_step == 0 and "'2.weight' is (4, 16) there" in caplog.text and "'2.bias'" in caplog.text


MEASURE = """
import sys, torch
from prectrain import Trainer
from prectrain.cli.meter import peak_memory, reset_peak_memory
model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(16)))
trainer = Trainer(model, None, torch.optim.SGD, "bf16-pure", "cpu")
reset_peak_memory(trainer.device)
before = peak_memory(trainer.device)
trainer.save(sys.argv[1])
print(peak_memory(trainer.device) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_saving_holds_about_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "100000")  # so that freed memory leaves the count
    result = run_python("-c", MEASURE, tmp_path / "a.pt")
    assert int(result.stdout) < 20e6 < 64e6 < (tmp_path / "a.pt").stat().st_size, result.stderr
