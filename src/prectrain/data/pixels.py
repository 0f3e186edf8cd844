"""From an image file of any format, depth and transparency to 8-bit grey or colour."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

from prectrain.base.errors import PrectrainError, require, warn

_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")  # Pillow needs outside help for these
_ALWAYS_8_BIT = (".bmp", ".gif", ".jpeg", ".jpg", ".webp")
_DEPTHS = {"F": "floating-point", "I": "integer"}  # by the first letter of Pillow's mode
_USUAL_WHITES = (1, 255, 4095, 65535)


def image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    return {suffix for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_DECODED}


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
