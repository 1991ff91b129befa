import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import picai_eval
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from report_guided_annotation import extract_lesion_candidates
from scipy import ndimage, special

from analysis.errors import InputError
from analysis.files import read_table, write_table, written_whole
from analysis.grid import Grid
from analysis.prepared import PreparedStudy
from analysis.run import Run
from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo, RunWriter
from analysis.summary import format_summary, summarise_run
from tests.analysis.builders import (
    GRID,
    LESION,
    MIMIC,
    flipped_scan,
    logit_map,
    make_study,
    refined_cohort,
    write_run,
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def one_case(case_id="a", logits=None, study=None, label=0, **strata):
    logits = logit_map((MIMIC, 2)) if logits is None else logits
    return CaseInfo(case_id, case_id, label, strata), study or make_study(), logits


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def test_maps_land_on_the_scans_own_flipped_oblique_grid(folder):
    case, study, logits = one_case()
    write_run(folder, [(case, study, logits)])
    image = sitk.ReadImage(folder / "a/probability.nii.gz")
    (finding,) = json.loads((folder / "a/findings.json").read_text())["findings"]
    centre = GRID.image(logits).TransformContinuousIndexToPhysicalPoint((30, 14, 4.5))

    assert Grid.of(image).affine == pytest.approx(study.scan_grid.affine, abs=1e-4)
    assert {key: finding[key] for key in ("probability", "volume_mm3", "centroid_lps_mm")} == {
        "probability": pytest.approx(special.expit(2)),
        "volume_mm3": 150,
        "centroid_lps_mm": pytest.approx(centre, abs=0.01),
    }
    assert image[image.TransformPhysicalPointToIndex(centre)] == pytest.approx(special.expit(2))
    whole = study.scan_grid.resample(GRID.image(special.expit(logits)))
    assert np.allclose(sitk.GetArrayFromImage(image), whole, atol=1e-6)


def test_a_small_finding_survives_a_coarser_scan(folder):
    study = make_study(scan_grid=flipped_scan(GRID, (6.0, 6.0, 6.0), margin=1))
    write_run(folder, [one_case(logits=logit_map((np.s_[5, 20:23, 20], 1)), study=study)])
    detection = read_array(folder / "a/detection.nii.gz")
    assert list(detection[detection > 0]) == pytest.approx([special.expit(1)])
    assert np.linalg.norm(study.scan_grid.to_lps(np.argwhere(detection)) - GRID.to_lps([5, 20, 20])) < 5.2


def test_findings_that_touch_at_a_corner_make_a_valid_detection_map(folder):
    logits = logit_map((np.s_[4, 10:14, 10:14], 1), (np.s_[4, 14:18, 14:18], 3))
    write_run(folder, [one_case(logits=logits, study=make_study(scan_grid=GRID))])
    detection = read_array(folder / "a/detection.nii.gz")
    assert picai_eval.eval.evaluate_case(detection, np.zeros_like(detection))[0] == [
        (0, pytest.approx(special.expit(3)), 0)
    ]


def test_padding_holds_no_detection(folder):
    study = make_study()
    study.inside[MIMIC] = False
    assert Run.load(write_run(folder, [one_case(study=study)])).cases.loc["a", "flagged"] == 0


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_broken_output_is_a_failure_not_a_negative(folder, fault):
    case = Run.load(write_run(folder, [one_case(logits=logit_map((np.s_[0, 0, 0], fault)))])).cases.loc["a"]
    assert (case["status"], np.isnan(case["flagged"])) == ("failed", True)
    assert "NaN" in case["reason"]


def test_manifest_columns_never_hide_results(folder):
    run = Run.load(
        write_run(folder, [one_case(score="7", manifest_score="8", status="new", bare_score="x", site="007")])
    )
    case = run.cases.loc["a"]
    assert (case["score"], case["status"], list(run.models)) == (2, "ok", ["model"])
    assert run.strata == [
        "manifest_score",
        "manifest_manifest_score",
        "manifest_status",
        "manifest_bare_score",
        "site",
    ]
    assert list(case[run.strata]) == ["7", "8", "new", "x", "007"]


def test_any_case_id_keeps_its_own_maps_through_a_rerun(folder):
    ids = ["run.json", "_run.json", "Cases.csv", "_earlier", "007", "NA", "=1+1"]
    cases = [one_case(name, logit_map((MIMIC, number))) for number, name in enumerate(ids)]
    write_run(folder, cases)
    write_run(folder, cases)
    for run in map(Run.load, [folder, folder / "_earlier/1"]):
        assert list(run.cases.index) == ids
        assert [run.logits(name).max() for name in ids] == list(run.cases["score"]) == list(range(len(ids)))
        assert run.study("007").grid == GRID


@pytest.mark.parametrize("name", ["run.json", "cases.csv", "metrics.json"])
def test_someone_elses_files_are_never_overwritten(folder, name):
    folder.mkdir()
    (folder / name).write_text('{"mine": 1}')
    with pytest.raises(InputError, match=f"{name} would be overwritten"):
        write_run(folder, [one_case()])
    assert [path.read_text() for path in folder.iterdir()] == ['{"mine": 1}']


def test_someone_elses_files_in_a_case_folder_stay_where_they_are(folder):
    theirs = [folder / "a/t2w.nii.gz", folder / "b/probability.nii.gz", folder / "c/logits.npz"]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    for _ in range(2):
        run = Run.load(write_run(folder, [one_case("a"), one_case("b")]))
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert list(run.cases["status"]) == ["ok", "failed"]


def test_a_stopped_run_can_be_started_again(folder):
    case, study, logits = one_case()
    RunWriter(folder, folder, RunHeader(threshold=0.5)).add(case, study, "a.npz", logits)
    assert list(Run.load(write_run(folder, [one_case()])).cases["status"]) == ["ok"]


def test_a_run_moves_together_with_its_prepared_studies(tmp_path):
    write_run(tmp_path / "here/run", [one_case()])
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert Run.load(tmp_path / "there/run").study("a").scan_grid == make_study().scan_grid


def test_missing_unfinished_and_newer_runs_are_refused(folder):
    with pytest.raises(InputError, match="not a run folder"):
        Run.load(folder)
    writer = RunWriter(folder, folder, RunHeader(threshold=0.5))
    with pytest.raises(InputError, match="stopped before it finished"):
        Run.load(folder)
    writer.finish()
    header = Run.load(folder).header
    assert "cspca" in header.versions
    replace(header, format_version=2).write(folder)
    with pytest.raises(InputError, match="newer release"):
        Run.load(folder)


def test_a_truncated_map_is_named(folder):
    path = write_run(folder, [one_case()]) / "a/probability.nii.gz"
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"probability\.nii\.gz: cannot read"):
        summarise_run(folder)


