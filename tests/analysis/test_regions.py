from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from analysis.contrast import contrast_ratio, ring
from analysis.masks import Region
from analysis.region_table import case_contrasts, run_regions
from analysis.regions import lesions, mirrored, random_control
from analysis.run import Run
from analysis.run_writer import CaseInfo
from tests.analysis.builders import (
    CANCER,
    GRID,
    LESION,
    MIMIC,
    SHAPE,
    logit_map,
    make_study,
    painted,
    write_run,
)

seeds = st.integers(0, 10_000)
spacings = st.tuples(*[st.sampled_from([0.3, 0.5, 0.6875, 1.0, 2.0, 3.0, 3.6, 6.0])] * 3)


def scattered(rng, shape=(7, 24, 30)):
    """A few voxels in a box that may touch the volume's edge, and a patchy gland."""
    mask = np.zeros(shape, dtype=bool)
    corner = rng.integers(0, shape)
    mask[tuple(np.minimum(corner + rng.integers(0, 6, (8, 3)), np.subtract(shape, 1)).T)] = True
    return mask, rng.random(shape) < 0.8


@settings(max_examples=100)
@given(seeds, spacings, st.sampled_from([2.0, 5.0, 7.5]))
def test_a_ring_equals_a_whole_volume_distance_transform(seed, voxel_mm, radius):
    mask, gland = scattered(np.random.default_rng(seed))
    distance = ndimage.distance_transform_edt(~mask, sampling=voxel_mm)
    expected = (distance > 0) & (distance <= radius + 1e-4) & gland
    assert np.array_equal(ring(Region.of(mask), gland, voxel_mm, radius).full(mask.shape), expected)


def test_rounding_in_a_header_does_not_change_a_ring():
    voxel, everywhere = Region.of(painted(np.s_[5, 24, 24])), np.ones(SHAPE, dtype=bool)
    assert (
        ring(voxel, everywhere, (3.0000007, 0.50000006, 0.5)).size
        == ring(voxel, everywhere, (3, 0.5, 0.5)).size
    )


@given(seeds, spacings, st.permutations(range(3)), st.sets(st.integers(0, 2)), st.floats(1e-2, 1e4))
def test_a_ratio_depends_on_neither_signal_scale_nor_axis_order(seed, voxel_mm, order, flips, scale):
    rng = np.random.default_rng(seed)
    mask, gland = scattered(rng)
    signal = rng.uniform(50, 900, mask.shape)

    def ratio(signal, mask, gland, voxel_mm):
        return contrast_ratio(signal, Region.of(mask), ring(Region.of(mask), gland, voxel_mm, 6.5))

    stored = [np.flip(each.transpose(order), tuple(flips)) for each in (signal * scale, mask, gland)]
    expected = ratio(signal, mask, gland, voxel_mm)
    assert ratio(*stored, np.take(voxel_mm, order)) == pytest.approx(expected, abs=1e-5)


def test_the_mirror_uses_the_glands_midplane_not_the_volumes():
    gland, lesion = painted(np.s_[:, :, 2:30]), painted(np.s_[4, 20:23, 5:9], np.s_[4, 23, 5])
    mirror = mirrored(Region.of(lesion), gland, lesion)
    assert np.array_equal(mirror.full(SHAPE), painted(np.s_[4, 20:23, 23:27], np.s_[4, 23, 26]))


@pytest.mark.parametrize(
    ("columns", "kept"),
    [(np.s_[13:19], None), (np.s_[13:17], None), (np.s_[12:17], 3), (np.s_[1:5], 3), (np.s_[40:44], None)],
)
def test_a_mirror_is_dropped_when_half_is_lost(columns, kept):
    gland, lesion = painted(np.s_[:, :, 2:30]), painted((4, 20, columns))
    mirror = mirrored(Region.of(lesion), gland, lesion)
    assert (mirror and mirror.size) == kept


@given(seeds)
def test_a_control_has_the_same_shape_and_stays_where_it_is_allowed(seed):
    shape, allowed = (
        Region.of(painted(LESION, np.s_[6, 26, 10])),
        painted(np.s_[2:8, 5:20, 20:44]) & ~painted(MIMIC),
    )
    control, again = (random_control(shape, allowed, np.random.default_rng(seed)) for _ in range(2))
    assert np.array_equal(control.mask, shape.mask)
    assert not (control.full(SHAPE) & ~allowed).any()
    assert control.box == again.box


