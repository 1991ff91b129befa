"""Reading CSV and Excel tables as people and spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from analysis.errors import InputError
from analysis.files import unescape_cell
from cspca.data.limits import MAX_TABLE_BYTES, check_bytes
from cspca.data.sources import Source
from cspca.data.workbooks import WORKBOOK_SUFFIXES, read_sheets

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-"}
_TRUTH = {"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}


@dataclass(frozen=True)
class Row:
    """A table's cells by column, with the place that messages cite."""

    where: str
    """The file and line, for messages."""
    cells: dict[str, str]

    def value(self, column: str) -> str:
        """The cell, or "" where it is absent or spells a missing value."""
        cell = self.cells.get(column, "")
        return "" if cell.lower() in _NO_VALUE else cell

    def source(self, column: str, folder: Path) -> Source | None:
        return Source.from_cell(cell, folder) if (cell := self.value(column)) else None

    def whole_number(self, column: str, highest: int) -> int | None:
        if not (cell := self.value(column)):
            return None
        number = _number(cell)
        if not (number.is_integer() and 0 <= number <= highest):
            raise InputError(f"{self.where}: {column} is {cell!r}; use a whole number from 0 to {highest}")
        return int(number)

    def truth(self, column: str) -> int | None:
        if not (cell := self.value(column)):
            return None
        number = _TRUTH.get(cell.lower(), _number(cell))
        if number not in (0, 1):
            raise InputError(f"{self.where}: {column} is {cell!r}; use 0/1, yes/no or true/false")
        return int(number)


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def read_text(path: Path) -> str:
    """UTF-8 with or without a byte order mark, up to `MAX_TABLE_BYTES`."""
    try:
        check_bytes(path.stat().st_size, MAX_TABLE_BYTES, path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_rows(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The rows below the header, which is the first line that names `required[0]`.

    Known columns are matched whatever their case and spacing. Others are renamed to lower_case.
    """
    known = {_letters(name): name for name in (*required, *optional)}
    try:
        header, lines = _find_header(path, required[0])
        columns = [known.get(_letters(name), re.sub(r"[\s_-]+", "_", name.lower())) for name in header]
        _check_columns(path, columns, required)
        return [
            _row(f"{path}, line {number}", columns, cells)
            for number, cells in lines
            if any(cells) and cells != header  # Tables that were joined repeat their header.
        ]
    except csv.Error as error:
        raise InputError(f"{path}: is not a well-formed CSV table ({error})") from error


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _lines(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for cells in reader:
        yield reader.line_num, [unescape_cell(cell.strip()) for cell in cells]


def _find_header(path: Path, key: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        for sheet in read_sheets(path):
            for place, (_, cells) in enumerate(sheet[:_MAX_TITLE_ROWS]):
                if _letters(key) in map(_letters, cells):
                    return cells, iter(sheet[place + 1 :])
        raise InputError(f"{path}: no sheet has a header row with a {key} column")
    text = read_text(path)
    for delimiter in _DELIMITERS:
        for place, (_, cells) in enumerate(islice(_lines(text, delimiter, strict=False), _MAX_TITLE_ROWS)):
            if _letters(key) in map(_letters, cells):
                # Strictly, so that an unclosed quote cannot swallow the rows after it.
                return cells, islice(_lines(text, delimiter, strict=True), place + 1, None)
    raise InputError(f"{path}: found no header row with a {key} column")


def _check_columns(path: Path, columns: list[str], required: Sequence[str]) -> None:
    if missing := [name for name in required if name not in columns]:
        raise InputError(f"{path}: no column {', '.join(missing)}; it has {', '.join(columns)}")
    seen = set()
    for name in filter(None, columns):
        if name in seen:
            raise InputError(f"{path}: two columns are named {name}")
        seen.add(name)


def _row(where: str, columns: list[str], cells: list[str]) -> Row:
    if any(cells[len(columns) :]):
        raise InputError(f"{where}: has more cells than the header; quote any cell that holds the separator")
    return Row(where, {name: cell for name, cell in zip_longest(columns, cells, fillvalue="") if name})
