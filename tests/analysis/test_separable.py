"""Resampling one axis at a time, against ITK."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from analysis.grid import Grid
from analysis.separable import parallel_axes

ORDERS = list(itertools.permutations(range(3)))


def random_grid(rng, axes):
    size, spacing = rng.integers(1, 15, 3), rng.uniform(0.4, 3, 3)
    origin = np.array([40, -70, 15]) + rng.uniform(-3, 3, 3) - axes @ (size * spacing) / 2
    return Grid(*(tuple(part.ravel().tolist()) for part in (size, spacing, origin, axes)))


@pytest.mark.parametrize("seed", range(40))
def test_grids_with_parallel_axes_in_any_order_give_itks_values(seed):
    rng = np.random.default_rng(seed)
    oblique = Rotation.random(rng=rng).as_matrix()
    source = random_grid(rng, oblique)
    target = random_grid(rng, oblique[:, ORDERS[seed % 6]] * rng.choice([-1, 1], 3))
    array = rng.integers(1, 60000, source.shape).astype(np.uint16)
    before = array.copy()
    for nearest in (False, True):
        ours, itks = (
            target.take(array, source, nearest=nearest),
            target.resample(source.image(array), nearest=nearest),
        )
        assert ours.dtype == itks.dtype
        np.testing.assert_allclose(ours, itks, atol=0.02)
    assert np.array_equal(array, before)


def test_a_box_of_the_same_lattice_is_copied_exactly_and_padded():
    rng = np.random.default_rng(0)
    source = replace(random_grid(rng, Rotation.random(rng=rng).as_matrix()), size=(6, 5, 4))
    array = rng.normal(size=source.shape).astype(np.float32)
    box = source.sub_grid((-1, 2, 0), (4, 5, 6))
    assert np.array_equal(box.take(array, source), np.pad(array, 2)[1:5, 4:9, 2:8])
    assert not source.sub_grid((9, 0, 0), (2, 2, 2)).take(array, source).any()
    assert not np.shares_memory(source.take(array, source), array)


def test_a_tilt_of_a_hundredth_of_a_degree_is_not_taken_for_parallel():
    tilt = Rotation.from_euler("x", 0.01, degrees=True).as_matrix()
    assert parallel_axes(np.eye(3), np.zeros(3), (20, 100, 100))
    assert parallel_axes(tilt, np.zeros(3), (20, 100, 100)) is None
