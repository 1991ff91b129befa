import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special, stats

from analysis.calibration import (
    cancers_needed,
    exact_share,
    patient_scores,
    probability_flagging,
    sensitivity_threshold,
)
from analysis.errors import UndefinedError

SITES = 2000


@pytest.mark.parametrize(
    ("sensitivity", "confidence", "needed"),
    [(0.9, 0.95, 29), (0.95, 0.95, 59), (0.99, 0.95, 299), (0.5, 0.75, 2)],
)
def test_wilks_sample_sizes(sensitivity, confidence, needed):
    assert sensitivity_threshold(np.arange(needed), sensitivity, confidence) == 0
    with pytest.raises(
        UndefinedError, match=f"at least {needed} patients with cancer, and there are {needed - 1}"
    ):
        sensitivity_threshold(np.arange(needed - 1), sensitivity, confidence)


@given(st.integers(0, 120), st.sampled_from([80, 90, 95]), st.sampled_from([80, 95, 99]))
def test_the_rank_is_the_highest_that_exact_arithmetic_allows(extra, sensitivity, confidence):
    n, kept = cancers_needed(sensitivity / 100, confidence / 100) + extra, Fraction(sensitivity, 100)
    risks = np.cumsum([math.comb(n, i) * (1 - kept) ** i * kept ** (n - i) for i in range(n)])
    rank = sum(risk <= 1 - Fraction(confidence, 100) for risk in risks)
    assert sensitivity_threshold(np.arange(n, 0, -1), sensitivity / 100, confidence / 100) == rank


@pytest.mark.parametrize("scores", ["continuous", "tied", "saturated"])
def test_simulated_sites_miss_their_sensitivity_no_more_often_than_stated(scores):
    rng = np.random.default_rng(0)
    misses = 0
    for _ in range(SITES):
        mean, sd = rng.uniform(-4, 8), rng.uniform(0.5, 4)
        drawn = rng.normal(mean, sd, rng.integers(29, 300))
        stored = {"continuous": drawn, "tied": np.floor(drawn), "saturated": drawn.clip(max=mean - sd)}[
            scores
        ]
        # In each case, a score is at or above the threshold exactly when the value drawn is.
        misses += stats.norm.sf(sensitivity_threshold(stored, 0.9, 0.95), mean, sd) < 0.9
    assert misses <= 0.05 * SITES
    assert scores == "tied" or misses > 0.02 * SITES


@pytest.mark.parametrize("arguments", [([np.nan] * 40, 0.9, 0.95), ([1] * 40, 90, 0.95), ([1] * 40, 0.9, 1)])
def test_meaningless_requests_are_refused(arguments):
    with pytest.raises(UndefinedError):
        sensitivity_threshold(*arguments)


@given(st.floats(-700, 23, width=32).filter(lambda score: abs(score) > 1e-6))
@example(23.0)
@example(17.5)
def test_the_probability_parts_a_score_from_the_float32_just_below_it(score):
    below = float(np.nextafter(np.float32(score), np.float32(-np.inf)))
    assert below <= special.logit(probability_flagging(score)) < score


@pytest.mark.parametrize("score", [0.0, 1e-20, 30.0, 36.75, 80.0, 3e38])
def test_a_score_that_no_probability_matches_is_still_flagged_and_as_little_else_as_can_be(score):
    probability = probability_flagging(score)
    assert special.logit(probability) < score <= special.logit(math.nextafter(probability, 1)) + 1e-15


def test_each_patient_counts_once_by_their_worst_study():
    rows = [("a", 1, 5), ("a", 1, 2), ("b", 0, 9), ("b", 1, 4), ("c", 0, -3), ("c", 0, 1), ("d", np.nan, 7)]
    cancers, others = patient_scores(pd.DataFrame(rows, columns=["patient_id", "label", "score"]))
    assert (cancers.tolist(), others.tolist()) == ([2, 4], [1])


def test_the_interval_is_clopper_pearsons():
    assert exact_share([True] * 10, 0.95) == pytest.approx({"value": 1, "low": 0.025**0.1, "high": 1})
    assert exact_share([], 0.95) is None
