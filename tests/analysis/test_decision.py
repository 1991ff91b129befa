import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from analysis.decision import (
    critical_threshold,
    false_positives,
    min_voxels,
    regions_above,
    threshold_for_sensitivity,
)
from analysis.errors import InputError
from tests.analysis.builders import LESION, MIMIC, logit_map, painted

seeds = st.integers(0, 10_000)


def flagged(mask, min_size):
    labels, _ = ndimage.label(mask)
    return (np.bincount(labels.ravel())[1:] >= min_size).any()


@settings(max_examples=80)
@given(seeds, st.integers(1, 25), st.sampled_from([0, 0.6, 1.5]), st.sampled_from([0, 0.3, 0.97]))
def test_the_critical_threshold_equals_a_sweep_over_every_value(seed, min_size, smoothing, padding):
    rng = np.random.default_rng(seed)
    values = ndimage.gaussian_filter(rng.normal(size=rng.integers(1, 16, 3)), smoothing).round(2).astype("f4")
    values[rng.random(values.shape) < padding] = -np.inf
    swept = max((level for level in np.unique(values) if flagged(values >= level, min_size)), default=-np.inf)

    score = critical_threshold(values, min_size)

    assert score == swept
    assert regions_above(values, score, min_size)[1] == 0
    assert np.isinf(score) or regions_above(values, np.nextafter(score, -np.inf), min_size)[1] > 0


def test_nan_gives_no_score():
    with pytest.raises(InputError, match="NaN"):
        critical_threshold(logit_map((LESION, np.nan)), 3)


@pytest.mark.parametrize(("voxel_mm3", "count"), [(0.75, 10), (0.7499999, 10), (0.27, 28), (24, 1)])
def test_the_minimum_size_is_a_volume(voxel_mm3, count):
    assert min_voxels(voxel_mm3) == count


def test_regions_join_by_faces_only_and_small_ones_are_dropped():
    values = logit_map((np.s_[0, 0:2, 0:2], 1), (np.s_[0, 2:4, 2:4], 1), (np.s_[5, 0, 0:3], 1))
    labels, count = regions_above(values, 0, 4)
    assert (count, labels[0, 0, 0], labels[0, 3, 3], labels[5, 0, 0]) == (2, 1, 2, 0)


def test_the_overspill_of_a_hit_is_no_false_positive():
    lesion = painted(LESION)
    assert not false_positives(logit_map((np.s_[3:7, 31:45, 15:30], 2)), lesion, 0, 3)
    assert false_positives(logit_map((LESION, 2), (MIMIC, 2)), lesion, 0, 3)
    assert not false_positives(logit_map((MIMIC, 2)), lesion, 2, 3)


@pytest.mark.parametrize(("target", "threshold"), [(0.25, 4.5), (0.5, 2.5), (0.51, 1.5), (1, -1)])
def test_the_threshold_lies_below_the_last_positive_needed(target, threshold):
    assert threshold_for_sensitivity([5, 4, 3, 2, 1, 0], [1, 0, 1, 1, 0, 1], target) == threshold


@pytest.mark.parametrize(
    ("scores", "labels", "target", "cause"),
    [
        ([1, 2], [0, 0], 0.9, "no positive"),
        ([-np.inf, 2], [1, 0], 1, "not finite"),
        ([1], [1], 90, "at most 1"),
    ],
)
def test_an_unreachable_sensitivity_is_refused(scores, labels, target, cause):
    with pytest.raises(InputError, match=cause):
        threshold_for_sensitivity(scores, labels, target)
