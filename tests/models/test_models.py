import pytest
import torch
from torch import nn

from prectrain.base.errors import PrectrainError
from prectrain.models import GPT, LeNet5, accuracy, next_token_loss
from prectrain.models.gpt import Block
from prectrain.models.metrics import for_problem


def test_lenet5_has_the_usual_size_and_says_what_it_takes():
    assert sum(param.numel() for param in LeNet5().parameters()) == 61_706
    with pytest.raises(PrectrainError, match=r"data\.size=32"):
        LeNet5()(torch.zeros(2, 1, 28, 28))


def test_a_gpt_block_equals_torchs_causal_encoder_layer():
    block = Block(16, 4)
    layer = nn.TransformerEncoderLayer(16, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True)
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.qkv.weight, block.qkv.bias
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.projection, block.mlp[1], block.mlp[3]
    stream = torch.randn(3, 5, 16)
    torch.testing.assert_close(block(stream), layer(stream, nn.Transformer.generate_square_subsequent_mask(5)))


def test_gpt_refuses_impossible_shapes():
    with pytest.raises(PrectrainError, match="multiple"):
        GPT(width=30, heads=4)
    with pytest.raises(PrectrainError, match="context is 4"):
        GPT(context=4)(torch.zeros(1, 5, dtype=torch.long))


def test_the_token_loss_is_the_mean_surprise():
    logits, targets = torch.randn(2, 3, 7), torch.randint(7, (2, 3))
    expected = -logits.softmax(-1).gather(-1, targets[..., None]).log().mean()
    torch.testing.assert_close(next_token_loss(logits, targets), expected)


@pytest.mark.parametrize(
    ("logits", "target"),
    [
        ([[2.0, 1.0], [0.0, 1.0]], [0, 0]),
        ([[2.0, 1.0], [0.0, 1.0]], [[0.9, 0.1], [1.0, 0.0]]),
        ([[2.0], [-1.0]], [1, 1]),
        ([2.0, -1.0], [[1], [1]]),
        ([[[2.0, 1.0, 0.0], [0.0, 1.0, 0.0]]], [[0, 2]]),
        ([[[2.0, 0.0], [1.0, 1.0], [0.0, 0.0]]], [[0, 2]]),
        ([[2.0, 1.0], [0.0, 1.0], [0.0, 1.0]], [0, -100, 0]),
    ],
)
def test_accuracy_reads_each_layout(logits, target):
    assert accuracy(torch.tensor(logits), torch.tensor(target)) == 0.5


def test_multi_label_and_regression_metrics_equal_scikit_learns():
    from sklearn import metrics

    generator = torch.Generator().manual_seed(0)
    logits, other = torch.randn(2, 50, 3, generator=generator)
    target = (logits + other > 0.5).float()
    scores = {name: metric(logits, target) for name, metric in for_problem({"a": accuracy}, "multi_label").items()}
    f1 = metrics.f1_score(target, logits > 0, average="samples", zero_division=1)
    assert scores == pytest.approx({"accuracy": metrics.accuracy_score(target, logits > 0), "f1": f1})
    mae = for_problem({"a": accuracy}, "regression")["mae"](logits, other)
    assert mae == pytest.approx(metrics.mean_absolute_error(other, logits))
