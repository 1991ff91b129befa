"""The authors' released records, put through our functions, give the values that they published."""

import json

import numpy as np
import pandas as pd
import pytest

from analysis import metrics, suppression
from analysis.bootstrap import pooled_bootstrap_mean
from analysis.resemblance import nearer_cancer
from analysis.significance import mcnemar, seed_summary, seed_wilcoxon

MODELS = ("bare", "refined")
TARGETS = {42: 79 / 84, 123: 79 / 84, 456: 79 / 84, 789: 82 / 84, 1024: 77 / 84}
RECIPES = {}


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def summary(name, values):
    return dict(zip([f"{name}_mean", f"{name}_sd"], seed_summary(values), strict=True))


def with_rates(counts):
    rates = {
        "sensitivity": counts["tp"] / (counts["tp"] + counts["fn"]),
        "specificity": counts["tn"] / (counts["tn"] + counts["fp"]),
    }
    return counts.assign(cut=counts["threshold"], **rates)


def by_seed(read, model, metric):
    seeds = read("prostate158_case_scores.csv").groupby("seed")
    return np.array([metric(cases[f"{model}_max_prob"], cases["label"]) for _, cases in seeds])


def nearest_points(read, model, targets):
    curves = with_rates(read("prostate158_curves.csv")).query("model == @model")
    return pd.DataFrame(
        [metrics.nearest_point(curves[curves["seed"] == seed], target) for seed, target in targets.items()]
    )


def gains(prefix, bare, refined):
    deltas = refined.to_numpy() - bare.to_numpy()
    values = {f"{prefix}delta_seed{seed}": delta for seed, delta in zip(TARGETS, deltas, strict=True)}
    return values | summary(f"{prefix}delta", deltas) | {f"{prefix}wilcoxon_p": seed_wilcoxon(deltas)}


@recipe
def cohort_prostate158(read):
    cases = read("prostate158_case_scores.csv").query("seed == 42")
    return {
        name: len(metrics.of_class(cases["bare_max_prob"], cases["label"], label))
        for label, name in enumerate(["negative", "positive"])
    }


@recipe
def table5_auroc(read):
    return summary("bare", by_seed(read, "bare", metrics.auroc)) | summary(
        "refined", by_seed(read, "refined", metrics.auroc)
    )


@recipe
def table5_picai_score(read):
    stored, values = read("prostate158_seed_metrics.csv").sort_values("seed"), {}
    for model in MODELS:
        values |= summary(
            model, (by_seed(read, model, metrics.auroc) + stored["ap"][stored["model"] == model]) / 2
        )
    return values


@recipe
def table5_threshold_half(read):
    values = {}
    for model in MODELS:
        values |= summary(
            f"{model}_sens", by_seed(read, model, lambda s, labels: metrics.sensitivity(s > 0.5, labels))
        )
        values |= summary(
            f"{model}_spec", by_seed(read, model, lambda s, labels: metrics.specificity(s > 0.5, labels))
        )
    return values


@recipe
def table5_matched_sensitivity(read):
    bare, refined = (nearest_points(read, model, TARGETS) for model in MODELS)
    recorded = read("prostate158_paired_counts.csv").query("label == 0")
    assert [list(bare["cut"]), list(refined["cut"])] == [
        list(recorded[f"{model}_threshold"]) for model in MODELS
    ]
    bare, refined = bare["specificity"], refined["specificity"]
    return summary("bare_spec", bare) | summary("refined_spec", refined) | gains("", bare, refined)


@recipe
def table_s3(read):
    values = {}
    for model in MODELS:
        for target in metrics.SWEEP_TARGETS:
            points = nearest_points(read, model, dict.fromkeys(TARGETS, target))
            reached = points["specificity"][(points["sensitivity"] - target).abs() <= 0.02]
            values |= summary(f"{model}_{target:.2f}", reached) | {
                f"{model}_{target:.2f}_reached": len(reached)
            }
    return values


def mcnemar_counts(read):
    b, c = read("prostate158_paired_counts.csv")[["bare_only", "refined_only"]].sum()
    return {"b": b, "c": c, "p": mcnemar(b, c)}


RECIPES["mcnemar"] = mcnemar_counts


@recipe
def table_s_bootstrap(read):
    differences = {
        f"seed{row.seed}": np.repeat(
            [1, -1, 0], [row.bare_only, row.refined_only, row.both_flag + row.neither]
        )
        for row in read("prostate158_paired_counts.csv").query("label == 0").itertuples()
    }
    values = {}
    for name, each in (differences | {"pooled": np.concatenate(list(differences.values()))}).items():
        result = pooled_bootstrap_mean(each)
        values |= {f"{name}_delta": result.value, f"{name}_p": result.p}
        values |= {f"{name}_ci_low": result.low, f"{name}_ci_high": result.high}
    return values


