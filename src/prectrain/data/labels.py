"""From the label cells of a table to a model's targets: one class, several classes, or numbers."""

import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence

import torch

from prectrain.base.errors import PrectrainError, did_you_mean, warn
from prectrain.data.batches import Fitted
from prectrain.data.table import Row, is_empty

PROBLEMS = ("classification", "multi_label", "regression")

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(E[-+]?\d+)?", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[-+]?\d[\d. ]*(,\d+)+(\.\d+)?")  # 1,5 or 1,500.25: `_number` refuses to guess which
_NO_NUMBER = re.compile(r"nan|-?inf(inity)?|n/?a|null|none|[-?]|#.+", re.IGNORECASE)  # "#DIV/0!" too
_FLAGS = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}
_MOST_RATINGS = 20


def fit_labels(rows: Sequence[Row], columns: Sequence[str], problem: str) -> Fitted:
    """Decide from the training rows what kind of problem they pose, and the names of the model's outputs."""
    if problem == "auto":
        problem = _detect_problem(rows, columns)
    if problem == "regression":
        values = [[_number(row, column) for row in rows] for column in columns]
        scale = [[statistics.fmean(each), statistics.pstdev(each) or 1.0] for each in values]
        return Fitted(classes=list(columns), problem=problem, target_scale=scale)
    if len(columns) == 1:
        labels = [(row, name) for row in rows for name in _names(row, columns[0], problem)]
        return Fitted(classes=_classes(labels), problem=problem, target_scale=None)
    if problem == "classification":
        raise PrectrainError(f"Classification takes one column as data.label, but got {', '.join(columns)}.")
    return Fitted(classes=list(columns), problem=problem, target_scale=None)


def encode_labels(rows: Sequence[Row], columns: Sequence[str], fitted: Fitted) -> torch.Tensor:
    """Return class indices (N,), or else floats (N, outputs): the numbers, or 1 for each class that a row has."""
    classes, problem = fitted["classes"], fitted["problem"]
    if problem == "regression" or len(columns) > 1:
        if len(columns) != len(classes):
            raise PrectrainError(f"data.label names {len(columns)} columns, but the model learnt {', '.join(classes)}.")
        columns = classes if set(columns) == set(classes) else columns  # in the order of the model's outputs
        read = _number if problem == "regression" else _flag
        return torch.tensor([[read(row, column) for column in columns] for row in rows])
    numbers = {_key(name): number for number, name in enumerate(classes)}
    numbers |= {name: number for number, name in enumerate(classes)}

    def index(row: Row, name: str) -> int:
        if (found := numbers.get(name, numbers.get(_key(name)))) is None:
            hint = did_you_mean(name, classes)
            raise PrectrainError(f"{row.place} has the label {name!r}, which the training rows lack.{hint}")
        return found

    indices = [[index(row, name) for name in _names(row, columns[0], problem)] for row in rows]
    if problem == "classification":
        return torch.tensor(indices).flatten()
    targets = torch.zeros(len(rows), len(classes))
    for target, chosen in zip(targets, indices, strict=True):
        target[chosen] = 1
    return targets


def _detect_problem(rows: Sequence[Row], columns: Sequence[str]) -> str:
    cells = [row.get(column) for row in rows for column in columns]
    names = {_spell(cell) for cell in cells if not is_empty(cell)}
    numbers = [name for name in names if _NUMBER.fullmatch(name) or _WITH_COMMA.fullmatch(name)]
    signs_of_measurements = (
        len(numbers) > _MOST_RATINGS,
        len(numbers) > len(rows) / 2,
        any("," in number or not float(number).is_integer() for number in numbers),
    )
    if len(columns) > 1:
        problem = "multi_label" if {name.lower() for name in names} <= _FLAGS.keys() else "regression"
    elif any(isinstance(cell, list) for cell in cells) or all(re.fullmatch(r"\[.*\]", name) for name in names):
        problem = "multi_label"
    elif len(numbers) > len(names) / 2 and sum(signs_of_measurements) >= 2:  # one alone fits class ids or half stars
        problem = "regression"
    else:
        _check_single_labels(names)
        return "classification"
    warn(f"the labels are read as data.problem={problem}.")
    return problem


def _check_single_labels(names: set[str]) -> None:
    """Refuse "news;sport" beside "news" and "sport", which would otherwise be a class of its own."""
    for name in sorted(names):
        if len(parts := _split(name)) > 1 and names.issuperset(parts) and not re.fullmatch(r"[-\d,]+", name):
            raise PrectrainError(
                f"The label {name!r} lists other labels. Add data.problem=multi_label if a row can have several, "
                "or data.problem=classification if that is one class."
            )


