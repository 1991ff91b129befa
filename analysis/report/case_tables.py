"""Tables that name cases, each with its link to the viewer."""

from typing import Any

import pandas as pd
from scipy import special

from analysis.privacy import without_paths
from analysis.region_table import FALSE_POSITIVE_KINDS
from analysis.report.links import Linker
from analysis.report.series import MeasuredRun, Series
from analysis.report.table import Probability, Table

_UNFOLDED_ROWS = 15


def missed_lesions(measured: MeasuredRun) -> pd.DataFrame:
    """The lesions of the cases that were not flagged, and those in which no voxel is above the threshold."""
    lesions = measured.regions[measured.regions["region"] == "lesion"]
    unflagged = measured.run.cases.loc[lesions["case_id"], "flagged"].to_numpy() == 0
    return lesions[unflagged | (lesions["peak_probability"] <= measured.run.threshold)]


def _table(name: str, title: str, caption: str, rows: list[dict[str, Any]]) -> Table:
    return Table(name, title, caption, rows, folded=len(rows) > _UNFOLDED_ROWS)


def _rows(
    series: Series, measured: MeasuredRun, link: Linker, cases: pd.DataFrame, **columns: pd.Series
) -> list[dict[str, Any]]:
    """`columns` holds further cells by case id."""
    run = {"Run": series.name(measured)} if len(series.runs) > 1 else {}
    return [
        {"Case": link(str(case_id)), **run, "Case score": Probability(special.expit(score))}
        | {heading: cells.get(case_id) for heading, cells in columns.items()}
        for case_id, score in cases["score"].sort_values(ascending=False, kind="stable").items()
    ]


def missed(series: Series, links: dict[MeasuredRun, Linker]) -> Table:
    """Every cancer that was not flagged, and every flagged one with a lesion that was not found."""
    rows = []
    for measured in series.runs:
        cases, lesions = measured.run.scored, missed_lesions(measured).groupby("case_id")["volume_mm3"]
        cases = cases[(cases["label"] == 1) & ((cases["flagged"] == 0) | cases.index.isin(lesions.groups))]
        columns: dict[str, pd.Series] = {
            "Flagged": cases["flagged"].map({0: "no", 1: "yes, elsewhere"}),
            "Lesions missed": lesions.size(),
            "Largest, mm³": lesions.max().round().astype(int),
        }
        rows += _rows(series, measured, links[measured], cases, **columns)
    caption = (
        f"At {series.threshold_words}. A case is flagged when its score is above the threshold. The lesion "
        "columns are blank where there is no mask, or the lesion lies outside the field that the model saw."
    )
    return _table("missed-cancers", "Missed cancers", caption, rows)


def false_alarms(series: Series, links: dict[MeasuredRun, Linker]) -> Table:
    """Every case with a false-positive region, or that was flagged without cancer."""
    rows = []
    for measured in series.runs:
        cases, regions = measured.run.scored, measured.regions
        suspects = regions[regions["region"] == FALSE_POSITIVE_KINDS["model"]].groupby("case_id")[
            "volume_mm3"
        ]
        cases = cases[((cases["label"] == 0) & (cases["flagged"] == 1)) | cases.index.isin(suspects.groups)]
        columns: dict[str, pd.Series] = {
            "Truth": cases["label"].map({0: "no cancer", 1: "cancer elsewhere"}),
            "Flagged": cases["flagged"].map({0: "no", 1: "yes"}),
            "False positives": suspects.size(),
            "Largest, mm³": suspects.max().round().astype(int),
        }
        rows += _rows(series, measured, links[measured], cases, **columns)
    caption = (
        f"Cases are flagged at {series.threshold_words}. A false positive is a region above "
        f"{series.outline_words} that touches no lesion."
    )
    return _table("false-positives", "Cases with false positives", caption, rows)


def flagged_unscored(series: Series, links: dict[MeasuredRun, Linker]) -> Table:
    """The flagged cases that no metric counts."""
    rows = []
    for measured in series.runs:
        cases = measured.run.cases.drop(measured.run.scored.index)
        rows += _rows(series, measured, links[measured], cases[cases["flagged"] == 1])
    caption = f"At {series.threshold_words}. These have no label, or the weights have seen their patient."
    return _table("flagged", "Flagged cases that are in no metric", caption, rows)


def failures(series: Series, links: dict[MeasuredRun, Linker]) -> Table:
    """The cases that failed, with the reason less its paths."""
    rows = [
        {"Run": series.name(measured), "Case": links[measured](str(case_id)), "Reason": without_paths(reason)}
        for measured in series.runs
        for case_id, reason in measured.run.cases["reason"][measured.run.cases["status"] != "ok"].items()
    ]
    caption = "These were neither flagged nor cleared. The run's cases.csv names the files."
    return _table("failures", "Cases that failed", caption, rows)
