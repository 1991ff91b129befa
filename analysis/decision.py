"""The case decision: is some 6-connected region of a minimum size above the threshold?"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

MIN_VOLUME_MM3 = 7.5
"""Ten voxels of 0.5 x 0.5 x 3 mm."""


def min_voxels(voxel_mm3: float, min_volume_mm3: float = MIN_VOLUME_MM3) -> int:
    return max(1, math.ceil(round(min_volume_mm3 / voxel_mm3, 3)))


def regions_above(values: np.ndarray, threshold: float, min_size: int) -> tuple[np.ndarray, int]:
    """Number the 6-connected regions of at least `min_size` voxels strictly above `threshold`, from 1."""
    # NumPy would round a plain float to float32, and so disagree with a comparison of stored scores.
    labels, _ = ndimage.label(values > np.float64(threshold))
    kept = np.bincount(labels.ravel()) >= min_size
    kept[0] = False
    return (np.cumsum(kept, dtype=np.int32) * kept)[labels], int(kept.sum())


def critical_threshold(values: np.ndarray, min_size: int) -> float:
    """The case's score: it is flagged at every threshold below this value, and at no other."""
    flat = values.ravel()
    if flat.size < min_size:
        return -math.inf
    # The answer is nearly always among the few highest voxels, so widen the search only as needed.
    count = 16 * min_size
    while True:
        rank = max(flat.size - count, 0)
        floor = np.partition(flat, rank)[rank]
        labels, found = regions_above(values >= floor, 0, min_size)
        if found:
            break
        count *= 8
    return max(
        _highest_level(np.where(labels[box] == number, values[box], -np.inf), min_size)
        for number, box in enumerate(ndimage.find_objects(labels), start=1)
    )


def _highest_level(values: np.ndarray, min_size: int) -> float:
    """Bisect for the highest value at which a large enough region still holds together."""
    levels = np.unique(values)
    low, high = 0, len(levels) - 1
    while low < high:
        middle = (low + high + 1) // 2
        if regions_above(values >= levels[middle], 0, min_size)[1]:
            low = middle
        else:
            high = middle - 1
    return float(levels[low])


def threshold_for_sensitivity(scores: ArrayLike, labels: ArrayLike, target: float) -> float:
    """The most specific threshold that flags at least the `target` share of the positives.

    It lies midway between the last positive needed and the next lower score, so that rounding cannot move a case across it.
    """
    scores, positive = np.asarray(scores, dtype=float), np.asarray(labels, dtype=bool)
    needed = max(1, math.ceil(round(target * positive.sum(), 9)))
    last = np.sort(scores[positive])[-needed]
    lower = scores[(scores < last) & np.isfinite(scores)]
    return float((last + lower.max()) / 2 if lower.size else last - 1)
