"""The case decision: is some 6-connected region of a minimum size above the threshold?"""

import math

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import ndimage

from analysis.errors import UndefinedError
from analysis.masks import Region, components, numbered

MIN_VOLUME_MM3 = 7.5
"""Ten voxels of 0.5 x 0.5 x 3 mm."""
OUTLINE_THRESHOLD = 0.5
"""The probability at which regions are outlined, for Dice and for false positives."""


def probability_in_words(probability: float) -> str:
    """To four digits, and more where a probability would round to 1."""
    nines = int(-math.log10(1 - probability)) if probability < 1 else 0
    return f"{probability:.{max(4, nines + 2)}g}"


def min_voxels(voxel_mm3: float, min_volume_mm3: float = MIN_VOLUME_MM3) -> int:
    """The fewest voxels that fill the volume."""
    return max(1, math.ceil(round(min_volume_mm3 / voxel_mm3, 3)))


def detections(values: np.ndarray, threshold: float, min_size: int) -> list[Region]:
    """The 6-connected regions of at least `min_size` voxels strictly above `threshold`."""
    # NumPy would round a plain float to float32, and so disagree with a comparison of stored scores.
    return components(values > np.float64(threshold), min_size)


def regions_above(values: np.ndarray, threshold: float, min_size: int) -> tuple[np.ndarray, int]:
    """The detections as a volume that numbers them from 1, and their count."""
    found = detections(values, threshold, min_size)
    return numbered(found, values.shape), len(found)


def false_positives(values: np.ndarray, lesion: np.ndarray, threshold: float, min_size: int) -> list[Region]:
    """The detections that have no voxel in any lesion. The overspill of a hit is not one."""
    return [region for region in detections(values, threshold, min_size) if not region.values(lesion).any()]


def anchored(values: np.ndarray, near: np.ndarray) -> np.ndarray:
    """The highest map whose regions, at every threshold, are those of `values` that reach into `near`.

    Such regions stay whole. Any other sinks to the level at which it joins one of them.
    """
    lowest = np.finfo(np.float32).min
    whole = np.maximum(values, lowest, dtype=np.float32)
    images = (sitk.GetImageFromArray(volume) for volume in (np.where(near, whole, lowest), whole))
    rebuilt = sitk.GetArrayFromImage(sitk.ReconstructionByDilation(*images))
    return np.where(rebuilt == lowest, -np.inf, rebuilt)


def critical_threshold(values: np.ndarray, min_size: int) -> float:
    """The case's score: it is flagged at every threshold below this value, and at no other."""
    if np.isnan(values.max()):
        raise UndefinedError("the map holds NaN")
    if values.size < min_size:
        return -math.inf
    # The answer is nearly always among the few highest voxels, so lower the floor only as needed.
    row_peaks = np.sort(values.max(axis=-1), axis=None)[::-1]
    rank = min_size
    while rank < row_peaks.size and not (found := components(values >= row_peaks[rank], min_size)):
        rank *= 4
    if rank >= row_peaks.size:
        return _highest_level(values, min_size)
    return max(
        _highest_level(np.where(region.mask, values[region.box], -np.inf), min_size) for region in found
    )


def _highest_level(values: np.ndarray, min_size: int) -> float:
    """Bisect for the highest value at which a large enough region still holds together."""
    levels = np.unique(values)
    low, high = 0, len(levels) - 1
    while low < high:
        middle = (low + high + 1) // 2
        labels, _ = ndimage.label(above := values >= levels[middle])
        if np.bincount(labels[above]).max() >= min_size:
            low = middle
        else:
            high = middle - 1
    return float(levels[low])


def positives_needed(positives: ArrayLike, target: float) -> np.ndarray:
    """How many of so many positives must be flagged for a sensitivity of at least `target`."""
    if not 0 < target <= 1:
        raise UndefinedError(f"a target sensitivity must be above 0 and at most 1, not {target}")
    return np.maximum(1, np.ceil(np.round(target * np.asarray(positives), 9))).astype(int)


def threshold_for_sensitivity(scores: ArrayLike, labels: ArrayLike, target: float) -> float:
    """The most specific threshold that flags at least the `target` share of the positives.

    It lies midway between the last positive needed and the next lower score, so that rounding cannot move
    a case across it.
    """
    scores, positive = np.asarray(scores, dtype=float), np.asarray(labels, dtype=bool)
    if not positive.any():
        raise UndefinedError("there are no positive cases to set a threshold on")
    last = np.sort(scores[positive])[-positives_needed(positive.sum(), target)]
    if np.isnan(scores).any() or not np.isfinite(last):
        raise UndefinedError(f"no threshold gives a sensitivity of {target}: some scores are not finite")
    lower = scores[(scores < last) & np.isfinite(scores)]
    return float((last + lower.max()) / 2 if lower.size else last - 1)
