"""Batches from an image folder: small images resized once, or photos augmented in worker processes."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, default_collate

from prectrain.base.errors import PrectrainError, require, warn, whole_number
from prectrain.base.extras import from_hub, import_extra
from prectrain.data.batches import Batches, Fitted, Pair, check_fraction, check_predict_only, order_seed
from prectrain.data.files import File, as_path
from prectrain.data.folder import Labelled, find_images, read_folder, read_image, value_ranges
from prectrain.data.small_images import bundled_digits

IN_MEMORY_BYTES = 1 << 30

Samples = Sequence[tuple[Path | Image.Image, int]]  # labelled images, each a file or already decoded
Example = tuple[torch.Tensor, int]


class _Preprocessing(NamedTuple):
    """What a backbone expects. The defaults are ImageNet's usual ones."""

    size: object = 224
    mean: Sequence[float] = (0.485, 0.456, 0.406)  # one for each channel
    std: Sequence[float] = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875


def image_folder(
    root: File | None = None,
    batch_size: int = 64,
    size: int = 32,
    channels: int = 3,
    val_fraction: float = 0.2,
    seed: int | None = None,
    value_range: Sequence[float] | None = None,
    predict: File | None = None,
    fitted: Fitted | None = None,
    predict_only: bool = False,
) -> dict[str, Batches[Pair]]:
    """Images in root/CLASS/, or in root/train/CLASS/ and root/val/CLASS/, labelled in sorted class order.

    Each is cropped to a central square, resized to `size` and scaled to [-1, 1]. Without a val folder,
    `val_fraction` of each class is held out: the same files whatever the seed.

    Args:
        value_range: black and white in images of 16 or 32 bits. By default the folder's values decide.
        predict: a folder of images without labels, returned as the split "predict".
        fitted: the `fitted` of the batches that a model was trained on, to label and scale images as they did.
        predict_only: return only the split "predict", and leave `root` unread.
    """
    size = whole_number("data.size", size)
    require(channels in (1, 3), "data.channels", channels, "1 (grey) or 3 (colour)")
    found, fitted = _find_splits(root, predict, val_fraction, value_range, fitted, predict_only)

    def load(path: Path) -> torch.Tensor:
        image = read_image(path, "RGB" if channels == 3 else "L", fitted["value_ranges"])
        pixels = np.array(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).reshape(size, size, channels).permute(2, 0, 1)

    splits = {}
    for name, files in found.items():
        fetch = _fetcher(files, load, in_memory=len(files) * channels * size * size <= IN_MEMORY_BYTES)
        splits[name] = batches = Batches(fetch, len(files), batch_size, name == "train", seed)
        batches.classes, batches.fitted, batches.items = fitted["classes"], fitted, [str(path) for path, _ in files]
    return splits


def _find_splits(
    root: File | None,
    predict: File | None,
    val_fraction: float,
    value_range: Sequence[float] | None,
    fitted: Fitted | None,
    predict_only: bool,
) -> tuple[dict[str, Labelled], Fitted]:
    """Return the files of each split, and their classes and value ranges: those of `fitted`, where it has them."""
    known = check_predict_only(predict, fitted) if predict_only else fitted or {}
    unlabelled = _unlabelled(predict)
    if predict_only:
        classes, splits = known["classes"], unlabelled
    elif root is None:
        raise PrectrainError("There is no folder of images to read. Add data.root=FOLDER.")
    else:
        classes, splits = read_folder(as_path(root), check_fraction(val_fraction), known.get("classes"))
    files = (file for labelled in splits.values() for file, _ in labelled)
    is_known = value_range is None and "value_ranges" in known
    ranges = known["value_ranges"] if is_known else value_ranges(files, value_range)
    return splits | unlabelled, Fitted(classes=list(classes), problem="classification", value_ranges=ranges)


def _unlabelled(root: File | None) -> dict[str, Labelled]:
    if root is None:
        return {}
    path = as_path(root)
    if not (files := [path] if path.is_file() else find_images(path, "data.predict")):
        raise PrectrainError(f"{root} has no images to predict on. Change data.predict.")
    return {"predict": [(file, -100) for file in files]}  # the label that torch's losses ignore


def _fetcher(files: Labelled, load: Callable[[Path], torch.Tensor], in_memory: bool) -> Callable[[torch.Tensor], Pair]:
    paths, labels = [path for path, _ in files], torch.tensor([label for _, label in files])

    def decode(indices: Sequence[int]) -> torch.Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack([each.contiguous() for each in pool.map(load, (paths[at] for at in indices))])

    held = decode(range(len(paths))) if in_memory else None

    def fetch(indices: torch.Tensor) -> Pair:
        pixels = decode(indices.tolist()) if held is None else held[indices]
        return pixels.float().div_(127.5).sub_(1), labels[indices]

    return fetch


