"""`cspca index` and `cspca check`, as they are typed."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread

from analysis.files import read_table, write_table
from cspca.cli import main
from cspca.data.dataset import load_dataset
from cspca.data.manifest import manifest_table
from cspca.data.preparation import Preparation, prepare_study
from tests.data.builders import assert_same_study, saved_case, study_images


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def distinct_case(folder, number, **fields):
    images = study_images()
    return saved_case(folder, images | {"t2w": images["t2w"] + number}, **fields)


def test_one_command_makes_a_zip_and_its_masks_usable(tmp_path, real_data, prostatex_study):
    shutil.copy(real_data / "prostatex/ProstateX-0000.zip", "export.zip")
    gland, lesion = (
        str(real_data / f"prostatex/{name}.nii.gz") for name in ("ProstateX-0000_gland", "{case_id}_lesion")
    )
    assert main(["index", "export.zip", "--gland", gland, "--lesion", lesion]) == 0
    assert read_table(tmp_path / "manifest.csv").t2w.tolist() == ["export.zip#series=4"]
    (case,) = load_dataset(tmp_path)
    assert_same_study(prepare_study(case, Preparation()), prostatex_study)


def test_a_choice_of_series_is_asked_for_and_an_edited_manifest_is_kept(tmp_path, real_data, capsys):
    index, manifest = ["index", str(real_data / "prostatex")], tmp_path / "manifest.csv"
    assert main(index) == 0
    assert main(["check", "."]) == 1
    assert "2 series could be the t2w" in capsys.readouterr().out
    assert main(index) == 0

    manifest.write_text(edited := manifest.read_text().replace("#series=6 or 10", "#series=10"))
    assert main(["check", "."]) == 0
    assert "Prepared 2 of 2 studies (1 positive, 1 negative, 0 unknown)" in capsys.readouterr().out
    assert main(index) == 1
    assert "manifest.csv: exists and differs" in capsys.readouterr().err
    assert manifest.read_text() == edited
    assert main([*index, "--overwrite"]) == 0
    assert manifest.read_text() != edited


def test_two_series_are_shown_by_time_and_picture_and_one_rule_settles_them(
    tmp_path, real_data, capsys, caplog
):
    index = ["index", str(real_data / "prostatex/ProstateX-0001.zip"), "--overwrite"]
    assert main(index) == 0
    assert main(["check", "."]) == 1
    for said in (caplog.text, capsys.readouterr().out):
        assert re.search(r"series 6 \(.*?\) at 11:43:36, 384x384x19 voxels of 0.5x0.5x3 mm", said)
        assert re.search(r"series 10 \(.*?\) at 11:52:25", said)
    for folder in ("manifest-choices", "cspca-check"):
        left, right = np.hsplit(imread(tmp_path / folder / "choose-ProstateX-0001-t2w.png")[100:, :, 0], 2)
        assert min(left.std(), right.std()) > 0.1
    for rule, number in (("earliest", "6"), ("latest", "10")):
        assert main([*index, "--prefer", rule]) == 0
        assert load_dataset(tmp_path)[0].t2w.series == number


@pytest.mark.parametrize(
    ("pattern", "cause"), [("g.nii", "needs {case_id}"), ("{case_id}.nii", "matches no file")]
)
def test_a_mask_pattern_that_cannot_be_right_is_refused(tmp_path, capsys, pattern, cause):
    for file in ("t2", "t2_anatomy_reader1"):
        for folder in (tmp_path / "001", tmp_path / "002"):
            folder.mkdir(exist_ok=True)
            (folder / f"{file}.nii.gz").touch()
    assert main(["index", ".", "--gland", pattern]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "manifest.csv").exists()


def test_check_reports_every_problem_at_once(tmp_path, capsys):
    sound = distinct_case(tmp_path, 0, case_id="sound", fold=0)
    truncated = distinct_case(tmp_path, 1, case_id="truncated")
    truncated.hbv.path.write_bytes(truncated.hbv.path.read_bytes()[:999])
    cases = [
        sound,
        truncated,
        replace(sound, case_id="twin", fold=1),
        distinct_case(tmp_path, 2, case_id="contradicted", label=0),
        replace(distinct_case(tmp_path, 3), case_id="../out"),
        replace(sound, case_id="mistyped", grade=9),
    ]
    write_table(tmp_path / "manifest.csv", manifest_table(cases, tmp_path))
    assert main(["check", "manifest.csv"]) == 1
    out = capsys.readouterr().out
    for problem in (
        "line 7: grade is '9'",
        "cannot name a folder",
        "patient sound is in more than one fold",
        f"truncated: {truncated.hbv}: cannot be read",
        "is the same scan as that of sound",
        "contradicts the stated label 0",
    ):
        assert problem in out
    assert read_table(tmp_path / "cspca-check/studies.csv").status.tolist()[:4] == [
        "ok",
        "failed",
        "ok",
        "failed",
    ]


def test_a_bundle_ends_on_our_own_message(tmp_path, pytestconfig):
    (tmp_path / "manifest.csv").write_text("case_id,t2w,hbv,adc\na,t,h,a\na,t,h,a\n")
    config = pytestconfig.rootpath / "bundles/backbone_a2/configs/train.json"
    command = [
        sys.executable,
        "-m",
        "monai.bundle",
        "run",
        "--config_file",
        config,
        "--dataset_dir",
        tmp_path,
    ]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode != 0
    assert finished.stderr.splitlines()[-1].endswith("manifest.csv: case id 'a' is repeated")


def test_check_lists_a_cancer_without_a_mask(tmp_path, capsys):
    case = replace(distinct_case(tmp_path, 0, label=1), lesion=None)
    write_table(tmp_path / "manifest.csv", manifest_table([case], tmp_path))
    assert main(["check", "."]) == 1
    assert "a: is positive but has no lesion mask" in capsys.readouterr().out


def test_the_sheet_shows_the_lesion_at_the_patients_back_right(tmp_path):
    write_table(
        tmp_path / "manifest.csv", manifest_table([distinct_case(tmp_path, 0, case_id="$^$")], tmp_path)
    )
    assert main(["check", ".", "--out", "out"]) == 0
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["studies.csv", "thumbnails-001.png"]
    red, _, blue = np.moveaxis(imread(tmp_path / "out/thumbnails-001.png"), -1, 0)
    lesion, gland = np.argwhere(red - blue > 0.3).mean(axis=0), np.argwhere(blue - red > 0.3).mean(axis=0)
    assert lesion[0] > gland[0] + 5  # Lower on the page.
    assert lesion[1] < gland[1] - 5  # On the viewer's left.


def test_check_replaces_its_own_table_and_no_other(tmp_path, capsys):
    manifest = tmp_path / "studies.csv"
    manifest.write_text(text := "case_id,t2w,hbv,adc\na,t,h,a\n")
    for _ in range(2):
        assert main(["check", "studies.csv"]) == 1
        assert "Prepared 0 of 1" in capsys.readouterr().out
    assert main(["check", "studies.csv", "--out", "."]) == 1
    assert manifest.read_text() == text
    assert "studies.csv would be overwritten" in capsys.readouterr().err
