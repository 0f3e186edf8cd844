"""Batches from an image folder: small images resized once, or photos augmented in worker processes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset

from prectrain.base.errors import PrectrainError, notice, whole_number
from prectrain.base.extras import from_hub, import_extra
from prectrain.data.batches import Batches, Splits, check_fraction
from prectrain.data.folder import Labelled, find_images, read_folder
from prectrain.data.pixels import Decoder
from prectrain.data.small_images import bundled_digits

IN_MEMORY_BYTES = 1 << 30
_IMAGENET: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
}


def image_folder(
    root: str | os.PathLike[str],
    batch_size: int = 64,
    size: int = 32,
    channels: int = 3,
    val_fraction: float = 0.2,
    seed: int | None = None,
    value_range: Sequence[float] | None = None,
    predict: str | os.PathLike[str] | None = None,
) -> Splits:
    """Images in root/CLASS/, or in root/train/CLASS/ and root/val/CLASS/, labelled in sorted class order.

    Each is cropped to a central square, resized to `size` and scaled to [-1, 1]. Without a val folder,
    `val_fraction` of each class is held out: the same files whatever the seed.

    Args:
        value_range: black and white in images of 16 or 32 bits. By default the folder's values decide.
        predict: a folder of images without labels, returned as the split "predict".
    """
    size = whole_number("data.size", size)
    if channels not in (1, 3):
        raise PrectrainError(f"data.channels must be 1 (grey) or 3 (colour), but is {channels!r}.")
    folder = read_folder(Path(str(root)).expanduser(), check_fraction(val_fraction))
    decoder = Decoder(folder.files, value_range)

    def load(path: Path) -> torch.Tensor:
        image = decoder(path, "RGB" if channels == 3 else "L")
        pixels = np.array(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).reshape(size, size, channels).permute(2, 0, 1)

    splits = {}
    for name, files in (folder.splits | _unlabelled(predict)).items():
        fetch = _fetcher(files, load, in_memory=len(files) * channels * size * size <= IN_MEMORY_BYTES)
        splits[name] = batches = Batches(fetch, len(files), batch_size, name == "train", seed)
        batches.classes, batches.items = folder.classes, [str(path) for path, _ in files]
    return splits


def _unlabelled(root: str | os.PathLike[str] | None) -> dict[str, Labelled]:
    if root is None:
        return {}
    if not (files := find_images(Path(str(root)).expanduser(), "data.predict")):
        raise PrectrainError(f"{root} has no images to predict on. Change data.predict.")
    return {"predict": [(file, -100) for file in files]}  # the label that torch's losses ignore


def _fetcher(files: Labelled, load: Callable[[Path], torch.Tensor], in_memory: bool) -> Callable[..., Any]:
    paths, labels = [path for path, _ in files], torch.tensor([label for _, label in files])

    def decode(indices: Sequence[int]) -> torch.Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack([each.contiguous() for each in pool.map(load, (paths[at] for at in indices))])

    held = decode(range(len(paths))) if in_memory else None

    def fetch(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = decode(indices.tolist()) if held is None else held[indices]
        return pixels.float().div_(127.5).sub_(1), labels[indices]

    return fetch


def augmented_images(
    root: str | os.PathLike[str] | None = None,
    backbone: str | None = None,
    batch_size: int = 32,
    size: int | None = None,
    min_crop: float = 0.5,
    flip: bool = True,
    augment: Sequence[Callable[..., Any]] = (),
    workers: int | None = None,
    val_fraction: float = 0.2,
    seed: int | None = None,
    value_range: Sequence[float] | None = None,
    predict: str | os.PathLike[str] | None = None,
) -> dict[str, DataLoader[Any]]:
    """The folders that `image_folder` reads, prepared for a pretrained backbone by `transforms.v2`.

    Args:
        root: by default, a sample: 1,000 of the bundled digits to train on and 250 held out.
        backbone: the timm model whose input size and normalisation to use. By default ImageNet's usual ones.
        min_crop: the least share of its area that a training image is cropped to.
        flip: mirror half of the training images.
        augment: more transforms for training images, applied after those two.
        workers: processes that decode and transform. By default one for each core, up to 8.
    """
    from torchvision.transforms import v2  # slow, so not on `import prectrain.data`

    if not 0 < min_crop <= 1:
        raise PrectrainError(f"data.min_crop must be above 0 and at most 1, but is {min_crop!r}.")
    usual = _IMAGENET if backbone is None else _preprocessing(backbone)
    size = whole_number("data.size", usual["input_size"][-1] if size is None else size)
    workers = min(os.cpu_count() or 1, 8) if workers is None else whole_number("data.workers", workers, 0)
    seed = torch.initial_seed() if seed is None else whole_number("data.seed", seed, least=0)
    normalise = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(usual["mean"], usual["std"])]
    random = [v2.RandomResizedCrop(size, (min_crop, 1)), *[v2.RandomHorizontalFlip()] * flip, *(augment or ())]
    central = [v2.Resize(int(size / usual["crop_pct"])), v2.CenterCrop(size)]

    if root is None:
        notice("data.root is not set, so the images are a sample: 1,250 of the bundled MNIST digits.")
        classes, splits, decoder = list("0123456789"), _sample(), Decoder((), value_range)
    else:
        folder = read_folder(Path(str(root)).expanduser(), check_fraction(val_fraction))
        classes, splits, decoder = folder.classes, folder.splits, Decoder(folder.files, value_range)
    decode = partial(decoder, mode="L" if usual["input_size"][0] == 1 else "RGB")
    return {
        name: DataLoader(
            _Images(images, classes, decode, v2.Compose([*(random if name == "train" else central), *normalise])),
            whole_number("data.batch_size", batch_size),
            shuffle=name == "train",
            num_workers=workers,
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator().manual_seed(seed),  # or dropout would decide the order
        )
        for name, images in (splits | _unlabelled(predict)).items()
    }


def _preprocessing(backbone: str) -> dict[str, Any]:
    timm = import_extra("timm", "vision")
    with from_hub("data.backbone", backbone), torch.random.fork_rng([]):
        return timm.data.resolve_model_data_config(timm.create_model(backbone))


def _sample() -> dict[str, list[tuple[Any, int]]]:
    return {
        name: [
            (Image.fromarray(image.numpy()).convert("RGB"), int(label))
            for image, label in zip(pixels[::4], labels[::4], strict=True)
        ]
        for name, (pixels, labels) in zip(("train", "val"), bundled_digits(), strict=True)
    }


class _Images(Dataset[tuple[torch.Tensor, int]]):
    """Labelled images, each a file or already decoded."""

    def __init__(
        self,
        samples: Sequence[tuple[Any, int]],
        classes: list[str],
        decode: Callable[[Path], Image.Image],
        transform: Callable[[Image.Image], torch.Tensor],
    ) -> None:
        self.samples, self.classes, self.decode, self.transform = samples, classes, decode, transform
        self.items = [str(path) for path, _ in samples] if isinstance(samples[0][0], Path) else None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        source, label = self.samples[index]
        image = self.decode(source) if isinstance(source, Path) else source
        return self.transform(image).as_subclass(torch.Tensor), label
