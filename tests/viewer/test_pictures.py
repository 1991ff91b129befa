import base64
import io
import itertools
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as Polygon
from PIL import Image

from analysis.grid import Grid
from analysis.masks import Region
from analysis.pictures import take_pictures
from analysis.prepared import PreparedStudy
from analysis.verdict import Decision
from analysis.viewer.case_data import write_case_data
from analysis.viewer.outlines import outlines
from cspca.cli import main
from cspca.data.cohort import prepare_cohort
from cspca.data.dataset import load_dataset
from cspca.data.preparation import Preparation
from tests.analysis.builders import GRID, flipped_scan, make_study
from tests.viewer.pages import case_data


def decoded(sequence):
    files = (io.BytesIO(base64.b64decode(text.partition(",")[2])) for text in sequence["slices"])
    return np.array([Image.open(file) for file in files]) * (sequence["white"] / 255)


def centres(shape, size_mm):
    """Each pixel's x and y in millimetres."""
    rows, columns = np.indices(shape) + 0.5
    return np.column_stack([columns.ravel(), rows.ravel()]) * size_mm / shape[::-1]


def filled(path, shape, size_mm):
    loops = (np.array(loop.split(), float).reshape(-1, 2) for loop in re.findall("M(.*?)Z", path))
    insides = [Polygon(loop).contains_points(centres(shape, size_mm)) for loop in loops]
    return np.logical_xor.reduce(insides).reshape(shape)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("pixel_mm", [0.3, 0.7])
def test_pictures_are_upright_and_in_place_however_the_scan_is_stored(order, pixel_mm):
    """The signal rises along each of the upright axes, so a pixel's value tells where it came from."""
    wide = flipped_scan(GRID, (pixel_mm, pixel_mm, 3.0), margin=round(40 / pixel_mm))
    scan = Grid.of(sitk.PermuteAxes(wide.image(np.zeros(wide.shape, np.uint8)), order))

    def ramp(grid, shape):
        voxels = np.moveaxis(np.indices(shape), 0, -1)
        indices = (voxels + 0.5) * np.divide(grid.shape, shape) - 0.5
        return np.float32(1200 + GRID.to_indices(grid.to_lps(indices)) @ [30, 3, 14])

    signal = ramp(scan, scan.shape)
    pictures = take_pictures(
        {"adc": (signal / 1000, scan), "t2w": (signal, scan)}, make_study(scan_grid=scan), 1000
    )
    view = Grid.from_dict(pictures["grid"])
    assert view.direction == pytest.approx(GRID.direction)
    assert np.multiply(view.size, view.spacing) == pytest.approx([100, 100, 30], abs=pixel_mm)
    for sequence in pictures["sequences"].values():
        shown = decoded(sequence)
        error = shown - np.minimum(ramp(view, shown.shape), sequence["white"])
        assert (abs(error.mean()) < 1.5, np.abs(error).max() < 30) == (True, True)
    assert decoded(pictures["sequences"]["t2w"]).shape[1] == pytest.approx(100 / max(pixel_mm, 0.4), abs=1)


def test_an_outline_encloses_its_region_and_not_its_hole():
    radius = np.hypot(*(np.indices(GRID.shape)[1:] - np.reshape([20, 30], (2, 1, 1, 1))))
    ring = (radius < 12) & (radius > 5) & (np.indices(GRID.shape)[0] == 4)
    view = GRID.sub_grid([1, -6, 4], [8, 60, 50])
    ((index, path),) = outlines(Region.of(ring), GRID, view).items()
    drawn, expected = filled(path, (60, 50), (50, 60)), view.take(ring, GRID, nearest=True)[3]
    assert (index, np.count_nonzero(drawn != expected) < 0.03 * expected.sum()) == (3, True)


