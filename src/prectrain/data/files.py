"""Reading a user's file as bytes or as text, with errors that name the cause."""

import io
import os
from pathlib import Path

from prectrain.base.errors import PrectrainError

File = str | os.PathLike[str]

_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, or an office document such as a workbook. Unpack it, or export its text",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as .xlsx or as text",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"%PDF-": "a PDF. Export its text",
}


def as_path(file: File) -> Path:
    return Path(str(file)).expanduser()  # str, as YAML reads the name 2024 as a number


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PrectrainError(f"Could not read {path}: {error.strerror}.") from None


def read_text(path: Path, encoding: str) -> str:
    """Return the text of a file, with "\\n" for each line break."""
    raw = read_bytes(path)
    for signature, kind in _SIGNATURES.items():
        if raw.startswith(signature):
            raise PrectrainError(f"{path} is no text file, but {kind}.")
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), encoding).read()
        if "\0" in text[:2]:  # how UTF-16 without a byte-order mark decodes as UTF-8
            raise UnicodeError("it starts with NUL bytes")
    except (UnicodeError, LookupError) as error:
        raise PrectrainError(
            f"Could not decode {path}: {error}. Save it as UTF-8, or set data.encoding, as to utf-16 or cp1252."
        ) from None
    return text.removeprefix("\ufeff")
