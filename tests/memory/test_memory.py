import pytest
import torch
from torch import nn
from toys import Net, classes, trainer_for

from prectrain import PrectrainError


def failing_at(call, error):
    def forward(m, x):
        m.calls += 1
        if m.calls == call:
            raise error
        return m.body(x)

    return Net(forward, body=nn.Linear(6, 1000, bias=False), calls=0)


def test_running_out_says_what_is_held_and_what_would_help():
    trainer = trainer_for(failing_at(3, torch.OutOfMemoryError("CUDA out of memory.")), "bf16-amp", accumulate=2)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory") as caught:
        trainer.fit(classes())
    assert isinstance(caught.value, PrectrainError)
    for words in ("24 kB of weights, 24 kB of gradients, 48 kB of optimizer", "accumulate=4", "precision=bf16-pure"):
        assert words in str(caught.value)
    trainer.fit(classes((8, 8)))


def test_advice_fits_the_policy_and_the_task():
    trainer = trainer_for(failing_at(2, RuntimeError("MPS backend out of memory")), "bf16-pure")
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)12 kB of compensation.*update=stochastic"):
        trainer.fit(classes())
    trainer.model.calls = 0
    with pytest.raises(torch.OutOfMemoryError, match="smaller batches") as caught:
        trainer.predict(classes())
    assert "accumulate" not in str(caught.value) and "gradients" not in str(caught.value)


def test_an_allocation_that_the_cpu_refuses_is_explained_and_other_errors_are_not():
    with pytest.raises(PrectrainError, match="cpu ran out of memory"):
        trainer_for(Net(lambda m, x: torch.empty(2**60), body=nn.Linear(1, 1))).fit(classes())
    with pytest.raises(RuntimeError, match=r"^something else$"):
        trainer_for(failing_at(1, RuntimeError("something else"))).fit(classes())
