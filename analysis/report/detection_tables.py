"""Tables on how well a model detects cancer."""

from itertools import product
from typing import Any

import pandas as pd
from scipy import special

from analysis import metrics
from analysis.bootstrap import FEWEST_PATIENTS
from analysis.clinical_columns import NAMES, meaning
from analysis.errors import UndefinedError, attempt
from analysis.performance import CHANGE, METRIC_NAMES, Predictions
from analysis.picai import EXTRACTION
from analysis.prepared import SEQUENCES
from analysis.report.series import Series
from analysis.report.table import Probability, Table, over_seeds
from analysis.strata import CATEGORIES, MOST_GROUPS, groups_of, results_by
from analysis.summary import thresholds_in_words


def stored_metric(values: dict[str, Any], metric: str) -> Any:
    """One of a summary's metrics, or the reason why it has no value."""
    return UndefinedError(values["undefined"][metric]) if values[metric] is None else values[metric]


def cohort(series: Series) -> Table:
    """Each run's counts of cases."""
    counted = ("cases", "positive", "negative", "lesions", "failed", "unlabelled", "seen")
    rows = [
        {
            "Run": series.name(measured),
            "Threshold": thresholds_in_words(measured.run.threshold, measured.run.bare_threshold),
            "Patients": measured.run.cases["patient_id"].nunique(),
        }
        | {name.capitalize(): measured.counts.get(name, 0) for name in counted}
        for measured in series.runs
    ]
    caption = (
        "A case is one study. Those that failed, are unlabelled or were seen in training are in no metric."
    )
    return Table("cohort", "Cases", caption, rows)


INTERVALS = (
    "Brackets are 95% intervals from resampling patients; there is none with fewer than "
    f"{FEWEST_PATIENTS} patients in a class."
)


def performance(series: Series) -> Table:
    """The headline metrics."""
    headings = series.models | ({CHANGE: "Change"} if series.refined else {})
    rows = [
        {"Metric": name} | {heading: series.performance[key][metric] for key, heading in headings.items()}
        for metric, name in METRIC_NAMES.items()
    ]
    caption = (
        f"Sensitivity and specificity are taken at {series.threshold_words}, and Dice at that or 0.5, "
        f"whichever is lower. The PI-CAI rows are picai_eval's, with {EXTRACTION} extraction. {INTERVALS}"
    )
    caption += f" Means over {series.seeds} seeds." * (series.seeds > 1)
    return Table("performance", "Performance" + ", pooled out of fold" * series.pooled, caption, rows)


def performance_by_run(series: Series) -> Table:
    """The headline metrics of each run, and their spread."""
    rows: list[dict[str, Any]] = []
    for model, heading in series.models.items() if len(series.runs) > 1 else ():
        values = []
        for measured in series.runs:
            run, maps = measured.run, measured.maps.models.get(model, {})
            values.append(Predictions.of(run.scored, run.models[model], maps).values())
            threshold = Probability(run.header.decision(model).threshold)
            named = {"Run": series.name(measured), "Model": heading, "Threshold": threshold}
            rows.append(named | {name: values[-1][metric] for metric, name in METRIC_NAMES.items()})
        spread = {name: over_seeds([own[metric] for own in values]) for metric, name in METRIC_NAMES.items()}
        rows.append({"Run": "Mean ± SD", "Model": heading} | spread)
    return Table("performance-by-seed", "Performance by run", "", rows)


def sweep(series: Series) -> Table:
    """Specificity at fixed sensitivities."""

    def cells(model: str, target: float) -> dict[str, Any]:
        curves = [
            metrics.operating_curve(row, series.cases["label"]) for row in series.column("score", model)
        ]
        points = pd.DataFrame([metrics.matched_point(curve, target) for curve in curves])
        return {
            "Sensitivity reached": over_seeds(list(points["sensitivity"])),
            "Specificity": over_seeds(list(points["specificity"])),
            "Threshold": Probability(special.expit(points["cut"].mean())),
        }

    rows = []
    for target, (model, heading) in product(metrics.SWEEP_TARGETS, series.models.items()):
        if isinstance(found := attempt(cells, model, target), UndefinedError):
            found = dict.fromkeys(["Sensitivity reached", "Specificity"], found)
        rows.append({"Target": f"{target:.0%}", "Model": heading} | found)
    caption = (
        "The most specific threshold that reaches at least each sensitivity, picked on these same cases. "
        "It is the score of the last cancer flagged."
    )

    return Table(
        "sensitivity-sweep", "Specificity at fixed sensitivities", caption + _seeds_note(series), rows
    )


def predictive_values(series: Series) -> Table:
    """PPV and NPV at the chosen prevalence."""

    def values(flagged: Any) -> list[float | UndefinedError]:
        labels = series.cases["label"]
        rates = metrics.sensitivity(flagged, labels), metrics.specificity(flagged, labels)
        pair = metrics.predictive_values(*rates, series.options.prevalence)
        reasons = ("no case is flagged", "every case is flagged")
        return [
            UndefinedError(why) if value is None else value for value, why in zip(pair, reasons, strict=True)
        ]

    rows = []
    for model, heading in series.models.items():
        seeds = [attempt(values, flagged) for flagged in series.column("flagged", model)]
        pairs = [[pair, pair] if isinstance(pair, UndefinedError) else pair for pair in seeds]
        ppv, npv = (over_seeds(list(column)) for column in zip(*pairs, strict=True))
        rows.append({"Model": heading, "PPV": ppv, "NPV": npv})
    caption = (
        f"At {series.threshold_words}, if {100 * series.options.prevalence:g}% of the men scanned had cancer."
    )
    return Table("predictive-values", "Predictive values", caption + _seeds_note(series), rows)


def strata(series: Series) -> list[Table]:
    """A table for each manifest column that may be shown."""
    cases = pd.concat(series.paired)
    headings = {"false_positives": "False positives", **{name: name.upper() for name in SEQUENCES}}
    headings |= {f"bare_{name}": f"Backbone {name}" for name in ("sensitivity", "specificity")}
    caption = (
        f"Sensitivity and specificity at {series.threshold_words}; then the false-positive regions above "
        f"{series.outline_words} and their median contrast. A cell is blank where the group has none."
    )
    tables = []
    columns = dict.fromkeys([*series.first.strata, "missing_sequences", "computed_sequences"])
    for number, column in enumerate(columns, start=1):
        if len(cases) and (column in series.options.by or _is_usual(cases[column])):
            frame = results_by(cases, series.regions, column)
            frame = frame.rename(columns=lambda name: headings.get(name, name.capitalize()))
            rows: Any = frame.astype(object).where(frame.notna(), None).to_dict("records")
            title = f"By {NAMES.get(meaning(column) or '', column)}"
            tables.append(Table(f"by-column-{number}", title, caption, rows))
    return tables


def _is_usual(cells: pd.Series) -> bool:
    """Whether to split by a column unasked. Clinical values are shown only in their bins."""
    groups = groups_of(cells)
    is_binned = bool(meaning(str(cells.name))) and isinstance(groups.dtype, pd.CategoricalDtype)
    return (is_binned or cells.name in CATEGORIES) and 1 < groups.nunique() <= MOST_GROUPS


def _seeds_note(series: Series) -> str:
    return f" Mean ± SD over {series.seeds} seeds." if series.seeds > 1 else ""
