"""Tables on the refinement head. Each run is paired with its own backbone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from analysis.bootstrap import FEWEST_PATIENTS
from analysis.comparison import Change, Comparison, PairedRun, compare_runs, pair_cases, pair_run
from analysis.errors import UndefinedError, attempt
from analysis.performance import METRIC_NAMES
from analysis.report.comparison_tables import gain_cell, significance_cells
from analysis.report.detection_tables import stored_metric
from analysis.report.study.observations import (
    NO_RESULT,
    REFINEMENT,
    Experiment,
    Job,
    defined,
    difference,
    distinct,
    finished,
    grouped,
    groups_by,
    over_runs,
    runs_cell,
    varying,
)
from analysis.report.table import Table, Tally, show, span_in_words
from analysis.run import Run

_RUNS_IN_MEMORY = 64
_INTERVALS = (
    "Brackets are 95% intervals from resampling patients, each once for all of their runs; there is none "
    f"where a run has fewer than {FEWEST_PATIENTS} patients in a class."
)


@dataclass(frozen=True)
class Outcome:
    """An effect, and how many of the planned runs are not in it."""

    effect: Comparison | UndefinedError
    planned: int
    undefined: int
    missing: int

    def count(self, held: np.ndarray) -> Tally:
        return Tally(int(held.sum()), self.planned, self.undefined, self.missing)


class Effects:
    """Compares groups of runs, once each however many tables and analyses show them."""

    def __init__(self, experiment: Experiment, target: float) -> None:
        self.folder, self.target = experiment.folder, target
        self._cases = lru_cache(_RUNS_IN_MEMORY)(self._load)
        self._paired = lru_cache(_RUNS_IN_MEMORY)(self._pair)
        self._outcome = cache(self._compare)

    def over_backbone(self, heads: Sequence[Job]) -> Outcome:
        return self._outcome(tuple((None, head) for head in heads))

    def between(self, pairs: Sequence[tuple[Job, Job]]) -> Outcome:
        return self._outcome(tuple(pairs))

    def _load(self, job: Job) -> pd.DataFrame:
        columns = ["patient_id", "label", "status", "score", "flagged", "bare_score", "bare_flagged"]
        return Run.load(self.folder / str(job.run)).scored.reindex(columns=columns)

    def _pair(self, baseline: Job | None, head: Job) -> PairedRun:
        cases = self._cases(head)
        if baseline is None:
            return pair_run(cases, self.target)
        shared = cases.index.intersection(self._cases(baseline).index)
        before, cases = pair_cases({job.name: self._cases(job).loc[shared] for job in (baseline, head)})
        return pair_run(cases, self.target, before)

    def _compare(self, pairs: tuple[tuple[Job | None, Job], ...]) -> Outcome:
        done = [pair for pair in pairs if all(job.measured for job in pair if job)]
        runs = [attempt(self._paired, *pair) for pair in done]
        usable = defined(runs)
        effect: Any = compare_runs(usable, self.target) if usable else [*runs, NO_RESULT][0]
        return Outcome(effect, len(pairs), len(runs) - len(usable), len(pairs) - len(done))


def heads_of(observations: Sequence[Job]) -> list[Job]:
    """The evaluations of refinement heads."""
    return [job for job in observations if job.bundle == REFINEMENT]


def _gain_cells(outcome: Outcome, change: Change) -> dict[str, Any]:
    return {
        "Specificity before": over_runs(list(change.before)),
        "Specificity after": over_runs(list(change.after)),
        "Gain in specificity": gain_cell(change),
        "Positive in": outcome.count(change.by_run > 0),
        "Negative in": int((change.by_run < 0).sum()),
    }


def stored_cells(outcome: Outcome) -> dict[str, Any]:
    """What the heads change at the thresholds stored with the weights."""
    if isinstance(effect := outcome.effect, UndefinedError):
        return {"Specificity before": effect, "Positive in": outcome.count(np.zeros(0))}
    cells = list(_gain_cells(outcome, change := effect.stored_specificity).items())
    before, gain = change.before.mean(), change.by_run.mean()
    cells.insert(
        3, ("Relative gain", float(gain / before) if before else UndefinedError("specificity was zero"))
    )
    return dict(cells) | {
        "Sensitivity before": effect.stored_sensitivity.means[0],
        "Change in sensitivity": gain_cell(effect.stored_sensitivity),
    }


def _matched_cells(outcome: Outcome) -> dict[str, Any]:
    if isinstance(effect := outcome.effect, UndefinedError):
        return stored_cells(outcome)
    reached = zip(("Sensitivity before", "Sensitivity after"), effect.sensitivity, strict=True)
    return _gain_cells(outcome, effect.matched_specificity) | dict(reached)


def _table(name: str, title: str, caption: str, rows: list[dict[str, Any]], **layout: Any) -> Table:
    """The longest row sets the order of the columns, as an undefined one has only some of them."""
    columns = max(rows, key=len, default={})
    return Table(name, title, caption, [dict.fromkeys(columns) | row for row in rows], **layout)


def _rows(
    effects: Effects, heads: Sequence[Job], cells: Callable[[Outcome], dict[str, Any]], **columns: str
) -> list[dict[str, Any]]:
    groups = groups_by(heads, **columns, Recipe="head_name")
    return [named | cells(effects.over_backbone(group)) for named, group in groups]


def _thresholds(jobs: Sequence[Job], key: str) -> str:
    # A backbone with no threshold of its own shares the head's.
    stored = [job.summary.get(key, job.summary["threshold"]) for job in finished(jobs)]
    return span_in_words(stored) if stored else "none"


def _stored_thresholds(heads: Sequence[Job]) -> str:
    before, after = (_thresholds(heads, key) for key in ("bare_threshold", "threshold"))
    return f"Stored thresholds: {before} for the backbones, and {after} for the refined models."


def tables(effects: Effects, heads: Sequence[Job]) -> list[Table]:
    """By setting, and then for the unperturbed scans by backbone, fold and run."""
    stored = (
        "Before is the backbone and after its own refined model; ± is the SD over runs. Raising the "
        "threshold alone also trades sensitivity for specificity."
    )
    matched = (
        "Before is the threshold sweep of the backbone. Each model in each run gets the most specific "
        f"threshold that finds at least {effects.target:.0%} of the cancers."
    )
    tests = (
        f"At a sensitivity of at least {effects.target:.0%}. "
        "McNemar's test counts each patient without cancer once. The one-sided Wilcoxon test takes runs as "
        "independent, as the paper does. No p is corrected for the number of tests."
    )
    views = {
        "stored": (
            "At the stored threshold",
            f"{stored} {_stored_thresholds(heads)} {_INTERVALS}",
            stored_cells,
        ),
        "matched": ("At matched sensitivity", f"{matched} {_INTERVALS}", _matched_cells),
        "tests": ("Tests at matched sensitivity", tests, lambda outcome: significance_cells(outcome.effect)),
    }
    shown = [
        _table(name, title, caption, _rows(effects, heads, cells, Setting="setting"), grouped=1, folded=more)
        for (name, (title, caption, cells)), more in zip(views.items(), (False, False, True), strict=True)
    ]
    brief = dict.fromkeys(views, f"At a sensitivity of at least {effects.target:.0%}.")
    brief["stored"] = _stored_thresholds(heads)
    ideal = [job for job in heads if job.ideal]
    splits = {
        "backbone": varying(ideal, Backbone="backbone"),
        "fold": varying(ideal, Fold="fold"),
        "seed": "Seed" in varying(ideal, Seed="seed")
        and varying(ideal, Backbone="backbone", Fold="fold", Seed="seed"),
    }
    for split, columns in splits.items():
        for name, (title, _, cells) in views.items():
            if columns and (name != "tests" or split == "seed"):
                rows = _rows(effects, ideal, cells, Cohort="cohort_name", **columns)
                layout = {"grouped": 1 + len(columns), "folded": split == "seed"}
                shown.append(
                    _table(f"{name}-by-{split}", f"{title}, by {split}", brief[name], rows, **layout)
                )
    return sorted([*shown[:2], _recipes(effects, heads), *shown[2:]], key=lambda table: table.folded)


def _recipes(effects: Effects, heads: Sequence[Job]) -> Table:
    rows = []
    for named, group in groups_by([job for job in heads if job.ideal], Cohort="cohort_name"):
        for (first, ones), (second, others) in combinations(
            grouped(group, lambda job: job.head_name).items(), 2
        ):
            pairs = [(one, other) for one in ones for other in others if one.checkpoint == other.checkpoint]
            cells = _matched_cells(effects.between(pairs))
            rows.append(named | {"Recipes": f"{first} → {second}"} | cells)
    caption = (
        f"At a sensitivity of at least {effects.target:.0%}, between heads on the same backbone and the "
        "cases that both processed."
    )
    return _table("recipes", "One recipe against the other", caption, rows)


def _metric(job: Job, model: str, metric: str) -> Any:
    """A run without a refinement head has only its backbone."""
    models = job.summary["models"]
    return stored_metric(models.get(model, models["model"]), metric)


def _values(jobs: Sequence[Job], model: str, metric: str) -> list[Any]:
    return [_metric(job, model, metric) for job in finished(jobs)]


def _paired_cells(recipe: str, heads: Sequence[Job], metric: str) -> dict[str, Any]:
    bare, refined = (_values(heads, model, metric) for model in ("bare", "model"))
    columns = {"Backbone": bare, "Refined": refined, "Change": list(map(difference, refined, bare))}
    return {f"{name}, {recipe} recipe": over_runs(values) for name, values in columns.items()}


def performance(heads: Sequence[Job]) -> Table:
    """Every metric before and after each recipe, as in the paper's Tables 2 and 5."""
    rows, counts = [], []
    for named, group in groups_by([job for job in heads if job.ideal], Cohort="cohort_name"):
        recipes = grouped(group, lambda job: job.head_name)
        counts += [f"{named['Cohort']}, {name}: {show(runs_cell(jobs))}" for name, jobs in recipes.items()]
        for metric, name in METRIC_NAMES.items():
            rows.append(named | {"Metric": name})
            for recipe, jobs in recipes.items():
                rows[-1] |= _paired_cells(recipe, jobs, metric)
    caption = (
        "Mean ± SD over the runs that have a value; sensitivity and specificity at the stored threshold. "
        f"{_stored_thresholds(heads)} Runs with a result: {'; '.join(counts)}."
    )
    return Table("performance", "Performance", caption, rows, grouped=1)


def backbones(observations: Sequence[Job]) -> Table:
    """Each trained backbone once, from any run that stands on it."""
    rows = []
    for named, group in groups_by(observations, Setting="setting", Backbone="backbone"):
        # A refined run has the head's threshold, so it comes last.
        ranked = sorted(group, key=lambda job: (not job.measured, job.bundle == REFINEMENT))
        once = [jobs[0] for jobs in grouped(ranked, lambda job: job.checkpoint).values()]
        cells = {name: over_runs(_values(once, "bare", metric)) for metric, name in METRIC_NAMES.items()}
        rows.append(named | {"Runs": runs_cell(once)} | cells)
    caption = (
        f"Without a head, at the stored threshold of {_thresholds(observations, 'bare_threshold')}. "
        "Mean ± SD over the runs that have a value."
    )
    folded = len(distinct(observations, "backbone")) == 1 and len(heads_of(observations)) > 0
    return Table("backbones", "The backbones alone", caption, rows, grouped=1, folded=folded)
