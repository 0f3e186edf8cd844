"""Reading an image folder: its splits and classes, and 8-bit pixels from a file of any format or depth."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

from prectrain.base.errors import PrectrainError, require, warn
from prectrain.data.batches import hold_out

_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")  # by preference
_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")  # what operating systems leave in folders
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")  # Pillow needs outside help for these
_ALWAYS_8_BIT = (".bmp", ".gif", ".jpeg", ".jpg", ".webp")
_DEPTHS = {"F": "floating-point", "I": "integer"}  # by the first letter of Pillow's mode
_USUAL_WHITES = (1, 255, 4095, 65535)

Labelled = list[tuple[Path, int]]
ByClass = dict[str, list[Path]]


def read_folder(root: Path, val_fraction: float, known: Sequence[str] | None) -> tuple[list[str], dict[str, Labelled]]:
    """Return the classes and splits of root/CLASS/, or of root/train/CLASS/ and root/val/CLASS/.

    Args:
        known: the classes that a trained model has. By default, the folders in sorted order.
    """
    images = find_images(root, "data.root")
    train_root, val_root = _split_folders(root, _by_subfolder(root, images))
    train = _classes(train_root, images)
    if val_root:
        val = _classes(val_root, images)
        if unknown := sorted(val.keys() - train.keys()):
            raise PrectrainError(f"{val_root} has classes that {train_root} lacks: {', '.join(unknown)}.")
    else:
        val = {name: hold_out(files, val_fraction) for name, files in train.items()}
        train = {name: sorted(set(files) - set(val[name])) for name, files in train.items()}
    labels = {name: label for label, name in enumerate(known or train)}
    if unknown := sorted(train.keys() - labels.keys()):
        raise PrectrainError(
            f"{train_root} has classes that the model was not trained on: {', '.join(unknown)}. It knows "
            f"{', '.join(labels)[:300]}. Give the folders those names, or start a new run."
        )
    splits = {
        split: [(file, labels[name]) for name, files in found.items() for file in files]
        for split, found in (("train", train), ("val", val))
    }
    if unused := sorted(set(images) - {file for files in splits.values() for file, _ in files}):
        places = " or ".join(str(each) for each in (train_root, val_root) if each)
        parts = (file.relative_to(root).parts for file in unused)
        tally = _tally(f"{each[0]}/" if len(each) > 1 else "loose" for each in parts)
        warn(f"skipped {len(unused)} images that are in no class folder of {places} ({tally}).")
    return list(labels), {name: files for name, files in splits.items() if files}


def find_images(root: Path, key: str) -> list[Path]:
    """Return the images at any depth in `root`, sorted, and count the other files in a warning."""
    if not root.is_dir():
        raise PrectrainError(f"There is no folder {root}. Set {key} to a folder of images.")

    def refuse(error: OSError) -> None:
        raise PrectrainError(f"Could not list {error.filename}: {error.strerror}.")

    files: list[Path] = []
    for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()  # a link back up would repeat every image
        folders[:] = [
            name for name in folders if _is_visible(name) and not here.is_relative_to((here / name).resolve())
        ]
        files += (Path(parent, name) for name in names if _is_visible(name))
    formats = Image.registered_extensions()
    suffixes = {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_DECODED}
    if others := [file.suffix.lower() or "no suffix" for file in files if file.suffix.lower() not in suffixes]:
        warn(f"skipped {len(others)} files in {root} that Pillow does not open ({_tally(others)}).")
    return sorted(file for file in files if file.suffix.lower() in suffixes)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _tally(kinds: Iterable[str]) -> str:
    return ", ".join(f"{kind}: {count}" for kind, count in Counter(kinds).most_common(5))


def _by_subfolder(root: Path, images: Iterable[Path]) -> ByClass:
    depth, found = len(root.parts), ByClass()
    for file in images:
        if len(file.parts) > depth + 1 and file.parts[:depth] == root.parts:
            found.setdefault(file.parts[depth], []).append(file)
    return found


def _named(names: Collection[str], words: Collection[str]) -> list[str]:
    """Return the names, such as Train, seg_train or trainSet2, that hold one of `words`. Plain ones first."""
    parts = {name: [part.lower() for part in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)] for name in names}
    found = [name for word in words for name in names if word in parts[name]]
    return sorted(dict.fromkeys(found), key=lambda name: name.lower() not in words)


def _split_folders(root: Path, top: ByClass) -> tuple[Path, Path | None]:
    """Return the folders that hold the classes to train and to validate on."""
    nested = [name for name, files in top.items() if _by_subfolder(root / name, files)]
    train = _named(nested, _TRAIN)
    held_out = [name for name in _named(nested, _HELD_OUT) if name not in train]
    if not train:
        return root, None
    is_plain = train[0].lower() in _TRAIN
    if len(train) > 1 and not is_plain:
        raise PrectrainError(f"{root} has {' and '.join(train)}. Name the one to train on 'train'.")
    others = top.keys() - _named(top, _TRAIN + _HELD_OUT)
    if others and not held_out:
        classes = _by_subfolder(root / train[0], top[train[0]])
        if not is_plain:  # a class such as "bullet train"
            return root, None
        if len(classes) < 2 or any(file.parent == root / train[0] for file in top[train[0]]):
            raise PrectrainError(
                f"Is {root / train[0]} the training split, or a class like {min(others)}? For a split, set "
                "data.root to it. For a class, rename it, or move its images out of their subfolders."
            )
    return root / train[0], root / held_out[0] if held_out else None


def _classes(root: Path, images: list[Path]) -> ByClass:
    classes = _by_subfolder(root, images)
    example = root / "cat" / "1.png"
    if not classes:
        raise PrectrainError(f"{root} has no folders of images. Lay them out as {example}.")
    plain = [name for name in classes if name.lower() in _TRAIN + _HELD_OUT]
    has_both = _named(classes, _TRAIN) and _named(classes, _HELD_OUT)  # not "test passed" and "test failed"
    if 1 < len(plain) == len(classes) or (has_both and 1 < len(classes) < 5):
        raise PrectrainError(
            f"{root} holds {', '.join(classes)}, which look like splits and not classes. Give each split a "
            f"folder per class, as in {root / 'train' / 'cat' / '1.png'}."
        )
    inner = {name: _by_subfolder(root / name, files) for name, files in classes.items()}
    if len(classes) == 1 and len(inner[name := min(classes)]) > 1:
        raise PrectrainError(
            f"{root} has only one class, {name}, with folders inside it. Did you mean data.root={root / name}?"
        )
    if all(_named(folders, _TRAIN) and _named(folders, _HELD_OUT) for folders in inner.values()):
        raise PrectrainError(
            f"The splits of {root} are inside its classes. Lay them out as {root / 'train' / 'cat' / '1.png'}."
        )
    return classes


# Pixels


def read_image(path: Path, mode: str, ranges: dict[str, list[float]]) -> Image.Image:
    """Images of 16 or 32 bits share the scale that `value_ranges` found, so that a darker one stays darker."""
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if depth := _depth(image):  # Pillow would clip the values to 0..255, and not scale them
            if not (ends := ranges.get(depth)):
                raise PrectrainError(f"{path} is {depth}, unlike the others. Set data.value_range.")
            shares = (_values(image) - ends[0]) / (ends[1] - ends[0])
            image = Image.fromarray((shares * 256).clip(0, 255).astype(np.uint8))
        elif image.has_transparency_data:
            image = _on_background(image.convert("RGBA"))
        return image.convert(mode)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PrectrainError(f"{path} is no readable image ({error}). Replace or remove it.") from None


def _depth(image: Image.Image) -> str | None:
    return _DEPTHS.get(image.mode[0])


def _values(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if image.mode == "I" and isinstance(image, TiffImageFile) and 2 not in image.tag_v2.get(SAMPLEFORMAT, ()):
        values = values.view(np.uint32)  # Pillow holds unsigned 32-bit pixels as signed ones
    if not np.isfinite(values).all():
        raise ValueError("some pixels are NaN or infinite")
    return values.astype(np.float64)


def value_ranges(files: Iterable[Path], given: Sequence[float] | None) -> dict[str, list[float]]:
    """Return black and white by depth. The format does not say: 16 bits often hold 12, and a float anything."""
    if given is not None:
        is_pair = isinstance(given, list | tuple) and [type(end) in (int, float) for end in given] == [True, True]
        require(is_pair and given[0] < given[1], "data.value_range", given, "[BLACK,WHITE]")
        return {depth: list(given) for depth in _DEPTHS.values()}
    seen: dict[str, list[float]] = {}
    for path in files:
        if path.suffix.lower() not in _ALWAYS_8_BIT:
            with _opened(path) as image:
                if depth := _depth(image):
                    values = _values(image)
                    seen.setdefault(depth, []).extend((float(values.min()), float(values.max())))
    ranges = {}
    for depth, ends in seen.items():
        black, most = min(0.0, *ends), max(ends)
        usual = [white for white in _USUAL_WHITES if black == 0 and white / 16 < most <= white]
        ranges[depth] = [black, usual[0] if usual else most if most > black else black + 1]
        if ranges[depth] != ([0, 65535] if depth == "integer" else [0, 1]):
            warn(
                f"in the {depth} images, {black:g} is read as black and {ranges[depth][1]:g} as white. "
                "To change that, set data.value_range=[BLACK,WHITE]."
            )
    return ranges


def _on_background(image: Image.Image) -> Image.Image:
    """Show the image on white, as viewers do, or on black if all that it shows is white."""
    shown = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    is_white = shown.size > 0 and shown.min() >= 240
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), image)
