import json
import shutil

import pandas as pd
import pytest

from analysis.errors import InputError
from analysis.files import read_table
from analysis.psa import psa_fields
from analysis.run import Run
from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo, RunWriter
from analysis.viewer import write_viewer
from tests.analysis.builders import GRID, LESION, MIMIC, logit_map, make_study, refined_cohort, write_run
from tests.viewer.pages import case_data


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def one_case(name="a", **strata):
    return CaseInfo(name, name, 1, strata), make_study([LESION]), logit_map((LESION, 2), (MIMIC, 1))


def viewer_files(folder):
    paths = [folder / "index.html", folder / "findings.csv", *folder.glob("*/viewer_data.js")]
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize("cell", ["7.5", "7,5", " 7,50 ", "7.5 ng/mL", "7,5 µg/L", "7.500"])
def test_psa_is_read_as_people_write_it(cell):
    assert psa_fields("a", {"psa_(free)": "1", "psa_(ng/ml)": cell}, 50) == {"psa": 7.5, "psa_density": 0.15}


@pytest.mark.parametrize(
    ("cell", "warns"),
    [
        ("", False),
        ("N/A", False),
        ("nan", False),
        ("<0.1", True),
        ("1,234", True),
        ("-4", True),
        ("7500 ng/L", True),
        ("inf", True),
    ],
)
def test_a_psa_that_is_no_plain_number_gives_no_density(cell, warns, caplog):
    assert psa_fields("case7", {"psa": cell}, 50) == {"psa": None, "psa_density": None}
    assert ("case7" in caplog.text) == warns


def test_the_table_has_every_finding_and_every_case(folder):
    clear = CaseInfo("=1+1", "007", 0, {"psa": ""}), make_study(), logit_map()
    write_run(folder, [one_case("Müller, é", psa="6,92"), clear], failures=[CaseInfo("c", "c", None)])
    stored = (folder / "findings.csv").read_bytes()
    assert stored.startswith(b"\xef\xbb\xbf")
    assert b"\r\n'=1+1,007,ok,0,0,34.6,,,," in stored
    table = read_table(folder / "findings.csv")
    columns = ["case_id", "status", "flagged", "psa_density", "finding", "side", "volume_mm3", "diameter_mm"]
    assert table[columns].to_numpy().tolist() == [
        ["Müller, é", "ok", "1", "0.2", "1", "right", "216", "7.1"],
        ["Müller, é", "ok", "1", "0.2", "2", "left", "150", "5.7"],
        ["=1+1", "ok", "0", "", "", "", "", ""],
        ["c", "failed", "", "", "", "", "", ""],
    ]
    centre = pd.read_csv(folder / "findings.csv").loc[0, ["x_mm", "y_mm", "z_mm"]]
    assert list(centre) == pytest.approx(GRID.to_lps([4.5, 28.5, 12.5]), abs=0.01)
    assert json.loads((folder / "Müller, é/findings.json").read_bytes())["psa_density"] == 0.2


def test_the_table_has_the_evidence_heads_reason(folder):
    reason = {
        "evidence": 0.75,
        "class_probability": {"benign": 0.25},
        "measured_contrast": {"adc_ring": -0.5},
    }
    case, study, logits = one_case()
    writer = RunWriter(folder, folder, RunHeader(threshold=0.5))
    writer.add(case, study, "a.npz", logits, explain=lambda regions: [reason] * len(regions))
    writer.finish()
    row = pd.read_csv(folder / "findings.csv").loc[0]
    assert list(row[["evidence", "probability_benign", "measured_adc_ring"]]) == [0.75, 0.25, -0.5]


def test_a_viewer_that_was_off_can_be_added_and_is_the_same(folder):
    def write(viewer):
        writer = RunWriter(folder, folder.parent, RunHeader(threshold=0.5, bare_threshold=0.7), viewer)
        for case, study, *maps in refined_cohort(3):
            study.save(folder.parent / f"{case.case_id}.npz")
            writer.add(
                case, study, f"{case.case_id}.npz", *maps, explain=lambda all: [{"zone": "z"}] * len(all)
            )
        writer.add_failure(CaseInfo("c", "c", 0), "no T2W")
        writer.finish()

    write(True)
    expected = viewer_files(folder)
    write(False)
    assert [path.name for path in expected if path.exists()] == ["findings.csv"]
    assert write_viewer(folder) == folder / "index.html"
    assert viewer_files(folder) == expected
    assert {
        path: (folder / "_earlier/1" / path.relative_to(folder)).read_bytes() for path in expected
    } == expected


def test_a_run_whose_findings_have_no_description_gets_one(folder):
    write_run(folder, [one_case("index.html", psa="6.92"), one_case("_index.html")])
    for name in ("index.html", "findings.csv"):
        (folder / name).unlink()
    shutil.move(folder / "index.html.json", folder / "index.html")  # As it was named without a viewer.
    assert Run.load(folder).logits("index.html").max() == 2
    with pytest.raises(InputError, match="is not a viewer"):
        write_viewer(folder)

    write_run(folder, [one_case(psa="6.92")])
    (folder / "findings.csv").unlink()
    (folder / "a/findings.json").write_text(json.dumps({"findings": [{"evidence": 0.9}, {"evidence": 0.1}]}))
    write_viewer(folder)
    table = pd.read_csv(folder / "findings.csv")[["side", "evidence", "psa_density"]]
    assert table.to_numpy().tolist() == [["right", 0.9, 0.2], ["left", 0.1, 0.2]]
    assert case_data(folder / "a")["findings"][1]["evidence"] == 0.1


@pytest.mark.parametrize("content", ["{", '{"findings": []}'])
def test_findings_that_do_not_fit_the_maps_are_refused(folder, content):
    write_run(folder, [one_case()])
    (folder / "a/findings.json").write_text(content)
    with pytest.raises(InputError, match=r"findings\.json: (cannot read|lists 0)"):
        write_viewer(folder)
    with pytest.raises(InputError, match="not a run folder"):
        write_viewer(folder / "absent")
    assert not (folder / "absent").exists()


@pytest.mark.parametrize("name", ["index.html", "findings.csv"])
def test_a_users_own_file_is_neither_overwritten_nor_moved(folder, name, caplog):
    folder.mkdir()
    (folder / name).write_text("mine")
    for _ in range(2):
        assert list(Run.load(write_run(folder, [one_case()])).cases["status"]) == ["ok"]
    assert f"{folder / name} was there already" in caplog.text
    if name == "index.html":
        with pytest.raises(InputError, match="would be overwritten"):
            write_viewer(folder)
    else:
        write_viewer(folder)
    assert [path.read_text() for path in folder.rglob(name)] == ["mine"]


def test_a_table_that_was_added_to_is_kept(folder):
    table = write_run(folder, [one_case()]) / "findings.csv"
    table.write_bytes(annotated := table.read_bytes() + b"my remark")
    write_viewer(folder)
    write_run(folder, [one_case()])
    assert (folder / "_earlier/1/findings.csv").read_bytes() == annotated


def test_ids_do_not_collide_with_the_viewers_names(folder):
    ids = ["index.html", "_index.html", "Findings.csv", "_Findings.csv"]
    cases = [(CaseInfo(name, "p", 0), make_study(), logit_map((MIMIC, n))) for n, name in enumerate(ids)]
    for _ in range(2):
        write_run(folder, cases)
    for run in map(Run.load, [folder, folder / "_earlier/1"]):
        assert [run.logits(name).max() for name in ids] == [0, 1, 2, 3]
        assert (run.folder / "index.html").is_file()
