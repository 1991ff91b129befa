"""Age, PSA, PSA density and PI-RADS, as people write them in a manifest."""

import math
import re
import unicodedata

import pandas as pd

_HEADINGS = {
    "age": r"(patient)?age(years)?",
    "psa": r"(total)?psa(level|value|ngml)?",
    "psad": r"psad(ensity)?(ngml(2|ml|cc))?",
    "pirads": r"(lesion|max|highest)?pirads(v?21?)?(score|category)?",
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_UNIT = re.compile(r"\s*([nuµμ]g/m?l\S*|y(ears?)?)\s*$", re.IGNORECASE)
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-"}
_PIRADS_WORD = re.compile(r"pi[\W_]?rads(\s*v2([.,][01])?\b)?\W*", re.IGNORECASE)


def meaning(heading: str) -> str | None:
    """Which of "age", "psa", "psad" and "pirads" a column is, whatever its case, punctuation and unit."""
    letters = re.sub(r"\(.*\)|\[.*\]|[\W_]", "", heading.lower())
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


def numbers(cells: pd.Series) -> pd.Series:
    """A column's values; NaN where blank or unreadable, or where a clinical value is negative."""
    name = meaning(str(cells.name))
    text = cells.fillna("").map(
        lambda cell: unicodedata.normalize("NFKC", _UNIT.sub("", cell) if name else cell)
    )
    values = text.map(highest_pirads if name == "pirads" else number).astype(float)
    return values.where(values >= 0) if name else values


def clinical_cells(cases: pd.DataFrame) -> dict[str, pd.Series]:
    """By `meaning`, the first column of each that holds a value."""
    found: dict[str, pd.Series] = {}
    for heading in cases.columns:
        if (name := meaning(heading)) and numbers(cases[heading]).notna().any():
            found.setdefault(name, cases[heading])
    return found
