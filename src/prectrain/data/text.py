"""One text file, as bytes or as a pretrained model's tokens, for next-token prediction."""

import os
from pathlib import Path
from typing import Any

import torch

from prectrain.base.errors import PrectrainError, notice, whole_number
from prectrain.base.extras import from_hub, import_extra
from prectrain.data.batches import Batches, Splits, check_fraction

_MOST_HELD_OUT_BYTES = 1 << 20
_LINES_AT_ONCE = 10_000  # a tokenizer takes about 100 bytes of memory for each byte that it is given


def byte_text(
    path: str | os.PathLike[str] | None = None, batch_size: int = 32, context: int = 64, seed: int | None = None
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


def token_text(
    tokenizer: str,
    path: str | os.PathLike[str] | None = None,
    batch_size: int = 8,
    context: int = 512,
    val_fraction: float = 0.05,
    encoding: str = "utf-8-sig",
    seed: int | None = None,
) -> Splits:
    """Windows of `context` tokens of the file at `path`, as `input_ids` and `labels`. The end is held out.

    Args:
        tokenizer: a Hugging Face model's name or folder.
        path: by default, the language reference that ships with Python.
    """
    context, val_fraction = whole_number("data.context", context, least=2), check_fraction(val_fraction)
    if path is None:
        notice("data.path is not set, so the text is a sample: Python's language reference.")
    text = _python_reference().decode() if path is None else read_text(Path(str(path)).expanduser(), encoding)
    encode, lines = load_tokenizer(tokenizer), text.splitlines(keepends=True)
    if context > encode.model_max_length:
        raise PrectrainError(
            f"data.context is {context}, but {tokenizer} takes at most {encode.model_max_length} tokens."
        )
    parts = ("".join(lines[at : at + _LINES_AT_ONCE]) for at in range(0, len(lines) + 1, _LINES_AT_ONCE))
    ids = (encode(part, add_special_tokens=False, verbose=False)["input_ids"] for part in parts)
    tokens = torch.cat([torch.tensor(each, dtype=torch.int32) for each in ids])
    count = len(tokens) // context
    held_out = max(int(count * val_fraction), 1) if val_fraction else 0
    if count <= held_out:
        raise PrectrainError(
            f"{path or 'The text'} has {len(tokens)} tokens, but a context of {context} needs at least "
            f"{(held_out + 1) * context}. Name a longer text, or a shorter data.context."
        )

    def batches(windows: torch.Tensor, shuffle: bool) -> Batches:
        def fetch(indices: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"input_ids": windows[indices].long(), "labels": windows[indices].long()}  # models shift them

        made = Batches(fetch, len(windows), batch_size, shuffle, seed)
        made.tokenizer = encode
        return made

    train, val = tokens[: count * context].view(count, context).split([count - held_out, held_out])
    return {"train": batches(train, True)} | ({"val": batches(val, False)} if held_out else {})


def load_tokenizer(name: str) -> Any:
    with from_hub("data.tokenizer", name):
        return import_extra("transformers", "text").AutoTokenizer.from_pretrained(os.path.expanduser(name))


def read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding)
    except OSError as error:
        raise PrectrainError(f"Could not read {path}: {error.strerror}.") from None
    except (UnicodeError, LookupError) as error:
        raise wrong_encoding(path, error) from None


def wrong_encoding(path: Path, error: BaseException) -> PrectrainError:
    return PrectrainError(
        f"Could not decode {path}: {error}. Save it as UTF-8, or set data.encoding, as to utf-16 or cp1252."
    )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PrectrainError(f"Could not read {path}: {error.strerror}. Set data.path to a text file.") from None


def _python_reference() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()
