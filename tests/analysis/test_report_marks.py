"""What a run and its report must say about their cases, and what they must not."""

import json
import re
from dataclasses import replace

import nibabel as nib
import pytest

from analysis.files import read_table, write_table
from analysis.privacy import without_paths
from analysis.report import Options, write_report
from analysis.run import Run
from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo, RunWriter
from analysis.summary import format_summary, summarise_run
from tests.analysis.builders import LESION, MIMIC, logit_map, make_study, refined_cohort, write_run

ELSEWHERE = (slice(4, 6), slice(32, 37), slice(28, 33))


def everything_in(report):
    return "".join(path.read_text(encoding="utf-8") for path in report.rglob("*.*"))


def test_a_report_holds_no_name_birth_date_or_path_unless_asked(tmp_path):
    cases = [
        (replace(case, strata=case.strata | {"patient_name": f"Smith{n}", "birth_date": f"195{n}-01"}), *rest)
        for n, (case, *rest) in enumerate(refined_cohort(4))
    ]
    run = write_run(tmp_path / "Dr Jones/run", cases, failures=[CaseInfo("x", "x", 1)])
    rows = read_table(run / "cases.csv")
    rows.loc[4, "reason"] = f"{tmp_path}/John Miller/t2.nii.gz: no such file or folder"
    write_table(run / "cases.csv", rows)
    text = everything_in(write_report([run], tmp_path / "report").parent)
    assert not re.search(rf"Smith\d|195\d-01|Dr Jones|Miller|{tmp_path.name}", text)
    assert "By site" in text
    assert "[path]: no such file or folder" in text
    assert "1951-01" in everything_in(write_report([run], tmp_path / "by", Options(by=["birth_date"])).parent)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "/data/Jo Smith/t2.nii.gz: is empty; /data/Jo Smith/dicom: is too",
            "[path]: is empty; [path]: is too",
        ),
        (r"C:\Scans\Smith, Jo\a.zip#series=4: no such series", "[path]: no such series"),
        ("Jo Smith/maps/a.npz: holds NaN", "[path]: holds NaN"),
        ("Jo Smith.dcm: is damaged", "[path]: is damaged"),
        ("/d/Smith; Jo/t2.mha: is flat", "[path]; [path]: is flat"),
        ("covers 50% of the gland in /d/Jo Smith/g.nii.gz", "covers 50% of the gland in [path]"),
        ("/d/Jo Smith/a.nii is in the way; move it", "[path] is in the way; move it"),
        ("the ADC is not in 1e-6 mm2/s: b 50/400", "the ADC is not in 1e-6 mm2/s: b 50/400"),
    ],
)
def test_a_reason_keeps_its_cause_and_loses_its_paths(message, shown):
    assert without_paths(message) == shown


def test_absent_and_computed_sequences_are_marked_in_every_output(tmp_path):
    whole = make_study([LESION])
    notes = ("hbv: computed at b=1400 from b=50, 800", "diffusion: moved by 5 mm", "gland: found by a model")
    study = replace(whole, signal={name: whole.signal[name] for name in ("t2w", "hbv")}, notes=notes)
    run = tmp_path / "run"
    writer = RunWriter(run, tmp_path, RunHeader(demo_weights=True, threshold=0.5))
    for name, each in {"a": study, "b": whole}.items():
        each.save(tmp_path / f"{name}.npz")
        writer.add(CaseInfo(name, name, 1), each, f"{name}.npz", logit_map((LESION, 2)))
    writer.finish()

    marks = Run.load(run).cases[["missing_sequences", "computed_sequences"]]
    assert marks.to_numpy().tolist() == [["adc", "hbv"], ["", ""]]
    findings = json.loads((run / "a/findings.json").read_text())
    assert [findings[key] for key in (*marks, "notes")] == [["adc"], ["hbv"], list(notes)]
    for path in run.glob("a/*.nii.gz"):
        assert nib.load(path).header["descrip"].item().endswith(b"result; missing ADC; computed HBV")
    for text in (format_summary(summarise_run(run)), write_report([run], tmp_path / "report").read_text()):
        assert re.search(
            "Cases scored without (HBV|high-b diffusion) or ADC, at a threshold meant .*: 1", text
        )
        assert re.search("Cases whose (HBV|high-b diffusion) was computed.*: 1", text)
        assert "whose ADC" not in text


def test_the_headline_is_about_the_refined_models_own_false_positives(tmp_path):
    """The head removes the false positive that looks like cancer, and shrinks a plain one."""
    cases = []
    for number in range(12):
        label, hit = number % 2, [(LESION, 3)] * (number % 2)
        study = make_study([LESION] * label, [MIMIC], noise=0.05, seed=number)
        refined = logit_map(*hit, ((4, slice(32, 34), slice(28, 31)), 2))
        bare = logit_map(*hit, (MIMIC, 2), (ELSEWHERE, 2))
        cases.append((CaseInfo(str(number), str(number), label), study, refined, bare))
    html = write_report([write_run(tmp_path / "run", cases)], tmp_path / "report").read_text()
    assert re.findall(r'class="verdict">(.*?)<', html)[2] == "Benign tissue, more than cancer"
    assert "24: 12 gone, 12 shrunk and 0 no smaller, with 0 new" in html
    assert read_table(tmp_path / "report/tables/1-false-positive-changes.csv")["Suppressed"].item() == "24"
