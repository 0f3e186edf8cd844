"""Records for a language model: conversations, prompts with completions, or texts. Only answers are learnt.

The shapes and their tokens are those of TRL's `SFTTrainer`.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jinja2 import TemplateError

from prectrain.base.errors import PrectrainError, did_you_mean, warn
from prectrain.data.batches import Batches, Keywords
from prectrain.data.files import File, as_path, read_text
from prectrain.data.table import TABLE_SUFFIXES, Row, aligned_cells, is_empty, looks_like_json, read_table

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100  # the label of a token that the loss leaves out
_KEYS = ("messages", "prompt", "completion", "text")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# It needs no new token, whose embedding LoRA could not train. An answer ends with the model's own end of text.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)

Message = dict[str, Any]  # a role, a content, and whatever else the model's template reads


class Tokens(NamedTuple):
    ids: list[int]
    labels: list[int]  # the same ids, or IGNORED. The model shifts them.

    @property
    def counted(self) -> int:
        return sum(label != IGNORED for label in self.labels[1:])  # nothing predicts the first token


def read_records(path: Path, encoding: str) -> list[Row] | str:
    """Return the records of a table or of JSON under any name, or else the file's text."""
    if path.suffix.lower() in TABLE_SUFFIXES or looks_like_json(text := read_text(path, encoding)):
        return read_table(path, _KEYS, encoding)
    return text


def has_conversations(rows: Sequence[Row]) -> bool:
    return any(isinstance(_cell(row, key), list) for row in rows for key in ("messages", "prompt"))


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        warn(f"{tokenizer.name_or_path} has no chat template, so its turns start with 'User:' and 'Assistant:'.")
        tokenizer.chat_template = _PLAIN_TEMPLATE


def _cell(row: Row, key: str) -> object:
    """Return a cell, or None for an empty one. A CSV file holds messages as JSON, or as pandas prints them."""
    cell = row.get(key)
    if key != "text" and isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(cell.strip())
        raise PrectrainError(f"{row.place} has messages as its {key}, but they are no valid JSON: {cell:.80}")
    return None if is_empty(cell) else cell


def tokenize_records(rows: Sequence[Row], tokenizer: PreTrainedTokenizerBase, context: int) -> list[list[Tokens]]:
    """Return the sequences of each record, cut to `context`, and say how much of them the model learns from."""
    rows = [row for row in rows if not row.is_blank] or rows
    if has_conversations(rows):
        ensure_chat_template(tokenizer)
    records, cut, unanswered = [], [], []
    for row in rows:
        whole = _tokenize(row, tokenizer)
        if any(len(each.ids) > context for each in whole):
            cut.append(row)
        sequences = [Tokens(each.ids[:context], each.labels[:context]) for each in whole]
        if sequences := [each for each in sequences if each.counted]:
            records.append(sequences)
        else:
            unanswered.append(row)
    if not records:
        raise PrectrainError(
            f"No record has any of its answer in the first {context} tokens, as in {rows[0].place}. Raise data.context."
        )
    kept = [each for sequences in records for each in sequences]
    counted, total = sum(each.counted for each in kept), sum(len(each.ids) for each in kept)
    summary = f"{len(rows):,} rows: {counted:,} of {total:,} tokens count in the loss, and {len(cut):,} rows were cut"
    summary += f" to data.context={context}, the first being {cut[0].place}." if cut else "."
    if unanswered:
        summary += f" {len(unanswered):,} have no answer left and are skipped, the first being {unanswered[0].place}."
    warn(summary)
    return records


def _tokenize(row: Row, tokenizer: PreTrainedTokenizerBase) -> list[Tokens]:
    messages, prompt, completion, text = (_cell(row, key) for key in _KEYS)
    if messages is not None:
        return _tokenize_chat(row, tokenizer, _messages(row, messages), first_answer=0)
    if isinstance(prompt, list) and completion is not None:
        asked = _messages(row, prompt)
        answer = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
        return _tokenize_chat(row, tokenizer, asked + _messages(row, answer), first_answer=len(asked))
    if isinstance(prompt, str | int | float) and isinstance(completion, str | int | float):
        ids = _tokenize_with_end(tokenizer, f"{prompt}{completion}")
        start = _common_prefix(tokenizer(str(prompt), verbose=False)["input_ids"], ids)
        return [Tokens(ids, [IGNORED] * start + ids[start:])]
    if isinstance(text, str) and prompt is None and completion is None:
        ids = _tokenize_with_end(tokenizer, text)
        return [Tokens(ids, ids)]
    raise _wrong_shape(row, '"messages", or "prompt" and "completion", or "text"')


def _tokenize_with_end(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """End the text with the end token, so that the model learns to stop."""
    end = tokenizer.eos_token or ""
    return tokenizer(text.removesuffix(end) + end, verbose=False)["input_ids"]


def _tokenize_chat(
    row: Row, tokenizer: PreTrainedTokenizerBase, messages: list[Message], first_answer: int
) -> list[Tokens]:
    """Label the tokens that each answer adds to its prompt.

    A conversation is one sequence, unless the template writes an earlier turn differently once another follows, as
    those that drop past reasoning do. Then that turn gets a sequence of its own, as the model would generate it.
    """
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at >= first_answer]
    if not turns or turns[0] == 0:
        raise PrectrainError(f"{row.place} needs a prompt, and after it a message with the role 'assistant'.")
    sequences: list[Tokens] = []
    for turn in reversed([turn for turn in turns if messages[turn].get("weight") != 0]):
        ids, marks = _render(row, tokenizer, messages[: turn + 1], with_marks=first_answer == 0)
        start = _common_prefix(_render(row, tokenizer, messages[:turn], as_prompt=True)[0], ids)
        if not sequences or sequences[-1].ids[: len(ids)] != ids:
            sequences.append(Tokens(ids, [IGNORED] * len(ids)))
        for at in range(start, len(ids)):
            if marks is None or marks[at]:
                sequences[-1].labels[at] = ids[at]
    return sequences


