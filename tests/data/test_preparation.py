import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.prepared import PHANTOM_MARK, SEQUENCES
from cspca.data.preparation import Preparation, prepare_study
from tests.data.builders import (
    CENTRE,
    LESION_CENTRE,
    PROSTATEX_CONTRAST,
    SMALL,
    assert_same_grid,
    assert_same_study,
    ball,
    centroid,
    grid_around,
    lesion_contrast,
    positions,
    ramp,
    saved_case,
    stored_as,
    study_images,
    with_values,
)

storages = st.tuples(st.permutations([0, 1, 2]), st.tuples(*[st.booleans()] * 3))
tilts = st.tuples(st.floats(-42, 42), st.floats(-10, 10), st.floats(-15, 15))
offsets = st.tuples(*[st.sampled_from([0, 0.5, -1.25, 2.7])] * 3)


@pytest.fixture
def prepare(tmp_path):
    def prepare(images=None, preparation=SMALL, cover=None, **changes):
        return prepare_study(
            saved_case(tmp_path, (images or study_images()) | changes), preparation, cover=cover
        )

    return prepare


@given(
    tilt=tilts,
    diffusion_tilt=tilts,
    offset=offsets,
    pixel_mm=st.sampled_from([0.8, 1, 1.5, 2]),
    storage=st.lists(storages, min_size=5, max_size=5),
    suffix=st.sampled_from([".nii", ".mha", ".nrrd"]),
)
def test_any_grids_and_axis_orders_give_the_true_signal(
    tmp_path_factory, tilt, diffusion_tilt, offset, pixel_mm, storage, suffix
):
    scan = grid_around(CENTRE + offset, (56, 52, 16), (pixel_mm, pixel_mm, 4.5), tilt)
    diffusion = grid_around(CENTRE - offset, (44, 46, 28), (2.5, 2.5, 4), diffusion_tilt)
    images = study_images(scan, diffusion)
    restored = {name: stored_as(images[name], *how) for name, how in zip(images, storage, strict=True)}
    clean = prepare_study(saved_case(tmp_path_factory.mktemp("clean"), images), SMALL)
    study = prepare_study(saved_case(tmp_path_factory.mktemp("stored"), restored, suffix), SMALL)

    assert_same_study(study, clean)
    np.testing.assert_allclose(study.grid.direction, scan.direction, atol=1e-5)
    for name in SEQUENCES:
        np.testing.assert_allclose(
            study.signal[name][study.gland], ramp(name, study.grid)[study.gland], atol=0.01
        )
    assert_same_grid(study.scan_grid, Grid.of(restored["t2w"]))
    assert study.scan_lesion().sum() == sitk.GetArrayFromImage(images["lesion"]).sum()
    assert np.linalg.norm(centroid(study.scan_lesion(), study.scan_grid) - LESION_CENTRE) < 1.5


def test_a_scan_at_the_target_spacing_is_not_blurred(prepare):
    images = study_images()
    noise = ramp("t2w", Grid.of(images["t2w"]))
    noise = (noise + np.random.default_rng(0).integers(-90, 90, noise.shape)).astype(np.int16)
    study = prepare(images, t2w=with_values(images["t2w"], lambda _: noise))
    indices = np.rint(study.scan_grid.to_indices(positions(study.grid)[study.inside])).astype(int)
    np.testing.assert_allclose(study.signal["t2w"][study.inside], noise[tuple(indices.T)], atol=0.05)


def test_the_field_has_its_shape_and_is_centred_on_the_gland(prepare):
    study = prepare()
    assert study.grid.shape == (16, 48, 48)
    assert study.grid.voxel_mm == (3, 1, 1)
    np.testing.assert_allclose(np.argwhere(study.gland).mean(axis=0), (7.5, 23.5, 23.5), atol=0.51)


def test_slices_tilted_beyond_45_degrees_stay_slices(prepare):
    scan = grid_around(degrees=(50, 0, 0))
    np.testing.assert_allclose(prepare(study_images(scan)).grid.direction, scan.direction, atol=1e-6)


def test_a_coronal_t2w_is_refused(prepare):
    with pytest.raises(InputError, match=r"a_t2w.nii: is not an axial scan"):
        prepare(study_images(grid_around(degrees=(80, 0, 0))))


