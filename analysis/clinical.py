"""A model beside the radiologist and PSA density. Its scores are shaped (seeds, cases) throughout."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.bootstrap import Estimate, Interval, require_patients, resample
from analysis.comparison import matched_specificity
from analysis.metrics import matched_point, operating_curve
from analysis.performance import weighted_auroc, weighted_mean

FOLDS = 5
_LOWEST_DENSITY = 0.01


@dataclass(frozen=True)
class ReaderPoint:
    """The radiologist at one PI-RADS cut, and the model set to find at least as many cancers."""

    sensitivity: Interval
    specificity: Interval
    model_cut: float
    """In log-odds, averaged over seeds."""
    model_sensitivity: float
    model_specificity: Interval
    difference: Estimate
    """The model's specificity less the radiologist's."""


def class_patients(cases: pd.DataFrame) -> tuple[int, int]:
    """How many patients have cancer and how many do not, of whom there must be enough for an interval."""
    cancer, none = (cases["patient_id"][cases["label"] == label].nunique() for label in (1, 0))
    require_patients(min(cancer, none), "with cancer, or without, have these values")
    return cancer, none


def reader_point(cases: pd.DataFrame, read_positive: np.ndarray, scores: np.ndarray) -> ReaderPoint:
    """Each resample matches the model afresh, to the radiologist's sensitivity in that resample."""
    labels, (cancer, none) = cases["label"].to_numpy(), class_patients(cases)
    # Near full sensitivity the match rests on the last few cancers, and resamples cannot show the luck of
    # having no worse one. So they also draw one that only the radiologist finds, and one only the model does.
    flags, truth = np.append(read_positive, [True, False]), np.append(labels, [1, 1])
    extended = np.hstack([scores, np.tile([-np.inf, np.inf], (len(scores), 1))])
    parts = [
        weighted_mean(flags, np.append(labels == 1, [False, False])),
        weighted_mean(~flags, truth == 0),
        matched_specificity(extended, truth, flags),
    ]
    patients = np.append(pd.factorize(cases["patient_id"], sort=True)[0], [-1, -2])
    _, drawn = resample(lambda weights: np.array([part(weights) for part in parts]), patients)
    found, cleared = read_positive[labels == 1].mean(), 1 - read_positive[labels == 0].mean()
    target = max(found, 1 / np.count_nonzero(labels))
    model = pd.DataFrame([matched_point(operating_curve(row, labels), target) for row in scores]).mean()
    usual = Interval.of_share(model["specificity"], drawn[2], none)
    skewed = Estimate.of(model["specificity"], drawn[2])
    return ReaderPoint(
        Interval.of_share(found, drawn[0], cancer),
        Interval.of_share(cleared, drawn[1], none),
        float(model["cut"]),
        float(model["sensitivity"]),
        Interval(usual.value, min(usual.low, skewed.low), max(usual.high, skewed.high)),
        Estimate.of(model["specificity"] - cleared, drawn[2] - drawn[1]),
    )


def aurocs(cases: pd.DataFrame, *predictors: np.ndarray) -> list[Interval]:
    """Each predictor's AUROC, and then, if there are two, the second's less the first's."""
    labels, patients = cases["label"].to_numpy(), min(class_patients(cases))
    parts = [[weighted_auroc(row, labels) for row in np.atleast_2d(rows)] for rows in predictors]
    values, drawn = resample(
        lambda weights: np.array([np.mean([seed(weights) for seed in seeds], axis=0) for seeds in parts]),
        cases["patient_id"],
    )
    results = [Interval.of_share(*pair, patients) for pair in zip(values, drawn, strict=True)]
    return results + ([Estimate.of(values[1] - values[0], drawn[1] - drawn[0])] if len(parts) == 2 else [])


def log_density(psad: np.ndarray) -> np.ndarray:
    """PSA density on the scale on which it enters a regression."""
    return np.log(np.maximum(psad, _LOWEST_DENSITY))


def out_of_fold_risk(cases: pd.DataFrame, *predictors: np.ndarray) -> np.ndarray:
    """Each case's probability of cancer, from a logistic regression that never saw its patient."""
    # Slow to import, and only some reports need them.
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    class_patients(cases)
    features, labels = np.column_stack([_bounded(values) for values in predictors]), cases["label"].to_numpy()
    folds = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    model = make_pipeline(StandardScaler(), LogisticRegression())
    patients = cases["patient_id"].to_numpy(dtype=str)
    return cross_val_predict(model, features, labels, groups=patients, cv=folds, method="predict_proba")[:, 1]


def _bounded(values: np.ndarray) -> np.ndarray:
    """An empty map scores minus infinity, which becomes a little less than any other score."""
    finite = values[np.isfinite(values)]
    return np.clip(values, finite.min(initial=0) - 1, finite.max(initial=0) + 1)


def biopsy_counts(biopsied: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Biopsies avoided and cancers missed, against a biopsy for everyone; means over seeds."""
    spared = 1 - np.atleast_2d(biopsied).mean(axis=0)
    return float(spared.sum()), float(spared[labels == 1].sum())


def net_benefit(biopsied: np.ndarray, labels: np.ndarray, risk: float) -> float:
    """Vickers and Elkin's: cancers found per case, less needless biopsies weighed at the odds of `risk`."""
    return float(np.mean(biopsied * np.where(labels == 1, 1, -risk / (1 - risk))))
