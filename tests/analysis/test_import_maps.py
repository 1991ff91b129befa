import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import ndimage, special

from analysis.__main__ import main as analysis
from analysis.grid import Grid
from analysis.region_table import run_regions
from analysis.run import Run
from analysis.run_writer import CaseInfo
from analysis.summary import summarise_run
from cspca.cli import main as cspca
from cspca.data.dataset import load_dataset
from cspca.data.dicom.series import list_series
from cspca.data.preparation import Preparation, prepare_images, read_study
from tests.analysis.builders import BACKGROUND, CANCER, OBLIQUE, painted, write_run

SCAN = Grid((200, 180, 10), (0.7, 0.7, 3.6), (-40.0, 11.0, 25.0), OBLIQUE)
GLAND, LESION = np.s_[2:8, 60:120, 70:130], np.s_[4:6, 90:100, 75:85]
MIMIC, FAR_AWAY = np.s_[4:6, 70:78, 110:118], np.s_[5, 2:6, 190:196]


def probability(*peaks):
    values = np.zeros(SCAN.shape, dtype=np.float32)
    for box, value in peaks:
        values[box] = value
    return values


@pytest.fixture
def dataset(tmp_path):
    """Two cases that share one scan. The diffusion images do not reach its front edge."""
    gland, lesion, mimic = (painted(box, shape=SCAN.shape) for box in (GLAND, LESION, MIMIC))
    noise = np.random.default_rng(0).normal(1, 0.02, SCAN.shape) * np.where(gland, 1, 0.7)
    images = {
        name: np.float32(level * noise * (1 + CANCER[name] * (lesion | mimic)))
        for name, level in BACKGROUND.items()
    }
    images["adc"][:, :20] = images["hbv"][:, :20] = 0
    for name, array in (images | {"gland": gland, "lesion": lesion}).items():
        sitk.WriteImage(SCAN.image(array), tmp_path / f"{name}.mha")
    row = "t2w.mha,hbv.mha,adc.mha,gland.mha,lesion.mha"
    (tmp_path / "manifest.csv").write_text(f"case_id,t2w,hbv,adc,gland,lesion\na,{row}\nb,{row}\n")
    (tmp_path / "maps").mkdir()
    sitk.WriteImage(SCAN.image(probability((LESION, 1))), tmp_path / "maps/b.nrrd")
    return tmp_path


def imported(dataset, image, *flags):
    if image is not None:
        sitk.WriteImage(image, dataset / "maps/a.nii.gz")
    status = cspca(
        ["import-maps", str(dataset), str(dataset / "maps"), "--out", str(dataset / "run"), *flags]
    )
    return status, Run.load(dataset / "run")


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "SLA"])
def test_a_map_arrives_unblurred_in_any_stored_order(dataset, orientation):
    values = probability((LESION, 0.9), (MIMIC, np.random.default_rng(0).uniform(0.6, 0.8, (2, 8, 8))))
    status, run = imported(dataset, sitk.DICOMOrient(SCAN.image(values), orientation))
    (region,) = run_regions(run).query("region == 'false_positive'").itertuples()
    assert (status, run.header.model) == (0, "Imported detector")
    assert np.array_equal(run.probability("a"), values)
    assert np.array_equal(
        sitk.GetArrayFromImage(sitk.ReadImage(dataset / "run/a/detection.nii.gz")) > 0, values > 0
    )
    assert (region.voxels, region.adc) == (128, pytest.approx(-0.5, abs=0.01))
    assert summarise_run(run.folder)["models"]["model"]["picai_ap"] == 1


def test_a_detection_far_from_the_gland_is_kept(dataset):
    _, run = imported(dataset, SCAN.image(probability((FAR_AWAY, 0.7))))
    (finding,) = json.loads((dataset / "run/a/findings.json").read_text())["findings"]
    assert finding["centroid_lps_mm"] == pytest.approx(SCAN.to_lps([5, 3.5, 192.5]), abs=0.01)
    assert run.cases.loc["a", "flagged"] == 1
    assert list(run_regions(run).query("region == 'false_positive'")["note"]) == ["outside the scanned area"]


