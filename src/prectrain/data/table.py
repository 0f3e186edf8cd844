"""The rows of a CSV, TSV, JSON, JSON Lines, Parquet or Excel file. Each is read whole, or the file is refused."""

import csv
import io
import json
import math
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from prectrain.base.errors import PrectrainError, did_you_mean
from prectrain.base.extras import import_extra
from prectrain.data.files import read_bytes, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
_MOST_TITLE_ROWS = 20

Grid = Sequence[Sequence[object]]


class Row(NamedTuple):
    place: str  # such as "reviews.csv row 7", numbered as a spreadsheet or an editor shows it
    cells: dict[str, object]  # by column, as the file spells it. Those of a CSV file stay text.

    def get(self, column: str) -> object:
        """Return the cell in `column`, in whatever case and spacing the file names it, or None."""
        names = _matching(column, tuple(self.cells))
        if len(names) > 1:
            raise PrectrainError(f"{self.place} has {len(names)} columns named {column!r}. Rename all but one.")
        return self.cells[names[0]] if names else None

    @property
    def is_blank(self) -> bool:
        return all(map(is_empty, self.cells.values()))


def read_table(path: Path, wanted: Collection[str], encoding: str) -> list[Row]:
    """Return the rows of a file, with all their columns. The header is the row that names most of `wanted`."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        rows = _read_parquet(path)
    elif suffix in WORKBOOK_SUFFIXES:
        rows = _read_workbook(path, wanted)
    elif not (text := read_text(path, encoding)).strip():
        raise PrectrainError(f"{path} is empty.")
    elif suffix in JSON_SUFFIXES or looks_like_json(text):
        rows = _parse_json(path, text)
    else:
        with _unlimited_cells(len(text)):
            rows = _parse_delimited(path, text, wanted)
    if not rows:
        raise PrectrainError(f"{path} has no rows.")
    return rows


def require_columns(path: Path, rows: Iterable[Row], columns: Iterable[str], advice: str) -> None:
    names = _columns(rows)
    for column in columns:
        if not _matching(column, names):
            raise PrectrainError(
                f"{path} has no column {column!r}.{did_you_mean(column, names)} Its columns are "
                f"{json.dumps(names, ensure_ascii=False)[:300]}. {advice}"
            )


def aligned_cells(rows: Sequence[Row]) -> list[dict[str, object]]:
    """Return the cells of each row under the same keys, as JSON records may each have their own."""
    names = _columns(rows)
    return [row.cells if tuple(row.cells) == names else dict.fromkeys(names) | row.cells for row in rows]


def is_empty(cell: object) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text))


def _columns(rows: Iterable[Row]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for row in rows for name in row.cells))


@lru_cache(maxsize=256)
def _matching(column: str, names: tuple[str, ...]) -> list[str]:
    return [column] if column in names else [name for name in names if _plain(name) == _plain(column)]


def _plain(name: object) -> str:
    return " ".join(str(name).replace("_", " ").replace("-", " ").split()).casefold()


# Files of records


def _read_parquet(path: Path) -> list[Row]:
    arrow, parquet = import_extra("pyarrow", "text"), import_extra("pyarrow.parquet", "text")
    try:
        records = parquet.read_table(arrow.BufferReader(read_bytes(path))).to_pylist()
    except (arrow.ArrowException, OSError) as error:
        raise PrectrainError(f"{path} is no readable Parquet file: {error}") from None
    return [Row(f"{path} row {number}", record) for number, record in enumerate(records, 1)]


def _parse_json(path: Path, text: str) -> list[Row]:
    """Parse objects that follow each other, as in JSON Lines, or one list of objects."""
    decoder, spaces = json.JSONDecoder(strict=False), re.compile(r"\s*")
    values: list[tuple[str, object]] = []
    line, counted, end = 1, 0, 0
    while (start := spaces.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and text[start] == "[":
                raise PrectrainError(f"{path} is no valid JSON: {error}") from None
            shown = text[start : start + 80].partition("\n")[0]
            raise PrectrainError(f"{path} line {line} is not one JSON object ({error}): {shown}") from None
        values.append((f"{path} line {line}", value))
    if len(values) == 1 and isinstance(values[0][1], list):
        values = [(f"{path} row {number}", value) for number, value in enumerate(values[0][1], 1)]
    rows = []
    for place, value in values:
        if not isinstance(value, dict):
            raise PrectrainError(f"{place} is not one JSON object: {json.dumps(value)[:80]}")
        rows.append(Row(place, value))
    return rows


# Files of cells under a header


def _find_header(grid: Grid, wanted: Collection[str]) -> tuple[int, int]:
    """Return how many of `wanted` the best row names, and its index. Rows above it are titles."""
    names = set(map(_plain, wanted))
    scores = {
        index: len(names & {_plain(cell) for cell in cells if not is_empty(cell)})
        for index, cells in enumerate(grid[:_MOST_TITLE_ROWS])
        if not all(map(is_empty, cells))
    }
    index = max(scores, key=scores.__getitem__, default=0)
    return scores.get(index, 0), index


def _trimmed(cells: Sequence[object]) -> Sequence[object]:
    end = len(cells)
    while end and is_empty(cells[end - 1]):
        end -= 1
    return cells[:end]


def _under_header(source: str, grid: Grid, header: int, width: int, wanted: Collection[str]) -> list[Row]:
    """Name the first `width` cells of each row after `header`. A column without a name of its own is numbered."""
    names: list[str] = []
    for index, cell in zip_longest(range(width), grid[header][:width]):
        name = "" if is_empty(cell) else str(cell).strip()
        if name in names and _plain(name) in map(_plain, wanted):
            raise PrectrainError(f"{source} has several columns named {name!r}. Rename all but one.")
        names.append(name if name and name not in names else f"{name or 'column'} {index + 1}")
    return [
        Row(f"{source} row {number}", dict(zip_longest(names, cells[:width], fillvalue="")))
        for number, cells in enumerate(grid[header + 1 :], header + 2)
        if width == 1 or len(cells) > 1 or _trimmed(cells)  # an empty line is a row only in a single column
    ]


def _read_workbook(path: Path, wanted: Collection[str]) -> list[Row]:
    """Read the one sheet that has the columns."""
    openpyxl = import_extra("openpyxl", "text")
    try:
        book = openpyxl.load_workbook(io.BytesIO(read_bytes(path)), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs record too few rows
            sheets[sheet.title] = _trimmed_grid([_trimmed(cells) for cells in sheet.values])
    except (zipfile.BadZipFile, KeyError, OSError, ValueError, SyntaxError) as error:
        raise PrectrainError(
            f"{path} is no readable Excel workbook ({error}). Save it again as .xlsx with no password, or as CSV."
        ) from None
    if not (found := {title: _find_header(grid, wanted) for title, grid in sheets.items() if grid}):
        raise PrectrainError(f"{path} is empty.")
    most = max(score for score, _ in found.values())
    title, *others = (title for title, (score, _) in found.items() if score == most)
    if most and others:
        raise PrectrainError(
            f"The sheets {title!r} and {others[0]!r} of {path} both have the columns. Give each a file of its own."
        )
    grid, header = sheets[title], found[title][1]
    return _under_header(str(path), grid, header, max(map(len, grid[header:])), wanted)


def _trimmed_grid(grid: list[Sequence[object]]) -> Grid:
    while grid and not grid[-1]:
        grid.pop()
    return grid


@contextmanager
def _unlimited_cells(size: int) -> Iterator[None]:
    """Lift the csv module's limit on a cell's length, which is one for the whole process."""
    before = csv.field_size_limit(min(size, 2**31 - 1))
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _reader(text: str, delimiter: str, quotes: bool = True, strict: bool = False) -> Iterator[list[str]]:
    # Spaces after a delimiter belong to the cell, unless the first line has them too, or a quoted cell follows them.
    is_spaced = delimiter != "\t" and re.search(rf'\A.*[{delimiter}] |[{delimiter}] +"(?!")', text)
    return csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=bool(is_spaced),
        strict=strict,
    )


def _parse_delimited(path: Path, text: str, wanted: Collection[str]) -> list[Row]:
    text = text.rstrip("\n").removesuffix("\n```")  # the end of a block pasted from Markdown, whose start is a title
    delimiter, header, width = _find_delimiter(text, wanted)
    is_tsv = delimiter == "\t" or (width == 1 and path.suffix.lower() == ".tsv")
    try:
        grid = _quoted_grid(path, text, delimiter, header, width)
    except PrectrainError:
        # Spreadsheets quote the cells of a TSV file. Other programs do not, and then each line is a whole row.
        grid = list(_reader(text, delimiter, quotes=False))
        if not is_tsv or any(0 < len(cells) < width for cells in grid[header:]):
            raise
    _check_widths(path, grid, delimiter, header, width)
    return _under_header(str(path), grid, header, width, wanted)


def _check_widths(path: Path, grid: Grid, delimiter: str, header: int, width: int) -> None:
    """Refuse a row that a delimiter in its text has shifted. Empty cells at the end of a row are harmless.

    Where other rows leave the last column empty, a shifted row ends in an empty cell too, but is longer than they are.
    """
    lengths = (len(cells) for cells in grid[header + 1 :] if len(cells) >= width > len(_trimmed(cells)) > 0)
    longest = min(lengths, default=math.inf)
    for number, cells in enumerate(grid[header + 1 :], header + 2):
        if len(_trimmed(cells)) > width or (len(cells) > longest and _trimmed(cells)):
            raise PrectrainError(
                f"{path} row {number} has {len(cells)} cells, but the header has {width}. "
                f"Put text that holds {delimiter!r} in double quotes."
            )


def _find_delimiter(text: str, wanted: Collection[str]) -> tuple[str, int, int]:
    """Return the delimiter under which a row names most of `wanted`, that row's index, and its number of cells."""
    readings = []
    for delimiter in _DELIMITERS:
        grid = list(islice(_reader(text, delimiter), _MOST_TITLE_ROWS))
        score, header = _find_header(grid, wanted)
        readings.append(((score, -header, len(grid[header])), delimiter, header, grid[header]))
    _, delimiter, header, names = max(readings, key=lambda reading: reading[0])
    return delimiter if len(names) > 1 else _NO_DELIMITER, header, len(_trimmed(names))