@pytest.mark.parametrize("slice_mm", [1.0, 3.0, 4.5, 7.0])
def test_a_single_voxel_is_outlined_between_any_slices(slice_mm):
    view = replace(GRID, size=(48, 48, round(30 / slice_mm)), spacing=(1.0, 1.0, slice_mm))
    for index in range(GRID.shape[0]):
        paths = outlines(Region.placed(np.ones((1, 1, 1), bool), (index, 7, 9), GRID.shape), GRID, view)
        nearest = np.abs(np.arange(view.shape[0]) * slice_mm - 3 * index).argmin()
        assert np.argwhere(filled(paths.get(nearest) or paths[nearest + 1], (48, 48), (48, 48))).tolist() == [
            [7, 9]
        ]
        assert all(abs(each * slice_mm - 3 * index) <= max(slice_mm, 3) for each in paths)


@pytest.mark.parametrize("stored", ["LPS", "RAI", "SLA"])
def test_a_real_lesion_is_outlined_on_the_right_where_the_adc_is_low(real_data, tmp_path, stored):
    name = "ProstateX-0002"
    files = {column: f"{column}.nii" for column in ("t2w", "hbv", "adc", "gland", "lesion")}
    for file in files.values():
        image = sitk.ReadImage(real_data / "real_studies" / name / f"{file}.gz")
        sitk.WriteImage(image := sitk.DICOMOrient(image, stored), tmp_path / file)
    (tmp_path / "maps").mkdir()
    sitk.WriteImage(sitk.Cast(image > 0, sitk.sitkFloat32), tmp_path / "maps" / f"{name}.nii.gz")
    pd.DataFrame([{"case_id": name, **files, "PSA": "7,3"}]).to_csv(tmp_path / "manifest.csv", index=False)
    command = ["import-maps", str(tmp_path), str(tmp_path / "maps"), "--out", str(run := tmp_path / "run")]
    assert main(command) == 0

    data, row = case_data(run / name), pd.read_csv(run / "findings.csv").loc[0]
    (finding,), adc = data["findings"], decoded(data["sequences"]["adc"])
    inside = [
        adc[int(at)][filled(path, adc.shape[1:], data["size_mm"])] for at, path in finding["outlines"].items()
    ]
    assert np.concatenate(inside).mean() == pytest.approx(950, abs=40)
    assert finding["box_mm"][2] < np.mean(data["gland"]["box_mm"][::2])
    assert data["slice_numbers"][finding["widest"]] == row["slice"] == (7 if stored == "RAI" else 11)
    assert (row["side"], row["psa_density"]) == ("right", 0.25)
    assert data["lesions"][0]["outlines"].keys() == finding["outlines"].keys()
    assert (run / name / "viewer_data.js").stat().st_size < 500_000

    assert main([*command, "--no_viewer"]) == 0
    assert not [*run.glob("index.html"), *run.glob("*/viewer_data.js")]


def test_a_coarse_model_is_shown_on_the_scans_own_pixels(real_data, tmp_path):
    case = load_dataset(real_data / "real_studies")[0]
    (prepared,) = prepare_cohort([case], Preparation((4, 2.2, 2.2), (16, 32, 32)), tmp_path)
    study = PreparedStudy.load(prepared.path)
    assert study.gland_ml == 44.3
    write_case_data(tmp_path, Decision()(np.where(study.lesion, 3, -9), study))
    data, view = case_data(tmp_path), Grid.from_dict(study.pictures["grid"])
    assert data["size_mm"] == pytest.approx([100, 100], abs=2)
    t2w = data["sequences"]["t2w"]
    scan = sitk.GetArrayFromImage(sitk.ReadImage(real_data / "real_studies" / case.case_id / "t2w.nii.gz"))
    voxels = study.scan_grid.to_indices(view.to_lps(np.moveaxis(np.indices(view.shape), 0, -1)))
    assert (view.spacing[0], np.abs(voxels - voxels.round()).max()) == pytest.approx((0.5, 0), abs=1e-3)
    expected = np.minimum(scan[tuple(np.moveaxis(voxels.round().astype(int), -1, 0))], t2w["white"])
    assert np.abs(decoded(t2w) - expected).mean() < 0.02 * t2w["white"]
