"""Intervals by patient, against plain calculations and in simulation."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from analysis import performance as module
from analysis.bootstrap import resample
from analysis.map_scores import MapScore, MapScores
from analysis.performance import CHANGE, METRIC_NAMES, Predictions, performance
from analysis.run import Run
from analysis.summary import format_summary, summarise_run
from tests.analysis.builders import refined_cohort, write_run

GAP = {"bare": 1.2, "model": 1.6}
"""Between the mean scores of the classes, whose deviation is 1. The threshold is 0.5."""


def simulated(rng, patients, studies=2, decimals=9):
    """Both models' predictions. A patient's studies are much alike, and each has one candidate."""
    labels = np.repeat(rng.random(patients) < 0.3, studies) * 1
    shared = np.repeat(rng.normal(size=patients), studies)
    on_target, models = rng.random(len(labels)) < 0.8, {}
    for model, gap in GAP.items():
        scores = (gap * labels + 0.9 * shared + np.sqrt(0.19) * rng.normal(size=len(labels))).round(decimals)
        cases = pd.DataFrame({"patient_id": np.arange(len(labels)) // studies, "label": labels})
        maps = {}
        for row, (label, hit, peak) in enumerate(
            zip(labels, labels & on_target, stats.norm.cdf(scores / 2), strict=True)
        ):
            rows = [(hit, peak, 0.0)] + [(1, 0.0, 0.0)] * (label - hit)
            maps[row] = MapScore(rows, peak, peak * hit if label else None)
        models[model] = [Predictions(cases.assign(score=scores, flagged=(scores > 0.5) * 1), maps)]
    return models


@pytest.mark.parametrize("seed", range(3))
def test_a_weighted_resample_equals_the_metrics_of_the_repeated_cases(seed):
    rng = np.random.default_rng(seed)
    (whole,) = simulated(rng, 30, decimals=0 if seed else 9)["model"]
    whole = Predictions(whole.cases, {row: score for row, score in whole.maps.items() if row % 7})
    weights = rng.integers(0, 4, len(whole.cases))
    rows = np.repeat(np.arange(len(weights)), weights)
    maps = {new: whole.maps[old] for new, old in enumerate(rows) if old in whole.maps}
    expected = Predictions(whole.cases.iloc[rows], maps).values()
    assert whole.statistic()(weights[:, None]).ravel() == pytest.approx(list(expected.values()), abs=1e-6)


def truths():
    """Exact where the normal distribution gives them, and else from a very large cohort."""
    large = simulated(np.random.default_rng(99), 40_000, studies=1)
    values = {model: seeds[0].values() for model, seeds in large.items()}
    for model, gap in GAP.items():
        exact = stats.norm.cdf([gap / 2**0.5, gap - 0.5, 0.5])
        values[model] |= dict(zip(METRIC_NAMES, exact, strict=False))
    return values | {CHANGE: {name: values["model"][name] - values["bare"][name] for name in METRIC_NAMES}}


def coverage(cohorts, patients):
    true, rng = truths(), np.random.default_rng(0)
    results = [performance(simulated(rng, patients)) for _ in range(cohorts)]
    return {
        (model, name): np.mean(
            [result[model][name].low <= value <= result[model][name].high for result in results]
        )
        for model in ("model", CHANGE)
        for name, value in true[model].items()
    }


def test_intervals_cover_at_their_stated_rate_when_patients_repeat(monkeypatch):
    monkeypatch.setattr(module, "resample", partial(resample, resamples=500))
    rates = coverage(300, 120)
    assert all(0.91 <= rate <= 0.99 for rate in rates.values()), rates
    assert np.mean(list(rates.values())) == pytest.approx(0.95, abs=0.015)


def flags(found, cancers, copies=1):
    labels = np.repeat([1, 0], [cancers, 10])
    cases = pd.DataFrame({"label": labels, "flagged": (np.arange(len(labels)) < found) * 1, "score": 0.0})
    cases = pd.concat([cases.assign(patient_id=cases.index)] * copies)
    return performance({"model": [Predictions(cases, {})]})["model"]["sensitivity"]


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize(("found", "cancers"), [(20, 20), (0, 20), (47, 50), (25, 50)])
def test_a_share_gets_wilsons_interval_however_often_each_patient_is_scanned(found, cancers, copies):
    rate, expected = (
        flags(found, cancers, copies),
        stats.binomtest(found, cancers).proportion_ci(method="wilson"),
    )
    assert (rate.low, rate.high) == pytest.approx(expected, abs=0.005)


def test_too_few_patients_give_a_value_and_no_interval():
    assert flags(3, 4, copies=5) == 0.75


def test_metrics_json_holds_the_intervals_and_the_change(tmp_path):
    printed = format_summary(summarise_run(run := write_run(tmp_path / "run", refined_cohort(24))))
    stored = json.loads((run / "metrics.json").read_text())
    for name in METRIC_NAMES:
        before, after, change = (stored["intervals"][key][name] for key in ("bare", "model", CHANGE))
        assert [before["value"], after["value"]] == pytest.approx(
            [stored["models"][key][name] for key in GAP]
        )
        assert after["low"] <= after["value"] <= after["high"]
        assert change["value"] == pytest.approx(after["value"] - before["value"])
    reach = 1.96 * 2**0.5 / 14  # Bonett and Price's, where none of 12 cancers is decided differently.
    expected = {"value": 0, "low": -reach, "high": reach, "p": 1}
    assert stored["intervals"][CHANGE]["sensitivity"] == pytest.approx(expected, abs=1e-4)
    assert stored["intervals"][CHANGE]["specificity"]["low"] > 0
    assert "0.758 to 1.000" in printed  # Wilson's for 12 of 12.


def test_kept_map_scores_are_used_only_while_the_run_and_its_maps_are_unchanged(tmp_path):
    run = Run.load(write_run(tmp_path / "run", refined_cohort(2)))
    assert MapScores.kept(run) is None
    assert MapScores.measure(run).models["bare"]["001"].dice == MapScores.kept(run).models["bare"]["001"].dice
    (run.folder / "000/probability.nii.gz").replace(run.folder / "001/probability.nii.gz")  # No newer.
    assert MapScores.kept(run) is None
    MapScores.measure(run := Run.load(write_run(tmp_path / "run", refined_cohort(2))))
    write_run(run.folder, refined_cohort(2, seed=1))
    assert {path.parent.name for path in run.folder.rglob("map_scores.json")} == {"1", "2"}
