"""Movement between the T2W and diffusion, on real studies whose headers are shifted by known amounts."""

import re
from dataclasses import replace

import numpy as np
import pytest

from analysis.errors import InputError
from cspca.data.alignment import moved
from cspca.data.closeup import detail
from cspca.data.dataset import load_dataset
from cspca.data.dicom.series import list_series
from cspca.data.geometry import resampled
from cspca.data.preparation import Preparation, prepare_images, prepare_study, read_study
from tests.data.builders import (
    PROSTATEX_CONTRAST,
    SMALL,
    centroid,
    grid_around,
    lesion_contrast,
    saved_case,
    study_images,
    with_values,
)

DISTORTED = "ProstateX-0001"
"""Gas in the rectum warps its diffusion, so that no shift fits well, and the best lies 2.8 mm away."""


@pytest.fixture(scope="module")
def studies(real_data):
    return {case.case_id: read_study(case, list_series) for case in load_dataset(real_data / "real_studies")}


def shifted(images, axis, mm, names=("hbv", "adc")):
    shift = mm * np.reshape(images.scans["t2w"].grid.direction, (3, 3))[:, axis]
    scans = images.scans | {name: moved(images.scans[name], shift) for name in names}
    return replace(images, scans=scans), shift


def recorded_move(study):
    (note,) = (note for note in study.notes if note.startswith("diffusion: moved"))
    return np.array(re.search(r"LPS (.*?)\)", note)[1].split(","), dtype=float)


def test_clean_studies_are_untouched(studies):
    for images in studies.values():
        study = prepare_images(images, Preparation())
        assert study.notes == images.notes
        np.testing.assert_array_equal(
            study.signal["adc"], resampled(images.scans["adc"], study.grid) * study.inside
        )


@pytest.mark.parametrize(("axis", "mm"), [(1, -5), (1, 10), (0, 5), (2, 5)])
def test_a_shift_comes_back_or_is_refused(studies, axis, mm):
    for case_id, clean in studies.items():
        images, shift = shifted(clean, axis, mm)
        if case_id == DISTORTED and mm > 0:
            with pytest.raises(InputError, match=r"adc.nii.gz: seems to lie \d+ mm from .*t2w.nii.gz"):
                prepare_images(images, Preparation())
        else:
            missed = np.linalg.norm(recorded_move(prepare_images(images, Preparation())) + shift)
            assert missed <= (2.8 if case_id == DISTORTED else 1.55)


def test_a_trace_of_signal_in_the_blanked_background_changes_no_detail():
    view = np.random.default_rng(0).uniform(500, 1500, (2, 20, 20)).astype(np.float32)
    view[:, :8] = 0
    np.testing.assert_allclose(detail(view + 0.01), detail(view), atol=1e-3)


def test_the_lesion_gets_its_contrast_back(studies):
    study = prepare_images(shifted(studies["ProstateX-0000"], 1, -5)[0], Preparation())
    assert lesion_contrast(study) == pytest.approx(PROSTATEX_CONTRAST, abs=0.01)


@pytest.mark.parametrize("name", ["hbv", "adc"])
def test_only_the_image_that_is_out_of_place_is_moved(studies, name):
    images, shift = shifted(studies["ProstateX-0007"], 1, 8, [name])
    study = prepare_images(images, Preparation())
    assert study.notes[-1].startswith(f"diffusion: moved {name.upper()} by")
    assert np.linalg.norm(recorded_move(study) + shift) < 1


def test_a_lesion_drawn_on_the_adc_goes_with_it(studies):
    clean = studies["ProstateX-0002"]
    adc = clean.scans["adc"]
    drawn = replace(adc, array=resampled(clean.lesion, adc.grid, nearest=True))
    images, shift = shifted(clean, 1, 8)
    study = prepare_images(replace(images, lesion=moved(drawn, shift)), Preparation())
    assert np.linalg.norm(centroid(study.lesion, study.grid) - centroid(drawn.array, adc.grid)) < 1.5


def test_another_mans_diffusion_is_refused_even_without_headers(studies):
    own, other = studies["ProstateX-0004"], studies["ProstateX-0007"]
    apart = centroid(own.gland.array, own.gland.grid) - centroid(other.gland.array, other.gland.grid)
    scans = own.scans | {name: moved(other.scans[name], apart) for name in ("hbv", "adc")}
    with pytest.raises(InputError, match=r"0007/adc.nii.gz: does not show the gland of .*0004/t2w"):
        prepare_images(replace(own, scans=scans), Preparation())


def test_noise_in_thick_slices_is_not_taken_for_another_mans_anatomy(tmp_path):
    thick, rng = grid_around(spacing=(1, 1, 4.6)), np.random.default_rng(0)
    images = study_images(thick, thick)
    noisy = {
        name: with_values(images[name], lambda v: v * rng.normal(1, 0.1, v.shape)) for name in ("t2w", "adc")
    }
    assert prepare_study(saved_case(tmp_path, images | noisy), SMALL).notes == ()


def test_very_noisy_scans_are_neither_refused_nor_moved(studies):
    rng = np.random.default_rng(0)
    for images in studies.values():
        scans = {}
        for name, scan in images.scans.items():
            level = np.median(resampled(scan, images.gland.grid)[images.gland.array])
            noise = rng.normal(0, level / (4 if name == "adc" else 2), (2, *scan.array.shape))
            scans[name] = replace(scan, array=np.hypot(scan.array + noise[0], noise[1]).astype(np.float32))
        assert prepare_images(replace(images, scans=scans), Preparation()).notes == images.notes