def test_a_prepared_study_comes_back_as_it_was_saved(tmp_path):
    study = replace(make_study([LESION], noise=0.1), notes=("é",))
    study.save(tmp_path / "study.npz")
    np.testing.assert_equal(vars(PreparedStudy.load(tmp_path / "study.npz")), vars(study))


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def fill_the_disk():
        with written_whole(tmp_path / "a") as scratch:
            scratch.write_text("half")
            raise OSError("no space")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="no space"):
        fill_the_disk()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@given(st.text("=+-@'\", \t\r\n1a", max_size=5))
def test_any_text_survives_a_table_and_none_becomes_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    write_table(path, pd.DataFrame({"id": [text, "x"], "label": [1, None]}, dtype=object))
    assert read_table(path).to_dict("list") == {"id": [text, "x"], "label": ["1", ""]}
    stored = pd.read_csv(path, dtype=str, keep_default_na=False)["id"][0]
    assert not stored.lstrip().startswith(tuple("=+-@")) or stored[1:].isdigit()


def test_the_summary_equals_picai_eval_on_the_written_maps(folder):
    cases = [
        (case, study, *(ndimage.gaussian_filter(each, 0.5) for each in maps))
        for case, study, *maps in refined_cohort(6)
    ]
    beyond_the_field = np.ravel_multi_index(
        np.mgrid[4:6, 1:6, 1:6].reshape(3, -1), cases[0][1].scan_grid.shape
    )
    unseen = replace(make_study(), scan_lesion_voxels=beyond_the_field)
    cases.append((CaseInfo("far", "far", 1), unseen, logit_map(), logit_map()))
    summary = summarise_run(write_run(folder, cases, threshold=0.9))

    truths = [study.scan_lesion() for _, study, *_ in cases]
    for model, prefix in {"model": "", "bare": "bare_"}.items():
        maps = [read_array(folder / case.case_id / f"{prefix}probability.nii.gz") for case, *_ in cases]
        theirs = picai_eval.evaluate(
            [extract_lesion_candidates(each, "dynamic-v2")[0] for each in maps], truths
        )
        dice = [
            2 * (m[t] > 0.5).sum() / ((m > 0.5).sum() + t.sum())
            for m, t in zip(maps, truths, strict=True)
            if t.any()
        ]
        ours = [summary["models"][model][name] for name in ("picai_auroc", "picai_ap", "picai_score", "dice")]
        assert ours == pytest.approx([theirs.auroc, theirs.AP, theirs.score, np.mean(dice)], abs=1e-12)
    assert (summary["counts"]["lesions"], summary["counts"]["lesions_outside_field"]) == (4, 1)
    assert json.loads((folder / "metrics.json").read_text()) == summary


def test_the_summary_counts_what_it_leaves_out_and_explains_what_is_undefined(folder):
    unmasked = replace(make_study(), lesion=None, scan_lesion_voxels=None)
    cases = [one_case("a", study=unmasked, label=1), one_case("b", study=unmasked, label=None)]
    summary = summarise_run(write_run(folder, cases, failures=[CaseInfo("c", "c", 0)]))
    model = summary["models"]["model"]
    assert [summary["counts"][name] for name in ("failed", "unlabelled", "positive_without_mask")] == [
        1,
        1,
        1,
    ]
    assert (model["sensitivity"], model["specificity"], model["picai_ap"]) == (1, None, None)
    assert model["undefined"]["case_auroc"] == "there are no negative cases"
    assert "not a clinical result" in format_summary(summary)


def test_importing_the_package_prints_nothing_and_loads_no_network_library():
    code = "import sys, analysis.report; print(sorted({'torch', 'monai', 'cspca'} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )


def test_a_programs_own_keys_stay_in_run_json_when_the_run_is_moved(folder):
    RunWriter(folder, folder, RunHeader(threshold=0.5)).finish(extra={"protocol": 7, "threshold": 0.9})
    write_run(folder, [one_case()])
    stored = json.loads((folder / "_earlier/1/run.json").read_text())
    assert (stored["protocol"], stored["threshold"]) == (7, 0.5)