@recipe
def table5_contrast(read):
    values = {}
    for name, centre in {"t2w": "median", "adc": "mean"}.items():
        seeds = read("prostate158_case_contrast.csv").groupby("seed")
        fp, lesion, benign = (
            seeds[f"{name}_{kind}"].agg(centre).to_numpy() for kind in ("fp", "lesion", "benign")
        )
        values |= summary(f"{name}_fp", fp) | {
            f"{name}_lesion": seed_summary(lesion)[0],
            f"{name}_benign": seed_summary(benign)[0],
        }
        values[f"{name}_seeds_closer_to_lesion"] = (
            nearer_cancer(fp[None], lesion[None], benign[None]) > 0
        ).sum()
    return values


def cosines(read, cohort):
    regions = read("fp_regions.csv.gz").query("cohort == @cohort")
    cancer = (
        read("lesion_contrast.csv")
        .query("cohort == @cohort")
        .set_index("case_id")
        .reindex(regions["case_id"])
    )
    sequences = ["t2w", "adc", "hbv"]
    return regions.assign(cosine=suppression.cosine_similarity(regions[sequences], cancer[sequences]))


@recipe
def table_s_stratification(read):
    values = {}
    for cohort in ("picai", "prostate158"):
        regions = cosines(read, cohort)
        values[f"{cohort}_cut_low"], values[f"{cohort}_cut_high"] = suppression.tier_cuts(regions["cosine"])
        rates = suppression.suppression_rates(
            suppression.similarity_tiers(regions["cosine"]), regions["suppressed"]
        )
        values[f"{cohort}_overall_suppressed_pct"] = 100 * rates["share"] @ rates["rate"]
        for row in rates.itertuples():
            name = f"{cohort}_{row.group.replace(suppression.NO_LESION, 'undefined')}"
            values |= {
                f"{name}_n": row.regions,
                f"{name}_share_pct": 100 * row.share,
                f"{name}_suppressed_pct": 100 * row.rate,
            }
    return values


@recipe
def table2_sens_spec(read):
    points, values = with_rates(read("operating_points.csv")).query("protocol == 'table2'"), {}
    for model, seeds in points.groupby("model"):
        values |= summary(f"{model}_sens", seeds["sensitivity"]) | summary(
            f"{model}_spec", seeds["specificity"]
        )
    return values | {"relative_gain_pct": 100 * (values["refined_spec_mean"] / values["bare_spec_mean"] - 1)}


@recipe
def ppv_npv(read):
    return {
        f"{model}_{name}_{prevalence}": 100 * value
        for model, specificity in {"bare": 0.469, "refined": 0.549}.items()
        for prevalence in (0.3, 0.4)
        for name, value in zip(
            ["ppv", "npv"], metrics.predictive_values(0.943, specificity, prevalence), strict=True
        )
    }


@recipe
def table_s_baselines_and_s_stat_picai(read):
    points = (
        with_rates(read("operating_points.csv"))
        .set_index(["cohort", "protocol", "model", "seed"])
        .sort_index()
    )
    values = {}
    for cohort, protocol in {"picai": "grid99", "prostate158": "grid200"}.items():
        bare, refined = (points["specificity"][cohort, protocol, model] for model in MODELS)
        values |= (
            summary(f"{cohort}_sweep", bare)
            | summary(f"{cohort}_refined", refined)
            | gains(f"{cohort}_", bare, refined)
        )
    return values


@pytest.fixture
def read(real_data):
    return lambda name: pd.read_csv(real_data / "paper_records" / name)


@pytest.fixture
def published(real_data):
    expected = json.loads((real_data / "paper_records" / "expected.json").read_text())
    return {each["id"]: each["values"] for each in expected["recomputes"]}


@pytest.mark.parametrize("name", RECIPES)
def test_published_values_are_reproduced(name, read, published):
    ours = RECIPES[name](read)
    for value in published[name]:
        assert ours[value["name"]] == pytest.approx(value["published"], abs=value["tolerance"]), value["name"]


def test_every_published_value_has_a_recipe(published):
    assert RECIPES.keys() == published.keys()
    assert sum(map(len, published.values())) == 154


@pytest.mark.parametrize(("cohort", "p"), [("picai", 0.025), ("prostate158", 0.935)])
def test_the_pooled_chi_square_between_tiers(read, cohort, p):
    regions = cosines(read, cohort).dropna(subset="cosine")
    tiers = suppression.similarity_tiers(regions["cosine"])
    assert suppression.pooled_chi_square(tiers, regions["suppressed"])[1:] == (2, pytest.approx(p, abs=5e-4))
