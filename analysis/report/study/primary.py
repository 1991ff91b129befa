"""One backbone in depth, with the tables and figures of the report on single runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from analysis.errors import InputError, UndefinedError, WriteError
from analysis.map_scores import MapScores
from analysis.measurements import read_regions
from analysis.performance import CHANGE, METRIC_NAMES
from analysis.region_table import region_thresholds
from analysis.report import (
    comparison_tables,
    contrast_tables,
    detection_tables,
    evidence_figures,
    evidence_tables,
    figures,
)
from analysis.report.figures import Figure
from analysis.report.series import MeasuredRun, Options, Series, same_cohort, share_no_one
from analysis.report.study import evidence, refinement
from analysis.report.study.observations import Experiment, Job, distinct, finished, grouped
from analysis.report.table import Table, span_in_words
from analysis.run import Run

_POOLED_METRICS = ("case_auroc", "picai_ap", "sensitivity", "specificity")


@dataclass(frozen=True)
class CloseUp:
    """One backbone's runs on one cohort's unperturbed scans."""

    title: str
    prefix: str
    """What its files' names start with, before the cohort's name."""
    cohort: str
    description: str
    main: Series
    """Where the backbone's false positives come from."""
    recipes: dict[str, Series]


def _first_fold(observations: Sequence[Job]) -> list[Job]:
    """The ideal observations of the first backbone and fold that gave a result."""
    planned = [job for job in observations if job.ideal]
    chosen = [(job.backbone, job.fold) for job in finished(planned)][:1]
    return [job for job in planned if (job.backbone, job.fold) in chosen]


def _place(job: Job) -> str:
    return f"{job.backbone}" + ("" if job.fold is None else f", fold {job.fold}")


def _out_of_fold(observations: Sequence[Job]) -> dict[str | None, list[Job]]:
    """By backbone, the ideal held-out observations of those that gave a result in several folds."""
    backbones = grouped((job for job in observations if job.ideal and job.held_out), lambda job: job.backbone)
    return {name: jobs for name, jobs in backbones.items() if len(distinct(finished(jobs), "fold")) > 1}


def close_ups(experiment: Experiment, options: Options) -> list[CloseUp]:
    """The first cross-validation's with its folds pooled, and the primary analysis's other cohorts."""
    found: list[CloseUp] = []
    primary = next(iter(experiment.analyses), "")
    groups = grouped(_first_fold(experiment.analyses.get(primary, [])), lambda job: job.cohort_name)
    for name, observations in experiment.analyses.items():
        if jobs := next(iter(_out_of_fold(observations).values()), None):
            if name == primary:
                groups[jobs[0].cohort_name] = jobs
            else:
                found.append(_close_up(experiment, options, "pooled", f"the analysis {name}", jobs))
            break
    origin = f"the primary analysis, {primary}"
    return found + [
        _close_up(experiment, options, "primary", origin, jobs) for jobs in groups.values() if finished(jobs)
    ]


def _close_up(experiment: Experiment, options: Options, prefix: str, origin: str, jobs: list[Job]) -> CloseUp:
    heads = grouped(finished(jobs), lambda job: job.head_name)
    recipes = distinct(finished(refinement.heads_of(jobs)), "head_name")
    chosen = max([*recipes, *heads], key=lambda name: len(heads[name]))
    series = {name: _series(experiment, 1, options, heads[name]) for name in {*recipes, chosen}}
    main, cohort, folds = series[chosen], jobs[0].cohort_name, len(distinct(jobs, "fold"))
    place = f"{jobs[0].backbone}, {len(main.folds)} of {folds} folds pooled" if folds > 1 else _place(jobs[0])
    description = f"From {origin}: {place}, {main.seeds} of {len(distinct(jobs, 'seed'))} seeds."
    description += f" The model is that of the {chosen} recipe." * (chosen in recipes)
    title = cohort + ", all folds" * main.pooled
    return CloseUp(title, prefix, cohort, description, main, {name: series[name] for name in recipes})


def _series(experiment: Experiment, number: int, options: Options, jobs: Sequence[Job]) -> Series:
    """Every fold gets as many seeds as the one with the fewest, so that no patient counts for more."""
    folds: list[list[MeasuredRun]] = []
    for seeds in grouped(jobs, lambda job: job.fold).values():
        first, *others = (_measured(experiment, job) for job in seeds)
        if all(share_no_one(first.run.cases, fold[0].run.cases) for fold in folds):
            folds.append(
                [first, *(other for other in others if same_cohort(other.run.cases, first.run.cases))]
            )
    return Series(number, options, [fold[: min(map(len, folds))] for fold in folds])


