"""MNIST and Fashion-MNIST, prepared once as tensors and batched by index.

MNIST is by Yann LeCun, Corinna Cortes and Christopher J. C. Burges. Fashion-MNIST is by Han Xiao, Kashif
Rasul and Roland Vollgraf of Zalando Research.
"""

import gzip
import math
import socket
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from prectrain.base.errors import PrectrainError, warn, whole_number
from prectrain.base.files import atomic_write
from prectrain.data.batches import Batches, Pair
from prectrain.data.files import File, as_path

CACHE = "~/.cache/prectrain"
_TIMEOUT_SECONDS = 20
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


# The IDX files that the full sets come in


def read_split(name: str, root: Path, split: str, url: str | None) -> Images:
    """Return the pixels and labels of one split of the data set that torchvision calls `name`."""
    pixels = _read_idx(name, root, f"{split}-images-idx3-ubyte", 3, url)
    labels = _read_idx(name, root, f"{split}-labels-idx1-ubyte", 1, url)
    if len(pixels) != len(labels):
        raise PrectrainError(
            f"The {split} files in {root} hold {len(pixels)} images but {len(labels)} labels. "
            "Delete them to download them again, or change data.root."
        )
    return pixels, labels


def _read_idx(name: str, root: Path, stem: str, dims: int, url: str | None) -> torch.Tensor:
    folders = (root / name / "raw", root / "raw", root)
    stems = (stem, stem.replace("-idx", ".idx"))  # some unpacking programs restore the second spelling
    for path in (folder / (file + end) for folder in folders for file in stems for end in ("", ".gz")):
        if path.is_file():
            try:
                return _parse(path.read_bytes(), dims)
            except (ValueError, OSError) as error:
                raise PrectrainError(
                    f"{path} is damaged or unreadable: {error}. Delete it to download it again."
                ) from None
    _download(name, root, url)
    return _parse((folders[0] / f"{stem}.gz").read_bytes(), dims)


def _parse(raw: bytes, dims: int) -> torch.Tensor:
    if raw.startswith(b"\x1f\x8b"):  # told by content, since a browser may unpack a file and keep its name
        try:
            raw = gzip.decompress(raw)  # also verifies the checksum
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"it does not unpack ({error})") from None
    header = 4 + 4 * dims
    if len(raw) < header or raw[:4] != bytes([0, 0, 8, dims]):
        raise ValueError(f"it is no IDX file of {'images' if dims > 1 else 'labels'}")
    shape = struct.unpack_from(f">{dims}I", raw, 4)
    if len(raw) - header != math.prod(shape) or 0 in shape:
        raise ValueError(f"it holds {len(raw) - header} bytes for an array of shape {shape}")
    return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).reshape(shape).copy())


def _download(name: str, root: Path, url: str | None) -> None:
    """Have torchvision fetch and check the four files. Only then are they written to `root`."""
    import torchvision  # slow to import

    source, folder = getattr(torchvision.datasets, name), root / name / "raw"
    if url:  # torchvision's checksums are those of its own mirrors
        resources = [(file, None) for file, _ in source.resources]
        source = type(name, (source,), {"mirrors": [f"{url.rstrip('/')}/"], "resources": resources})
    warn(f"Downloading {name} from {source.mirrors[0]} into {folder}.")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # torchvision sets none
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for train in (True, False):
                source(scratch, train=train, download=True)
            for packed in Path(scratch).rglob("*.gz"):
                with atomic_write(folder / packed.name) as file:
                    file.write(packed.read_bytes())
    except Exception as error:  # torchvision passes on whatever urllib, gzip or its own parser raised
        raise PrectrainError(
            f"{name} is not in {root}, and the download failed ({' '.join(str(error).split())}). "
            "Set data.root to a writable folder or one with the IDX files, or data.url to a mirror."
        ) from None
    finally:
        socket.setdefaulttimeout(timeout)