def test_the_field_grows_only_on_the_axis_where_the_gland_does_not_fit(prepare):
    scan = grid_around()
    gland = np.zeros(scan.shape, np.uint8)
    gland[6:12, 20:40, 7:57] = 1
    study = prepare(study_images(scan), gland=scan.image(gland))
    assert study.grid.shape == (16, 48, 3 + 50 + 3)
    assert np.flatnonzero(study.gland.any(axis=(0, 1)))[[0, -1]].tolist() == [3, 52]


def test_a_lopsided_gland_moves_the_field_before_it_grows_it(prepare):
    scan = grid_around()
    gland = np.zeros(scan.shape, np.uint8)
    gland[6:12, 20:40, 10:25] = gland[8, 28:32, 10:52] = 1
    study = prepare(study_images(scan), gland=scan.image(gland))
    assert study.grid.shape == (16, 48, 48)
    assert study.gland.sum() == gland.sum()


def test_a_speck_in_the_gland_mask_changes_nothing(prepare):
    def with_speck(gland):
        gland[0, :2, :2] = 1
        return gland

    study = prepare(gland=with_values(study_images()["gland"], with_speck))
    assert_same_study(study, prepare())
    assert study.notes == ("gland: 0.012 mL of stray specks left out",)


def test_the_field_ignores_the_lesion_and_reports_it_lost(prepare):
    scan = Grid.of(study_images()["t2w"])
    lesion = np.zeros(scan.shape, np.uint8)
    lesion[8:10, 28:31, 60:63] = 1
    study = prepare(lesion=scan.image(lesion))
    assert study.grid == prepare().grid
    assert not study.lesion.any()
    np.testing.assert_array_equal(study.scan_lesion(), lesion)
    assert "warning: a lesion of 54 mm3 is lost: it lies outside the field or scan" in study.notes


def test_a_clipped_lesion_is_reported_with_its_share(prepare):
    field = prepare().grid
    wider = replace(field, size=(52, 48, 16))
    lesion = np.zeros(wider.shape, np.uint8)
    lesion[8, 20:25, 45:49] = 1
    assert prepare(lesion=wider.image(lesion)).notes[-1] == (
        "warning: a lesion of 60 mm3 is clipped: 25.0% of it lies outside the field or scan"
    )


def test_a_lesion_between_coarse_voxels_is_reported(prepare):
    coarse = Preparation((6, 4, 4), (8, 12, 12))
    study = prepare(preparation=coarse)
    lesion = np.zeros(study.scan_grid.shape, np.uint8)
    level, row, column = np.rint(study.scan_grid.to_indices(study.grid.to_lps((4, 5.5, 5.5)))).astype(int)
    lesion[level, row, column - 1 : column + 2] = 1
    study = prepare(preparation=coarse, lesion=study.scan_grid.image(lesion))
    assert study.notes == ("warning: a lesion of 9 mm3 is lost: it falls between the prepared voxels",)


def test_cover_extends_the_same_lattice(prepare):
    plain = prepare()
    wider = replace(plain.grid, size=(54, 48, 16))
    cover = np.zeros(wider.shape, np.uint8)
    cover[3, 4, 51] = 1
    study = prepare(cover=wider.image(cover))
    assert_same_grid(study.grid, replace(wider, size=(52, 48, 16)))
    np.testing.assert_array_equal(study.gland[..., :48], plain.gland)
    assert prepare(cover=wider.image(cover * 0)).grid == plain.grid


def test_padding_is_where_any_sequence_ends(prepare):
    images = study_images(grid_around(), grid_around())
    study = prepare(images, adc=images["adc"][:, :, 2:])
    slices = study.scan_grid.to_indices(positions(study.grid))[..., 0]
    np.testing.assert_array_equal(study.inside, (slices > 1.5) & (slices < 17.5))
    assert not study.inside.all()
    for values in study.signal.values():
        np.testing.assert_array_equal(values > 0, study.inside)


def test_a_sequence_that_just_misses_part_of_the_gland_is_reported(prepare):
    scan = grid_around()
    gland = np.zeros(scan.shape, np.uint8)
    gland[6:12, 20:40, 22:42] = 1
    images = study_images(scan, scan)
    study = prepare(images, gland=scan.image(gland), hbv=images["hbv"][:41])
    assert study.notes == ("warning: the HBV covers only 95% of the gland",)


