"""The IDX files that MNIST and Fashion-MNIST come in: finding, downloading and checking them."""

import gzip
import math
import socket
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch

from prectrain.base.errors import PrectrainError, warn
from prectrain.base.files import atomic_write

TIMEOUT_SECONDS = 20


def read_split(name: str, root: Path, split: str, url: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the pixels and labels of one split of the data set that torchvision calls `name`."""
    pixels = _read(name, root, f"{split}-images-idx3-ubyte", 3, url)
    labels = _read(name, root, f"{split}-labels-idx1-ubyte", 1, url)
    if len(pixels) != len(labels):
        raise PrectrainError(
            f"The {split} files in {root} hold {len(pixels)} images but {len(labels)} labels. "
            "Delete them to download them again, or change data.root."
        )
    return pixels, labels


def _read(name: str, root: Path, stem: str, dims: int, url: str | None) -> torch.Tensor:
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
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision sets none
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
