"""The clinical questions, against the PI-CAI marksheet and cases worked by hand."""

import math

import numpy as np
import pandas as pd
import pytest

from analysis import clinical
from analysis.clinical_columns import highest_pirads, meaning, numbers
from analysis.metrics import auroc
from analysis.report import Options, write_report
from analysis.report.clinical_section import clinical_questions
from analysis.report.series import MeasuredRun, Series
from analysis.run import Run
from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo
from analysis.strata import groups_of
from cspca.data.layouts import picai
from tests.analysis.builders import LESION, MIMIC, logit_map, make_study, write_run
from tests.analysis.test_report import table, verdicts


def answered(cases, strata):
    """The clinical tables by name, for cases that have no maps."""
    cases = cases.assign(status="ok", phantom=0, flagged=(cases["score"] > 0) * 1)
    run = Run(None, RunHeader(threshold=0.5, strata=strata), cases)
    _, items = clinical_questions(Series(1, Options(), [[MeasuredRun(run, None, {}, {}, None, None)]]))
    return {item.name: item.frame().set_index(item.columns[0]) for item in items if hasattr(item, "rows")}


def test_the_marksheets_known_values_are_reproduced_from_the_index(real_data):
    sheet = real_data / "picai_labels/clinical_information/marksheet.csv"
    ids = pd.read_csv(sheet).apply(lambda row: f"{row.patient_id}_{row.study_id}", axis=1)
    found = picai.find_cases(real_data, [sheet, *(real_data / f"{name}_t2w.mha" for name in ids)])
    cases = pd.DataFrame(
        [{"patient_id": case.patient_id, "label": case.label} | case.strata for case in found], ids
    )
    assert list(cases.iloc[0][["age", "psa", "psad", "pirads"]]) == ["73", "7.7", "", "4"]
    scores = np.random.default_rng(0).normal(cases["label"])
    tables = answered(cases.assign(score=scores), ["age", "psa", "psad", "pirads"])

    counts = tables["radiologist"][["Cancers flagged", "Others cleared"]]
    assert counts.iloc[:2].to_numpy().tolist() == [[417, 608], [398, 740]]
    rows = tables["clinical-auroc"]
    assert list(rows["Cases"]) == [1500, 1049, 1049]
    assert list(rows["AUROC"].iloc[:2]) == pytest.approx([0.861, 0.767], abs=5e-4)
    assert rows["Predictor less model, 95% low"].iloc[2] > 0
    cut = np.sort(scores[cases["label"] == 1])[-417]
    cleared = (scores[cases["label"] == 0] < cut).mean()
    assert tables["radiologist"]["Model's specificity"].iloc[0] == pytest.approx(cleared)


def test_biopsies_and_net_benefit_by_hand():
    """Ten cancers, then ten others."""
    cases = pd.DataFrame(
        {
            "patient_id": range(20),
            "label": [1] * 10 + [0] * 10,
            "score": [2.0] * 7 + [-np.inf] * 3 + [1.0] + [-2.0] * 9,
            "pirads": list("5554443332" + "4433322211"),
            "psad": ["0,2"] * 7 + ["0,1"] * 5 + ["0,15"] + ["0,05"] * 7,
        }
    )
    tables = answered(cases, ["pirads", "psad"])
    assert tables["biopsies"][["Biopsies avoided", "Cancers missed"]].iloc[:7].to_numpy().tolist() == [
        [0, 0],
        [6, 1],  # PI-RADS 3 or more
        [12, 4],  # 4 or more
        [12, 3],  # PSA density
        [10, 3],  # 4 or more, or 3 with a high density
        [12, 3],  # Flagged
        [11, 3],  # 4 or more, or 3 and flagged
    ]
    assert list(tables["net-benefit"]["At 20%"].iloc[:2]) == pytest.approx(
        [(10 - 10 / 4) / 20, (9 - 5 / 4) / 20]
    )