def test_a_faint_far_detection_sets_the_score_and_is_never_missed_in_silence(dataset, capsys):
    _, run = imported(dataset, SCAN.image(probability((FAR_AWAY, 0.04))))
    assert special.expit(run.cases.loc["a", "score"]) == pytest.approx(0.04)
    assert analysis(["regions", str(run.folder), "--threshold", "0.02"]) == 1
    assert "import the maps again" in capsys.readouterr().err
    _, run = imported(dataset, None, "--threshold", "0.02")
    assert "false_positive" in set(run_regions(run)["region"])
    assert Run.load(dataset / "run/_earlier/1").study("a").grid.size != run.study("a").grid.size


def test_values_a_hair_outside_the_range_are_clipped(dataset):
    status, run = imported(dataset, SCAN.image(probability((..., -1e-4), (LESION, 1.0001))))
    assert (status, run.probability("a").min(), run.probability("a").max()) == (0, 0, 1)
    assert np.isfinite(run.cases["score"]).all()


def test_an_empty_map_is_a_case_that_is_never_flagged(dataset):
    _, run = imported(dataset, SCAN.image(probability()))
    assert list(run.cases.loc["a", ["status", "score", "flagged"]]) == ["ok", -np.inf, 0]
    assert analysis(["report", str(run.folder), "--out", str(dataset / "report")]) == 0


BAD_MAPS = {
    "apply a sigmoid": lambda: SCAN.image(probability((..., -8), (LESION, 4))),
    "background's channel": lambda: SCAN.image(1 - probability((LESION, 0.9))),
    "applied twice": lambda: SCAN.image(special.expit(probability((LESION, 0.9)))),
    "covers only 50% of the gland": lambda: SCAN.image(probability())[:100],
    "one 3D volume": lambda: sitk.JoinSeries([SCAN.image(probability())] * 2),
    "elsewhere than the T2W": lambda: sitk.GetImageFromArray(probability()),
    "no such map": lambda: None,
}


@pytest.mark.parametrize(("cause", "image"), BAD_MAPS.items(), ids=BAD_MAPS)
def test_a_bad_map_fails_its_case_by_name_and_the_rest_go_on(dataset, caplog, cause, image):
    status, run = imported(dataset, image())
    assert (status, list(run.cases["status"])) == (1, ["failed", "ok"])
    assert "a.nii.gz" in caplog.text
    assert cause in caplog.text


def test_a_warning_of_preparation_is_logged(dataset, caplog):
    sitk.WriteImage(SCAN.image(painted(FAR_AWAY, shape=SCAN.shape)), dataset / "lesion.mha")
    imported(dataset, SCAN.image(probability()))
    assert "a: a lesion of 42 mm3 is lost" in caplog.text


def test_stray_voxels_in_a_lesion_mask_are_no_cancers(dataset):
    mask = painted(LESION, np.s_[3, 70, 100], np.s_[6, 110, 120:122], shape=SCAN.shape)
    sitk.WriteImage(SCAN.image(mask), dataset / "lesion.mha")
    _, run = imported(dataset, SCAN.image(probability((LESION, 0.9))))
    summary = summarise_run(run.folder)
    assert (summary["counts"]["lesions"], summary["models"]["model"]["picai_ap"]) == (2, 1)
    assert list(run_regions(run).query("region == 'lesion'")["adc"]) == pytest.approx([-0.5] * 2, abs=0.01)
    (note,) = (each for each in run.study("a").notes if each.startswith("lesion: stray specks left out (2)"))
    assert f"1.8 mm3 at LPS {tuple(SCAN.to_lps([3, 70, 100]).round().astype(int).tolist())}" in note


