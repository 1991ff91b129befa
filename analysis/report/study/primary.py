"""The seeds of one fold in depth, with the tables and figures of the report on single runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from analysis.measurements import read_regions
from analysis.region_table import region_thresholds
from analysis.report import comparison_tables, contrast_tables, detection_tables, evidence_tables, figures
from analysis.report.figures import Figure
from analysis.report.series import MeasuredRun, Options, Series, same_cohort
from analysis.report.study import evidence, refinement
from analysis.report.study.observations import Experiment, Job, distinct, finished, grouped
from analysis.report.table import Table
from analysis.run import Run
from analysis.summary import MapResults


@dataclass(frozen=True)
class CloseUp:
    """The seeds of one backbone and fold, on one cohort's unperturbed scans."""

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


def close_ups(experiment: Experiment, options: Options) -> list[CloseUp]:
    """The primary analysis's, by cohort."""
    groups = grouped(_first_fold(next(iter(experiment.analyses.values()), [])), lambda job: job.cohort_name)
    return [_close_up(experiment, options, name, group) for name, group in groups.items() if finished(group)]


def _close_up(experiment: Experiment, options: Options, cohort: str, jobs: list[Job]) -> CloseUp:
    heads = grouped(finished(jobs), lambda job: job.head_name)
    recipes = distinct(finished(refinement.heads_of(jobs)), "head_name")
    main = max([*recipes, *heads], key=lambda name: len(heads[name]))
    series = {name: _series(experiment, Series(1, options), heads[name]) for name in {*recipes, main}}
    description = f"{_place(jobs[0])}, {len(series[main].runs)} of {len(distinct(jobs, 'seed'))} seeds"
    return CloseUp(cohort, description, series[main], {name: series[name] for name in recipes})


def _series(experiment: Experiment, series: Series, jobs: Sequence[Job]) -> Series:
    for job in jobs:
        run = Run.load(experiment.folder / str(job.run))
        if not series.runs or same_cohort(run, series.first):
            maps = MapResults({}, {}, positive_without_mask=job.summary["counts"]["positive_without_mask"])
            measured = job.summary, region_thresholds(run), read_regions(run.folder), run.evidence()
            series.runs.append(MeasuredRun(run, maps, *measured))
    return series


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
    variants = [
        _series(experiment, Series(number, options), group) for number, group in enumerate(groups, start=1)
    ]
    if not variants:
        return []
    items: list[Table | Figure] = [
        figures.variants(variants),
        replace(evidence_tables.targets(variants[-1]), folded=True),
    ]
    places = _place(jobs[0]), f"{_place(jobs[0])}, {evidence_tables.label(variants[-1], [])}"
    return [replace(item, title=f"{item.title}: {place}") for item, place in zip(items, places, strict=True)]
