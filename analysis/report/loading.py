"""Measuring runs, and grouping those that differ only in their training seed or their fold."""

import logging
from collections.abc import Sequence
from pathlib import Path

from analysis.errors import InputError
from analysis.map_scores import MapScores
from analysis.region_table import case_regions, region_frame, region_thresholds
from analysis.report.series import MeasuredRun, Options, Series, same_cohort, share_no_one
from analysis.run import Run
from analysis.summary import count_cases

logger = logging.getLogger(__name__)


def load_series(folders: Sequence[Path], options: Options) -> list[Series]:
    """Measure the runs, and group them."""
    runs = [Run.load(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    if not runs:
        raise InputError("a report needs at least one run folder")
    for column in options.by:
        if not any(column in run.strata for run in runs):
            known = ", ".join(dict.fromkeys(name for run in runs for name in run.strata)) or "none"
            raise InputError(f"no run has a manifest column named {column}; their columns are: {known}")
    thresholds = [region_thresholds(run, options.threshold) for run in runs]
    folds: list[list[MeasuredRun]] = []
    for measured in map(_measure, runs, thresholds):
        if seeds := next((seeds for seeds in folds if _is_another_seed(measured.run, seeds)), None):
            seeds.append(measured)
        else:
            folds.append([measured])
    groups: list[list[list[MeasuredRun]]] = []
    for seeds in folds:
        if group := next((group for group in groups if _is_another_fold(seeds, group)), None):
            group.append(seeds)
        else:
            groups.append([seeds])
    return [Series(number, options, group) for number, group in enumerate(groups, start=1)]


def _measure(run: Run, thresholds: dict[str, float]) -> MeasuredRun:
    """Each study is read once, and each map only if the evaluation left no scores."""
    logger.info("Measuring %s", run.folder)
    kept, rows = MapScores.kept(run), []
    maps = kept or MapScores()
    for case_id in run.scored.index:
        study = run.study(case_id)
        rows.append(case_regions(run, case_id, study, thresholds))
        if not kept:
            maps.add(run, case_id, study)
    return MeasuredRun(run, maps, count_cases(run, maps), thresholds, region_frame(rows), run.evidence())


def _same_model(first: Run, second: Run) -> bool:
    shared = ("model", "variant", "backbone", "scenario", "demo_weights", "min_volume_mm3")
    traits = [
        (*(getattr(run.header, key) for key in shared), run.objective, run.models, run.phantom)
        for run in (first, second)
    ]
    return traits[0] == traits[1]


def _is_another_seed(run: Run, fold: list[MeasuredRun]) -> bool:
    first, seeds = fold[0].run, [measured.run.header.seed for measured in fold]
    is_new = None not in (run.header.seed, *seeds) and run.header.seed not in seeds
    is_alike = run.header.fold == first.header.fold and _same_model(run, first)
    return is_new and is_alike and same_cohort(run.cases, first.cases)


def _is_another_fold(seeds: list[MeasuredRun], folds: list[list[MeasuredRun]]) -> bool:
    run, others = seeds[0].run, [fold[0].run for fold in folds]
    numbers = [other.header.fold for other in others]
    is_new = None not in (run.header.fold, *numbers) and run.header.fold not in numbers
    is_alike = len(seeds) == len(folds[0]) and _same_model(run, others[0])
    return is_new and is_alike and all(share_no_one(run.cases, other.cases) for other in others)