def test_a_border_of_zeros_is_padding(prepare):
    images = study_images(grid_around(), grid_around())
    cropped = images["adc"][12:, :, 2:]
    padded = sitk.ConstantPad(cropped, (12, 0, 2), (0, 0, 0))
    assert_same_study(prepare(images, adc=padded), prepare(images, adc=cropped))


def test_no_lesion_mask_is_unknown_and_an_empty_one_on_any_grid_is_negative(prepare):
    images = study_images()
    del images["lesion"]
    unknown = prepare(images)
    assert unknown.lesion is None
    assert unknown.scan_lesion() is None
    negative = prepare(images, lesion=sitk.Image(3, 4, 5, sitk.sitkFloat64))
    assert negative.lesion.shape == negative.grid.shape
    assert not negative.lesion.any()
    assert not negative.scan_lesion().any()


@pytest.mark.parametrize("value", [1, 2, 3, 4, 5])
def test_float_masks_keep_their_values(prepare, value):
    lesion = with_values(study_images()["lesion"], lambda mask: mask * (value - 1e-6))
    np.testing.assert_array_equal(prepare(lesion=lesion).lesion, prepare().lesion * value)


def test_a_mask_value_of_256_is_still_lesion(prepare):
    lesion = with_values(study_images()["lesion"], lambda mask: mask.astype(np.uint16) * 256)
    np.testing.assert_array_equal(prepare(lesion=lesion).lesion > 0, prepare().lesion)


def test_a_mask_on_its_own_grid_lands_in_the_same_place(prepare):
    own = grid_around(LESION_CENTRE, (30, 30, 20), (0.6, 0.6, 0.9), (-20, 5, 30))
    study = prepare(lesion=own.image(ball(own, LESION_CENTRE, 5)))
    assert np.linalg.norm(centroid(study.lesion, study.grid) - LESION_CENTRE) < 0.5
    assert np.linalg.norm(centroid(study.scan_lesion(), study.scan_grid) - LESION_CENTRE) < 0.5


def test_a_lesion_mask_of_another_study_is_refused(prepare):
    elsewhere = grid_around(CENTRE + 300)
    with pytest.raises(InputError, match=r"a_lesion.nii: no voxel of this lesion mask lies on the T2W"):
        prepare(lesion=elsewhere.image(ball(elsewhere, CENTRE + 300, 5)))


@pytest.mark.parametrize(("radius_mm", "cause"), [(0, "is empty"), (5, r"measures 0.5 mL")])
def test_an_implausible_gland_is_refused(prepare, radius_mm, cause):
    scan = Grid.of(study_images()["t2w"])
    with pytest.raises(InputError, match=f"a_gland.nii: the gland mask {cause}"):
        prepare(gland=scan.image(ball(scan, CENTRE, radius_mm)))


def test_all_unreadable_files_of_a_study_are_named_together(tmp_path):
    case = replace(saved_case(tmp_path, study_images()), gland=None)
    case.t2w.path.unlink()
    case.adc.path.write_bytes(b"")
    with pytest.raises(
        InputError, match=r"no gland is named; .*a_t2w.nii: no such .*a_adc.nii: cannot be read"
    ):
        prepare_study(case, SMALL)


def test_a_phantom_is_known_by_its_description(tmp_path):
    images = study_images()
    case = saved_case(tmp_path, images)
    assert not prepare_study(case, SMALL).phantom
    scan = Grid.of(images["t2w"])
    scan.write_nifti(case.t2w.path, ramp("t2w", scan), f"{PHANTOM_MARK} seed 0")
    assert prepare_study(case, SMALL).phantom


def test_settings_survive_json():
    assert Preparation(**json.loads(json.dumps(asdict(SMALL)))) == SMALL


