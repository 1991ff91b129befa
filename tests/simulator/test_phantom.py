from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from cspca.cli import main
from cspca.data.dataset import load_dataset
from cspca.data.preparation import Preparation, prepare_study
from cspca.simulator.sites import SITES


def write(folder, *options):
    assert main(["phantom", str(folder), *options]) == 0
    return load_dataset(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("phantoms")


@pytest.fixture(scope="module")
def studies(folder):
    coarse = Preparation(spacing_mm=(3, 1, 1), field=(24, 80, 80))
    return [prepare_study(case, coarse) for case in write(folder, "--n", "60", "--seed", "3")]


def test_labels_grades_and_masks_agree(folder, studies):
    manifest = pd.read_csv(folder / "manifest.csv")
    assert manifest["grade"].tolist() == [study.lesion.max() for study in studies]
    assert manifest["label"].tolist() == (manifest["grade"] > 0).tolist()
    assert set(manifest["grade"]) == {0, 2, 3, 4, 5}
    assert all(study.phantom for study in studies)


def test_scans_are_oblique_and_diffusion_has_its_own_coarser_grid(folder, studies):
    tilts = [np.degrees(np.arccos(study.scan_grid.direction[8])) for study in studies]
    assert np.median(tilts) > 8
    t2w, adc = (sitk.ReadImage(folder / "phantom-a3-0000" / f"{name}.nii.gz") for name in ("t2w", "adc"))
    assert adc.GetSpacing()[0] > 1.2 * t2w.GetSpacing()[0]
    assert adc.GetOrigin() != t2w.GetOrigin()


def test_sizes_and_contrasts_are_those_of_patients(studies):
    """The middle halves of PI-CAI's volumes: glands of 40 to 80 mL, and lesions of 640 to 2,982 mm3."""
    glands = [study.gland.sum() * study.grid.voxel_mm3 / 1000 for study in studies]
    assert 40 < np.median(glands) < 80
    assert min(glands) < 30 < 100 < max(glands)
    cancers = [(study, study.lesion > 0) for study in studies if study.lesion.any()]
    assert 640 < np.median([lesion.sum() * study.grid.voxel_mm3 for study, lesion in cancers]) < 2982
    assert any(not study.gland[lesion].all() for study, lesion in cancers)
    for name, low, high in (("adc", 0.6, 0.85), ("hbv", 1.3, 2.2)):
        ratios = [
            each.signal[name][lesion].mean() / np.median(each.signal[name][each.gland])
            for each, lesion in cancers
        ]
        assert low < np.median(ratios) < high


def test_the_other_sites_lie_outside_the_first_ones_ranges():
    usual = asdict(SITES["a"])
    for name in ("b", "c"):
        ranges = {
            key: each for key, each in asdict(SITES[name]).items() if each != usual[key] and np.ndim(each)
        }
        assert len(ranges) >= 3
        assert all(high <= usual[key][0] or low >= usual[key][1] for key, (low, high) in ranges.items())


@pytest.mark.parametrize(("sequence", "sign"), [("t2w", -1), ("hbv", 1), ("adc", -1)])
def test_no_threshold_separates_cancers_from_negatives(studies, sequence, sign):
    labels = [study.lesion.any() for study in studies]
    glands = [study.signal[sequence][ndimage.binary_erosion(study.gland)] for study in studies]
    for percentile in (90, 95, 99, 99.9):
        for scale in (np.median, lambda _: 1):
            scores = [np.percentile(sign * gland / scale(gland), percentile) for gland in glands]
            assert roc_auc_score(labels, scores) < 0.85


def test_second_site_has_higher_adc(studies, tmp_path):
    shifted = [prepare_study(case, Preparation()) for case in write(tmp_path, "--n", "8", "--site", "b")]
    adc = [
        np.mean([np.median(each.signal["adc"][each.gland]) for each in site]) for site in (studies, shifted)
    ]
    assert adc[1] / adc[0] == pytest.approx(1.2, abs=0.12)


def test_a_seed_gives_the_same_patient_in_any_cohort_size(folder, studies, tmp_path):
    write(tmp_path, "--n", "2", "--seed", "3")
    for path in (tmp_path / "phantom-a3-0001").iterdir():
        assert path.read_bytes() == (folder / "phantom-a3-0001" / path.name).read_bytes()


def test_an_existing_manifest_is_left_alone(tmp_path, capsys):
    (tmp_path / "manifest.csv").write_text("mine")
    assert main(["phantom", str(tmp_path)]) == 1
    assert "exists already" in capsys.readouterr().err
    assert (tmp_path / "manifest.csv").read_text() == "mine"
