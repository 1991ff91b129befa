"""The PI-CAI challenge's lesion-level metrics: picai_eval's values, computed in bounding boxes."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from analysis.errors import UndefinedError
from analysis.masks import CORNERS_TOUCH, Region, bounding_box, components
from analysis.metrics import auroc

with contextlib.redirect_stdout(io.StringIO()):  # It prints a banner.
    import picai_eval
    from picai_eval.eval import evaluate_case

EXTRACTION = "dynamic-v2"
_MOST_CANDIDATES = 5
_MIN_SIZE = 11
_LOWEST_PEAK = 0.01
_PEAK_TO_EDGE = 2.5
_FLOOR = 0.99 * _LOWEST_PEAK / _PEAK_TO_EDGE
"""No voxel below this can join a candidate."""


@dataclass(frozen=True)
class CaseMatches:
    """One case's lesions and candidates."""

    rows: list[tuple[int, float, float]]
    """picai_eval's (is a lesion, confidence, overlap). A missed lesion has confidence 0."""
    confidence: float
    """The strongest candidate's, whether it matches a lesion or not."""

    @property
    def lesions(self) -> int:
        return sum(row[0] for row in self.rows)


def extract_candidates(probability: np.ndarray) -> np.ndarray:
    """The detection map that `extract_lesion_candidates(probability, "dynamic-v2")` gives."""
    detection = np.zeros(probability.shape, dtype=np.float32)
    box = bounding_box(probability >= _FLOOR)
    remaining, accepted = probability[box].astype(np.float32), detection[box]
    count = 0
    while count < _MOST_CANDIDATES and (peak := remaining.max(initial=0)) >= _LOWEST_PEAK:
        level = peak / _PEAK_TO_EDGE
        regions = components(remaining >= level, _MIN_SIZE, CORNERS_TOUCH)
        if not regions:
            remaining[remaining > level] = 0
        # The level, and so the regions, stay the same until the peak itself is erased.
        for region in sorted(regions, key=lambda region: -region.values(remaining).max()):
            confidence = region.values(remaining).max()
            if not _touches(region, accepted):
                accepted[region.box][region.mask] = confidence
                count += 1
            remaining[region.box][region.mask] = 0
            if confidence == peak or count == _MOST_CANDIDATES:
                break
    return detection


def _touches(region: Region, others: np.ndarray) -> bool:
    surroundings = Region.placed(np.pad(region.mask, 1), region.corner - 1, others.shape)
    nearby = others[surroundings.box] > 0
    return bool(nearby.any() and (nearby & ndimage.maximum_filter(surroundings.mask, size=3)).any())


def match_lesions(probability: np.ndarray, lesion: np.ndarray) -> CaseMatches:
    """Extract one case's candidates and match them to its lesions, both on the same grid."""
    if probability.shape != lesion.shape:
        raise UndefinedError(f"the map's shape {probability.shape} is not the mask's {lesion.shape}")
    box = bounding_box((probability >= _FLOOR) | (lesion > 0))
    detection, truth = extract_candidates(probability[box]), lesion[box] > 0
    box = bounding_box((detection > 0) | truth)
    if not truth[box].size:
        return CaseMatches([], 0.0)
    rows, confidence, *_ = evaluate_case(detection[box], truth[box])
    return CaseMatches(rows, float(confidence))


def picai_auroc(cases: Sequence[CaseMatches]) -> float:
    """Of each case's strongest candidate."""
    return auroc([case.confidence for case in cases], [case.lesions > 0 for case in cases])


def picai_score(cases: Sequence[CaseMatches]) -> float:
    """The mean of `picai_auroc` and `average_precision`."""
    return (picai_auroc(cases) + average_precision(cases)) / 2


def average_precision(cases: Sequence[CaseMatches]) -> float:
    """Of the candidates of all cases together."""
    _count_lesions(cases)
    return float(picai_eval.Metrics(dict(enumerate(case.rows for case in cases))).AP) + 0.0  # Never -0.0.


def froc(cases: Sequence[CaseMatches]) -> pd.DataFrame:
    """Lesion sensitivity against false positives per case, at every candidate's confidence.

    picai_eval's own curve overwrites its last point, which can discard a hit; this one keeps it.
    """
    lesions = _count_lesions(cases)
    rows = pd.DataFrame(
        [row for case in cases for row in case.rows], columns=["hit", "confidence", "overlap"]
    )
    found = rows[rows["confidence"] > 0].groupby("confidence")["hit"].agg(["sum", "size"])[::-1].cumsum()
    return pd.DataFrame(
        {
            "false_positives_per_case": (found["size"] - found["sum"]) / len(cases),
            "lesion_sensitivity": found["sum"] / lesions,
        }
    ).reset_index()


def _count_lesions(cases: Sequence[CaseMatches]) -> int:
    if not (lesions := sum(case.lesions for case in cases)):
        raise UndefinedError("there are no outlined lesions")
    return lesions