def test_stray_voxels_alone_make_no_man_positive(dataset):
    sitk.WriteImage(SCAN.image(painted(np.s_[3, 70, 100], shape=SCAN.shape)), dataset / "lesion.mha")
    case = imported(dataset, SCAN.image(probability()))[1].cases.loc["a"]
    assert "lesion.mha: the lesion mask holds only stray voxels" in case["reason"]
    assert np.isnan(case["label"])


def test_two_maps_for_one_case_are_not_guessed_between(dataset):
    sitk.WriteImage(SCAN.image(probability()), dataset / "maps/a.mha")
    assert "more than one map" in imported(dataset, SCAN.image(probability()))[1].cases.loc["a", "reason"]


def test_a_folder_without_the_cases_maps_writes_no_run(dataset, capsys):
    assert cspca(["import-maps", str(dataset), str(dataset), "--out", str(dataset / "run")]) == 1
    assert "no map is named after a case" in capsys.readouterr().err
    assert not (dataset / "run").exists()


def test_prostatex_goes_from_dicom_and_maps_to_a_report(real_data, tmp_path):
    (tmp_path / "maps").mkdir()
    rows = []
    for case_id, (t2w, hbv, adc) in {"ProstateX-0000": (4, 8, 7), "ProstateX-0001": (10, 9, 8)}.items():
        stem = real_data / "prostatex" / case_id
        series = [f"{stem}.zip#series={number}" for number in (t2w, hbv, adc)]
        rows.append([case_id, *series, f"{stem}_gland.nii.gz", f"{stem}_lesion.nii.gz"])
        shutil.copyfile(f"{stem}_probability.nii.gz", tmp_path / "maps" / f"{case_id}.nii.gz")
    pd.DataFrame(rows, columns=["case_id", "t2w", "hbv", "adc", "gland", "lesion"]).to_csv(
        tmp_path / "manifest.csv", index=False
    )

    status, run = imported(tmp_path, None, "--threshold", "0.3")

    assert (status, list(run.cases["flagged"])) == (0, [0, 1])
    assert analysis(["report", str(run.folder), "--out", str(tmp_path / "report")]) == 0
    regions = pd.read_csv(tmp_path / "report/tables/1-regions.csv").set_index("region")
    lesion = regions.loc["lesion"]
    assert list(lesion[["t2w", "hbv", "adc"]]) == pytest.approx([-0.132, 0.362, -0.229], abs=0.005)
    assert list(lesion[["x_mm", "y_mm", "z_mm"]]) == pytest.approx([28.0, 33.2, -38.4], abs=0.1)
    assert list(lesion[["voxels", "ring_voxels"]]) == [414, 2713]
    assert set(regions.loc[["false_positive"], "case_id"]) == {"ProstateX-0001"}
    assert '#case=ProstateX-0001">ProstateX-0001</a></b>' in (tmp_path / "report/index.html").read_text(
        encoding="utf-8"
    )


def softmax(cancer, *others):
    return np.stack([1 - cancer - sum(others), *others, cancer])


@pytest.mark.parametrize("with_mask", [True, False])
def test_nnunets_probabilities_are_read_and_not_its_hard_mask(dataset, with_mask):
    values = probability((LESION, 0.7), (MIMIC, 0.3))
    np.savez_compressed(dataset / "maps/a.npz", probabilities=softmax(values))
    status, run = imported(dataset, SCAN.image(values > 0.5) if with_mask else None)
    assert (status, special.expit(run.cases.loc["a", "score"])) == (0, pytest.approx(0.7))
    assert np.array_equal(run.probability("a"), values)


def test_of_several_classes_only_those_named_as_cancer_count(dataset):
    values = probability((LESION, 0.7))
    np.savez(dataset / "maps/a.npz", probabilities=softmax(values, probability((MIMIC, 0.9))))
    assert "has 3 classes" in imported(dataset, None)[1].cases.loc["a", "reason"]
    labels = {"background": 0, "transition zone": 1, "lesion": 2}
    (dataset / "maps/dataset.json").write_text(json.dumps({"labels": labels}))
    assert np.array_equal(imported(dataset, None)[1].probability("a"), values)


