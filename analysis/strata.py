"""Results split by a manifest column."""

from contextlib import suppress
from typing import Any

import pandas as pd

from analysis import metrics
from analysis.errors import InputError, UndefinedError
from analysis.prepared import SEQUENCES
from analysis.resemblance import patient_contrasts

BLANK = "(blank)"


def results_by(cases: pd.DataFrame, regions: pd.DataFrame, column: str) -> pd.DataFrame:
    """Case metrics and false positives for each value of `column`. What a stratum cannot give is left blank.

    `cases` is `Run.scored`, or those of several seeds stacked, and `regions` is from `run_regions` likewise.
    Counts of regions are then summed over the seeds.
    """
    if column not in cases:
        raise InputError(f"the manifest had no column named {column}")
    suspects = regions[regions["region"] == "false_positive"]
    rows = [
        {"value": value} | _results(group, suspects[suspects["case_id"].isin(group.index)])
        for value, group in cases.groupby(cases[column].fillna("").replace("", BLANK))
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
