"""Age, PSA, PSA density and PI-RADS, as people write them in a manifest."""

import math
import re
import unicodedata
from functools import partial

import pandas as pd

NAMES = {"age": "age", "psa": "PSA", "psad": "PSA density", "pirads": "PI-RADS"}
_HEADINGS = {
    "age": r"(patient)?age(years)?",
    "psa": r"(total)?psa(total|level|value)?(ngml)?",
    "psad": r"psad(ensity)?(ngml(2|ml|cc))?",
    "pirads": r"(lesion|max|highest)?pirads(v?21?)?(score|category)?",
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")
_UNITS = r"(ng/ml|[uµμ]g/l)\S*|y(ears?|rs?)?"
_UNIT = re.compile(rf"({_UNITS})$", re.IGNORECASE)
# Other words in brackets stay, so that "PSA (free)" is not taken for the PSA.
_UNIT_OR_SCALE = re.compile(rf"[(\[](in_?\s?)?({_UNITS}|v?[\d.-]+)[)\]]")
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "-", "?"}
_PIRADS_WORD = re.compile(r"pi[\W_]?rads(\s*v2([.,][01])?\b)?\W*", re.IGNORECASE)


def meaning(heading: str) -> str | None:
    """Which of "age", "psa", "psad" and "pirads" a column is, whatever its case, punctuation and unit."""
    letters = re.sub(r"[\W_]", "", _UNIT_OR_SCALE.sub("", heading.lower()))
    return next((name for name, pattern in _HEADINGS.items() if re.fullmatch(pattern, letters)), None)


def is_blank(cell: str) -> bool:
    """Whether a cell is empty, or spells a missing value."""
    return cell.strip().lower() in _NO_VALUE


def number(cell: str) -> float:
    """With a decimal point or comma; NaN for anything else."""
    value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell.strip()) else math.nan
    return value if math.isfinite(value) else math.nan


def highest_pirads(cell: str) -> float:
    """From "4", "4,0", "PI-RADS 4" or a list of lesions such as "2,4,N/A"; NaN for anything else."""
    text = re.sub(r"[.,]0+\b|n/a", "", _PIRADS_WORD.sub("", cell).lower())
    scores = [part for part in re.split(r"[,;/\s]+", text) if part]
    return float(max(scores)) if scores and set(scores) <= set("12345") else math.nan


def cell_value(cell: str, name: str | None) -> float:
    """A cell of a column with that `meaning`; NaN if blank, unreadable, or an impossible clinical value."""
    text = unicodedata.normalize("NFKC", cell).strip()
    if name is None:
        return number(text)
    if name == "pirads":
        return highest_pirads(text)
    value = number(text := _UNIT.sub("", text).strip())
    return math.nan if value < 0 or (name == "psa" and _THOUSANDS_OR_DECIMALS.fullmatch(text)) else value


def numbers(cells: pd.Series) -> pd.Series:
    """The `cell_value` of each of a column's cells."""
    return cells.fillna("").map(partial(cell_value, name=meaning(str(cells.name)))).astype(float)


def clinical_cells(cases: pd.DataFrame) -> dict[str, pd.Series]:
    """By `meaning`, the first column of each that holds a value."""
    found: dict[str, pd.Series] = {}
    for heading in cases.columns:
        if (name := meaning(heading)) and numbers(cases[heading]).notna().any():
            found.setdefault(name, cases[heading])
    return found
