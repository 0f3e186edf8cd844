import json
import time
from dataclasses import asdict

import pytest
import torch
from torch import nn
from toys import Net, assert_same, classes, mlp, precise_state, trainer_for

from prectrain import PrectrainError
from prectrain.analysis.profiling import profile


class SlowLoader(list):
    num_workers = 0

    def __iter__(self):
        for batch in super().__iter__():
            time.sleep(0.05)
            yield batch


def test_waiting_for_data_shows_and_more_workers_are_advised(tmp_path):
    trainer = trainer_for(mlp())
    before = precise_state(trainer)
    found = profile(trainer, SlowLoader(classes()), tmp_path, steps=3)
    assert found.seconds["data"] >= 0.05 and all(seconds > 0 for seconds in found.seconds.values())
    assert found.override.startswith("data.workers=") and found.override in str(found)
    assert not found.fp32_operators and json.dumps(asdict(found))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"data", "forward", "backward", "update", "aten::addmm"} <= {event["name"] for event in events}
    assert trainer.global_step == 0 and not trainer.optimizers["model"].state
    assert_same(precise_state(trainer), before)


def test_memory_and_fp32_operators_are_counted(tmp_path):
    model = Net(lambda m, x: m.head(m.body(x).float().sin()), body=nn.Linear(6, 1000), head=nn.Linear(1000, 3))
    found = profile(trainer_for(model, "bf16-amp"), classes((100,)), tmp_path, steps=1)
    weights = sum(param.nbytes for param in model.parameters())
    assert (found.held["weights"], found.held["optimizer state"]) == pytest.approx((weights, 2 * weights), rel=0.01)
    assert found.peaks["forward"] == pytest.approx(100 * 1000 * (4 + 4 + 2), rel=0.05)
    assert found.peaks["update"] < found.peaks["forward"] / 5
    assert found.fp32_operators["sin"] == {"calls": 1, "elements": 100_000} and "addmm" not in found.fp32_operators


def test_what_cannot_be_profiled_is_refused(tmp_path):
    with pytest.raises(PrectrainError, match="needs an optimizer"):
        profile(trainer_for(mlp(), optimizer=None), classes(), tmp_path)
    with pytest.raises(PrectrainError, match="data ended"):
        profile(trainer_for(mlp()), iter(classes()), tmp_path)
    with pytest.raises(PrectrainError, match="single batch"):
        profile(trainer_for(mlp()), torch.zeros(4, 6), tmp_path)