def _quoted_grid(path: Path, text: str, delimiter: str, header: int, width: int) -> list[list[str]]:
    """Parse with quoting, and refuse a stray quotation mark, which would take the rows after it for one cell."""
    advice = 'Put that cell in double quotes, and write each " inside it as "".'
    grid: list[list[str]] = []
    try:
        for cells in _reader(text, delimiter, strict=True):
            grid.append(cells)  # one by one, to know which row fails
    except csv.Error as error:
        raise PrectrainError(
            f"{path} row {len(grid) + 1} opens a quotation that does not end with its cell ({error}). {advice}"
        ) from None
    values = {cell for cells in grid[header + 1 :] for cell in cells if cell.strip()}
    for number, cells in enumerate(grid[header + 1 :], header + 2):
        if width > 1 and (swallowed := _swallowed_rows(cells, delimiter, width, values)):
            raise PrectrainError(
                f"{path} row {number} opens a quotation that swallows the {swallowed} rows after it. {advice}"
            )
    return grid


def _swallowed_rows(cells: list[str], delimiter: str, width: int, values: Collection[str]) -> int:
    """Count the further lines of a cell, if each looks like a row of the table, whose cells are `values`."""
    column = next((at for at, cell in enumerate(cells) if "\n" in cell), None)
    if column is None:
        return 0
    lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line]
    if any(len(line) < width for line in lines):
        return 0
    # Prose may well have a comma in each line, but not a label or an id in the same place beside it.
    others = [*range(min(column, width)), *range(max(column + 1 - len(cells), -width), 0)]
    has_column = any(all(line[at].strip() in values or line[at].isdigit() for line in lines) for at in others)
    return len(lines) - 1 if has_column or delimiter == "\t" else 0
