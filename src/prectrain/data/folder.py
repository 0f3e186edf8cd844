"""Finding the splits, classes and files of an image folder."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from prectrain.base.errors import PrectrainError, warn
from prectrain.data.batches import hold_out
from prectrain.data.pixels import image_suffixes

_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")  # by preference
_CLUTTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")  # what operating systems leave in folders

Labelled = list[tuple[Path, int]]
ByClass = dict[str, list[Path]]


@dataclass(frozen=True)
class Folder:
    classes: list[str]
    splits: dict[str, Labelled]  # train, and val if there is any

    @property
    def files(self) -> list[Path]:
        return [file for labelled in self.splits.values() for file, _ in labelled]


def read_folder(root: Path, val_fraction: float, known: Sequence[str] | None = None) -> Folder:
    """Read root/CLASS/, or root/train/CLASS/ and root/val/CLASS/, and say which files that leaves out.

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
    folder = Folder(list(labels), {name: files for name, files in splits.items() if files})
    if unused := sorted(set(images) - set(folder.files)):
        places = " or ".join(str(each) for each in (train_root, val_root) if each)
        parts = (file.relative_to(root).parts for file in unused)
        tally = _tally(f"{each[0]}/" if len(each) > 1 else "loose" for each in parts)
        warn(f"skipped {len(unused)} images that are in no class folder of {places} ({tally}).")
    return folder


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
    suffixes = image_suffixes()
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