def _render(
    row: Row,
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    as_prompt: bool = False,
    with_marks: bool = False,
) -> tuple[list[int], list[int] | None]:
    """Apply the chat template. Return the tokens, and which are the assistant's if the template marks them."""
    try:
        tools: Any = json.loads(cell) if isinstance(cell := row.get("tools"), str) and cell else cell
        with_marks = with_marks and "endgeneration" in tokenizer.get_chat_template(tools=tools or None)
        rendered: Any = tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            add_generation_prompt=as_prompt,
            return_dict=True,
            return_assistant_tokens_mask=with_marks,
            tokenizer_kwargs={"verbose": False},
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise PrectrainError(f"The model's chat template refuses {row.place}: {error}") from None
    return rendered["input_ids"], rendered.get("assistant_masks")


def _common_prefix(first: list[int], second: list[int]) -> int:
    """Count the tokens that both start with. A prompt's last token may merge with the start of its answer."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _messages(row: Row, cell: object) -> list[Message]:
    shape = 'a list such as [{"role": "user", "content": "..."}, ...]'
    if not isinstance(cell, list) or not cell or not all(isinstance(each, dict) for each in cell):
        raise PrectrainError(f"{row.place} has {cell!r:.80} as its messages, but needs {shape}.")
    messages = []
    for number, given in enumerate(cell, 1):
        message = {key.lower(): value for key, value in given.items() if value is not None}  # Parquet fills in nulls
        role, content = str(message.get("role")).strip().lower(), message.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "".join(str(part["text"]) for part in content)
        elif is_empty(content) and "tool_calls" in message:
            content = ""
        if "role" not in message or not isinstance(content, str):
            raise PrectrainError(f"Message {number} of {row.place} needs a role and a text as content: {given!r:.80}")
        if role not in _ROLES:
            raise PrectrainError(
                f"Message {number} of {row.place} has the role {role!r}.{did_you_mean(role, _ROLES)} "
                f"The roles are {', '.join(_ROLES)}."
            )
        if role == "assistant" and is_empty(content) and "tool_calls" not in message:
            raise PrectrainError(f"Message {number} of {row.place} is an empty answer. Fill it in, or remove it.")
        messages.append(message | {"role": role, "content": content})
    return messages


def _wrong_shape(row: Row, wanted: str) -> PrectrainError:
    found = ", ".join(f"{key!r} (empty)" if is_empty(cell) else repr(key) for key, cell in row.cells.items())
    return PrectrainError(f"{row.place} has {found[:200] or 'no keys'}, but a record needs {wanted}.")


def read_prompts(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | None = None,
    path: File | None = None,
    chat: bool = False,
    batch_size: int = 8,
    encoding: str = "utf-8-sig",
) -> Batches[Keywords]:
    """Return one `prompt`, or those of a file, padded on the left for a model to continue.

    Args:
        path: a text file with a prompt on each line, or records with "messages", "prompt" or "text".
        chat: take each text for a user's message, as a model that was trained on conversations expects.
    """
    if path is None:
        rows = [Row("The prompt", {"prompt": str(prompt)})]
    elif isinstance(found := read_records(as_path(path), encoding), str):
        lines = enumerate(found.split("\n"), 1)
        rows = [Row(f"{path} line {number}", {"prompt": line}) for number, line in lines if line.strip()]
    else:
        rows = found
    if not rows:
        raise PrectrainError(f"{path} has no prompts.")
    if chat or has_conversations(rows):
        ensure_chat_template(tokenizer)
    ids = [_prompt_ids(row, tokenizer, chat) for row in rows]

    def fetch(indices: torch.Tensor) -> Keywords:
        chosen = {"input_ids": [ids[index] for index in indices.tolist()]}
        return dict(tokenizer.pad(chosen, padding_side="left", return_attention_mask=True, return_tensors="pt"))

    batches = Batches(fetch, len(rows), batch_size)
    batches.rows = aligned_cells(rows)
    return batches


def _prompt_ids(row: Row, tokenizer: PreTrainedTokenizerBase, chat: bool) -> list[int]:
    keys = [key for key in ("messages", "prompt", "text") if row.get(key) is not None]
    cell = next((found for key in keys if (found := _cell(row, key)) is not None), "")
    if not keys or isinstance(cell, dict):
        raise _wrong_shape(row, '"messages", "prompt" or "text"')
    if isinstance(cell, list):
        messages = _messages(row, cell)
        if len(messages) > 1 and messages[-1]["role"] == "assistant":  # a training record, whose answer is asked for
            messages.pop()
    elif chat:
        messages = [{"role": "user", "content": str(cell)}]
    else:  # an empty prompt asks for the start of a text
        return tokenizer(str(cell), verbose=False)["input_ids"] or [tokenizer.eos_token_id]
    return _render(row, tokenizer, messages, as_prompt=True)[0]
