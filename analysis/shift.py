"""Without labels: do a run's signal and scores still look like those that the weights were trained on?"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from analysis.prepared import SEQUENCES, PreparedStudy

FALSE_ALARM_RATE = 0.01
"""For a whole run, shared equally between the statistics and the two ends of the scores."""
TOLERANCE_SD = 0.5
"""Another mix of patients moves a median by a little, and a large run would find that significant."""
LEAST_STUDIES = 10
LEAST_SCORES = 20
_MEASURES = ("level", "spread", "noise")
_ALPHA = FALSE_ALARM_RATE / (len(SEQUENCES) * len(_MEASURES) + 2)
_LEAST_SD = 0.01
_FLOOR = 1e-6
_SCORE_LIMIT = 1e3


def study_statistics(study: PreparedStudy) -> dict[str, float]:
    """Logarithms of each sequence's level in the gland, and of its spread and noise relative to that."""
    gland = study.gland.astype(bool) & study.inside
    neighbours = gland[..., 1:] & gland[..., :-1]
    statistics = {}
    for sequence, signal in study.signal.items() if neighbours.any() else ():
        # Quartiles, which a lesion hardly moves.
        low, level, high = np.percentile(signal[gland], (25, 50, 75))
        steps = np.abs(signal[..., 1:][neighbours] - signal[..., :-1][neighbours])
        level = max(level, _FLOOR)
        for measure, value in zip(
            _MEASURES, (level, (high - low) / level, steps.mean() / level), strict=True
        ):
            statistics[f"{sequence}_{measure}"] = math.log(max(value, _FLOOR))
    return statistics


def reference(statistics: Sequence[Mapping[str, float]], scores: Sequence[float]) -> dict[str, Any]:
    """What to store with the weights. An aggregate of too few studies is left out."""
    signal = {
        name: {
            "studies": len(values),
            "median": _rounded(np.median(values)),
            "sd": _rounded(values.std(ddof=1)),
        }
        for name, values in _columns(statistics).items()
        if len(values) >= LEAST_STUDIES
    }
    if len(scores) < LEAST_SCORES:
        return {"signal": signal, "scores": None}
    low, high = np.quantile(_bounded(scores), (0.025, 0.975))
    return {
        "signal": signal,
        "scores": {"studies": len(scores), "low": math.floor(low), "high": math.ceil(high)},
    }


def compare(
    reference: Mapping[str, Any], statistics: Sequence[Mapping[str, float]], scores: Sequence[float]
) -> dict[str, Any]:
    """`moved` names the sequences that differ from the `reference`, and `summary` says so in a sentence."""
    signal = {
        name: _compare_signal(reference["signal"][name], values)
        for name, values in _columns(statistics).items()
        if name in reference["signal"]
    }
    changes = {sequence: found for sequence in SEQUENCES if (found := _changes(sequence, signal))}
    scored = _compare_scores(reference["scores"], scores) if reference["scores"] and len(scores) else None
    return {
        "moved": list(changes),
        "summary": _summary(changes, scored, len(statistics), checked=bool(signal)),
        "studies": len(statistics),
        "false_alarm_rate": FALSE_ALARM_RATE,
        "signal": signal,
        "scores": scored,
    }


def _columns(statistics: Sequence[Mapping[str, float]]) -> dict[str, np.ndarray]:
    names = dict.fromkeys(name for study in statistics for name in study)
    return {name: np.array([study[name] for study in statistics if name in study]) for name in names}


def _compare_signal(stored: Mapping[str, float], values: np.ndarray) -> dict[str, Any]:
    difference = float(np.median(values)) - stored["median"]
    # The median of n normal values has a variance of at most pi / 2n.
    error = math.sqrt(math.pi / 2 * (1 / stored["studies"] + 1 / len(values)))
    limit = TOLERANCE_SD + float(stats.t.isf(_ALPHA / 2, stored["studies"] - 1)) * error
    distance = difference / max(stored["sd"], _LEAST_SD)
    return {
        "ratio": _rounded(math.exp(difference)),
        "distance_sd": _rounded(distance),
        "limit_sd": _rounded(limit),
        "moved": abs(distance) > limit,
    }


def _compare_scores(stored: Mapping[str, float], scores: Sequence[float]) -> dict[str, Any]:
    """The stored range spans both classes, so at any prevalence at most half of a run lies beyond one end."""
    bounded = _bounded(scores)
    beyond = {"below": int((bounded < stored["low"]).sum()), "above": int((bounded > stored["high"]).sum())}
    ends = (end for end, count in beyond.items() if stats.binom.sf(count - 1, len(scores), 0.5) < _ALPHA)
    return beyond | {"moved": next(ends, None)}


def _changes(sequence: str, signal: Mapping[str, Mapping[str, Any]]) -> str:
    found = {measure: signal.get(f"{sequence}_{measure}") for measure in _MEASURES}
    return ", ".join(
        f"{name} {change['ratio'] - 1:+.0%}" for name, change in found.items() if change and change["moved"]
    )


def _summary(
    changes: Mapping[str, str], scores: Mapping[str, Any] | None, studies: int, checked: bool
) -> str:
    moved = [f"{sequence.upper()} has moved ({found})" for sequence, found in changes.items()]
    if scores and scores["moved"]:
        moved.append(f"most scores lie {scores['moved']} the tune set's range")
    if moved:
        return (
            f"Compared with the training data, {', '.join(moved)}; calibrate on labelled studies "
            "from this site before relying on the threshold."
        )
    if not studies:
        return "No shift check was made, as no study was processed."
    if not checked:
        return f"No shift check was made, as the weights were trained on fewer than {LEAST_STUDIES} studies."
    caveat = ", though so small a run shows only a gross one" if studies < LEAST_STUDIES else ""
    counted = "1 study" if studies == 1 else f"{studies} studies"
    return f"No shift from the training data was found in {counted}{caveat}."


def _bounded(scores: Sequence[float]) -> np.ndarray:
    return np.clip(np.asarray(scores, dtype=float), -_SCORE_LIMIT, _SCORE_LIMIT)


def _rounded(value: float) -> float:
    return round(float(value), 3)
