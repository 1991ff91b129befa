"""A table whose cells keep their meaning until they are written as HTML or as CSV."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from analysis.bootstrap import Estimate, Interval
from analysis.decision import probability_in_words
from analysis.errors import UndefinedError
from analysis.significance import seed_summary

LONGEST_WORD = 16
"""A longer word of text may be broken across lines."""


class OverSeeds(NamedTuple):
    """A mean with its deviation, which one seed does not have."""

    mean: float
    sd: float | None


class Tally(NamedTuple):
    """In how many of the planned runs something held. The rest are those in which it did not."""

    held: int
    planned: int
    undefined: int = 0
    missing: int = 0


class P(float):
    """A p value."""


class Probability(float):
    """A threshold or a case's score, which may lie very near 0 or 1."""


def over_seeds(values: list[Any]) -> OverSeeds | UndefinedError:
    """The seeds' mean and deviation, unless one of them has no value."""
    reason = next((value for value in values if isinstance(value, UndefinedError)), None)
    return reason or OverSeeds(*seed_summary(values))


@dataclass(frozen=True)
class Table:
    """Rows of cells by column heading. A row may lack some."""

    name: str
    """The CSV file's stem."""
    title: str
    caption: str
    rows: list[dict[str, Any]]
    folded: bool = False
    """Whether the page shows its rows only when asked."""
    grouped: int = 0
    """How many leading columns name a group of rows. The page names each group once."""

    def repeated(self, number: int) -> int:
        """How many of a row's leading cells name the same group as the row above."""
        cells = (list(self.rows[place].values())[: self.grouped] for place in (number, number - 1))
        same = [ours == above for ours, above in zip(*cells, strict=True)]
        return [*same, False].index(False) if number else 0

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    @property
    def wide(self) -> bool:
        """Whether it needs the page's whole width."""
        texts = [[*column.split(), *(show(row.get(column)) for row in self.rows)] for column in self.columns]
        return sum(max(map(len, column)) + 2 for column in texts) > 70

    @property
    def narrowest(self) -> int:
        """Its width in characters when every cell wraps. Print scales the type so that this fits."""
        texts = [[column, *(show(row.get(column)) for row in self.rows)] for column in self.columns]
        longest = (max(len(word) for text in column for word in ["0", *text.split()]) for column in texts)
        return sum(min(length, LONGEST_WORD) + 2 for length in longest)

    @property
    def reasons(self) -> list[str]:
        """Why some cells are undefined."""
        return list(dict.fromkeys(reason for row in self.rows for reason in _reasons(row)))

    def frame(self) -> pd.DataFrame:
        """One number to a cell, at full precision."""
        rows = [dict(part for item in row.items() for part in _parts(*item).items()) for row in self.rows]
        frame = pd.DataFrame(rows, dtype=object)
        if self.reasons:
            frame["Undefined because"] = ["; ".join(_reasons(row)) for row in self.rows]
        return frame


def _reasons(row: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(str(cell) for cell in row.values() if isinstance(cell, UndefinedError)))


def _parts(column: str, cell: Any) -> dict[str, Any]:
    match cell:
        case Interval():
            return {column: cell.value, f"{column}, 95% low": cell.low, f"{column}, 95% high": cell.high}
        case OverSeeds():
            return {column: cell.mean, f"{column}, SD": cell.sd}
        case Tally(held, planned, undefined, missing):
            others = {"planned": planned, "undefined": undefined, "missing": missing}
            return {column: held} | {f"{column}, {name}": count for name, count in others.items()}
        case UndefinedError():
            return {column: None}
    return {column: cell}


def show(cell: Any) -> str:
    """A cell as the page shows it."""
    match cell:
        case Estimate():
            return f"{_signed(cell.value)} [{_signed(cell.low)}, {_signed(cell.high)}]"
        case Interval():
            return f"{cell.value:z.3f} [{cell.low:z.3f}, {cell.high:z.3f}]"
        case OverSeeds():
            return show(cell.mean) + ("" if cell.sd is None else f" ± {cell.sd:.3f}")
        case Tally(held, planned, undefined, missing):
            gaps = [f"{n} {name}" for n, name in ((undefined, "undefined"), (missing, "missing")) if n]
            return f"{held} of {planned}" + (f" ({', '.join(gaps)})" if gaps else "")
        case UndefinedError():
            return "undefined"
        case None:
            return ""
        case float() if math.isnan(cell):
            return "undefined"
        case Probability():
            return probability_in_words(cell)
        case P() if cell < 0.001:
            return "< 0.001"
        case float():
            return f"{cell:z.3f}"
    return str(cell)


def _signed(value: float) -> str:
    return f"{value:+z.3f}"


def has_long_word(cell: Any) -> bool:
    """Whether a cell is text that may be broken anywhere. A number never is."""
    return isinstance(cell, str) and any(len(word) > LONGEST_WORD for word in cell.split())


def counted(number: int, noun: str) -> str:
    """Such as "1 patient" or "2 patients"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span_in_words(probabilities: Sequence[float]) -> str:
    """Such as "0.5" or "0.31 to 0.62"."""
    return " to ".join(dict.fromkeys(map(probability_in_words, (min(probabilities), max(probabilities)))))
