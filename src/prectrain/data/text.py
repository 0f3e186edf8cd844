"""A file for next-token prediction: its bytes, or a pretrained model's tokens of its text or its records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from prectrain.base.errors import PrectrainError, warn, whole_number
from prectrain.base.extras import load_tokenizer
from prectrain.data.batches import Batches, Fitted, Keywords, Pair, check_fraction, hold_out, order_seed
from prectrain.data.chat import IGNORED, Tokens, has_conversations, read_records, tokenize_records
from prectrain.data.files import File, as_path, read_bytes
from prectrain.data.table import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_HELD_OUT_BYTES = 1 << 20
_LINES_AT_ONCE = 10_000  # a tokenizer takes about 100 bytes of memory for each byte that it is given
_PAD_TO = 8  # a multiple that tensor cores like, and that leaves fewer shapes to compile or capture


def byte_text(
    path: File | None = None, batch_size: int = 32, context: int = 64, seed: int | None = None
) -> dict[str, Batches[Pair]]:
    """Windows of `context` bytes of the file at `path`, each with the bytes one place on as its targets.

    The last tenth, up to 1 MiB, is held out. The default text is the language reference that ships with
    Python for `help()`, which differs a little between Python releases.
    """
    context = whole_number("data.context", context)
    raw = _python_reference().encode() if path is None else read_bytes(as_path(path))
    if len(raw) < 2 * (context + 1):
        raise PrectrainError(
            f"{path or 'The text'} has {len(raw)} bytes, but a context of {context} needs at least "
            f"{2 * (context + 1)}. Name a longer text, or a shorter context."
        )
    text = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    held_out = max(min(len(text) // 10, _MOST_HELD_OUT_BYTES), context + 1)

    def batches(part: torch.Tensor, shuffle: bool) -> Batches[Pair]:
        windows = part.unfold(0, context + 1, context)

        def fetch(indices: torch.Tensor) -> Pair:
            return windows[indices, :-1].long(), windows[indices, 1:].long()

        return Batches(fetch, len(windows), batch_size, shuffle, seed)

    return {"train": batches(text[:-held_out], True), "val": batches(text[-held_out:], False)}


def token_text(
    tokenizer: str,
    path: File | None = None,
    batch_size: int = 8,
    context: int = 512,
    val_fraction: float = 0.05,
    encoding: str = "utf-8-sig",
    seed: int | None = None,
    val: File | None = None,
    model_options: Mapping[str, object] | None = None,
) -> dict[str, Batches[Keywords]]:
    """The tokens of the file at `path`, as `input_ids` and `labels`.

    Plain text is cut into windows of `context` tokens, and its end is held out. In JSON or a table, each record
    has "messages", or "prompt" and "completion", or "text", and is cut to `context`. Prompts are not learnt.

    Args:
        tokenizer: a Hugging Face model's name or folder.
        path: by default, the language reference that ships with Python.
        val: a file to validate on, in place of a share of `path`.
        model_options: what the model's `from_pretrained` is given, such as `revision`.
    """
    context, val_fraction = whole_number("data.context", context, least=2), check_fraction(val_fraction)
    if path is None:
        warn("data.path is not set, so the text is a sample: Python's language reference.")
    content = _python_reference() if path is None else read_records(as_path(path), encoding)
    chat = not isinstance(content, str) and has_conversations(content)
    encode = load_tokenizer(tokenizer, model_options)
    if context > encode.model_max_length:
        raise PrectrainError(
            f"data.context is {context}, but {tokenizer} takes at most {encode.model_max_length} tokens."
        )

    def divided(content: list[Row] | str, source: File | None, fraction: float) -> list[Batches[Keywords]]:
        if isinstance(content, str):
            windows = _windows(content, str(source or "The text"), encode, context, fraction)
            return [_window_batches(each, batch_size, seed) for each in windows]
        sides = _split_records(tokenize_records(content, encode, context), fraction)
        return [_padded_batches(each, encode.pad_token_id or 0, context, batch_size, seed) for each in sides]

    train, held_out = divided(content, path, val_fraction if val is None else 0)
    if val is not None:
        held_out, _ = divided(read_records(as_path(val), encoding), val, 0)
    train.shuffle = True
    for batches in (train, held_out):
        batches.tokenizer, batches.fitted = encode, Fitted(chat=chat)
    return {"train": train, "val": held_out} if held_out.count else {"train": train}


def _windows(
    text: str, source: str, tokenizer: PreTrainedTokenizerBase, context: int, val_fraction: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the windows to train on and the held-out ones."""
    lines = text.splitlines(keepends=True)
    parts = ("".join(lines[at : at + _LINES_AT_ONCE]) for at in range(0, len(lines) + 1, _LINES_AT_ONCE))
    ids = (tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"] for part in parts)
    tokens = torch.cat([torch.tensor(each, dtype=torch.int32) for each in ids])
    count = len(tokens) // context
    held_out = max(int(count * val_fraction), 1) if val_fraction else 0
    if count <= held_out:
        raise PrectrainError(
            f"{source} has {len(tokens)} tokens, but a context of {context} needs at least "
            f"{(held_out + 1) * context}. Name a longer text, or a shorter data.context."
        )
    windows = tokens[: count * context].view(count, context)
    return windows[: count - held_out], windows[count - held_out :]


def _window_batches(windows: torch.Tensor, batch_size: int, seed: int | None) -> Batches[Keywords]:
    def fetch(indices: torch.Tensor) -> Keywords:
        return {"input_ids": windows[indices].long(), "labels": windows[indices].long()}  # models shift them

    return Batches(fetch, len(windows), batch_size, seed=seed)


def _split_records(records: list[list[Tokens]], fraction: float) -> tuple[list[Tokens], list[Tokens]]:
    """Hold out a share of the distinct records, and at least one, so that a repeated one is never on both sides."""
    keys = [hash(tuple(record[0].ids)) for record in records]
    distinct = list(dict.fromkeys(keys))
    held_out = set(hold_out(distinct, max(fraction, 1 / (len(distinct) + 0.5)) if fraction else 0))
    train: list[Tokens] = []
    val: list[Tokens] = []
    for key, record in zip(keys, records, strict=True):
        (val if key in held_out else train).extend(record)
    return train, val


def _padded_batches(
    sequences: list[Tokens], pad: int, context: int, batch_size: int, seed: int | None
) -> Batches[Keywords]:
    """Pad on the right, where causal attention never looks: with no attention mask, the fastest kernels apply."""

    def fetch(indices: torch.Tensor) -> Keywords:
        chosen = [sequences[index] for index in indices.tolist()]
        length = min(-(-max(len(each.ids) for each in chosen) // _PAD_TO) * _PAD_TO, context)
        return {
            "input_ids": torch.tensor([ids + [pad] * (length - len(ids)) for ids, _ in chosen]),
            "labels": torch.tensor([labels + [IGNORED] * (length - len(labels)) for _, labels in chosen]),
        }

    batches = Batches(fetch, len(sequences), batch_size)
    # The order that TRL has for this seed. The command line sets bit 31, to keep the data's seed from the model's.
    batches.first_seed = order_seed(seed) % 2**31
    return batches


def _python_reference() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