def test_the_reader_interval_agrees_with_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    labels = np.arange(120) // 2 % 2
    scores, read = rng.normal(1.5 * labels), rng.normal(1.5 * labels) > 0.3

    def difference(rows):
        cancers, others = rows[labels[rows] == 1], rows[labels[rows] == 0]
        cut = np.sort(scores[cancers])[-read[cancers].sum()]
        return (scores[others] < cut).mean() - (~read[others]).mean()

    drawn = [difference((2 * rng.integers(60, size=(60, 1)) + [0, 1]).ravel()) for _ in range(3000)]
    cases = pd.DataFrame({"patient_id": np.arange(120) // 2, "label": labels})
    result = clinical.reader_point(cases, read, scores[None]).difference
    assert result.value == pytest.approx(difference(np.arange(120)))
    assert [result.low, result.high] == pytest.approx(np.percentile(drawn, [2.5, 97.5]), abs=0.025)


def test_a_risk_never_comes_from_its_own_patient():
    """With 60 noise predictors and each patient scanned thrice, any leak would rank almost perfectly."""
    rng = np.random.default_rng(0)
    cases = pd.DataFrame({"patient_id": np.arange(180) // 3, "label": np.arange(180) // 3 % 2})
    risks = clinical.out_of_fold_risk(cases, *rng.normal(size=(60, 60)).repeat(3, axis=1))
    assert auroc(risks, cases["label"]) < 0.7


@pytest.mark.parametrize(
    ("headings", "name"),
    [
        (["PI-RADS", "pi_rads", "PIRADS v2.1", "lesion_PIRADS", "PI-RADS score"], "pirads"),
        (["PSAD", "PSA density", "psa_density_(ng/ml/cc)", "PSA-D"], "psad"),
        (["PSA", "PSA (ng/mL)", "psa_[µg/l]"], "psa"),
        (["Age", "patient_age", "Age (years)"], "age"),
        (["stage", "psa_date", "free_psa", "pirads_reader", "page"], None),
    ],
)
def test_a_column_is_known_however_it_is_headed(headings, name):
    assert set(map(meaning, headings)) == {name}


def test_cells_are_read_as_people_write_them():
    for cell in ["4", "4.0", "4,0", "PI-RADS 4", "pirads4", "PI-RADS v2.1: 4", "2,4,N/A", "4; 3", " 4 "]:
        assert highest_pirads(cell) == 4, cell
    for cell in ["", "N/A", "0", "6", "3+1", "44", "3-4", "4a", "3.5", "pending"]:
        assert math.isnan(highest_pirads(cell)), cell
    cells = pd.Series(
        ["0,15", "0.15", ".15 ng/mL²", "1.5E-1", "", "n/a", "<0.1", "-1", "1e999", "15%"], name="PSAD"
    )
    assert list(numbers(cells).fillna(0)) == [0.15] * 4 + [0] * 6


def test_numeric_columns_are_binned_in_order():
    density = groups_of(pd.Series(["0,2", "0.149", "", "0.15", "high", "0.01", "N/A"], name="psad"))
    assert list(density) == [
        "0.2 or more",
        "0.1 to under 0.15",
        "(blank)",
        "0.15 to under 0.2",
        "(not a number)",
        "under 0.1",
        "(blank)",
    ]
    volumes = groups_of(pd.Series(map(str, range(101)), name="volume"))
    assert dict(volumes.value_counts(sort=False).iloc[:4]) == {
        "under 25": 25,
        "25 to under 50": 25,
        "50 to under 75": 25,
        "75 or more": 26,
    }
    assert groups_of(pd.Series(map(str, range(20)), name="site")).nunique() == 20
    assert list(groups_of(pd.Series(["1.5", "3", ""], name="field_strength"))) == ["1.5", "3", "(blank)"]


@pytest.mark.parametrize("count", [4, 24])
def test_the_page_answers_the_clinical_questions_and_holds_no_single_value(tmp_path, count):
    studies = make_study(mimics=[MIMIC]), make_study([LESION])
    cases = []
    for n in range(count):
        strata = {
            "PI-RADS": f"PI-RADS {2 + n % 2 + n % 3}",
            "PSA density": f"0,{n + 1}71",
            "Age": f"{55 + n * 24 // count}",
        }
        peak = ((MIMIC, LESION)[n % 2], n % 2 * 3 - 1)
        cases.append((CaseInfo(str(n), str(n), n % 2, strata), studies[n % 2], logit_map(peak)))
    html = write_report([write_run(tmp_path / "run", cases)], tmp_path / "report").read_text(encoding="utf-8")
    assert "PI-RADS decided who was biopsied" in html
    assert "0,171" not in html
    assert list(table(tmp_path, "1-by-column-3").index) == ["under 60", "60 to under 70", "70 or more"]
    assert ("It clears more men without cancer" in verdicts(html)) == (count == 24)
    assert (tmp_path / "report/figures/1-biopsies.svg").exists() == (count == 24)
