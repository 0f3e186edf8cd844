"""Named columns of a CSV, TSV, JSON Lines or Parquet file, read by the `datasets` library."""

import csv
import glob
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.base.extras import import_extra
from prectrain.data.text import wrong_encoding

_DELIMITERS = ",\t;|"
_JSON_LINES = (".jsonl", ".ndjson")
_MOST_TITLE_LINES = 20


class TableRow(NamedTuple):
    place: str  # such as "reviews.csv row 7"
    cells: list[Any]


def read_table(path: Path, columns: Sequence[str], encoding: str) -> list[TableRow]:
    """Return the cells of `columns` in each row that is not empty. Those of a CSV file stay text."""
    if not path.is_file():
        raise PrectrainError(f"There is no file {path}. Name a CSV or JSON Lines file.")
    if not path.stat().st_size:
        raise PrectrainError(f"{path} is empty.")
    datasets = import_extra("datasets", "text")
    first, pattern = 1, glob.escape(str(path))  # the library would take data[1].csv as a glob
    with _reading(datasets, path) as options:
        if path.suffix.lower() == ".parquet":
            table = datasets.Dataset.from_parquet(pattern, **options)
            names = table.column_names
        elif path.suffix.lower() in (".json", *_JSON_LINES):
            table = datasets.Dataset.from_json(pattern, encoding=encoding, **options)
            names = table.column_names
        else:
            line, delimiter, names = _find_header(path, columns, encoding)
            # The header is read as a row: pandas takes a first row longer than its header to have an index.
            numbered = {str(index): datasets.Value("string") for index in range(len(names))}
            table = datasets.Dataset.from_csv(
                pattern,
                features=datasets.Features(numbered),
                header=None,
                names=list(numbered),
                sep=delimiter,
                skiprows=line,
                encoding=encoding,
                na_filter=False,  # "NA", "null" and "None" are words too
                skip_blank_lines=False,  # so that rows are numbered as a spreadsheet shows them
                skipinitialspace=delimiter != "\t",
                **options,
            )
            table, first = (table.select(range(1, len(table))) if len(table) > 1 else table.select([]), line + 2)
        wanted = [table.column_names[_position(path, column, names)] for column in columns]
        cells = zip(*(table[name][:] for name in wanted), strict=True)
        rows = [TableRow(f"{path} row {number}", list(each)) for number, each in enumerate(cells, first)]
    if not (rows := [row for row in rows if not all(map(is_empty, row.cells))]):
        raise PrectrainError(f"{path} has no rows.")
    return rows


def is_empty(cell: object) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


@contextmanager
def _reading(datasets: Any, path: Path) -> Iterator[dict[str, Any]]:
    """Yield options that leave nothing in the library's cache, and explain a file that it refuses."""
    try:
        with tempfile.TemporaryDirectory() as cache:
            yield {"cache_dir": cache, "keep_in_memory": True}
    except PrectrainError:
        raise
    except Exception as error:  # the library passes on whatever pandas or Arrow raised
        cause = error.__cause__ or error
        if isinstance(cause, UnicodeError) or "unknown encoding" in str(cause):
            raise wrong_encoding(path, cause) from None
        if path.suffix.lower() in _JSON_LINES:
            _check_lines(path)
        advice = " Put text that holds the delimiter in double quotes." * ("fields in line" in str(cause))
        raise PrectrainError(f"Could not read {path}: {str(cause).strip().rstrip('.')}.{advice}") from None


def _check_lines(path: Path) -> None:
    """Name the line at fault. Arrow counts rows from the start of the block that it was parsing."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                is_sound = not line.strip() or isinstance(json.loads(line), dict)
            except ValueError:
                is_sound = False
            if not is_sound:
                shown = line.decode(errors="replace").strip()[:80]
                raise PrectrainError(f"{path} line {number} is not one JSON object: {shown}") from None


def _find_header(path: Path, columns: Sequence[str], encoding: str) -> tuple[int, str, list[str]]:
    """Return the first line that names every column, the delimiter with which it does, and its names."""
    with path.open(encoding=encoding) as file:
        lines = list(islice(file, _MOST_TITLE_LINES))
    delimiters = "\t" * (path.suffix.lower() == ".tsv") + _DELIMITERS
    readings = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t")))
        for number, line in enumerate(lines)
        for delimiter in delimiters
    ]
    if not readings:
        raise PrectrainError(f"{path} is empty.")
    wanted = set(map(_plain, columns))
    found = max(readings, key=lambda reading: len(wanted & set(map(_plain, reading[2]))))
    if not wanted & set(map(_plain, found[2])):
        found = max(readings[: len(delimiters)], key=lambda reading: len(reading[2]))
    for column in columns:
        _position(path, column, found[2])
    return found


def _position(path: Path, column: str, names: Sequence[str]) -> int:
    found = [at for at, name in enumerate(names) if name == column] or [
        at for at, name in enumerate(names) if _plain(name) == _plain(column)
    ]
    if len(found) > 1:
        raise PrectrainError(f"{path} has {len(found)} columns named {column!r}. Rename all but one.")
    if not found:
        raise PrectrainError(
            f"{path} has no column {column!r}.{did_you_mean(column, names)} Its columns are "
            f"{json.dumps(list(names), ensure_ascii=False)[:300]}. Set data.text and data.label."
        )
    return found[0]


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").split()).casefold()
