"""The clinical questions, against the PI-CAI marksheet and cases worked by hand."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from analysis import clinical
from analysis.bootstrap import resample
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


def questions(cases, strata):
    """The clinical answers and items, for cases that have no maps."""
    cases = cases.assign(status="ok", phantom=0, flagged=(cases["score"] > 0) * 1)
    run = Run(None, RunHeader(threshold=0.5, strata=strata), cases)
    return clinical_questions(Series(1, Options(), [[MeasuredRun(run, None, {}, {}, None, None)]]))


def answered(cases, strata):
    """The clinical tables by name."""
    _, items = questions(cases, strata)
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


@pytest.mark.parametrize(("cancers", "sensitivity"), [(30, 0.98), (85, 0.98), (85, 0.9)])
def test_the_reader_intervals_cover_even_when_the_radiologist_misses_few(monkeypatch, cancers, sensitivity):
    monkeypatch.setattr(clinical, "resample", partial(resample, resamples=400))
    rng, labels = np.random.default_rng(0), np.repeat([1, 0], [cancers, 2 * cancers])
    cases = pd.DataFrame({"patient_id": range(len(labels)), "label": labels})
    cuts = np.array([1.8, 2.2]) - stats.norm.ppf(sensitivity)
    (model, reader), covered, widths = stats.norm.cdf(cuts), [], []
    for _ in range(150):
        scores, read = rng.normal(1.8 * labels), rng.normal(2.2 * labels) > cuts[1]
        point = clinical.reader_point(cases, read, scores[None])
        cut = np.sort(scores[:cancers])[-read[:cancers].sum()]
        assert point.difference.value == pytest.approx(
            np.mean(scores[cancers:] < cut) - np.mean(~read[cancers:])
        )
        truths = ((point.model_specificity, model), (point.difference, model - reader))
        covered.append([interval.low <= truth <= interval.high for interval, truth in truths])
        widths.append(point.difference.high - point.difference.low)
    assert np.mean(covered, axis=0).min() >= 0.9  # Three standard errors below 95%.
    assert sensitivity > 0.9 or np.median(widths) < 0.5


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
        (["PSAD", "PSA density", "psa_density_(ng/ml/cc)", "PSA-D", "PSA (density)"], "psad"),
        (["PSA", "PSA (ng/mL)", "psa_[µg/l]"], "psa"),
        (["Age", "patient_age", "Age (years)"], "age"),
        (["stage", "psa_date", "free_psa", "PSA (free)", "pirads_reader", "page"], None),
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


@pytest.mark.parametrize(("gap", "verdict"), [(4, "more"), (0, "fewer")])
def test_a_clear_difference_from_the_radiologist_is_stated(gap, verdict):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    pirads = np.where(rng.normal(1.5 * labels) > 0.3, "4", "2")
    cases = {"patient_id": range(400), "label": labels, "score": rng.normal(gap * labels), "pirads": pirads}
    (answer,), _ = questions(pd.DataFrame(cases), ["pirads"])
    assert answer.verdict == f"It clears {verdict} men without cancer"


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
    assert ("No clear difference" in verdicts(html)) == (count == 24)  # No cancer is rated under 3.
    assert (tmp_path / "report/figures/1-biopsies.svg").exists() == (count == 24)


def test_a_manifest_with_only_a_psa_gets_its_density_from_each_cases_own_gland(tmp_path):
    usual = make_study()
    halved = replace(usual, gland=usual.gland & (np.arange(48) < 24))
    cases = [  # Cancers have the lower PSA, and in 17.3 mL against 34.6 the higher density.
        (
            CaseInfo(f"{99 - n}", str(n), n % 2, {"psa_(ng/ml)": ("5", "3,0")[n % 2] * (n > 0)}),
            study,
            logit_map(),
        )
        for n, study in enumerate([usual, halved] * 7)
    ]
    runs = [write_run(tmp_path / f"fold{n}", part, fold=n) for n, part in enumerate((cases[:5], cases[5:]))]
    html = write_report(runs, tmp_path / "report").read_text(encoding="utf-8")
    assert list(table(tmp_path, "1-clinical-auroc").loc["PSA density", ["Cases", "AUROC"]]) == [13, 1]
    assert "it is the PSA over the gland mask" in html
