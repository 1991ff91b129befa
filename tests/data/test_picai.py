"""The 49 real PI-CAI mask sets, with signal painted around them."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.prepared import PreparedStudy
from cspca.cli import main
from cspca.data.cohort import prepare_cohort
from cspca.data.dataset import load_dataset
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from tests.data.builders import centroid

HALF_A_SLICE_MM = 1.5
FAULTY_GLAND = "11050_1001070"


def losses(result):
    return [warning for warning in result.warnings if "look at both masks" not in warning]


def paint(folder, gland_path):
    """A T2W on the mask's own grid, and diffusion on a coarser one."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(gland_path))
    reader.ReadImageInformation()
    case_id = gland_path.name.removesuffix(".nii.gz")
    folder = folder / case_id[:5]
    folder.mkdir(parents=True, exist_ok=True)
    for name, level, shrink in (("t2w", 200, 1), ("hbv", 50, 4), ("adc", 1200, 4)):
        columns, rows, slices = reader.GetSize()
        row = np.linspace(level, 1.2 * level, columns // shrink).astype(np.min_scalar_type(level))
        image = sitk.GetImageFromArray(np.tile(row, (slices, rows // shrink, 1)))
        image.SetSpacing(np.multiply(reader.GetSpacing(), (shrink, shrink, 1)).tolist())
        image.SetOrigin(reader.GetOrigin())
        image.SetDirection(reader.GetDirection())
        sitk.WriteImage(image, folder / f"{case_id}_{name}.mha", True, 1)


@pytest.fixture(scope="module")
def tree(real_data, tmp_path_factory):
    tree = tmp_path_factory.mktemp("picai")
    (tree / "picai_labels").symlink_to(real_data / "picai_labels")
    for gland_path in (real_data / "picai_labels").glob("anatomical_delineations/whole_gland/AI/Bosma22b/*"):
        paint(tree / "images", gland_path)
    return tree


@pytest.fixture(scope="module")
def results(tree, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    assert main(["index", str(tree), "--out", str(out / "manifest.csv")]) == 0
    return {result.case.case_id: result for result in prepare_cohort(load_dataset(out), Preparation(), out)}


def test_findings_and_folds_are_the_official_ones(results, real_data):
    marksheet = pd.read_csv(
        real_data / "picai_labels/clinical_information/marksheet.csv", index_col="study_id"
    )
    splits = json.loads((real_data / "picai_labels/splits.json").read_text())
    assert len(results) == 49
    for case in (result.case for result in results.values()):
        row = marksheet.loc[int(case.case_id[6:])]
        assert (case.patient_id, case.grade, case.strata["site"]) == (
            str(row.patient_id),
            row.case_ISUP,
            row.center,
        )
        assert case.label == (row.case_csPCa == "YES")
        assert case.case_id in splits[case.fold]["val"]


def test_all_27_cancers_stay_positive_and_no_lesion_is_lost_in_silence(results):
    assert [result.reason for result in results.values()] == [""] * 49
    positives = [result for result in results.values() if result.label]
    assert len(positives) == 27
    for result in positives:
        mask = sitk.ReadImage(result.case.lesion.path) > 0
        shapes = sitk.LabelShapeStatisticsImageFilter()
        shapes.ComputePerimeterOff()
        shapes.Execute(mask)
        study = PreparedStudy.load(result.path)
        on_scan = np.column_stack(np.unravel_index(study.scan_lesion_voxels, study.scan_grid.shape))
        assert np.linalg.norm(study.scan_grid.to_lps(on_scan.mean(axis=0)) - shapes.GetCentroid(1)) < 0.5
        if not losses(result):
            assert (
                np.linalg.norm(centroid(study.lesion, study.grid) - shapes.GetCentroid(1)) < HALF_A_SLICE_MM
            )
            kept_mm3 = np.count_nonzero(study.lesion) * study.grid.voxel_mm3
            assert kept_mm3 == pytest.approx(shapes.GetPhysicalSize(1), rel=0.3)
    warned = {case_id for case_id, result in results.items() if losses(result)}
    assert warned == {"10110_1000110", "10482_1000490", FAULTY_GLAND}


@pytest.mark.parametrize("case_id", ["10338_1000344", "11137_1001160", "11377_1001400"])
def test_a_mask_on_the_diffusion_grid_keeps_its_place(results, case_id):
    case = results[case_id].case
    original = Source(case.lesion.path.parent.with_name("original") / case.lesion.path.name)
    study = prepare_study(replace(case, lesion=original), Preparation())
    drawn = sitk.ReadImage(original.path)
    assert drawn.GetSize() != study.scan_grid.size
    expected = centroid(sitk.GetArrayFromImage(drawn), Grid.of(drawn))
    assert np.linalg.norm(centroid(study.lesion, study.grid) - expected) < HALF_A_SLICE_MM


def test_the_faulty_gland_is_reported(results):
    shape, gap, loss = results[FAULTY_GLAND].warnings
    assert "lies 52 mm clear of the gland" in gap
    assert "is not shaped like a prostate" in shape
    assert "is lost: it lies outside the field" in loss


def test_negatives_are_told_apart_across_the_whole_marksheet(tmp_path, real_data):
    (tmp_path / "labels").symlink_to(real_data / "picai_labels")
    marksheet = pd.read_csv(real_data / "picai_labels/clinical_information/marksheet.csv")
    for row in marksheet.itertuples():
        (tmp_path / f"{row.patient_id}_{row.study_id}_t2w.mha").touch()
    cases = load_dataset(tmp_path)
    types = Counter(case.strata["negative_type"] for case in cases)
    never = marksheet.histopath_type.isna().sum()
    assert types == {"": 425, "ISUP 1": 228, "never biopsied": never, "biopsy-negative": 847 - never}
    assert Counter(case.fold for case in cases if case.label) == dict(enumerate([87, 77, 88, 83, 90]))
    assert len({case.patient_id for case in cases}) == 1476


def test_images_without_their_labels_are_refused(tree):
    with pytest.raises(InputError, match="holds both the images and one copy of picai_labels"):
        load_dataset(tree / "images")