def _names(row: Row, column: str, problem: str) -> list[str]:
    """Return the classes that a row has."""
    cell = row.get(column)
    if problem == "classification":
        return [_single(row, column)]
    if isinstance(cell, list) and not any(isinstance(each, list | dict) for each in cell):
        names = [_spell(each) for each in cell if not is_empty(each)]
        if len(names) > len(set(names)) and set(names) <= {"0", "1"}:
            raise PrectrainError(
                f"{row.place} has {cell} as its {column}. List the names of its classes, or give each class a "
                "column of 0 and 1 and list those columns in data.label."
            )
        return names
    return [] if is_empty(cell) else [_spell(part) for part in _split(_single(row, column))]


def _split(text: str) -> list[str]:
    """Split "a;b", "a|b", "a, b" or "['a', 'b']", which is how pandas writes a list."""
    if re.fullmatch(r"\[.*\]", text) and (quoted := re.findall(r"""(["'])(.*?)\1""", text)):
        return [name for _, name in quoted]
    delimiter = next((each for each in ";|" if each in text), ",")
    return [part.strip() for part in text.strip("[]").split(delimiter) if part.strip()]


def _single(row: Row, column: str) -> str:
    cell = row.get(column)
    if isinstance(cell, list | dict):
        raise PrectrainError(f"{row.place} has {cell!r:.80} as its {column}, but needs a single value.")
    if is_empty(cell):
        raise PrectrainError(f"{row.place} has no {column}. Label or remove it.")
    return _spell(cell)


def _number(row: Row, column: str) -> float:
    text = _single(row, column)
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise PrectrainError(
            f"{row.place} has {text!r} as its {column}, but needs a number such as -1234.5, with a decimal point "
            "and no unit or thousands separator. If the labels are classes, set data.problem."
        )
    return float(text)


def _flag(row: Row, column: str) -> float:
    if (text := _single(row, column)).lower() not in _FLAGS:
        raise PrectrainError(f"{row.place} has {text!r} as its {column}, but needs 0 or 1.")
    return _FLAGS[text.lower()]


def _spell(label: object) -> str:
    """Normalise Unicode and spaces. A spreadsheet or pandas may also have written the class 1 as 1.0."""
    name = " ".join(unicodedata.normalize("NFKC", str(label)).replace("\N{MINUS SIGN}", "-").split())
    is_float = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?E\+\d\d)", name, re.IGNORECASE)
    return str(int(float(name))) if is_float and float(name).is_integer() else name


def _key(label: str) -> str:
    """Return what the spellings of one class share.

    Spam, SPAM and "spam." are one word. In a short symbol the case has a meaning: mW and MW, Mb and MB, a and A.
    """
    name = label.rstrip(".") or label
    letters = sum(map(str.isalpha, name))
    is_cased_as_a_word = name in (name.lower(), name.upper(), name.title(), name.capitalize())
    is_word = letters >= 5 or (letters >= 3 and is_cased_as_a_word) or name.lower() in ("no", "ok")
    return name.casefold() if is_word else name


def _classes(labels: Sequence[tuple[Row, str]]) -> list[str]:
    """Return the sorted names of the classes. Of spellings that share a `_key`, the commonest."""
    counts = Counter(name for _, name in labels)
    words = [name for name in counts if not _NUMBER.fullmatch(name)]
    if 0 < len(words) < len(counts) and all(map(_NO_NUMBER.fullmatch, words)):
        row, name = next(each for each in labels if each[1] in words)
        raise PrectrainError(f"{row.place} has the label {name!r} among numbers. Label or remove it.")
    names: dict[str, str] = {}
    by_case: dict[str, str] = {}
    for name, _ in counts.most_common():
        if names.setdefault(_key(name), name) != name:
            warn(f"the label {name!r} is read as {names[_key(name)]!r}.")
        elif by_case.setdefault(name.casefold(), name) != name:
            warn(f"{name!r} and {by_case[name.casefold()]!r} are two classes. If they are one, spell them alike.")
    if len(names) < 2:
        raise PrectrainError(f"The rows have fewer than two different labels: {list(counts)}. Check data.label.")
    if len(names) > _MOST_RATINGS and len(names) > counts.total() / 2:
        raise PrectrainError(
            f"{counts.total()} labels have {len(names)} different values, such as {next(iter(counts))!r:.40}, which "
            "are no classes. Check data.label, or set data.problem to regression or multi_label."
        )
    sizes = Counter(map(_key, counts.elements()))
    if lone := [f"{name!r} in {row.place}" for row, name in labels if sizes[_key(name)] == 1]:
        warn(f"{len(lone)} classes have only one row. Are they mistakes? {', '.join(lone[:3])}.")
    return sorted(names.values(), key=(lambda name: (name.casefold(), name)) if words else float)
