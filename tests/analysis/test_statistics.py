import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from analysis import metrics, significance, suppression
from analysis.bootstrap import bootstrap, bootstrap_mean, pooled_bootstrap_mean, weighted_median
from analysis.calibration import fit_platt, fit_temperature
from analysis.comparison import compare_models, pair_cases
from analysis.errors import InputError, UndefinedError
from analysis.resemblance import paired_contrast, resemblance

seeds = st.integers(0, 10_000)


def scored(rng, count=40):
    labels = np.arange(count) % 2
    return (rng.normal(size=count) + labels).round(1), labels


def plain_specificity(scores, labels, target):
    cuts = [cut for cut in scores if (scores[labels == 1] >= cut).mean() >= target]
    return (scores[labels == 0] < max(cuts)).mean()


@given(seeds, st.sampled_from([0.5, 0.8, 0.94, 1.0]))
def test_curves_agree_with_plain_counting(seed, target):
    scores, labels = scored(np.random.default_rng(seed))
    point = metrics.matched_point(metrics.operating_curve(scores, labels), target)
    assert point["specificity"] == pytest.approx(plain_specificity(scores, labels, target))
    assert point["sensitivity"] == (scores[labels == 1] >= point["cut"]).mean() >= target
    assert metrics.auroc(scores, labels) == pytest.approx(roc_auc_score(labels, scores))


def test_a_case_with_no_detection_at_any_threshold_still_ranks():
    scores, labels = [-np.inf, 2, -np.inf, 1], [1, 1, 0, 0]
    assert metrics.auroc(scores, labels) == 2.5 / 4
    assert list(
        metrics.sensitivity_sweep(metrics.operating_curve(scores, labels), [0.5, 1])["specificity"]
    ) == [1, 0]


@pytest.mark.parametrize(
    ("scores", "labels", "cause"),
    [
        ([1, 2], [1, 1], "no negative"),
        ([1, np.nan], [1, 0], "needs a value"),
        ([1, 2], [2, 0], "0 or 1"),
        ([1], [1, 0], "1 values"),
    ],
)
def test_an_undefined_metric_names_its_cause(scores, labels, cause):
    with pytest.raises(UndefinedError, match=cause):
        metrics.auroc(scores, labels)


def test_npv_is_undefined_when_everybody_is_flagged():
    assert metrics.predictive_values(1, 0, 0.3) == (pytest.approx(0.3), None)


def test_intervals_cover_at_their_rate_when_patients_repeat_and_pooled_ones_do_not():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(600):
        patients = np.repeat(np.arange(100), rng.integers(1, 7, 100))
        values = rng.choice([-1, 0, 1], 100, p=[0.2, 0.5, 0.3])[patients] * (rng.random(len(patients)) < 0.9)
        estimates = (
            bootstrap_mean(values, patients, resamples=1000),
            pooled_bootstrap_mean(values, resamples=1000),
        )
        covered.append([each.low <= 0.09 <= each.high for each in estimates])
    by_patient, pooled = np.mean(covered, axis=0)
    assert 0.925 <= by_patient <= 0.975
    assert pooled < 0.8


def test_the_gain_at_matched_sensitivity_is_covered_when_patients_repeat():
    rng = np.random.default_rng(1)
    patients = np.repeat(np.arange(160), 2)
    labels = patients % 2
    truth = np.subtract(*stats.norm.cdf(np.array([2.0, 1.5]) - stats.norm.ppf(0.8)))
    covered = []
    for _ in range(150):
        first, second = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 160)[patients].T
        gain = compare_models(
            first + 1.5 * labels, second + 2 * labels, labels, patients, 0.8, resamples=500
        ).gain
        covered.append(gain.low <= truth <= gain.high)
    assert np.mean(covered) >= 0.92


