"""The headline metrics, with 95% intervals in which the patient is the sampling unit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from analysis import metrics, picai
from analysis.bootstrap import FEWEST_PATIENTS, Estimate, Interval, Statistic, resample
from analysis.errors import UndefinedError, attempt
from analysis.map_scores import MapScore

METRIC_NAMES = {
    "case_auroc": "Case AUROC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "picai_auroc": "PI-CAI AUROC",
    "picai_ap": "PI-CAI AP",
    "picai_score": "PI-CAI score",
    "dice": "Dice on positives",
}
CHANGE = "change"
"""The key of the second model's metrics less the first's."""
Result = Interval | float | UndefinedError
"""A metric: with its interval, without one for want of patients, or with no value at all."""


@dataclass(frozen=True, eq=False)
class Predictions:
    """One model's results: each case's `patient_id`, `label`, `score` and `flagged`, and its map's score."""

    cases: pd.DataFrame
    maps: dict[int, MapScore]
    """By row of `cases`, where the lesions are known."""

    @classmethod
    def of(cls, cases: pd.DataFrame, prefix: str, maps: Mapping[str, MapScore]) -> Self:
        """From rows of `Run.scored`, and the model whose columns start with `prefix`."""
        own = cases.assign(score=cases[f"{prefix}score"], flagged=cases[f"{prefix}flagged"])
        return cls(own, {row: maps[case_id] for row, case_id in enumerate(cases.index) if case_id in maps})

    def values(self) -> dict[str, float | UndefinedError]:
        """Each metric, or the reason why it has no value."""
        cases, labels, matches = self.cases, self.cases["label"], list(self.maps.values())
        overlaps = [score.dice for score in matches if score.dice is not None]
        return {
            "case_auroc": attempt(metrics.auroc, cases["score"], labels),
            "sensitivity": attempt(metrics.sensitivity, cases["flagged"], labels),
            "specificity": attempt(metrics.specificity, cases["flagged"], labels),
            "picai_auroc": attempt(picai.picai_auroc, matches),
            "picai_ap": attempt(picai.average_precision, matches),
            "picai_score": attempt(picai.picai_score, matches),
            "dice": float(np.mean(overlaps)) if overlaps else UndefinedError("there are no outlined lesions"),
        }

    def by_row(self, value: Callable[[MapScore], Any]) -> np.ndarray:
        """A number from each case's map; NaN where there is none."""
        rows = range(len(self.cases))
        return np.array([value(self.maps[row]) if row in self.maps else None for row in rows], dtype=float)

    def statistic(self) -> Statistic:
        """The `values` in the same order, for resamples of the cases."""
        labels, scores, flagged = (self.cases[name].to_numpy(float) for name in ("label", "score", "flagged"))
        parts = [
            weighted_auroc(scores, labels),
            weighted_mean(flagged, labels == 1),
            weighted_mean(1 - flagged, labels == 0),
            weighted_auroc(self.by_row(lambda s: s.confidence), self.by_row(lambda s: s.lesions > 0)),
            _weighted_average_precision(self.maps, len(labels)),
            weighted_mean(dice := self.by_row(lambda score: score.dice), ~np.isnan(dice)),
        ]

        def values(weights: np.ndarray) -> np.ndarray:
            weights = weights.astype(np.float32)
            *of_cases, auroc, precision, overlap = (part(weights) for part in parts)
            return np.array([*of_cases, auroc, precision, (auroc + precision) / 2, overlap], dtype=float)

        return values

    def patients(self) -> dict[str, int]:
        """For each metric, the patients in the smallest class that it needs."""
        labels, has_lesion = self.cases["label"].to_numpy(), self.by_row(lambda score: score.lesions > 0)
        cancer, none, outlined, clear = (
            self.cases["patient_id"][chosen].nunique()
            for chosen in (labels == 1, labels == 0, has_lesion == 1, has_lesion == 0)
        )
        either = min(outlined, clear)
        counts = min(cancer, none), cancer, none, either, outlined, either, outlined
        return dict(zip(METRIC_NAMES, counts, strict=True))


