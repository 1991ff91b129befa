"""A head against its own backbone over many runs, which may share patients (seeds) or not (folds)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis import metrics
from analysis.bootstrap import FEWEST_PATIENTS, Estimate, Statistic, bootstrap
from analysis.comparison import matched_specificity
from analysis.significance import discordant_patients, mcnemar


@dataclass(frozen=True, eq=False)
class PairedRun:
    """Two models on one run's cases. `scores` and the flags are shaped (2, cases), the baseline first."""

    patients: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    stored: np.ndarray
    """The flags at the threshold stored with the weights."""
    matched: np.ndarray
    """The flags when each model has the most specific threshold that reaches the target sensitivity."""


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


@dataclass(frozen=True)
class Effect:
    sensitivity: Change
    specificity: Change
    sensitivity_reached: Change
    matched_specificity: Change
    cleared: int
    """Patients whose negative studies are flagged less often at matched sensitivity, over all runs."""
    newly_flagged: int
    mcnemar_p: float
    unchanged: int
    """Runs in which the two models give every case the same score."""


def pair_run(cases: pd.DataFrame, scores: np.ndarray, flagged: np.ndarray, target: float) -> PairedRun:
    """`cases` gives each column's `patient_id` and `label`, and must hold both classes."""
    labels = cases["label"].to_numpy()
    cuts = [[metrics.matched_point(metrics.operating_curve(row, labels), target)["cut"]] for row in scores]
    return PairedRun(cases["patient_id"].to_numpy(dtype=str), labels, scores, flagged == 1, scores >= cuts)


def compare_runs(runs: Sequence[PairedRun], target: float) -> Effect:
    """Every run has the same weight in a mean, and a patient is drawn once for all of their runs."""

    def change(decision: str, label: int, estimate: Estimate | None = None) -> Change:
        rates = [(getattr(run, decision)[:, run.labels == label] == label).mean(axis=1) for run in runs]
        before, after = np.transpose(rates)
        return Change(before, after, estimate)

    sensitivity, specificity, gain = _estimates(runs, target)
    flags = np.hstack([run.matched[:, run.labels == 0] for run in runs])
    cleared, newly_flagged = discordant_patients(
        flags[0], flags[1], np.concatenate([run.patients[run.labels == 0] for run in runs])
    )
    return Effect(
        sensitivity=change("stored", 1, sensitivity),
        specificity=change("stored", 0, specificity),
        sensitivity_reached=change("matched", 1),
        matched_specificity=change("matched", 0, gain),
        cleared=cleared,
        newly_flagged=newly_flagged,
        mcnemar_p=mcnemar(cleared, newly_flagged),
        unchanged=sum(np.array_equal(*run.scores) for run in runs),
    )


def _estimates(runs: Sequence[PairedRun], target: float) -> Sequence[Estimate | None]:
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
    return bootstrap(
        lambda weights: np.sum([share * changes(weights[rows]) for rows, share, changes in folds], axis=0),
        patients,
    )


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

    def changes(weights: np.ndarray) -> np.ndarray:
        sums = terms @ weights
        return np.vstack([sums[:2] / sums[2:], after(weights) - before(weights)])

    return changes