def augmented_images(
    root: File | None = None,
    backbone: str | None = None,
    batch_size: int = 32,
    size: int | None = None,
    min_crop: float = 0.5,
    flip: bool = True,
    augment: Sequence[Callable[[Image.Image], Image.Image | torch.Tensor]] = (),
    workers: int | None = None,
    val_fraction: float = 0.2,
    seed: int | None = None,
    value_range: Sequence[float] | None = None,
    predict: File | None = None,
    mixup: float = 0.0,
    cutmix: float = 0.0,
    fitted: Fitted | None = None,
    predict_only: bool = False,
    model_options: Mapping[str, object] | None = None,
) -> dict[str, DataLoader[Example]]:
    """The folders that `image_folder` reads, prepared for a pretrained backbone by `transforms.v2`.

    Args:
        root: by default, a sample: 1,000 of the bundled digits to train on and 250 held out.
        backbone: the timm model whose input size and normalisation to use. By default ImageNet's usual ones.
        min_crop: the least share of its area that a training image is cropped to.
        flip: mirror half of the training images.
        augment: more transforms for training images, applied after those two.
        workers: processes that decode and transform. By default one for each core, up to 8.
        mixup, cutmix: the alpha of each, or 0 for none. With both, each training batch gets one at random.
        model_options: what the backbone's `timm.create_model` is given, such as `in_chans` or `img_size`.
    """
    from torchvision.transforms import v2  # slow, so not on `import prectrain.data`

    require(0 < min_crop <= 1, "data.min_crop", min_crop, "above 0 and at most 1")
    augment = augment or []
    require(isinstance(augment, list | tuple), "data.augment", augment, "a list of transforms")
    for transform in augment:
        require(callable(transform), "each of data.augment", transform, "a transform, such as {_target_:MODULE.CLASS}")
        if isinstance(transform, v2.MixUp | v2.CutMix):
            kind = type(transform).__name__
            raise PrectrainError(
                f"{kind} mixes a batch, and data.augment is for single images. "
                f"Set data.{kind.lower()}={transform.alpha:g} instead."
            )
    usual = _Preprocessing() if backbone is None else _preprocessing(backbone, model_options or {})
    size = whole_number("data.size", usual.size if size is None else size)
    workers = min(os.cpu_count() or 1, 8) if workers is None else whole_number("data.workers", workers, 0)
    normalise = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(usual.mean, usual.std)]
    flips = [v2.RandomHorizontalFlip()] if flip else []
    random = v2.Compose([v2.RandomResizedCrop(size, (min_crop, 1)), *flips, *augment, *normalise])
    central = v2.Compose([v2.Resize(int(size / usual.crop_pct)), v2.CenterCrop(size), *normalise])

    splits: Mapping[str, Samples]
    if root is None and not predict_only:
        splits = {**_sample(), **_unlabelled(predict)}
        fitted = Fitted(classes=list("0123456789"), value_ranges=value_ranges((), value_range))
    else:
        splits, fitted = _find_splits(root, predict, val_fraction, value_range, fitted, predict_only)
    mode = "L" if len(usual.mean) == 1 else "RGB"
    mixing = _mixing_collate(mixup, cutmix, len(fitted["classes"]))
    return {
        name: DataLoader(
            _Images(samples, fitted, mode, random if name == "train" else central),
            whole_number("data.batch_size", batch_size),
            shuffle=name == "train",
            num_workers=workers,
            collate_fn=mixing if name == "train" else None,
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator().manual_seed(order_seed(seed)),  # or dropout would decide the order
        )
        for name, samples in splits.items()
    }


def _mixing_collate(mixup: float, cutmix: float, num_classes: int) -> Callable[[list[Example]], Pair] | None:
    from torchvision.transforms import v2

    mixers = []
    for key, alpha, kind in (("mixup", mixup, v2.MixUp), ("cutmix", cutmix, v2.CutMix)):
        require(alpha >= 0, f"data.{key}", alpha, "0 for none, or an alpha above 0")
        if alpha:
            mixers.append(kind(alpha=float(alpha), num_classes=num_classes))
    return partial(_collate_and_mix, v2.RandomChoice(mixers)) if mixers else None  # a partial, so that it pickles


def _collate_and_mix(mix: Callable[[torch.Tensor, torch.Tensor], Pair], examples: list[Example]) -> Pair:
    return mix(*default_collate(examples))


def _preprocessing(backbone: str, options: Mapping[str, object]) -> _Preprocessing:
    timm = import_extra("timm", "vision")
    source = {key: options[key] for key in ("cache_dir", "pretrained_cfg", "pretrained_cfg_overlay") if key in options}
    with from_hub("data.backbone", backbone), torch.random.fork_rng([]):
        config = timm.data.resolve_model_data_config(timm.create_model(backbone, **source))
    mean, std = config["mean"], config["std"]
    if options.get("in_chans") == 1:
        mean, std = [fmean(mean)], [fmean(std)]
    return _Preprocessing(options.get("img_size") or config["input_size"][-1], mean, std, config["crop_pct"])


def _sample() -> dict[str, Samples]:
    warn("data.root is not set, so the images are a sample: 1,250 of the bundled MNIST digits.")
    return {
        name: list(zip(map(Image.fromarray, pixels[::4].numpy()), labels[::4].tolist(), strict=True))
        for name, (pixels, labels) in zip(("train", "val"), bundled_digits(), strict=True)
    }


class _Images(Dataset[Example]):
    def __init__(
        self, samples: Samples, fitted: Fitted, mode: str, transform: Callable[[Image.Image], torch.Tensor]
    ) -> None:
        self.samples, self.mode, self.transform = samples, mode, transform
        self.fitted, self.classes = fitted, fitted["classes"]
        self.items = [str(path) for path, _ in samples] if isinstance(samples[0][0], Path) else None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        source, label = self.samples[index]
        ranges = self.fitted["value_ranges"]
        image = read_image(source, self.mode, ranges) if isinstance(source, Path) else source.convert(self.mode)
        return self.transform(image).as_subclass(torch.Tensor), label