def test_there_is_no_control_without_room():
    assert random_control(Region.of(painted(LESION)), painted(MIMIC), np.random.default_rng(0)) is None


def test_lesions_that_touch_at_a_corner_are_one():
    assert [each.size for each in lesions(3 * painted(np.s_[0, 0, 0], np.s_[1, 1, 1], np.s_[5, 5, 5]))] == [
        2,
        1,
    ]


@pytest.fixture
def regions_of(tmp_path):
    def regions_of(study, logits):
        case = CaseInfo("a", "a", int(study.lesion.any()))
        return run_regions(Run.load(write_run(tmp_path / "run", [(case, study, logits)])))

    return regions_of


def test_the_table_gives_the_painted_contrasts_and_positions(regions_of):
    study = make_study([LESION], [MIMIC], likeness=0.5)
    table = regions_of(study, logit_map((LESION, 3), (MIMIC, 0.4)))
    assert sorted(table["region"]) == ["benign", "control", "control", "false_positive", "lesion"]
    rows = table.set_index("region")
    for kind, share in {"lesion": 1, "false_positive": 0.5, "benign": 0}.items():
        assert dict(rows.loc[kind, list(CANCER)]) == pytest.approx(
            {s: share * c for s, c in CANCER.items()}, abs=1e-5
        )
    centre = GRID.image(study.gland).TransformContinuousIndexToPhysicalPoint((12.5, 28.5, 4.5))
    assert list(rows.loc["lesion", ["x_mm", "y_mm", "z_mm"]]) == pytest.approx(centre, abs=0.01)
    assert list(rows.loc["false_positive", ["volume_mm3", "cosine_to_lesion"]]) == pytest.approx([150, 1])


def test_other_lesions_and_padding_stay_out_of_a_ring(regions_of):
    study = make_study([LESION, np.s_[4:6, 26:32, 18:22]])
    study.inside[:, 33:] = False
    study.signal["adc"][:, 33:] = 0
    table = regions_of(study, logit_map())
    assert list(table["adc"][table["region"] == "lesion"]) == pytest.approx([-0.5, -0.5])


def test_an_empty_ring_gives_no_ratio_and_says_so(regions_of):
    study = replace(make_study(), gland=painted(np.s_[1:9, 30:42, 4:14]))
    (row,) = regions_of(study, logit_map((MIMIC, 2))).query("region == 'false_positive'").itertuples()
    assert (row.ring_voxels, row.note) == (0, "empty ring")
    assert np.isnan([row.t2w, row.hbv, row.adc]).all()


def test_a_false_positive_that_shrank_is_neither_gone_nor_new(tmp_path):
    shrinks, new = np.s_[2:4, 34:40, 30:40], np.s_[7, 8:12, 8:12]
    bare = logit_map((MIMIC, 2), (shrinks, 2), (np.s_[7, 30:35, 8:12], 2))
    refined = logit_map((MIMIC, 1), (np.s_[2, 34:36, 30:40], 2), (new, 2))
    table = run_regions(
        Run.load(write_run(tmp_path / "run", [(CaseInfo("a", "a", 0), make_study(), refined, bare)]))
    )
    before, after = (
        table[table["region"] == kind].set_index("voxels")
        for kind in ("bare_false_positive", "false_positive")
    )
    # 20 of 120 voxels remain, a Dice of 0.29.
    assert dict(before["suppressed"]) == {120: 1, 50: 0, 20: 1}
    assert dict(before["fate"]) == {120: "shrunk", 50: "kept", 20: "gone"}
    assert dict(after["created"]) == {20: 0, 50: 0, 16: 1}
    assert case_contrasts(table).set_index("region").loc["false_positive", "regions"] == 3


def test_a_detection_is_false_only_where_the_lesions_are_known(tmp_path):
    unmasked = replace(make_study(), lesion=None, scan_lesion_voxels=None)
    cases = [(CaseInfo(str(label), "p", label), unmasked, logit_map((MIMIC, 2))) for label in (0, 1, None)]
    assert set(run_regions(Run.load(write_run(tmp_path / "run", cases)))["case_id"]) == {"0"}