@pytest.mark.parametrize(
    "settings",
    [
        {"spacing_mm": (3, 0, 1)},
        {"spacing_mm": 1},
        {"field": (8, 8)},
        {"field": (8, 8, 8.5)},
        {"margin_mm": -1},
    ],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Preparation(**settings)


class TestProstateX:
    def test_the_lesion_survives_the_way_there_and_back(self, prostatex_study, prostatex_images):
        study = prostatex_study
        back = study.scan_grid.resample(study.grid.image(study.lesion), nearest=True) > 0
        truth = sitk.GetArrayFromImage(prostatex_images["lesion"]) > 0
        assert back.sum() == (back & truth).sum() == truth.sum() == 414
        assert np.linalg.norm(centroid(back, study.scan_grid) - (28.0, 33.2, -38.4)) < 0.1

    def test_the_gland_has_its_known_values(self, prostatex_study):
        study = prostatex_study
        assert study.gland.sum() * study.grid.voxel_mm3 / 1000 == pytest.approx(44.3, abs=0.05)
        np.testing.assert_allclose(centroid(study.gland, study.grid), (38.0, 21.0, -32.5), atol=0.1)
        assert np.median(study.signal["adc"][study.gland]) == pytest.approx(1390, abs=10)
        assert np.argwhere(study.lesion)[:, 2].mean() < np.argwhere(study.gland)[:, 2].mean()  # On the right.

    def test_the_lesion_has_its_known_contrast(self, prostatex_study):
        assert lesion_contrast(prostatex_study) == pytest.approx(PROSTATEX_CONTRAST, abs=0.001)

    def test_other_axis_orders_and_sub_boxes_give_the_same_study(
        self, prepare, prostatex_study, prostatex_images
    ):
        images = prostatex_images | {
            "gland": prostatex_images["gland"][100:300, 90:290, :],
            "lesion": sitk.Cast(prostatex_images["lesion"][120:260, 150:290, 2:], sitk.sitkFloat32),
        }
        orders = [(2, 0, 1), (1, 0, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0)]
        images = {
            name: stored_as(image, order, [axis > 0 for axis in order])
            for (name, image), order in zip(images.items(), orders, strict=True)
        }
        assert_same_study(prepare(images, Preparation()), prostatex_study)

    @pytest.mark.parametrize(("unit", "factor"), [("1e-3 mm2/s", 1e-3), ("mm2/s", 1e-6)])
    def test_adc_is_converted_and_that_is_recorded(
        self, prepare, prostatex_study, prostatex_images, unit, factor
    ):
        study = prepare(prostatex_images, Preparation(), adc=prostatex_images["adc"] * factor)
        assert_same_study(study, prostatex_study)
        assert study.notes == (f"adc: converted from {unit} to 1e-6 mm2/s",)

    @pytest.mark.parametrize("hbv_gain", [1, 40], ids=["by level", "by likeness to T2W"])
    def test_swapped_adc_and_hbv_are_refused(self, prepare, prostatex_images, hbv_gain):
        hbv, adc = prostatex_images["hbv"] * hbv_gain, prostatex_images["adc"]
        assert prepare(prostatex_images, hbv=hbv).gland.any()
        with pytest.raises(InputError, match=r"a_adc.nii: ADC and HBV look swapped"):
            prepare(prostatex_images, hbv=adc, adc=hbv)

    @pytest.mark.parametrize("sequence", SEQUENCES)
    @pytest.mark.parametrize(
        "normalise", [lambda v: (v - v.mean()) / v.std(), lambda v: v / v.max()], ids=["z-score", "0 to 1"]
    )
    def test_a_normalised_image_is_refused(self, prepare, prostatex_images, sequence, normalise):
        with pytest.raises(InputError, match=f"a_{sequence}.nii: is already normalised"):
            prepare(prostatex_images, **{sequence: with_values(prostatex_images[sequence], normalise)})

    @pytest.mark.parametrize(
        ("name", "change", "cause"),
        [
            ("adc", lambda image: image[:, :, :9], r"the ADC covers only \d\d% of the gland"),
            ("hbv", lambda image: image[:20], "the HBV covers only 0% of the gland"),
            ("hbv", lambda image: image * 0, "the HBV is zero everywhere"),
            ("adc", lambda image: image * 10, "the gland's median of .* is no plausible ADC"),
            ("lesion", lambda image: sitk.Cast(image, sitk.sitkFloat32) * 0.2, "a mask holds whole numbers"),
            ("gland", lambda image: sitk.SmoothingRecursiveGaussian(image, 1), "a mask holds whole numbers"),
            ("lesion", lambda image: sitk.Cast(image, sitk.sitkInt16) * -1, "a mask has no negative values"),
        ],
    )
    def test_a_faulty_image_is_refused(self, prepare, prostatex_images, name, change, cause):
        with pytest.raises(InputError, match=f"a_{name}.nii: {cause}"):
            prepare(prostatex_images, **{name: change(prostatex_images[name])})

    def test_one_image_given_twice_is_refused(self, prepare, prostatex_images):
        with pytest.raises(InputError, match="the same image is given as hbv and as adc"):
            prepare(prostatex_images, hbv=prostatex_images["adc"])
