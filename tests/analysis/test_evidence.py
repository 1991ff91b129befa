import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from analysis.errors import UndefinedError
from analysis.evidence import TARGETS, Setting, lesion_class
from analysis.evidence_metrics import NUMBER_COLUMNS, TEXT_COLUMNS, evidence_metrics
from analysis.files import write_table
from analysis.region_table import lesions_and_mirrors, run_regions
from analysis.regions import lesions
from analysis.report import write_report
from analysis.run import Run
from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo, RunWriter
from analysis.summary import format_summary, summarise_run
from tests.analysis.builders import LESION, MIMIC, logit_map, make_study, painted, refined_cohort, write_run

LOW, HIGH = "isup_2", "isup_3_or_higher"


def test_a_lesion_and_its_benign_region_are_each_others_mirror():
    study = make_study([LESION])
    lesion, benign = (Setting.of(each.region, study, study.lesion > 0) for each in lesions_and_mirrors(study))
    assert list(lesion.targets(study).values()) == pytest.approx([-0.4, -0.4, -0.5, -0.5, 0.6, 0.6])
    assert list(benign.targets(study).values()) == pytest.approx([0, 0.4 / 0.6, 0, 1, 0, -0.6 / 1.6])


@pytest.mark.parametrize(
    ("values", "grade", "classes"),
    [
        ((2, 4), 4, [LOW, HIGH]),
        ((3, 0), None, ["cancer"]),  # Some cohorts' masks hold a 3 that is no grade.
        ((3, 0), 2, [LOW]),
        ((1, 0), 5, [HIGH]),
        ((1, 1), 2, [LOW, LOW]),
        ((1, 3), 3, ["cancer", "cancer"]),
        ((255, 255), 4, ["cancer", "cancer"]),
    ],
)
def test_a_lesions_class(values, grade, classes):
    mask = (values[0] * painted(MIMIC) + values[1] * painted(LESION)).astype(np.uint8)
    assert [lesion_class(each, mask, grade) for each in lesions(mask)] == classes


def rows(error=0.1):
    """Patient a has two false positives. Only T2W against the ring is measured."""
    regions = [
        ("a", "lesion", LOW, -0.4, (0.1, 0.8, 0.1)),
        ("b", "lesion", "cancer", -0.2, (0.3, 0.1, 0.6)),
        ("a", "benign", "benign", 0.0, (0.9, 0.1, 0.0)),
        ("b", "benign", "benign", 0.2, (0.3, 0.7, 0.0)),
        ("a", "false_positive", "", 9.0, (0.9, 0.1, 0.0)),
        ("a", "false_positive", "", 9.0, (0.7, 0.3, 0.0)),
        ("c", "false_positive", "", 9.0, (0.6, 0.4, 0.0)),
    ]
    table = [
        {
            "case_id": patient,
            "patient_id": patient,
            "region": kind,
            "truth": truth,
            "evidence": 1 - chances[0],
        }
        | {"measured_t2w_ring": ratio, "predicted_t2w_ring": ratio + error if truth else 0}
        | dict(zip(NUMBER_COLUMNS[-4:-1], chances, strict=True))
        for patient, kind, truth, ratio, chances in regions
    ]
    return pd.DataFrame(table, columns=[*TEXT_COLUMNS, *NUMBER_COLUMNS])


