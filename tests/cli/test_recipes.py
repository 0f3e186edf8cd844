"""Each bundled recipe learns. Only the first runs at full length."""

import pytest


def test_lenet5_bf16_reaches_95_percent_in_real_bf16(cli):
    result = cli("recipe=lenet5_bf16 device=cpu")
    summary = result.summary
    assert summary["metrics"]["val/accuracy"] >= 0.95
    assert (summary["precision"], summary["loss_scaling"], summary["repairs"]) == ("bf16-pure", False, [])
    assert summary["data"] == "mnist_sample" and "data=mnist" in result.output


@pytest.mark.parametrize(
    ("command", "least", "precision"),
    [
        ("lenet5_bf16_amp epochs=1 optimizer=sgd", 0.8, "bf16-amp"),
        ("cnn_bce epochs=1", 0.9, "bf16-pure"),
        ("mlp_fp16_layer epochs=1", 0.85, "fp32"),
        ("resnet18_multitask max_steps=30 data.batch_size=32 data.size=16", 0.5, "bf16-pure"),
        ("gpt_tiny max_steps=80 model.width=64 model.context=16", 0.25, "bf16-pure"),
    ],
)
def test_a_recipe_learns(cli, command, least, precision):
    summary = cli(f"recipe={command} device=cpu").summary
    assert summary["metrics"]["val/accuracy"] >= least
    assert (summary["precision"], summary["loss_scaling"]) == (precision, command.startswith("mlp_fp16"))
    if command.startswith("cnn_bce"):
        assert any("binary_cross_entropy" in repair["op"] for repair in summary["repairs"])
