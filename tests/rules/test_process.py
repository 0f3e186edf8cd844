"""A run leaves the process, and the model's classes, as it found them."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.variables.torch import get_overridable_functions
from toys import Net, classes, mlp, trainer_for

from prectrain import Callback, PrecisionPolicy

OPERATORS = ("mm", "addmm.out", "convolution", "index_add", "lerp_.Scalar", "lerp.Tensor")


def process_state():
    return {
        "kernels": [torch._C._dispatch_dump(f"aten::{name}") for name in OPERATORS],
        "dynamo": (set(get_overridable_functions()), list(torch._dynamo.callback_handler.start_callbacks)),
        "modes": torch.overrides._get_current_function_mode_stack(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        "profiler": sys.getprofile(),
    }


def with_teacher(**options):
    model = Net(lambda m, x: m.student(x) + 0.1 * m.teacher(x), student=mlp())
    model.teacher = copy.deepcopy(model.student).requires_grad_(False)
    callback = Callback()
    callback.on_step_end = lambda *_: model.teacher[0].weight.lerp_(model.student[0].weight.detach(), 0.01)
    return trainer_for(model, PrecisionPolicy("bf16-pure", emulate="always"), callbacks=[callback], **options)


@pytest.mark.parametrize("compile", [False, {"backend": "eager"}])
def test_after_fit(compile):
    before, trainer = process_state(), with_teacher(compile=compile)
    trainer.fit(classes(), classes(), epochs=2)
    assert trainer.model.teacher[0].weight.dtype == torch.float32
    assert process_state() == before and {type(param) for param in trainer.model.parameters()} == {nn.Parameter}


def test_after_a_change_of_policy_and_an_error_in_mid_run():
    def on_step_end(trainer, logs):
        if trainer.global_step == 4:
            trainer.policy = PrecisionPolicy("bf16-pure", layers={"student.2": "fp16-amp"}, emulate="always")
        if trainer.global_step == 8:
            raise ValueError("from a callback")

    before, trainer = process_state(), with_teacher()
    trainer.callbacks.append(Callback())
    trainer.callbacks[-1].on_step_end = on_step_end
    with pytest.raises(ValueError, match="from a callback"):
        trainer.fit(classes(), epochs=3)
    assert process_state() == before and {type(param) for param in trainer.model.parameters()} == {nn.Parameter}


def test_between_the_blocks_of_an_own_loop():
    before, trainer = process_state(), with_teacher()
    for x, y in classes() * 3:
        with trainer.autocast():
            loss = F.cross_entropy(trainer.model(x), y)
        assert process_state() == before
        trainer.backward(loss)
        trainer.step()
        trainer.callbacks[0].on_step_end()
        assert process_state() == before
    assert trainer.model.teacher[0].weight.dtype == torch.float32
