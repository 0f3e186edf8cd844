"""Text as bytes, for next-byte prediction."""

import os
from pathlib import Path

import torch

from prectrain.base.errors import PrectrainError, whole_number
from prectrain.data.batches import Batches, Splits

_MOST_HELD_OUT_BYTES = 1 << 20


def byte_text(
    path: str | os.PathLike[str] | None = None,
    batch_size: int = 32,
    context: int = 64,
    seed: int | None = None,
) -> Splits:
    """Windows of `context` bytes of the file at `path`, each with the bytes one place on as its targets.

    The last tenth, up to 1 MiB, is held out. The default text is the language reference that ships with
    Python for `help()`, which differs a little between Python releases.
    """
    context = whole_number("data.context", context)
    raw = _python_reference() if path is None else _read(Path(str(path)).expanduser())
    if len(raw) < 2 * (context + 1):
        raise PrectrainError(
            f"{path or 'The text'} has {len(raw)} bytes, but a context of {context} needs at least "
            f"{2 * (context + 1)}. Name a longer text, or a shorter context."
        )
    text = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    held_out = max(min(len(text) // 10, _MOST_HELD_OUT_BYTES), context + 1)

    def batches(part: torch.Tensor, shuffle: bool) -> Batches:
        windows = part.unfold(0, context + 1, context)

        def fetch(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return windows[indices, :-1].long(), windows[indices, 1:].long()

        return Batches(fetch, len(windows), batch_size, shuffle, seed)

    return {"train": batches(text[:-held_out], True), "val": batches(text[-held_out:], False)}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PrectrainError(
            f"Could not read {path}: {error.strerror}. Set data.path to a text file."
        ) from None


def _python_reference() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()
