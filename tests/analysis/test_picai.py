import numpy as np
import picai_eval
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_guided_annotation import extract_lesion_candidates
from scipy import ndimage

from analysis import picai
from analysis.picai import CaseMatches


def their_candidates(probability):
    return extract_lesion_candidates(probability, threshold="dynamic-v2")[0]


def blobs(rng, shape=(6, 30, 26)):
    """Smooth peaks with shells, specks and, after rounding, ties."""
    points = np.zeros(shape)
    count = rng.integers(0, 10)
    points[tuple(rng.integers(0, shape, (count, 3)).T)] = rng.uniform(0, 40, count)
    smooth = ndimage.gaussian_filter(points, (0.7, 1.5, 1.5)) * rng.choice([0.03, 1])
    specks = (rng.random(shape) < 0.002) * rng.random(shape)
    return np.clip(smooth + specks, 0, 1).round(rng.choice([1, 2, 7])).astype(np.float32)


@settings(max_examples=100)
@given(st.integers(0, 10_000))
def test_candidates_are_those_of_dynamic_v2(seed):
    probability = blobs(np.random.default_rng(seed))
    assert np.array_equal(picai.extract_candidates(probability), their_candidates(probability))


def test_a_cohorts_values_are_picai_evals():
    rng = np.random.default_rng(3)
    maps = [blobs(rng) for _ in range(40)]
    truths = [(np.roll(each, rng.integers(4), 1) + blobs(rng) > 0.35) & (rng.random() < 0.6) for each in maps]
    theirs = picai_eval.evaluate(maps, truths, y_det_postprocess_func=their_candidates, num_parallel_calls=1)

    ours = list(map(picai.match_lesions, maps, truths))

    assert [case.rows for case in ours] == list(theirs.lesion_results.values())
    assert 0.05 < picai.average_precision(ours) == theirs.AP < 0.95
    assert picai.picai_auroc(ours) == pytest.approx(theirs.auroc, abs=1e-12)
    assert picai.picai_score(ours) == pytest.approx(theirs.score, abs=1e-12)


def test_froc_keeps_its_last_hit_and_gives_a_miss_no_credit():
    cases = [CaseMatches([(1, 0.9, 0.5), (0, 0.7, 0)], 0.9), CaseMatches([(1, 0.4, 0.5), (1, 0, 0)], 0.4)]
    assert picai.froc(cases).to_numpy() == pytest.approx(
        np.array([[0.9, 0, 1 / 3], [0.7, 0.5, 1 / 3], [0.4, 0.5, 2 / 3]])
    )


def test_lesions_without_any_candidate_give_an_ap_of_zero():
    assert str(picai.average_precision([CaseMatches([(1, 0, 0)], 0), CaseMatches([], 0)])) == "0.0"