def _measured(experiment: Experiment, job: Job) -> MeasuredRun:
    run = Run.load(experiment.folder / str(job.run))
    regions = region_thresholds(run), read_regions(run.folder)
    return MeasuredRun(run, MapScores(), job.summary["counts"], *regions, run.evidence())


def pooled(experiment: Experiment, options: Options, observations: Sequence[Job]) -> Table:
    """Each backbone and refinement recipe on the cases of all folds together."""
    rows = []
    for backbone, jobs in _out_of_fold(observations).items():
        heads = grouped(finished(refinement.heads_of(jobs)), lambda job: f"{job.head_name} recipe")
        once = [group[0] for group in grouped(finished(jobs), lambda job: job.checkpoint).values()]
        for recipe, group in (heads or {"": once}).items():
            if (series := _series(experiment, 1, options, group)).pooled:
                rows += [{"Backbone": backbone} | row for row in _pooled_rows(series, recipe)]
    caption = (
        "Every case is scored by the model of its own fold, at that model's threshold; held out, ideal "
        f"scenario, and averaged over seeds. {detection_tables.INTERVALS}"
    )
    return Table("pooled", "Pooled out of fold", caption, rows, grouped=4)


def _pooled_rows(series: Series, recipe: str) -> Iterator[dict[str, Any]]:
    unknown = {}
    try:
        series = replace(series, folds=[list(map(_with_maps, fold)) for fold in series.folds])
    except (InputError, WriteError):
        unknown["picai_ap"] = UndefinedError("the maps have no stored scores, and cannot be scored now")
    models = {next(iter(series.models)): "backbone"} | ({"model": recipe, CHANGE: "change"} if recipe else {})
    for model, name in models.items():
        thresholds = [measured.run.header.decision(model).threshold for measured in series.runs]
        results = series.performance[model] | unknown
        yield (
            {"Folds": len(series.folds), "Seeds": series.seeds, "Cases": len(series.cases), "Model": name}
            | {"Threshold": None if model == CHANGE else span_in_words(thresholds)}
            | {METRIC_NAMES[key]: results[key] for key in _POOLED_METRICS}
        )


def _with_maps(measured: MeasuredRun) -> MeasuredRun:
    return replace(measured, maps=MapScores.kept(measured.run) or MapScores.measure(measured.run))


def contrast(close_up: CloseUp) -> list[Table | Figure]:
    """What a close-up's false positives look like."""
    series = close_up.main
    recipe = next((name for name, other in close_up.recipes.items() if other is series), None)
    table = contrast_tables.contrast(series)
    return [
        figures.contrasts([series]),
        replace(table, caption=f"{table.caption} Refined is by the {recipe} recipe.") if recipe else table,
        contrast_tables.resemblance(series),
        replace(contrast_tables.paired_tests(series), folded=True),
        *(replace(split, folded=True) for split in detection_tables.strata(series)),
    ]


def suppression(series: Series) -> list[Table | Figure]:
    """What one recipe's head changes."""
    return [
        *comparison_tables.suppression_tables(series),
        comparison_tables.baselines(series),
        detection_tables.sweep(series),
        detection_tables.predictive_values(series),
    ]


def prediction(experiment: Experiment, options: Options, observations: Sequence[Job]) -> list[Table | Figure]:
    """The evidence variants' errors on one fold, as in the paper's Figure 3."""
    jobs = finished(_first_fold(evidence.heads_of(observations)))
    groups = evidence.by_variant([job for job in jobs if "evidence" in job.summary]).values()
    variants = [_series(experiment, number, options, group) for number, group in enumerate(groups, start=1)]
    if not variants:
        return []
    items: list[Table | Figure] = [
        evidence_figures.variants(variants),
        replace(evidence_tables.targets(variants[-1]), folded=True),
    ]
    places = _place(jobs[0]), f"{_place(jobs[0])}, {evidence_tables.label(variants[-1], [])}"
    return [replace(item, title=f"{item.title}: {place}") for item, place in zip(items, places, strict=True)]
