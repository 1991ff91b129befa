"""Two models on the same cases, over runs that may share patients (seeds) or not (folds)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from analysis.bootstrap import FEWEST_PATIENTS, RESAMPLES, Estimate, Statistic, resample
from analysis.decision import positives_needed
from analysis.errors import InputError
from analysis.metrics import matched_point, operating_curve
from analysis.run import scorable
from analysis.significance import discordant_patients, mcnemar

MATCHED_SENSITIVITY = 0.94


@dataclass(frozen=True, eq=False)
class PairedRun:
    """Two models on one run's cases. `scores` and the flags are shaped (2, cases), the baseline first."""

    patients: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    stored: np.ndarray
    """The flags at the threshold stored with the weights."""
    cuts: np.ndarray
    """For each model, the highest score that reaches the target sensitivity, shaped (2, 1)."""

    @property
    def matched(self) -> np.ndarray:
        """The flags at those cuts."""
        return self.scores >= self.cuts


@dataclass(frozen=True, eq=False)
class Change:
    """A rate in each run, for the baseline and for the other model."""

    before: np.ndarray
    after: np.ndarray
    estimate: Estimate | None = None
    """The mean change, unless some run has too few patients of a class for an interval."""

    @property
    def by_run(self) -> np.ndarray:
        return (self.after - self.before).round(12)

    @property
    def means(self) -> tuple[float, float]:
        return float(self.before.mean()), float(self.after.mean())


@dataclass(frozen=True)
class Comparison:
    """What changes from the baseline to the other model, at the stored and at the matched thresholds."""

    stored_sensitivity: Change
    stored_specificity: Change
    matched_sensitivity: Change
    matched_specificity: Change
    cleared: int
    """Patients whose negative studies are flagged less often at matched sensitivity, over all runs."""
    newly_flagged: int
    mcnemar_p: float
    unchanged: int
    """Runs in which the two models give every case the same score."""
    cuts: np.ndarray
    """Each model's lowest score that is flagged at matched sensitivity, averaged over runs."""

    @property
    def sensitivity(self) -> tuple[float, float]:
        """What each model reached, which is at least the target."""
        return self.matched_sensitivity.means

    @property
    def specificity(self) -> tuple[float, float]:
        return self.matched_specificity.means

    @property
    def gain(self) -> Estimate | None:
        return self.matched_specificity.estimate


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


def pair_run(cases: pd.DataFrame, target: float, baseline: pd.DataFrame | None = None) -> PairedRun:
    """Rows of `Run.cases` against the same rows of a `baseline`, or else against their own backbone."""
    own, labels = ["score", "flagged"], cases["label"].to_numpy()
    before = cases[["bare_score", "bare_flagged"]] if baseline is None else baseline[own]
    scores, flagged = np.array([before, cases[own]], dtype=float).transpose(2, 0, 1)
    cuts = [[matched_point(operating_curve(row, labels), target)["cut"]] for row in scores]
    return PairedRun(np.array(cases["patient_id"].tolist()), labels, scores, flagged == 1, np.array(cuts))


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
    seeds = [np.atleast_2d(np.asarray(scores, dtype=float)) for scores in (first, second)]
    cases = pd.DataFrame({"patient_id": np.asarray(patients), "label": np.asarray(labels)})
    cases = cases.assign(flagged=0, bare_flagged=0)
    # Repeating the seeds until they pair off leaves each model's mean as it is.
    before, after = (np.tile(rows, (math.lcm(*map(len, seeds)) // len(rows), 1)) for rows in seeds)
    runs = [pair_run(cases.assign(bare_score=a, score=b), target) for a, b in zip(before, after, strict=True)]
    return compare_runs(runs, target, resamples)


def compare_runs(runs: Sequence[PairedRun], target: float, resamples: int = RESAMPLES) -> Comparison:
    """Every run has the same weight in a mean, and a patient is drawn once for all of their runs."""

    def change(decision: str, label: int, estimate: Estimate | None = None) -> Change:
        rates = [(getattr(run, decision)[:, run.labels == label] == label).mean(axis=1) for run in runs]
        before, after = np.transpose(rates)
        return Change(before, after, estimate)

    sensitivity, specificity, gain = _estimates(runs, target, resamples)
    flags = np.hstack([run.matched[:, run.labels == 0] for run in runs])
    cleared, newly_flagged = discordant_patients(
        flags[0], flags[1], np.concatenate([run.patients[run.labels == 0] for run in runs])
    )
    return Comparison(
        stored_sensitivity=change("stored", 1, sensitivity),
        stored_specificity=change("stored", 0, specificity),
        matched_sensitivity=change("matched", 1),
        matched_specificity=change("matched", 0, gain),
        cleared=cleared,
        newly_flagged=newly_flagged,
        mcnemar_p=mcnemar(cleared, newly_flagged),
        unchanged=sum(np.array_equal(*run.scores) for run in runs),
        cuts=np.mean([run.cuts[:, 0] for run in runs], axis=0),
    )


def _estimates(runs: Sequence[PairedRun], target: float, resamples: int) -> Sequence[Estimate | None]:
    if min(len(set(run.patients[run.labels == label])) for run in runs for label in (0, 1)) < FEWEST_PATIENTS:
        return [None] * 3
    patients = np.unique(np.concatenate([run.patients for run in runs]))
    alike: dict[tuple[bytes, bytes], list[PairedRun]] = {}
    for run in runs:
        alike.setdefault((run.patients.tobytes(), run.labels.tobytes()), []).append(run)
    folds = [
        (np.searchsorted(patients, seeds[0].patients), len(seeds) / len(runs), _changes(seeds, target))
        for seeds in alike.values()
    ]
    values, drawn = resample(
        lambda weights: np.sum([share * changes(weights[rows]) for rows, share, changes in folds], axis=0),
        patients,
        resamples=resamples,
    )
    counts = [len({name for run in runs for name in run.patients[run.labels == label]}) for label in (1, 0)]
    return [*map(Estimate.of_paired_shares, values, drawn, counts), Estimate.of(values[2], drawn[2])]


def _changes(seeds: list[PairedRun], target: float) -> Statistic:
    """The changes in sensitivity, specificity and matched specificity, for runs on the same cases."""
    labels = seeds[0].labels
    before, after = (
        matched_specificity(np.array([run.scores[model] for run in seeds]), labels, target)
        for model in (0, 1)
    )
    flags = np.mean([run.stored for run in seeds], axis=0)
    classes = np.array([labels == 1, labels == 0], dtype=float)
    terms = np.vstack([classes * (flags[1] - flags[0]) * [[1], [-1]], classes])
    differ = terms[:2].any()

    def changes(weights: np.ndarray) -> np.ndarray:
        stored = np.zeros((2, weights.shape[1]))
        if differ:
            sums = terms @ weights
            stored = sums[:2] / sums[2:]
        return np.vstack([stored, after(weights) - before(weights)])

    return changes


def matched_specificity(seeds: np.ndarray, labels: np.ndarray, target: float | np.ndarray) -> Statistic:
    """Specificity at the target sensitivity, averaged over the rows of `seeds`, as a bootstrap statistic.

    The `target` may be a reader's flags, whose sensitivity is then taken in each resample.
    """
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
        if isinstance(target, np.ndarray):
            needed = np.maximum(weights[target & (labels == 1)].sum(axis=0), 1)
        else:
            needed = positives_needed(cancers, target)
        spare = (cancers - needed).astype(np.int32)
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
