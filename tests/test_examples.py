import re
import runpy

import pytest
from toys import POLICIES, ROOT


def main(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.parametrize("policy", POLICIES)
def test_gan(policy):
    history = main("gan")(policy)
    assert history[-1]["train/offset"] < 0.25 * history[0]["train/offset"]


@pytest.mark.parametrize("policy", POLICIES)
def test_distillation(policy):
    assert main("distillation")(policy)[-1]["val/accuracy"] > 0.85


@pytest.mark.parametrize("policy", POLICIES)
def test_finetune(policy):
    history = main("finetune")(policy, steps=6 if "fp16" in policy else 3)  # the scale comes down first
    assert history[-1]["train/loss"] < 0.8 * history[0]["train/loss"]


@pytest.mark.parametrize("policy", POLICIES)
def test_own_loop(policy):
    losses = main("own_loop")(policy)
    assert losses[-1] < 0.25 * losses[0]


def test_no_example_handles_a_dtype_or_a_scaler():
    for path in (ROOT / "examples").glob("*.py"):
        assert not re.search(r"dtype|[sS]caler|\.(float|half|bfloat16)\(|torch\.b?float", path.read_text()), path
