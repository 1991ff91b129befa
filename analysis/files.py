"""Writing files whole or not at all, and tables that are safe to open in a spreadsheet."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError, WriteError

# Text that starts with the quote is escaped too, which makes the escape reversible.
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r']")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in whatever the system refuses, since the error of a full disk names no file."""
    try:
        yield
    except WriteError:
        raise
    except (OSError, RuntimeError) as error:
        # torch.save raises an error of its own while it cleans up after the system's.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        # NumPy reports a short write with neither number nor name.
        reason = cause.strerror or f"{cause}; is the disk full?"
        raise WriteError(cause.errno, f"cannot be written ({reason})", str(path)) from error


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffixes, which replaces `path` if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}-{path.name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            scratch.replace(path)
    finally:
        with suppress(OSError):  # On a read-only disk even removing an absent file fails.
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8, whole or not at all."""
    with written_whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON: an undefined value must be `None`, never NaN."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False, ensure_ascii=False) + "\n")


def escape_cell(cell: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA_START.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def unescape_cell(cell: str) -> str:
    """Undo `escape_cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA_START.match(cell[1:]) else cell


def table_text(table: pd.DataFrame) -> str:
    """CSV in which no text is a formula."""
    # Object cells keep whole numbers whole in a column that has blanks.
    rows = [[escape_cell(cell) for cell in row] for row in table.itertuples(index=False)]
    safe = pd.DataFrame(rows, columns=[escape_cell(name) for name in table.columns], dtype=object)
    return safe.to_csv(index=False, lineterminator="\r\n")  # So that a stray \r is quoted too.


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table_text`, whole or not at all."""
    write_text(path, table_text(table))


def read_table(path: Path) -> pd.DataFrame:
    """Read what `write_table` wrote, every cell as text, so that ids keep their leading zeros."""
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read this table ({error})") from error
    return table.rename(columns=unescape_cell).map(unescape_cell)
