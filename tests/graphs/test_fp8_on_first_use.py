import pytest
import torch
from torch import nn
from toys import assert_same, classes, precise_state, trainer_for

from prectrain import PrecisionPolicy, PrectrainError
from prectrain.precision import fp8


def fit(layers, audit):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 3))
    trainer = trainer_for(model, PrecisionPolicy("bf16-pure", layers=layers, audit=audit))
    trainer.fit(classes())
    return trainer


def too_large(output):
    return output * 1.5


def fails_on_this_batch(output):
    if len(output) == 16:
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
    return output


@pytest.mark.parametrize(("fault", "words"), [(too_large, "% off"), (fails_on_this_batch, "NOT_SUPPORTED")])
def test_fp8_that_is_wrong_here_never_touches_the_run(fault, words, monkeypatch, caplog):
    stock = fp8.linear_forward(emulated=True)
    monkeypatch.setattr(fp8, "linear_forward", lambda _: lambda layer, x: fault(stock(layer, x)))
    trainer = fit({"1": "fp8-pure"}, "widen")
    assert not trainer.plan.fp8_layers and caplog.text.count("fp8 does not work") == 1 and words in caplog.text
    assert_same(precise_state(trainer), precise_state(fit({}, "widen")))
    with pytest.raises(PrectrainError, match=words):
        fit({"1": "fp8-pure"}, "off")


def test_fp8_that_works_is_kept(caplog):
    assert fit({"1": "fp8-pure"}, "off").plan.fp8_layers and "does not work" not in caplog.text
