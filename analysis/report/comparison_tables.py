"""Tables that compare two models: a head with its own backbone, or two detectors on the same cases."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from analysis import suppression
from analysis.bootstrap import FEWEST_PATIENTS, Estimate
from analysis.calibration import Scaling, brier_score, fit_platt, fit_temperature
from analysis.comparison import Change, Comparison, compare_models, pair_cases
from analysis.errors import UndefinedError, attempt
from analysis.metrics import matched_point, operating_curve
from analysis.report.series import MeasuredRun, Series, same_cohort
from analysis.report.table import P, Probability, Table, over_seeds
from analysis.significance import seed_wilcoxon

_TOO_FEW = UndefinedError(f"a class has fewer than {FEWEST_PATIENTS} patients")
_MATCHED = (
    "Each model gets the most specific threshold that finds at least {:.0%} of the cancers. Intervals come "
    "from 10,000 resamples of patients, each with its own thresholds. McNemar's test counts patients' "
    "negative studies."
)


def gain_cell(change: Change) -> Estimate | float:
    """The mean change, with its interval where it has one."""
    return change.estimate or float(change.by_run.mean())


def significance_cells(result: Comparison | UndefinedError) -> dict[str, Any]:
    """The gain at matched sensitivity, and the tests of it."""
    if isinstance(result, UndefinedError):
        return {"Gain in specificity": result}
    gains = result.matched_specificity.by_run
    return {
        "Gain in specificity": gain_cell(result.matched_specificity),
        "Bootstrap p": P(result.gain.p) if result.gain else _TOO_FEW,
        "Patients cleared": result.cleared,
        "Newly flagged": result.newly_flagged,
        "McNemar p": P(result.mcnemar_p),
        "Wilcoxon p": P(seed_wilcoxon(gains)) if len(gains) > 1 else None,
    }


def _comparison_cells(result: Comparison | UndefinedError) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    if isinstance(result, Comparison):
        cells["Threshold before"], cells["Threshold after"] = map(Probability, special.expit(result.cuts))
        for name, rates in (("Sensitivity", result.sensitivity), ("Specificity", result.specificity)):
            cells[f"{name} before"], cells[f"{name} after"] = rates
    return cells | {name: cell for name, cell in significance_cells(result).items() if cell is not None}


def matched(series: Series) -> Table:
    """The head against its backbone at matched sensitivity."""
    results = dict(zip(series.seed_names, series.head_effect_by_seed, strict=True))
    results |= {"All seeds": series.head_effect} if series.seeds > 1 else {}
    caption = "From backbone to refined model. " + _MATCHED.format(series.options.sensitivity)
    rows = [{"Run": name} | _comparison_cells(result) for name, result in results.items()]
    return Table("matched-sensitivity", "The head at matched sensitivity", caption, rows)


def baselines(series: Series) -> Table:
    """The head beside moving the threshold, and beside rescaling the scores."""
    methods: dict[str, tuple[str, Callable[..., Scaling] | None]] = {
        "Threshold sweep": ("bare_score", None),
        "Temperature scaling": ("bare_score", fit_temperature),
        "Platt scaling": ("bare_score", fit_platt),
        "Refinement head": ("score", None),
    }

    def measure(measured: MeasuredRun, cases: pd.DataFrame, method: str) -> dict[str, float]:
        column, fit = methods[method]
        scaling, tune = Scaling(), measured.run.tune_scores()
        if fit:
            if tune is None:
                raise UndefinedError("the run holds no tune.csv to fit a scaling on")
            scaling = fit(tune[column], tune["label"])
        scores = scaling(cases[column])
        point = matched_point(operating_curve(scores, cases["label"]), series.options.sensitivity)
        return {
            "Sensitivity reached": point["sensitivity"],
            "Specificity": point["specificity"],
            "Brier score": brier_score(scores, cases["label"]),
        }

    rows = []
    for method in methods:
        seeds = [
            attempt(measure, measured, cases, method)
            for measured, cases in zip(series.runs, series.paired_by_run, strict=True)
        ]
        cells = {
            name: over_seeds([seed if isinstance(seed, UndefinedError) else seed[name] for seed in seeds])
            for name in ("Sensitivity reached", "Specificity", "Brier score")
        }
        rows.append({"Method": method} | cells)
    caption = (
        f"Each at the threshold that finds at least {series.options.sensitivity:.0%} of the cancers. "
        "Temperature and Platt scaling of the backbone are fitted on the tune set. They can improve the "
        "probabilities (a lower Brier score), but keep the cases in order, so their specificity is the "
        "sweep's."
    )
    return Table("baselines", "Simpler alternatives to the head", caption, rows)


def suppression_groups(series: Series) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    """The backbone's false positives, and the two ways of grouping them."""
    regions = series.regions[series.regions["region"] == "bare_false_positive"]
    return regions, {
        "likeness to the case's cancer": suppression.similarity_tiers(regions["cosine_to_lesion"]),
        "size": suppression.size_classes(regions["volume_mm3"]),
    }


