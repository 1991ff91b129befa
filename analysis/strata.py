"""Results split by a manifest column."""

import math
from contextlib import suppress
from itertools import pairwise
from typing import Any

import pandas as pd

from analysis import metrics
from analysis.clinical_columns import is_blank, meaning, numbers
from analysis.errors import InputError, UndefinedError
from analysis.prepared import SEQUENCES
from analysis.resemblance import patient_contrasts

BLANK, UNREADABLE = "(blank)", "(not a number)"
MOST_GROUPS = 12
CATEGORIES = {
    *("site", "centre", "center", "split", "negative_type", "grade", "isup", "zone"),
    *("vendor", "manufacturer", "scanner", "scanner_model", "field_strength", "coil"),
    *("missing_sequences", "computed_sequences"),
}
"""Columns that identify no one, so that a report may show them unasked. Their numbers are names."""
_CLINICAL_CUTS = {"age": (60, 70), "psa": (4, 10, 20), "psad": (0.1, 0.15, 0.2)}


def groups_of(cells: pd.Series) -> pd.Series:
    """Each case's group, in their natural order.

    Age, PSA and PSA density are cut where clinicians cut them, and other columns of many numbers at their
    quartiles. Any other column has a group for each value.
    """
    text = cells.fillna("").astype(str)
    name, values, blank = meaning(str(cells.name)), numbers(text), text.map(is_blank).astype(bool)
    mostly_numbers = cells.name not in CATEGORIES and 2 * values.count() > (~blank).sum()
    if mostly_numbers and name == "pirads":
        groups = pd.cut(values, range(6), labels=list("12345"))
    elif mostly_numbers and (name or values.nunique() > MOST_GROUPS):
        quartiles = sorted(set(values.quantile([0.25, 0.5, 0.75], interpolation="nearest")))
        cuts = _CLINICAL_CUTS.get(name or "", quartiles)
        middle = (f"{low:.10g} to under {high:.10g}" for low, high in pairwise(cuts))
        labels = [f"under {cuts[0]:.10g}", *middle, f"{cuts[-1]:.10g} or more"]
        groups = pd.cut(values, [-math.inf, *cuts, math.inf], right=False, labels=labels)
    else:
        return text.replace("", BLANK)
    return groups.cat.add_categories([UNREADABLE, BLANK]).mask(blank, BLANK).fillna(UNREADABLE)


def results_by(cases: pd.DataFrame, regions: pd.DataFrame, column: str) -> pd.DataFrame:
    """Case metrics and false positives for each of `groups_of` a column; blank where a group has none.

    `cases` is `Run.scored`, or those of several seeds stacked, and `regions` is from `run_regions` likewise.
    Counts of regions are then summed over the seeds.
    """
    if column not in cases:
        raise InputError(f"the manifest had no column named {column}")
    suspects = regions[regions["region"] == "false_positive"]
    rows = [
        {"value": value} | _results(group, suspects[suspects["case_id"].isin(group.index)])
        for value, group in cases.groupby(groups_of(cases[column]).array, observed=True)
    ]
    return pd.DataFrame(rows)


def _results(cases: pd.DataFrame, suspects: pd.DataFrame) -> dict[str, Any]:
    labels = cases["label"]
    row: dict[str, Any] = {
        "positive": cases.index[labels == 1].nunique(),
        "negative": cases.index[labels == 0].nunique(),
    }
    for name, metric, column in (
        ("sensitivity", metrics.sensitivity, "flagged"),
        ("specificity", metrics.specificity, "flagged"),
        ("bare_sensitivity", metrics.sensitivity, "bare_flagged"),
        ("bare_specificity", metrics.specificity, "bare_flagged"),
    ):
        if column in cases:
            row[name] = None
            with suppress(UndefinedError):
                row[name] = metric(cases[column], labels)
    contrast = patient_contrasts(suspects, "false_positive")
    medians = {name: contrast[name].median() if contrast[name].count() else None for name in SEQUENCES}
    return row | {"false_positives": len(suspects)} | medians