def test_the_comparison_agrees_with_a_loop_over_resampled_patients():
    rng = np.random.default_rng(2)
    (first, labels), (second, _) = scored(rng, 60), scored(rng, 60)
    patients = np.arange(60) // 2

    def gain(rows):
        return np.subtract(*(plain_specificity(each[rows], labels[rows], 0.8) for each in (second, first)))

    loop = [gain((2 * rng.integers(30, size=30)[:, None] + [0, 1]).ravel()) for _ in range(1000)]
    result = compare_models(first, second, labels, patients, 0.8)
    assert result.gain.value == pytest.approx(gain(np.arange(60)))
    assert result.gain.value == pytest.approx(result.specificity[1] - result.specificity[0])
    assert [result.gain.low, result.gain.high] == pytest.approx(np.percentile(loop, [2.5, 97.5]), abs=0.04)


def test_repeating_a_seed_adds_no_certainty():
    rng = np.random.default_rng(3)
    (first, labels), (second, _) = scored(rng), scored(rng)
    once, five_times = (compare_models([first] * n, [second] * n, labels, range(40), 0.8) for n in (1, 5))
    assert (once.gain, once.mcnemar_p) == (five_times.gain, five_times.mcnemar_p)


def test_a_head_that_only_moves_the_threshold_gains_nothing():
    scores, labels = scored(np.random.default_rng(4))
    result = compare_models(scores, scores - 2, labels, range(40))
    assert (result.gain.low, result.gain.high, result.gain.p, result.mcnemar_p) == (0, 0, 1, 1)


@given(seeds)
def test_the_weighted_median_is_the_median_of_the_repeated_values(seed):
    rng = np.random.default_rng(seed)
    values, weights = np.append(rng.normal(size=9), np.nan), rng.integers(0, 4, (10, 5))
    expected = [np.nanmedian(np.repeat(values, column)) for column in weights.T]
    assert weighted_median(values)(weights) == pytest.approx(expected)


def test_a_handful_of_patients_gives_no_interval():
    with pytest.raises(UndefinedError, match="fewer than 5 patients"):
        bootstrap(lambda weights: weights.sum(axis=0), list("aabbccdd"))
    with pytest.raises(UndefinedError, match="fewer than 5 patients have a lesion"):
        resemblance(painted_regions(1).query("region != 'lesion' or patient_id < 4"))
    result = compare_models(range(20), range(20), [0] * 16 + [1] * 4, range(20))
    assert (result.specificity, result.gain) == ((1, 1), None)


def test_mcnemar_is_exact_for_few_pairs_and_counts_a_patient_once():
    assert significance.mcnemar(0, 5) == 2 / 32
    assert significance.discordant_patients([1, 1, 1, 0, 0], [0, 0, 0, 1, 1], list("aabbc")) == (1, 1)


def test_the_effect_size_and_its_interval_equal_those_from_ranking_each_resample():
    differences = np.random.default_rng(0).integers(-3, 6, 7)

    def ranked(weights):
        drawn = np.repeat(differences, weights * (differences != 0))
        return np.average(np.sign(drawn), weights=stats.rankdata(abs(drawn))) if drawn.size else np.nan

    def every_resample(weights):
        kinds, places = np.unique(weights, axis=1, return_inverse=True)
        return np.array([ranked(each) for each in kinds.T])[places]

    (expected,) = bootstrap(every_resample, np.arange(7))
    assert vars(significance.paired_effect_size(differences)) == pytest.approx(vars(expected))


def test_effect_sizes_match_hand_calculations():
    # Ranks 1.5, 1.5, 3 and 4, once the zero is dropped.
    assert significance.paired_effect_size([1, -1, 0, 2, 3]).value == pytest.approx((8.5 - 1.5) / 10)
    assert significance.cohens_d([2, 4, 6], [1, 3, 5]) == 0.5
    assert significance.paired_wilcoxon([1, 2, 3, 4, 5]) == 2 / 32
    assert significance.paired_wilcoxon([0, 0]) == 1


