"""Three tasks read off one output of 13 numbers: the digit's value, its class, and its parity."""

import torch
import torch.nn.functional as F
from torch import nn

from prectrain.models.metrics import accuracy

VALUE, DIGIT, PARITY = 0, slice(1, 11), slice(11, 13)


class MultitaskLoss(nn.Module):
    """One integer target feeds a regression term and two cross entropies, with no cast."""

    def forward(self, output: torch.Tensor, digit: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            "value": F.smooth_l1_loss(output[:, VALUE], digit),
            "digit": F.cross_entropy(output[:, DIGIT], digit),
            "parity": F.cross_entropy(output[:, PARITY], digit % 2),
        }


def digit_accuracy(output: torch.Tensor, digit: torch.Tensor) -> torch.Tensor:
    return accuracy(output[:, DIGIT], digit)
