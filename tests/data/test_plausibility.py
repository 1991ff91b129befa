"""Images and masks that can be read, but are not what their column says."""

import re

import numpy as np
import pytest
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.prepared import SEQUENCES
from cspca.data.masks import warnings_in
from cspca.data.preparation import Preparation, prepare_study
from tests.data.builders import (
    PROSTATEX_CONTRAST,
    centroid,
    lesion_contrast,
    positions,
    saved_case,
    with_values,
)
from tests.data.dicom_builders import MULTI_B, shell_of


@pytest.fixture
def prepare(tmp_path, prostatex_images):
    return lambda **changes: prepare_study(saved_case(tmp_path, prostatex_images | changes), Preparation())


@pytest.mark.parametrize("sequence", SEQUENCES)
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (lambda old: np.random.default_rng(0).rayleigh(1000, old.shape), "shows only noise"),
        (lambda old: np.full_like(old, 900), "is 900 all around the gland"),
        (lambda old: 900.0 * (old > 0), "is 900 all around the gland"),
    ],
    ids=["noise", "constant", "constant in the body"],
)
def test_an_image_without_anatomy_is_refused(prepare, prostatex_images, sequence, values, cause):
    with pytest.raises(InputError, match=f"a_{sequence}.nii: the {sequence.upper()} {cause}"):
        prepare(**{sequence: with_values(prostatex_images[sequence], values)})


@pytest.mark.parametrize("b_value", [50, 400])
def test_a_low_b_image_is_not_taken_for_the_hbv(prepare, prostatex_images, slices, b_value):
    def with_b(b):
        return with_values(prostatex_images["hbv"], lambda _: shell_of(slices(MULTI_B), b))

    with pytest.raises(InputError, match=r"a_hbv.nii: is bright wherever the ADC is"):
        prepare(hbv=with_b(b_value))
    assert prepare(hbv=with_b(800)).notes == ()


def test_an_endorectal_coil_is_accepted_at_any_scale_and_reported(prepare, prostatex_images):
    gland = prostatex_images["gland"]
    coil = centroid(sitk.GetArrayFromImage(gland), Grid.of(gland)) + np.array([0, 28, -9])

    def near_coil(name, scale):
        distance = np.linalg.norm(positions(Grid.of(prostatex_images[name])) - coil, axis=-1)
        return with_values(prostatex_images[name], lambda v: scale * v * (1 + (distance / 35) ** 2) ** -1.5)

    low, high = (prepare(t2w=near_coil("t2w", 10), hbv=near_coil("hbv", scale)) for scale in (10, 60))
    assert lesion_contrast(low) == pytest.approx(lesion_contrast(high), abs=1e-4)
    assert "as with an endorectal coil" in warnings_in(high.notes)[0]


def test_nan_is_no_signal_in_an_adcs_background_and_a_fault_in_the_gland(prepare, prostatex_images):
    adc = with_values(prostatex_images["adc"], lambda values: np.where(values > 0, values, np.nan))
    study = prepare(adc=adc)
    assert lesion_contrast(study) == pytest.approx(PROSTATEX_CONTRAST, abs=0.001)
    assert study.notes[0].endswith("voxels taken as no signal")
    adc[adc.TransformPhysicalPointToIndex((38.0, 21.0, -32.5))] = np.nan
    with pytest.raises(InputError, match=r"a_adc.nii: holds NaN or infinity in \d+ voxels of the gland"):
        prepare(adc=adc)


def test_a_lesion_mask_far_from_the_gland_is_reported_with_its_distance(prepare, prostatex_images):
    far = with_values(prostatex_images["lesion"], lambda mask: np.roll(mask, 44, axis=1))
    assert re.search(r"lies 1\d mm clear of the gland", warnings_in(prepare(lesion=far).notes)[0])


def test_a_flipped_lesion_mask_is_reported(prepare, prostatex_images):
    flipped = with_values(prostatex_images["lesion"], lambda mask: mask[:, ::-1])
    assert " the gland; look at both masks" in warnings_in(prepare(lesion=flipped).notes)[0]


def test_a_gland_mask_is_not_taken_for_a_lesion(prepare, prostatex_images):
    with pytest.raises(InputError, match=r"a_lesion.nii: the lesion mask covers 100% of the gland"):
        prepare(lesion=prostatex_images["gland"])
