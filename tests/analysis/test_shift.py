import json
import math

import numpy as np
import pytest

from analysis import shift
from analysis.grid import Grid
from analysis.prepared import PreparedStudy

NAMES = [
    f"{sequence}_{measure}" for sequence in ("t2w", "hbv", "adc") for measure in ("level", "spread", "noise")
]


def cohort(rng, size, prevalence=0.3, **moves):
    """Statistics and scores, in which cancer moves every statistic by half of its standard deviation."""
    cancer = rng.random(size) < prevalence
    values = 0.1 * (rng.standard_normal((size, 9)) + 0.5 * cancer[:, None])
    values += [moves.get(name, 0) for name in NAMES]
    return [dict(zip(NAMES, row, strict=True)) for row in values], rng.normal(np.where(cancer, 6, -4), 2)


def stored(rng, size=160):
    statistics, scores = cohort(rng, size)
    return json.loads(json.dumps(shift.reference(statistics, scores[:30]), allow_nan=False))


def test_statistics_of_a_hand_worked_study_without_diffusion():
    grid = Grid((6, 1, 1), (1, 1, 1), (0, 0, 0), tuple(np.eye(3).flat))
    t2w = np.float32([[[80, 90, 100, 110, 140, 9999]]])
    study = PreparedStudy(grid, grid, {"t2w": t2w}, t2w > 0, t2w < 999, None, None)
    expected = {"t2w_level": math.log(100), "t2w_spread": math.log(0.2), "t2w_noise": math.log(0.15)}
    assert shift.study_statistics(study) == pytest.approx(expected)


@pytest.mark.parametrize(("size", "prevalence"), [(1, 0.3), (10, 0.3), (100, 0.0), (100, 0.9)])
def test_an_unshifted_site_raises_no_more_false_alarms_than_stated(size, prevalence):
    rng = np.random.default_rng(size)
    results = [shift.compare(stored(rng, 60), *cohort(rng, size, prevalence)) for _ in range(300)]
    assert np.mean([not each["summary"].startswith("No shift") for each in results]) <= shift.FALSE_ALARM_RATE


@pytest.mark.parametrize("prevalence", [0, 1])
def test_a_large_run_does_not_fire_on_prevalence(prevalence):
    rng = np.random.default_rng(0)
    assert shift.compare(stored(rng), *cohort(rng, 1000, prevalence))["summary"].startswith("No shift")


@pytest.mark.parametrize(("size", "ratio"), [(1, 0.4), (30, 0.84), (1000, 0.88)])
def test_the_sequence_that_moved_is_named(size, ratio):
    rng = np.random.default_rng(0)
    result = shift.compare(stored(rng), *cohort(rng, size, adc_level=math.log(ratio)))
    assert result["moved"] == ["adc"]
    assert "ADC has moved (level -" in result["summary"]
    assert abs(math.log(result["signal"]["adc_level"]["ratio"] / ratio)) < 0.4 / math.sqrt(size) + 0.03
    json.dumps(result, allow_nan=False)


def test_scores_that_collapse_are_noticed_without_blaming_a_sequence():
    rng = np.random.default_rng(0)
    result = shift.compare(stored(rng), cohort(rng, 20)[0], [-math.inf] * 20)
    assert result["moved"] == []
    assert "most scores lie below" in result["summary"]


def test_the_reference_does_not_grow_with_the_cohort():
    assert len(json.dumps(shift.reference(*cohort(np.random.default_rng(0), 5000)))) < 1000


def test_too_few_training_studies_store_nothing_and_claim_nothing():
    rng = np.random.default_rng(0)
    few = shift.reference(*cohort(rng, 9))
    assert few == {"signal": {}, "scores": None}
    assert "No shift check was made" in shift.compare(few, *cohort(rng, 50, adc_level=3))["summary"]
    assert "no study was processed" in shift.compare(stored(rng), [], [])["summary"]
