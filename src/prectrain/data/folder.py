"""Images in one folder per class."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from prectrain.base.errors import PrectrainError, whole_number
from prectrain.data.batches import Batches, Splits

IN_MEMORY_BYTES = 1 << 30
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_HELD_OUT = ("val", "valid", "validation", "test")

Labelled = list[tuple[Path, int]]


def image_folder(
    root: str | os.PathLike[str],
    batch_size: int = 64,
    size: int = 32,
    channels: int = 3,
    val_fraction: float = 0.2,
    seed: int | None = None,
) -> Splits:
    """Images in root/CLASS/, or in root/train/CLASS/ and root/val/CLASS/, labelled in sorted class order.

    Each is cropped to a central square, resized to `size` and scaled to [-1, 1]. Without a val folder,
    `val_fraction` of each class is held out: the same files whatever the seed.
    """
    size = whole_number("data.size", size)
    if channels not in (1, 3):
        raise PrectrainError(f"data.channels must be 1 (grey) or 3 (colour), but is {channels!r}.")
    if not isinstance(val_fraction, int | float) or not 0 <= val_fraction < 1:
        raise PrectrainError(f"data.val_fraction must be at least 0 and below 1, but is {val_fraction!r}.")
    splits = _find_splits(Path(str(root)).expanduser(), val_fraction)
    return {
        name: _batches(files, batch_size, size, channels, name == "train", seed)
        for name, files in splits.items()
        if files
    }


def _find_splits(root: Path, val_fraction: float) -> dict[str, Labelled]:
    is_split = (root / "train").is_dir() and any(entry.is_dir() for entry in (root / "train").iterdir())
    classes = _find_classes(root / "train" if is_split else root)
    labels = {name: label for label, name in enumerate(classes)}
    val_root = next((root / name for name in _HELD_OUT if is_split and (root / name).is_dir()), None)
    if val_root:
        held_out = _find_classes(val_root)
        if unknown := sorted(held_out.keys() - classes.keys()):
            raise PrectrainError(f"{val_root} has classes that {root / 'train'} lacks: {', '.join(unknown)}.")
    else:
        held_out = {}
        for name, files in classes.items():
            count = min(round(len(files) * val_fraction), len(files) - 1)
            held_out[name] = [files[(index + 1) * len(files) // count - 1] for index in range(count)]
            classes[name] = sorted(set(files) - set(held_out[name]))
    return {
        split: [(file, labels[name]) for name, files in found.items() for file in files]
        for split, found in (("train", classes), ("val", held_out))
    }


def _find_classes(root: Path) -> dict[str, list[Path]]:
    if not root.is_dir():
        raise PrectrainError(f"There is no folder {root}. Set data.root to one with a folder per class.")
    classes: dict[str, list[Path]] = {}
    for folder in sorted(filter(Path.is_dir, root.iterdir())):
        for file in sorted(folder.rglob("*")):
            hidden = any(part.startswith(".") for part in file.relative_to(root).parts)
            if file.suffix.lower() in _SUFFIXES and not hidden:
                classes.setdefault(folder.name, []).append(file)
    if not classes:
        raise PrectrainError(f"{root} has no folders of images. Lay them out as {root / 'cat' / '1.png'}.")
    return classes


def _batches(
    files: Labelled, batch_size: int, size: int, channels: int, shuffle: bool, seed: int | None
) -> Batches:
    paths, labels = [path for path, _ in files], torch.tensor([label for _, label in files])

    def decode(indices: Sequence[int]) -> torch.Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack(list(pool.map(lambda index: _decode(paths[index], size, channels), indices)))

    held = decode(range(len(paths))) if len(paths) * channels * size * size <= IN_MEMORY_BYTES else None

    def fetch(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = decode(indices.tolist()) if held is None else held[indices]
        return pixels.float().div_(127.5).sub_(1), labels[indices]

    return Batches(fetch, len(paths), batch_size, shuffle, seed)


def _decode(path: Path, size: int, channels: int) -> torch.Tensor:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # converting 16-bit grey would clip it to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB" if channels == 3 else "L")
            image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError) as error:
        raise PrectrainError(f"{path} is no readable image ({error}). Replace or remove it.") from None
    return torch.from_numpy(np.array(image)).reshape(size, size, channels).permute(2, 0, 1).contiguous()
