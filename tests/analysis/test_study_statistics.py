"""Many paired runs, against plain calculations and against the authors' released records."""

import json

import numpy as np
import pandas as pd
import pytest

from analysis.bootstrap import Estimate
from analysis.comparison import compare_models, compare_runs, pair_run
from analysis.files import write_table
from analysis.report.study import refinement
from analysis.report.study.observations import Experiment, Job
from tests.analysis.builders import write_run
from tests.analysis.test_study_report import job


def random_runs(seeds, fold=0, count=40):
    """Patients have two studies each."""
    rng = np.random.default_rng(fold)
    cases = pd.DataFrame(
        {"patient_id": [f"{fold}-{n // 2}" for n in range(count)], "label": np.arange(count) // 2 % 2}
    )
    scores = rng.normal(size=(seeds, 2, count)) + np.outer([1, 2], cases["label"]) - 0.5
    return [
        pair_run(cases.assign(bare_score=a, bare_flagged=a > 0, score=b, flagged=b > 0), 0.8)
        for a, b in scores
    ]


def test_models_with_unequal_numbers_of_seeds_are_each_averaged_over_their_own():
    runs = random_runs(3)
    first, second = np.transpose([run.scores for run in runs], (1, 0, 2))
    result = compare_models(first[:2], second, runs[0].labels, runs[0].patients, 0.8)
    by_run = compare_runs(runs, 0.8).matched_specificity
    assert result.specificity == pytest.approx((by_run.before[:2].mean(), by_run.after.mean()))
    assert result.gain.value == pytest.approx(result.specificity[1] - result.specificity[0])


def test_a_patient_under_several_seeds_is_drawn_once():
    once, five_times = (compare_runs(random_runs(1) * copies, 0.8) for copies in (1, 5))
    for name in ("stored_sensitivity", "stored_specificity", "matched_specificity"):
        assert vars(getattr(five_times, name).estimate) == pytest.approx(vars(getattr(once, name).estimate))
    assert five_times.mcnemar_p == once.mcnemar_p


def test_unequal_folds_agree_with_a_plain_bootstrap():
    runs = random_runs(2, fold=0, count=60) + random_runs(1, fold=1, count=32)
    patients = np.unique(np.concatenate([run.patients for run in runs]))

    def changes(drawn):
        found = []
        for run in runs:
            rows = np.concatenate([np.flatnonzero(run.patients == name) for name in drawn])
            cancers, others = (run.scores[:, rows[run.labels[rows] == label]] for label in (1, 0))
            cuts = np.sort(cancers)[:, [-int(np.ceil(round(0.8 * cancers.shape[1], 9)))]]
            found.append(np.diff(np.mean([others <= 0, others < cuts], axis=2)).ravel())
        return np.mean(found, axis=0)

    rng, effect = np.random.default_rng(1), compare_runs(runs, 0.8)
    drawn = np.array([changes(rng.choice(patients, len(patients))) for _ in range(1000)])
    stored, matched, values = effect.stored_specificity, effect.matched_specificity, changes(patients)
    assert [stored.estimate.value, matched.estimate.value] == pytest.approx(values)
    assert [stored.by_run.mean(), matched.by_run.mean()] == pytest.approx(values)
    expected = Estimate.of_paired_shares(values[0], drawn[:, 0], patients=15 + 8)
    assert vars(stored.estimate) == pytest.approx(vars(expected), abs=0.02)
    ends = np.percentile(drawn[:, 1], [2.5, 97.5])
    assert [matched.estimate.low, matched.estimate.high] == pytest.approx(ends, abs=0.03)


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (0, 1), (2, 7)])
def test_a_change_at_the_stored_threshold_has_bonett_and_prices_interval(gained, lost):
    flags = np.repeat([[0, 1], [1, 0], [1, 1], [0, 0]], [gained, lost, 40 - gained - lost, 10], axis=0)
    cases = pd.DataFrame(flags, columns=["bare_flagged", "flagged"]).assign(bare_score=0.0, score=0.0)
    cases = cases.assign(patient_id=cases.index, label=(cases.index < 40) * 1)
    change = compare_runs([pair_run(cases, 0.8)], 0.8).stored_sensitivity.estimate
    up, down = (gained + 1) / 42, (lost + 1) / 42
    reach = 1.96 * np.sqrt((up + down - (up - down) ** 2) / 42)
    assert [change.low, change.high] == pytest.approx([up - down - reach, up - down + reach], abs=0.004)


def stored_row(folder, seeds):
    """The first row of the table at the stored threshold, for runs that hold only a `cases.csv`."""
    heads = []
    for seed, cases in seeds.items():
        heads.append(Job(**job("paper", seed=seed), measured={"summary": {}}))
        flags = {f"{prefix}flagged": (cases[f"{prefix}score"] > 0.5) * 1 for prefix in ("", "bare_")}
        cases = cases.assign(patient_id=cases["case_id"], status="ok", **flags)
        write_table(write_run(folder / heads[-1].run, []) / "cases.csv", cases)
    effects = refinement.Effects(Experiment(folder, "records", heads, heads, {}), 0.94)
    return refinement.stored_cells(effects.over_backbone(heads))


def published(real_data, name):
    recipes = json.loads((real_data / "paper_records/expected.json").read_text())["recomputes"]
    values = next(each["values"] for each in recipes if each["id"] == name)
    return {each["name"]: pytest.approx(each["published"], abs=each["tolerance"]) for each in values}


def assert_specificities(row, paper):
    assert row["Specificity before"] == (paper["bare_spec_mean"], paper["bare_spec_sd"])
    assert row["Specificity after"] == (paper["refined_spec_mean"], paper["refined_spec_sd"])
    assert row["Sensitivity before"] == paper["bare_sens_mean"]
    assert row["Sensitivity before"] + row["Change in sensitivity"].value == paper["refined_sens_mean"]


def test_the_records_give_table_2(tmp_path, real_data):
    points = pd.read_csv(real_data / "paper_records/operating_points.csv").query("protocol == 'table2'")
    seeds = {}
    for seed, models in points.groupby("seed"):
        bare, refined = (
            np.repeat([1, 0, 0, 1], each) for each in models[["tp", "fn", "tn", "fp"]].to_numpy()
        )
        cases = {"case_id": range(300), "label": np.repeat([1, 0], [84, 216])}
        seeds[seed] = pd.DataFrame(cases | {"bare_score": bare, "score": refined})
    row, paper = stored_row(tmp_path, seeds), published(real_data, "table2_sens_spec")
    assert_specificities(row, paper)
    assert 100 * row["Relative gain"] == paper["relative_gain_pct"]
    assert row["Positive in"][:2] == (5, 5)


def test_the_records_give_table_5(tmp_path, real_data):
    cases = pd.read_csv(real_data / "paper_records/prostate158_case_scores.csv")
    cases = cases.rename(columns={"bare_max_prob": "bare_score", "refined_max_prob": "score"})
    row = stored_row(tmp_path, dict(list(cases.groupby("seed"))))
    assert_specificities(row, published(real_data, "table5_threshold_half"))