def performance(models: Mapping[str, Sequence[Predictions]]) -> dict[str, dict[str, Result]]:
    """Each model's metrics, averaged over its seeds, and their `CHANGE` if there are two models.

    All the predictions list the same cases in the same order.
    """
    first = next(iter(models.values()))[0]
    results: dict[str, dict[str, Any]] = {name: _mean_values(seeds) for name, seeds in models.items()}
    if len(models) == 2:
        before, after = results.values()
        results[CHANGE] = {name: _combined([after[name], before[name]], np.subtract.reduce) for name in after}
    enough = {name: count for name, count in first.patients().items() if count >= FEWEST_PATIENTS}
    if not enough:
        return results
    statistics = [[seed.statistic() for seed in seeds] for seeds in models.values()]
    _, replicates = resample(
        lambda weights: np.array(
            [np.mean([seed(weights) for seed in seeds], axis=0) for seeds in statistics]
        ),
        first.cases["patient_id"],
    )
    by_model = dict(zip(models, np.split(replicates, len(models)), strict=True))
    if CHANGE in results:
        # The sums are float32, whose rounding must not count as a change.
        by_model[CHANGE] = np.diff(list(by_model.values()), axis=0)[0].round(6)
    for model, rows in by_model.items():
        for name, drawn in zip(METRIC_NAMES, rows, strict=True):
            if name in enough and not isinstance(value := results[model][name], UndefinedError):
                results[model][name] = _interval(model, name, value, drawn, enough[name])
    return results


def _interval(model: str, metric: str, value: float, replicates: np.ndarray, patients: int) -> Interval:
    if model != CHANGE:
        return Interval.of_share(value, replicates, patients)
    if metric in ("sensitivity", "specificity"):
        return Estimate.of_paired_shares(value, replicates, patients)
    return Estimate.of(value, replicates)


def _mean_values(seeds: Sequence[Predictions]) -> dict[str, float | UndefinedError]:
    values = [seed.values() for seed in seeds]
    return {name: _combined([seed[name] for seed in values], np.mean) for name in METRIC_NAMES}


def _combined(values: list[Any], combine: Callable[[list[Any]], Any]) -> float | UndefinedError:
    reasons = (value for value in values if isinstance(value, UndefinedError))
    return next(reasons, None) or float(combine(values))


def weighted_mean(values: np.ndarray, chosen: np.ndarray) -> Statistic:
    """The mean of the `chosen` cases' values, as a bootstrap statistic."""
    terms = np.array([np.where(chosen, values, 0), chosen], dtype=np.float32)
    return lambda weights: np.divide(*(terms @ weights))


def weighted_auroc(scores: np.ndarray, labels: np.ndarray) -> Statistic:
    """AUROC as a bootstrap statistic. A case whose label is NaN is left out."""
    positives, negatives = np.flatnonzero(labels == 1), np.flatnonzero(labels == 0)
    levels, level_of = np.unique(scores[positives], return_inverse=True)
    # Half of a negative counts below the levels above it, and half also below its own, so ties count half.
    steps = np.concatenate([np.searchsorted(levels, scores[negatives], side) for side in ("left", "right")])
    halves = _adding_up(steps, np.tile(negatives, 2), (len(levels) + 1, len(scores)))
    cancers = _adding_up(level_of, positives, (len(levels), len(scores)))

    def auroc(weights: np.ndarray) -> np.ndarray:
        below, at = np.cumsum(halves @ weights, axis=0), cancers @ weights
        return np.einsum("ij,ij->j", at, below[:-1]) / (at.sum(axis=0) * below[-1])

    return auroc


def _weighted_average_precision(maps: Mapping[int, MapScore], cases: int) -> Statistic:
    """picai_eval's: the precision at each lesion's confidence, and 0 for a lesion that was missed."""
    rows = [(row, hit, -confidence) for row, score in maps.items() for hit, confidence, _ in score.rows]
    owners, hits, doubts = np.array(rows, dtype=float).reshape(-1, 3).T
    levels = np.unique(doubts[hits == 1])
    steps, shape = np.asarray(np.searchsorted(levels, doubts)), (len(levels) + 1, cases)
    candidates = _adding_up(steps, owners, shape)[:-1]
    lesions = _adding_up(steps[hits == 1], owners[hits == 1], shape)[:-1]
    detected = np.count_nonzero(levels < 0)

    def average_precision(weights: np.ndarray) -> np.ndarray:
        found = lesions @ weights
        precision = np.cumsum(found, axis=0) / np.maximum(np.cumsum(candidates @ weights, axis=0), 1)
        return np.einsum("ij,ij->j", found[:detected], precision[:detected]) / found.sum(axis=0)

    return average_precision


def _adding_up(groups: np.ndarray, cases: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """The matrix that adds the weight of each of the `cases` to its group."""
    return sparse.csr_array((np.ones(len(groups), np.float32), (groups, cases.astype(int))), shape=shape)
