"""Each bundled recipe learns. Only the first runs at full length."""

import pytest
import torch


def test_lenet5_bf16_reaches_95_percent_in_real_bf16(cli):
    result = cli("recipe=lenet5_bf16 device=cpu")
    summary = result.summary
    assert summary["metrics"]["val/accuracy"] >= 0.95
    assert (summary["precision"], summary["loss_scaling"], summary["repairs"]) == ("bf16-pure", False, [])
    assert summary["data"] == "mnist_sample" and "data=mnist" in result.output


@pytest.mark.parametrize(
    ("command", "least", "dtypes"),
    [
        ("lenet5_bf16_amp epochs=1 optimizer=sgd", 0.8, {"features.3.weight": torch.float32}),
        (
            "cnn_bce epochs=1",
            0.9,
            {"features.0.0.weight": torch.bfloat16, "features.0.1.weight": torch.float32},
        ),
        ("mlp_fp16_layer epochs=1", 0.85, {"bias": torch.float16, "hidden.bias": torch.float32}),
        (
            "resnet18_multitask max_steps=40 data.batch_size=32 data.size=16",
            0.6,
            {"fc.weight": torch.bfloat16},
        ),
        ("gpt_tiny max_steps=80 model.width=64 model.context=16", 0.25, {"head.weight": torch.bfloat16}),
    ],
)
def test_a_recipe_learns(cli, weights, command, least, dtypes):
    result = cli(f"recipe={command} device=cpu")
    assert result.summary["metrics"]["val/accuracy"] >= least
    assert result.summary["loss_scaling"] == (torch.float16 in dtypes.values())
    stored = weights(result.folder)
    assert {name: stored[name].dtype for name in dtypes} == dtypes
