"""Small image classifiers."""

import torch
import torch.nn.functional as F
from torch import nn

from prectrain.base.errors import PrectrainError, whole_number


def _channels_last(images: torch.Tensor) -> torch.Tensor:
    """Convolution and pooling are faster in this layout, and keep it. The weights stay contiguous, as FSDP needs."""
    return images.to(memory_format=torch.channels_last)


class LeNet5(nn.Module):
    """LeCun, Bottou, Bengio and Haffner's network of 1998, for 32x32 images: tanh and average pooling."""

    def __init__(self, num_classes: int = 10, channels: int = 1) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(whole_number("model.channels", channels), 6, 5),
            nn.Tanh(),
            nn.AvgPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.Tanh(),
            nn.AvgPool2d(2),
            nn.Conv2d(16, 120, 5),
            nn.Tanh(),
        )
        self.classifier = nn.Sequential(
            nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, whole_number("model.num_classes", num_classes))
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):  # torch's default is too small to bend a tanh
                nn.init.xavier_uniform_(layer.weight, nn.init.calculate_gain("tanh"))
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.shape[-3:] != (self.features[0].in_channels, 32, 32):
            raise PrectrainError(
                f"LeNet5 takes images of shape ({self.features[0].in_channels}, 32, 32), but got a batch of "
                f"shape {tuple(images.shape)}. Set data.size=32, and model.channels to match the data."
            )
        return self.classifier(self.features(_channels_last(images)).flatten(1))


class CNN(nn.Module):
    """Five blocks of convolution, BatchNorm, ReLU and pooling, then a linear layer."""

    def __init__(self, num_classes: int = 10, channels: int = 1) -> None:
        super().__init__()
        widths = [whole_number("model.channels", channels), 8, 16, 32, 64, 64]
        self.features = nn.Sequential(*map(self._block, widths, widths[1:]))
        self.classifier = nn.Linear(widths[-1], whole_number("model.num_classes", num_classes))

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(_channels_last(images)).mean((2, 3)))


class MLP(nn.Module):
    """Three linear layers. The first is no module: just the parameters `weight` and `bias`."""

    def __init__(self, num_classes: int = 10, inputs: int = 32 * 32, width: int = 256) -> None:
        super().__init__()
        inputs, width = whole_number("model.inputs", inputs), whole_number("model.width", width)
        self.weight = nn.Parameter(torch.randn(width, inputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(width))
        self.hidden = nn.Linear(width, width)
        self.classifier = nn.Linear(width, whole_number("model.num_classes", num_classes))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        first = F.linear(images.flatten(1), self.weight, self.bias).relu()
        return self.classifier(self.hidden(first).relu())
