"""Tables on how well a model detects cancer."""

from typing import Any

import pandas as pd

from analysis import metrics
from analysis.errors import UndefinedError, attempt
from analysis.prepared import SEQUENCES
from analysis.report.privacy import CLINICAL_COLUMNS, without_paths
from analysis.report.series import MeasuredRun, Series
from analysis.report.table import Table, over_seeds
from analysis.strata import results_by
from analysis.summary import METRIC_NAMES, thresholds_in_words

_MOST_STRATA = 12


def stored_metric(values: dict[str, Any], metric: str) -> Any:
    """One of a summary's metrics, or the reason why it has no value."""
    return UndefinedError(values["undefined"][metric]) if values[metric] is None else values[metric]


def _metric(measured: MeasuredRun, model: str, metric: str) -> float | UndefinedError:
    return stored_metric(measured.summary["models"][model], metric)


def cohort(series: Series) -> Table:
    """Each run's counts of cases."""
    counted = ("cases", "positive", "negative", "lesions", "failed", "unlabelled", "seen")
    rows = [
        {
            "Run": measured.name,
            "Threshold": thresholds_in_words(measured.run.threshold, measured.run.bare_threshold),
            "Patients": measured.run.cases["patient_id"].nunique(),
        }
        | {name.capitalize(): measured.summary["counts"].get(name, 0) for name in counted}
        for measured in series.runs
    ]
    caption = (
        "A case is one study. Those that failed, are unlabelled or were seen in training are in no metric."
    )
    return Table("cohort", "Cases", caption, rows)


def failures(series: Series) -> Table:
    """The cases that failed, with the reason less its paths."""
    rows = [
        {"Run": measured.name, "Case": case_id, "Reason": without_paths(reason)}
        for measured in series.runs
        for case_id, reason in measured.run.cases["reason"][measured.run.cases["status"] != "ok"].items()
    ]
    caption = "These were neither flagged nor cleared. The run's cases.csv names the files."
    return Table("failures", "Cases that failed", caption, rows)


def performance(series: Series) -> Table:
    """The headline metrics."""
    rows = [
        {"Metric": name}
        | {
            heading: over_seeds([_metric(measured, model, metric) for measured in series.runs])
            for model, heading in series.models.items()
        }
        for metric, name in METRIC_NAMES.items()
    ]
    caption = (
        "Sensitivity and specificity are taken at the run's threshold, and Dice at 0.5 or the run's if "
        f"lower. The PI-CAI rows are picai_eval's, with {series.runs[0].summary['extraction']} extraction."
    )
    return Table("performance", "Performance", caption + _seeds_note(series), rows)


def performance_by_seed(series: Series) -> Table:
    """The headline metrics of each run."""
    rows = [
        {"Run": measured.name, "Model": heading}
        | {name: _metric(measured, model, metric) for metric, name in METRIC_NAMES.items()}
        for measured in series.runs
        for model, heading in series.models.items()
    ]
    return Table("performance-by-seed", "Performance by seed", "", rows if len(series.runs) > 1 else [])


def sweep(series: Series) -> Table:
    """Specificity at fixed sensitivities."""

    def point(scores: Any, target: float, name: str) -> float:
        return metrics.matched_point(metrics.operating_curve(scores, series.cases["label"]), target)[name]

    rows = [
        {"Target": f"{target:.0%}", "Model": heading}
        | {
            column: over_seeds(
                [attempt(point, scores, target, name) for scores in series.column("score", model)]
            )
            for name, column in {"sensitivity": "Sensitivity reached", "specificity": "Specificity"}.items()
        }
        for target in metrics.SWEEP_TARGETS
        for model, heading in series.models.items()
    ]
    caption = (
        "The most specific threshold that reaches at least each sensitivity, picked on these same cases."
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
        f"At the run's threshold, if {100 * series.options.prevalence:g}% of the men scanned had cancer."
    )
    return Table("predictive-values", "Predictive values", caption + _seeds_note(series), rows)


def strata(series: Series) -> list[Table]:
    """A table for each manifest column that may be shown."""
    cases = pd.concat(series.paired)
    headings = {"false_positives": "False positives", **{name: name.upper() for name in SEQUENCES}}
    headings |= {f"bare_{name}": f"Backbone {name}" for name in ("sensitivity", "specificity")}
    caption = (
        "Sensitivity and specificity at the run's threshold; then the false-positive regions and their "
        "median contrast. A cell is blank where the group has no case or region of that kind."
    )
    tables = []
    columns = dict.fromkeys([*series.first.strata, "missing_sequences", "computed_sequences"])
    for number, column in enumerate(columns, start=1):
        is_usual = column in CLINICAL_COLUMNS and 1 < cases[column].nunique() <= _MOST_STRATA
        if len(cases) and (is_usual or column in series.options.by):
            frame = results_by(cases, series.regions, column)
            frame = frame.rename(columns=lambda name: headings.get(name, name.capitalize()))
            rows: Any = frame.astype(object).where(frame.notna(), None).to_dict("records")
            tables.append(Table(f"by-column-{number}", f"By {column}", caption, rows))
    return tables


def _seeds_note(series: Series) -> str:
    return f" Mean ± SD over {len(series.runs)} seeds." if len(series.runs) > 1 else ""
