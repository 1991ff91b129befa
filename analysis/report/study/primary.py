"""The primary analysis in depth, with the tables and figures of the report on single runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from analysis.digest import read_regions
from analysis.report import comparison_tables, contrast_tables, detection_tables, evidence_tables, figures
from analysis.report.figures import Figure
from analysis.report.series import MeasuredRun, Options, Series
from analysis.report.study import evidence, refinement
from analysis.report.study.observations import Job, Study, finished, grouped, runs_cell
from analysis.report.table import Table, show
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
    variants: list[Series]


def close_ups(study: Study, options: Options) -> list[CloseUp]:
    """By cohort, for the primary analysis's first backbone and fold that gave a result."""
    planned = [each for each in next(iter(study.analyses.values()), []) if each.ideal]
    chosen = [(each.backbone, each.fold) for each in finished(planned)][:1]
    jobs = [each for each in planned if (each.backbone, each.fold) in chosen]
    groups = grouped(jobs, lambda each: each.cohort_name)
    return [_close_up(study, options, name, group) for name, group in groups.items() if finished(group)]


def _close_up(study: Study, options: Options, cohort: str, jobs: list[Job]) -> CloseUp:
    heads = grouped(jobs, lambda each: each.head_name)
    variants = [name for name, group in evidence.by_variant(jobs).items() if finished(group)]
    recipes = list(grouped(finished(refinement.heads_of(jobs)), lambda each: each.head_name))
    main = max([*recipes, *heads], key=lambda name: len(finished(heads[name])))
    series = {
        name: _series(study, Series(number, options), heads[name])
        for number, name in enumerate(dict.fromkeys([*variants, *recipes, main]), start=1)
    }
    fold = "" if jobs[0].fold is None else f", fold {jobs[0].fold}"
    return CloseUp(
        cohort,
        f"{jobs[0].backbone}{fold}, {show(runs_cell(heads[main]))} seeds",
        series[main],
        {name: series[name] for name in recipes},
        [series[name] for name in variants if series[name].evidence is not None],
    )


def _series(study: Study, series: Series, jobs: Sequence[Job]) -> Series:
    for job in finished(jobs):
        run = Run.load(study.folder / str(job.run))
        maps = MapResults({}, {}, positive_without_mask=job.summary["counts"]["positive_without_mask"])
        regions = read_regions(run.folder)
        series.runs.append(
            MeasuredRun(run, maps, job.summary, run.outline_threshold, regions, run.evidence())
        )
    return series


def contrast(close_up: CloseUp) -> list[Table | Figure]:
    series = close_up.main
    recipe = next((name for name, each in close_up.recipes.items() if each is series), None)
    table = contrast_tables.contrast(series)
    return [
        figures.contrasts([series]),
        replace(table, caption=f"{table.caption} Refined is by the {recipe} recipe.") if recipe else table,
        contrast_tables.resemblance(series),
        replace(contrast_tables.paired_tests(series), folded=True),
    ]


def suppression(series: Series) -> list[Table | Figure]:
    return [
        *comparison_tables.suppression_tables(series),
        comparison_tables.baselines(series),
        detection_tables.sweep(series),
        detection_tables.predictive_values(series),
    ]


def prediction(close_up: CloseUp) -> list[Table | Figure]:
    if not close_up.variants:
        return []
    fullest = close_up.variants[-1]
    targets = evidence_tables.targets(fullest)
    title = f"{targets.title}, {evidence_tables.label(fullest, [fullest])}"
    return [figures.variants(close_up.variants), replace(targets, title=title, folded=True)]
