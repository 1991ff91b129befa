"""The cells of an Excel workbook, as the text that its user sees."""

import datetime
import re
import warnings
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl

from analysis.errors import InputError
from analysis.files import unescape_cell
from cspca.data.limits import MAX_TABLE_BYTES, MAX_WORKBOOK_CELLS, check_bytes

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
Sheet = list[tuple[int, list[str]]]
"""The rows that are not empty, each with its number."""


def read_sheets(path: Path) -> list[Sheet]:
    """The sheets that are not hidden, in order."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_bytes(
                sum(entry.file_size for entry in archive.infolist()), MAX_TABLE_BYTES, f"{path}, unpacked"
            )
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and extensions that openpyxl drops.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            shown = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return [_rows(values[title], formulas[title], path) for title in shown]
    except InputError:
        raise
    except Exception as error:  # Each of the zip, XML and workbook layers has errors of its own.
        raise InputError(f"{path}: cannot be read as an Excel workbook ({error})") from error


def _rows(values: Any, formulas: Any, path: Path) -> Sheet:
    rows, count = [], 0
    values.reset_dimensions()  # Many programs state them wrongly.
    formulas.reset_dimensions()
    for number, (cells, written) in enumerate(zip(values.rows, formulas.rows, strict=True), start=1):
        if (count := count + max(len(cells), 1)) > MAX_WORKBOOK_CELLS:
            raise InputError(f"{path}: a sheet is over the limit of {MAX_WORKBOOK_CELLS:,} cells")
        for cell, formula in zip(cells, written, strict=True):
            # A formula that gave the empty text has the type "str".
            if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise InputError(
                    f"{path}: the formula in {formula.coordinate} has no stored value; save it in Excel"
                )
        if any(texts := [_text(cell) for cell in cells]):
            rows.append((number, texts))
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    elif type(value) in (int, float) and value % 1 == 0:
        # An id such as 007 is kept as the number 7 and a format that pads it.
        width = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0
        value = f"{int(value):0{width}}"
    return "" if value is None else unescape_cell(str(value).strip())
