"""Two models on the same cases, each at the threshold that gives it the same sensitivity."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from analysis.bootstrap import FEWEST_PATIENTS, RESAMPLES, Estimate, Statistic, bootstrap
from analysis.decision import positives_needed
from analysis.errors import InputError
from analysis.metrics import matched_point, operating_curve
from analysis.run import scorable
from analysis.significance import discordant_patients, mcnemar

MATCHED_SENSITIVITY = 0.94


@dataclass(frozen=True)
class Comparison:
    """Pairs hold the first model's value and then the second's, averaged over seeds."""

    sensitivity: tuple[float, float]
    """What each model reached, which is at least the target."""
    specificity: tuple[float, float]
    gain: Estimate | None
    """The second model's specificity less the first's; `None` when a class has too few patients."""
    cleared: int
    """Patients whose negative studies the second model flags less often than the first."""
    newly_flagged: int
    mcnemar_p: float


def pair_cases(tables: Mapping[str, pd.DataFrame]) -> list[pd.DataFrame]:
    """Named `Run.cases` tables, cut to the labelled cases that all of them processed, in one order."""
    (first_name, first), *others = tables.items()
    for name, table in others:
        if len(odd := first.index.symmetric_difference(table.index)):
            raise InputError(f"{first_name} and {name} hold different cases: {odd[0]} is in only one of them")
    usable = [table.index[scorable(table)] for table in tables.values()]
    shared = sorted(set.intersection(*map(set, usable)))
    for name, table in others:
        for column in ("label", "patient_id"):
            if (differs := first.loc[shared, column] != table.loc[shared, column]).any():
                raise InputError(
                    f"{first_name} and {name} disagree on the {column} of case {differs.idxmax()}"
                )
    return [table.loc[shared] for table in tables.values()]


def compare_models(
    first: ArrayLike,
    second: ArrayLike,
    labels: ArrayLike,
    patients: ArrayLike,
    target: float = MATCHED_SENSITIVITY,
    *,
    resamples: int = RESAMPLES,
) -> Comparison:
    """Compare two models' scores, each shaped (cases,) or (seeds, cases), at a matched sensitivity.

    Every resample picks its thresholds afresh, so the interval includes the luck of picking them.
    """
    labels, patients = np.asarray(labels), np.asarray(patients)
    models = [np.atleast_2d(np.asarray(scores, dtype=float)) for scores in (first, second)]
    points = [[matched_point(operating_curve(row, labels), target) for row in each] for each in models]
    cuts, caught, spared = (
        [np.array([point[name] for point in each]) for each in points]
        for name in ("cut", "sensitivity", "specificity")
    )
    flags = [(each >= cut[:, None]).mean(axis=0) for each, cut in zip(models, cuts, strict=True)]
    cleared, newly_flagged = discordant_patients(
        flags[0][labels == 0], flags[1][labels == 0], patients[labels == 0]
    )
    return Comparison(
        sensitivity=(float(caught[0].mean()), float(caught[1].mean())),
        specificity=(float(spared[0].mean()), float(spared[1].mean())),
        gain=_gain(models, labels, patients, target, resamples),
        cleared=cleared,
        newly_flagged=newly_flagged,
        mcnemar_p=mcnemar(cleared, newly_flagged),
    )


def _gain(
    models: list[np.ndarray], labels: np.ndarray, patients: np.ndarray, target: float, resamples: int
) -> Estimate | None:
    if min(len(set(patients[labels == label])) for label in (0, 1)) < FEWEST_PATIENTS:
        return None
    before, after = (matched_specificity(each, labels, target) for each in models)
    return bootstrap(lambda weights: after(weights) - before(weights), patients, resamples=resamples)[0]


def matched_specificity(seeds: np.ndarray, labels: np.ndarray, target: float) -> Statistic:
    """Specificity at the target sensitivity, averaged over the rows of `seeds`, as a bootstrap statistic."""
    rankings = []
    for scores in seeds:
        rising = np.argsort(scores)
        positives, negatives = rising[labels[rising] == 1], rising[labels[rising] == 0]
        negatives_below = np.searchsorted(scores[negatives], scores[positives]).astype(np.int32)
        rankings.append((positives, negatives, negatives_below))
    ranks = np.arange(np.count_nonzero(labels == 0), dtype=np.int32)[:, None]

    def specificity(weights: np.ndarray) -> np.ndarray:
        cancers = weights[labels == 1].sum(axis=0, dtype=np.int32)
        others = weights.sum(axis=0, dtype=np.int32) - cancers
        spare = (cancers - positives_needed(cancers, target)).astype(np.int32)
        cleared = np.zeros(weights.shape[1])
        for positives, negatives, negatives_below in rankings:
            is_below = ranks < negatives_below[_passed_over(weights[positives], spare)]
            cleared += np.einsum("ij,ij->j", weights[negatives], is_below)
        return np.where(cancers > 0, cleared / others / len(rankings), np.nan)

    return specificity


def _passed_over(weights: np.ndarray, spare: np.ndarray) -> np.ndarray:
    """For each resample, how many of the first rows weigh no more than `spare` together."""
    rows, left = np.zeros_like(spare), spare.copy()
    for row in weights:
        left -= row
        if not np.count_nonzero(fits := left >= 0):
            break
        rows += fits
    return rows
