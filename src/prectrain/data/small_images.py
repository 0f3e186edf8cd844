"""MNIST and Fashion-MNIST, prepared once as tensors and batched by index.

MNIST is by Yann LeCun, Corinna Cortes and Christopher J. C. Burges. Fashion-MNIST is by Han Xiao, Kashif
Rasul and Roland Vollgraf of Zalando Research.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from prectrain.base.errors import PrectrainError, whole_number
from prectrain.data.batches import Batches, Pair
from prectrain.data.files import File, as_path
from prectrain.data.idx import read_split

CACHE = "~/.cache/prectrain"
_MEAN_AND_STD = {"MNIST": (0.1307, 0.3081), "FashionMNIST": (0.2860, 0.3530)}
_FIRST_LABELS = {"MNIST": [5, 0, 4, 1, 9, 2, 1, 3], "FashionMNIST": [9, 0, 0, 3, 0, 2, 7, 2]}

Images = tuple[torch.Tensor, torch.Tensor]  # uint8 pixels (N, H, W) and labels (N,)


def mnist_sample(
    batch_size: int = 64, size: int = 32, channels: int = 1, parity: bool = False, seed: int | None = None
) -> dict[str, Batches[Pair]]:
    """5,000 real MNIST digits that ship with prectrain: of each class, 400 to train on and 100 held out.

    Args:
        size: the side that images are resized to.
        channels: how many copies of the grey channel an image has.
        parity: label odd classes 1 and even ones 0.
        seed: decides the batch order. By default it follows the last `torch.manual_seed`.
    """
    return _splits("MNIST", *bundled_digits(), batch_size, size, channels, parity, seed)


def bundled_digits() -> tuple[Images, Images]:
    """Return the digits to train on and the held-out ones, each sorted by class."""
    with np.load(Path(__file__).with_name("mnist_sample.npz")) as file:
        pixels, labels = torch.from_numpy(file["pixels"]), torch.from_numpy(file["labels"])
    held_out = torch.arange(len(labels)) % 500 >= 400  # the file is sorted by class, 500 of each
    return (pixels[~held_out], labels[~held_out]), (pixels[held_out], labels[held_out])


def mnist(
    root: File = CACHE,
    batch_size: int = 64,
    size: int = 32,
    channels: int = 1,
    parity: bool = False,
    seed: int | None = None,
    url: str | None = None,
) -> dict[str, Batches[Pair]]:
    """All 70,000 MNIST digits, read from `root`, or first downloaded into it from the folder at `url`.

    The other arguments are those of `mnist_sample`.
    """
    return _splits("MNIST", *_read("MNIST", root, url), batch_size, size, channels, parity, seed)


def fashion_mnist(
    root: File = CACHE,
    batch_size: int = 64,
    size: int = 32,
    channels: int = 1,
    parity: bool = False,
    seed: int | None = None,
    url: str | None = None,
) -> dict[str, Batches[Pair]]:
    """All 70,000 Fashion-MNIST images. The arguments are those of `mnist`."""
    train, val = _read("FashionMNIST", root, url)
    return _splits("FashionMNIST", train, val, batch_size, size, channels, parity, seed)


def _read(name: str, root: File, url: str | None) -> tuple[Images, Images]:
    train, val = (read_split(name, as_path(root), split, url) for split in ("train", "t10k"))
    for other, labels in _FIRST_LABELS.items():  # the two sets use the same file names
        if other != name and train[1][: len(labels)].tolist() == labels:
            raise PrectrainError(f"{name} was asked for, but the files in {root} hold {other}. Change data.root.")
    return train, val


def _splits(
    name: str, train: Images, val: Images, batch_size: int, size: int, channels: int, parity: bool, seed: int | None
) -> dict[str, Batches[Pair]]:
    size, channels = whole_number("data.size", size), whole_number("data.channels", channels)
    if not isinstance(parity, bool):
        raise PrectrainError(f"data.parity must be true or false, but is {parity!r}.")
    mean, std = _MEAN_AND_STD[name]

    def batches(pixels: torch.Tensor, labels: torch.Tensor, shuffle: bool) -> Batches[Pair]:
        pixels = torch.cat([_resize(chunk, size) for chunk in pixels.split(1024)])
        labels = labels.long() % 2 if parity else labels.long()

        def fetch(indices: torch.Tensor) -> Pair:
            images = pixels[indices].float().sub_(255 * mean).div_(255 * std)
            return images.expand(-1, channels, -1, -1).contiguous(), labels[indices]

        return Batches(fetch, len(labels), batch_size, shuffle, seed)

    return {"train": batches(*train, shuffle=True), "val": batches(*val, shuffle=False)}


def _resize(pixels: torch.Tensor, size: int) -> torch.Tensor:
    """Return (N, 1, size, size), still as bytes, which take a quarter of the memory of floats."""
    shrinks = size < pixels.shape[-1]
    return F.interpolate(pixels[:, None].float(), (size, size), mode="bilinear", antialias=shrinks).round().byte()
