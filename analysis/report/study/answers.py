"""The answers in plain words with which the experiment's page opens."""

from collections.abc import Sequence
from dataclasses import replace

from analysis.errors import UndefinedError
from analysis.report.answers import Answer, false_positives, judge_head
from analysis.report.study import evidence, refinement
from analysis.report.study.observations import Experiment, Job, distinct, groups_by, over_runs
from analysis.report.study.primary import CloseUp
from analysis.report.study.refinement import Effects
from analysis.report.table import OverSeeds, Tally, counted, show


def answers(
    experiment: Experiment, effects: Effects, close_ups: Sequence[CloseUp]
) -> dict[str, list[Answer]]:
    """Under each main question that the experiment can speak to."""
    jobs = next(iter(evidence.scopes(experiment).values()))
    backbones, scenarios = evidence.across_backbones(jobs), evidence.across_scenarios(jobs)
    resemblance = [
        replace(false_positives(close_up.main), question=f"Contrast with the gland · {close_up.title}")
        for close_up in close_ups
    ]
    found = {
        "Does refining the detector help, beyond moving the threshold?": _heads(experiment, effects),
        "What do the false positives resemble?": [
            *([_reproduction(backbones, backbone="network", fold="fold")] if backbones else []),
            *([_reproduction(scenarios, scenario="scenario")] if scenarios else []),
            *resemblance,
            *_variants(evidence.most_variants(experiment)),
        ],
    }
    return {question: cards for question, cards in found.items() if cards}


def _heads(experiment: Experiment, effects: Effects) -> list[Answer]:
    """Each analysis on its held-out folds, and each external cohort in the first analysis that has it."""
    found: dict[tuple[str, ...], tuple[str, list[Job]]] = {}
    for name, observations in experiment.analyses.items():
        heads = [job for job in refinement.heads_of(observations) if job.ideal]
        for named, group in groups_by(heads, Cohort="cohort_name", Recipe="head_name"):
            key = (name if group[0].held_out else "", *named.values())
            found.setdefault(key, (f"{name} · {named['Cohort']} · {named['Recipe']} recipe", group))
    ranked = sorted(found.values(), key=lambda entry: not entry[1][0].held_out)
    return [_head(question, effects, group) for question, group in ranked]


def _head(question: str, effects: Effects, heads: list[Job]) -> Answer:
    outcome = effects.over_backbone(heads)
    basis = ""
    if not isinstance(effect := outcome.effect, UndefinedError):
        stored = *effect.stored_specificity.means, *effect.stored_sensitivity.means
        basis = (
            f"It gains in {_runs(outcome.count(effect.matched_specificity.by_run > 0))}. At the stored "
            "threshold, specificity goes from {:.0%} to {:.0%} and sensitivity from {:.0%} to {:.0%}."
        ).format(*stored)
        if effect.unchanged:
            basis += f" In {counted(effect.unchanged, 'run')} every case has exactly its original score."
    return judge_head(question, effect, basis)


def _runs(count: Tally) -> str:
    whole = f"{count.held} of {count.planned}"
    return show(count).replace(whole, f"{count.held} of {counted(count.planned, 'run')}", 1)


def _reproduction(jobs: list[Job], **nouns: str) -> Answer:
    across = " and ".join(counted(len(distinct(jobs, field)), noun) for field, noun in nouns.items())
    suspects, lesions = (evidence.above_benign(jobs, kind) for kind in ("false_positive", "lesion"))
    detail = f"Lesions stand above benign tissue in {_runs(lesions)}."
    for metric, words in {
        "cohens_d_lesion": "Cohen's d for lesions is {}.",
        "false_positive_ratio": "The ratio of false positive to benign is {}.",
    }.items():
        if spread := evidence.spread(jobs, metric):
            detail += " " + words.format(spread)
    question = f"Evidence of cancer · {across}"
    if suspects.undefined + suspects.missing == suspects.planned:
        return Answer(
            question,
            "Cannot tell",
            f"False positives stand above benign tissue in {_runs(suspects)}. {detail}",
        )
    tone = "plain" if suspects.held == suspects.planned else "unsure"
    return Answer(question, f"Above benign in {_runs(suspects)}", detail, tone)


def _variants(observations: Sequence[Job]) -> list[Answer]:
    groups = evidence.by_variant(observations)
    means = {name: over_runs(evidence.values(jobs, "mae")) for name, jobs in groups.items()}
    errors = {name: error.mean for name, error in means.items() if isinstance(error, OverSeeds)}
    if len(errors) < 2:
        return []
    best, second, *_ = sorted(errors, key=errors.__getitem__)
    detail = f"Mean absolute error: {', '.join(f'{name} {show(error)}' for name, error in means.items())}."
    detail += f" It is below {second} in {_runs(evidence.error_changes(groups[best], groups[second])[1])}."
    return [Answer("Which variant predicts contrast best?", best.capitalize(), detail, "plain")]