@pytest.mark.parametrize(
    ("cause", "arrays"),
    [
        ("disagrees with", lambda values: {"probabilities": softmax(values[:, ::-1])}),
        ("has the shape", lambda values: {"softmax": softmax(values[1:])}),
        ("holds no array named", lambda values: {"other": values}),
        ("cannot be read", lambda _: {"probabilities": np.array([{}])}),
    ],
)
def test_a_bad_npz_never_falls_back_on_the_hard_mask(dataset, cause, arrays):
    values = probability((LESION, 0.7))
    np.savez(dataset / "maps/a.npz", **arrays(values))
    assert f"a.npz: {cause}" in imported(dataset, SCAN.image(values > 0.5))[1].cases.loc["a", "reason"]


def test_a_cropped_map_is_placed_by_its_header(dataset):
    values = probability((LESION, 0.9), (MIMIC, np.random.default_rng(0).uniform(0.6, 0.8, (2, 8, 8))))
    status, run = imported(dataset, sitk.DICOMOrient(SCAN.image(values)[50:150, 40:140, 1:9], "RAI"))
    assert status == 0
    assert np.array_equal(run.probability("a"), values)
    assert "map: cropped, and 0 beyond" in json.loads((dataset / "run/a/findings.json").read_text())["notes"]


def test_a_map_on_another_grid_is_resampled(dataset):
    other = replace(SCAN, size=(280, 250, 12), spacing=(0.5, 0.5, 3.0))
    _, run = imported(dataset, other.image(other.resample(SCAN.image(probability((LESION, 0.9))))))
    found, truth = run.probability("a") > 0.45, painted(LESION, shape=SCAN.shape)
    assert np.array_equal(found[4:6, 91:99, 76:84], truth[4:6, 91:99, 76:84])
    assert not (found & ~truth).any()


def test_an_imported_run_keeps_the_grade(dataset):
    manifest = pd.read_csv(dataset / "manifest.csv")
    manifest.assign(grade=[2, 4]).to_csv(dataset / "manifest.csv", index=False)
    assert list(imported(dataset, None)[1].cases["grade"]) == ["2", "4"]


@pytest.mark.parametrize("spacing", [(2.5, 2.5, 6.0), (0.5, 0.5, 3.0), (1.0, 1.0, 3.0)])
def test_our_own_maps_are_imported_with_the_scores_that_they_had(dataset, spacing):
    images = read_study(load_dataset(dataset)[0], list_series)
    study = prepare_images(images, Preparation(spacing[::-1], (8, 24, 24)))
    rng = np.random.default_rng(0)
    rough = ndimage.gaussian_filter(rng.normal(size=(2, *study.grid.shape)), (0, 0, 0.6, 0.6))
    cases = [
        (CaseInfo(name, name, 1), study, np.float32(2 * each / each.std() - 5))
        for name, each in zip("ab", rough, strict=True)
    ]
    own = Run.load(write_run(dataset / "own", cases))
    (dataset / "maps/b.nrrd").unlink()
    for name in "ab":
        shutil.copyfile(own.folder / name / "probability.nii.gz", dataset / f"maps/{name}.nii.gz")
    assert list(imported(dataset, None)[1].cases["score"]) == pytest.approx(
        list(own.cases["score"]), abs=1e-5
    )


def test_every_real_map_is_imported(real_data, tmp_path):
    folder = real_data / "real_studies"
    assert cspca(["import-maps", str(folder), str(folder / "maps"), "--out", str(tmp_path)]) == 0
    run = Run.load(tmp_path)
    assert list(run.cases["flagged"]) == [0, 0, 1, 0, 1, 0]
    assert run.probability("ProstateX-0004").min() == 0