def _fates(series: Series) -> Table:
    rows = [
        {"Run": series.name(measured)}
        | {
            fate.capitalize(): int((measured.regions["fate"] == fate).sum())
            for fate in (suppression.GONE, suppression.SHRUNK, suppression.KEPT)
        }
        | {
            "New": int(measured.regions["created"].sum()),
            "Suppressed": int(measured.regions["suppressed"].sum()),
        }
        for measured in series.runs
    ]
    caption = (
        "Each false positive of the backbone is gone, shrunk or kept. A new one overlaps none of them. "
        f"Suppressed is the paper's count. {series.outline_caption}"
    )
    return Table("false-positive-changes", "What the head did to false positives", caption, rows)


def suppression_tables(series: Series) -> list[Table]:
    """What became of the backbone's false positives."""
    regions, groupings = suppression_groups(series)
    tables, tests = [_fates(series)], []
    for name, groups in groupings.items():
        rates = suppression.suppression_rates(groups, regions["suppressed"]).rename(columns=str.capitalize)
        rows: Any = rates.to_dict("records")
        caption = (
            "A backbone's false positive is suppressed when none of the refined model's has a Dice above "
            "0.3 with it. That is the paper's rule, and a region that shrank a lot meets it too."
        )
        tables.append(Table(f"suppression-by-{name.split()[0]}", f"Suppression by {name}", caption, rows))
        tested = regions[groups != suppression.NO_LESION]
        inputs = (groups[tested.index], tested["suppressed"])
        for unit, result in {
            "Patients": attempt(suppression.chi_square, *inputs, tested["patient_id"]),
            "Regions, pooled": attempt(suppression.pooled_chi_square, *inputs),
        }.items():
            cells: dict[str, Any] = {"Chi-square": result}
            if not isinstance(result, UndefinedError):
                cells = {"Chi-square": result[0], "Degrees of freedom": result[1], "p": P(result[2])}
            tests.append({"Groups": name.capitalize(), "Sampling unit": unit} | cells)
    caption = (
        "One patient's regions tend to behave alike, so trust the test by patients. The pooled test is the "
        "paper's."
    )
    return [
        *tables,
        Table("suppression-tests", "Do the groups differ?", caption, tests if len(regions) else []),
    ]


def between_models(everything: list[Series]) -> Table:
    """Every pair of results that share their cases and their scenario."""
    rows = []
    for first, second in combinations(everything, 2):
        scenarios = {series.first.header.scenario for series in (first, second)}
        if len(scenarios) == 1 and same_cohort(first.listed[0], second.listed[0]):
            tables = pair_cases({f"table {n}": cases for n, cases in enumerate(first.listed + second.listed)})
            scores = np.split(np.array([table["score"] for table in tables]), [first.seeds])
            cases = tables[0]
            result = attempt(
                compare_models, *scores, cases["label"], cases["patient_id"], first.options.sensitivity
            )
            rows.append(
                {"Results": f"{first.number} → {second.number}", "Cases": len(cases)}
                | _comparison_cells(result)
            )
    caption = "On the cases that both processed. " + _MATCHED.format(everything[0].options.sensitivity)
    return Table("between-models", "Models on the same cases", caption, rows)