def test_metrics_worked_by_hand():
    found = evidence_metrics(rows())
    expected = {
        "mae": 0.1,
        "r2_t2w_ring": 1 - 0.04 / 0.2,
        "macro_f1": (2 / 3 + 2 / 3 + 1) / 3,
        "evidence_lesion": 0.8,
        "evidence_benign": 0.4,
        "evidence_false_positive": 0.3,
        "cohens_d_lesion": 0.4 / math.sqrt((0.02 + 0.18) / 2),
        "false_positive_ratio": 0.75,
        "lesion_above_benign": True,
        "false_positive_above_benign": False,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert all(isinstance(found[f"mae_{name}"], UndefinedError) for name in TARGETS[1:])


def evidence_run(folder, table, **description):
    run = write_run(folder, [(CaseInfo("a", "a", 1), make_study([LESION]), logit_map())], **description)
    write_table(run / "evidence.csv", table)
    return run


def test_with_no_regions_every_metric_is_undefined_and_the_report_is_written(tmp_path):
    run = evidence_run(tmp_path / "run", rows().head(0), variant="mask_only")
    summary = summarise_run(run)
    assert set(summary["evidence"]) - set(summary["evidence"]["undefined"]) == {
        "variant",
        "counts",
        "undefined",
    }
    assert "there is no lesion" in format_summary(summary)
    assert "Evidence prediction" in write_report([run], tmp_path / "report").read_text(encoding="utf-8")


def test_the_report_sets_variants_side_by_side_and_pools_their_seeds(tmp_path):
    errors = {
        ("context_aware", 1): 0.1,
        ("context_aware", 2): 0.2,
        ("mask_only", 1): 0.5,
        ("mask_only", 2): 0.7,
    }
    runs = [
        evidence_run(tmp_path / f"{variant}{seed}", rows(error), variant=variant, seed=seed)
        for (variant, seed), error in errors.items()
    ]
    write_report(runs, tmp_path / "report")
    table = pd.read_csv(tmp_path / "report/tables/all-evidence-variants.csv", index_col=0)
    assert table.index.tolist() == ["2: mask-only", "1: context-aware"]
    columns = ["Overall MAE", "Overall MAE, SD", "MAE less mask-only", "Relative change"]
    assert table[columns].iloc[1].tolist() == pytest.approx([0.15, 0.1 / math.sqrt(2), -0.45, -0.75])
    assert "not a clinical result" in (tmp_path / "report/figures/all-evidence-variants.svg").read_text(
        "utf-8"
    )


@pytest.mark.parametrize(("moved", "style"), [(["adc"], "warning"), ([], "caption")])
def test_a_writer_takes_further_fields_and_the_report_shows_a_shift(tmp_path, moved, style):
    study, run = make_study([LESION]), tmp_path / "run"
    study.save(tmp_path / "a.npz")
    writer = RunWriter(run, tmp_path, RunHeader(threshold=0.5))
    logits = logit_map((MIMIC, 1), (LESION, 3))
    writer.add(CaseInfo("a", "a", 1), study, "a.npz", logits, explain=lambda rs: [{"n": r.size} for r in rs])
    writer.finish({"threshold": 0.9}, shift={"summary": "ADC <is> compared.", "moved": moved})
    findings = json.loads((run / "a/findings.json").read_text())["findings"]
    assert [(each["n"], each["volume_mm3"]) for each in findings] == [(72, 216), (50, 150)]
    assert Run.load(run).threshold == 0.5
    html = write_report([run], tmp_path / "report").read_text(encoding="utf-8")
    (line,) = (line for line in html.splitlines() if "ADC &lt;is&gt; compared." in line)
    assert f'<p class="{style}">' in line


@pytest.mark.parametrize("every", [1, 2], ids=["all", "half"])
def test_studies_without_a_sequence_have_no_contrast_for_it(tmp_path, every):
    cases = [(case, study, bare) for case, study, _, bare in refined_cohort(10)]
    for number, (case, study, *maps) in list(enumerate(cases))[::every]:
        cases[number] = (case, replace(study, signal={n: study.signal[n] for n in ("t2w", "hbv")}), *maps)
    run = write_run(tmp_path / "run", cases)
    regions = run_regions(Run.load(run))
    assert regions["adc"].isna().tolist() == (regions["case_id"].astype(int) % every == 0).tolist()
    assert regions["t2w"].notna().all()
    assert json.loads((run / "000/findings.json").read_text())["missing_sequences"] == ["adc"]
    html = write_report([run], tmp_path / "report").read_text(encoding="utf-8")
    assert "No ADC in this study" in html
    assert "Cancer, more than benign tissue" in html