def test_scalings_recover_a_known_miscalibration():
    rng = np.random.default_rng(5)
    scores = rng.normal(0, 6, 20_000)
    assert 1 / fit_temperature(scores, rng.random(20_000) < special.expit(scores / 3)).slope == pytest.approx(
        3, abs=0.15
    )
    labels = rng.random(20_000) < special.expit(scores / 2 - 1)
    platt, theirs = fit_platt(scores, labels), LogisticRegression(C=1e9).fit(scores[:, None], labels)
    assert [platt.slope, platt.intercept] == pytest.approx(
        [theirs.coef_.item(), theirs.intercept_.item()], abs=2e-3
    )


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0]])
def test_a_scaling_keeps_the_order_even_on_separable_or_reversed_scores(labels):
    scores = [-30, -1, 1, 30]
    assert (np.diff(fit_platt(scores, labels)(scores)) > 0).all()


def test_a_cosine_on_a_cut_goes_to_the_lower_tier():
    tiers = suppression.similarity_tiers(pd.Series([0.2, 0.2, 0.2, 0.5, 0.5, 0.9, np.nan]))
    assert list(tiers) == ["low", "low", "low", "mid", "mid", "high", suppression.NO_LESION]


def test_the_chi_square_by_patient_keeps_its_size_where_the_pooled_one_does_not():
    rng = np.random.default_rng(6)
    patients = np.repeat(np.arange(90), 6)
    rejected = []
    for _ in range(300):
        groups, outcome = rng.integers(3, size=90)[patients], rng.random(540) < rng.beta(0.5, 1, 90)[patients]
        tests = (
            suppression.chi_square(groups, outcome, patients),
            suppression.pooled_chi_square(groups, outcome),
        )
        rejected.append([p < 0.05 for *_, p in tests])
    by_patient, pooled = np.mean(rejected, axis=0)
    assert 0.02 < by_patient < 0.08
    assert pooled > 0.25


def painted_regions(likeness):
    rng = np.random.default_rng(7)
    shares = {"lesion": 1, "benign": 0, "false_positive": likeness}
    rows = [
        (patient, kind, *(share * np.array([-0.4, 0.6, -0.5]) + rng.normal(0, 0.05, 3)))
        for patient in range(30)
        for kind, share in shares.items()
    ]
    return pd.DataFrame(rows, columns=["patient_id", "region", "t2w", "hbv", "adc"])


@pytest.mark.parametrize(("likeness", "side"), [(0.8, 1), (0.2, -1), (0.5, 0)])
def test_resemblance_finds_the_side_that_was_painted(likeness, side):
    margins = resemblance(painted_regions(likeness))
    assert (margins["all"].low > 0) - (margins["all"].high < 0) == side
    assert margins["adc"].value == pytest.approx(0.5 * (2 * likeness - 1), abs=0.05)


def test_paired_contrasts_pair_by_patient_not_by_row():
    regions = painted_regions(0.95).drop(index=[0, 5])
    wide = regions.pivot(index="patient_id", columns="region", values="adc")[
        ["false_positive", "lesion"]
    ].dropna()
    result = paired_contrast(regions.sample(frac=1, random_state=0), "false_positive", "lesion", "adc")
    assert (result.patients, result.wilcoxon_p) == (28, stats.wilcoxon(*wide.to_numpy().T).pvalue)


def cases(ids, **columns):
    return pd.DataFrame({"patient_id": list(ids), "label": 1, "status": "ok"} | columns, index=list(ids))


def test_cases_pair_by_id_and_a_failure_in_either_run_leaves_both():
    first, second = pair_cases(
        {
            "x": cases("abc", score=[1, 2, 3]),
            "y": cases("cba", score=[30, 0, 10], status=["ok", "failed", "ok"]),
        }
    )
    assert (list(first["score"]), list(second["score"])) == ([1, 3], [10, 30])


@pytest.mark.parametrize(
    ("other", "cause"), [(cases("ac"), "b is in only one"), (cases("ab", label=[1, 0]), "label of case b")]
)
def test_runs_with_different_cases_are_not_paired(other, cause):
    with pytest.raises(InputError, match=cause):
        pair_cases({"x": cases("ab"), "y": other})
