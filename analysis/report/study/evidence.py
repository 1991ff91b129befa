"""Tables on the evidence head: its errors, and how often lesions and false positives stand above benign."""

from collections.abc import Sequence
from typing import Any

from analysis.errors import UndefinedError
from analysis.evidence import VARIANTS
from analysis.report.detection_tables import stored_metric
from analysis.report.study.observations import (
    EVIDENCE,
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
    tally,
    varying,
)
from analysis.report.table import Table, Tally

DIRECTIONS = {"lesion": "Lesion > benign", "false_positive": "False positive > benign"}
_NO_EVIDENCE = UndefinedError("the run holds no evidence.csv")
_COUNTS = (
    "Counts are out of the runs planned. A run without a false positive or a lesion is undefined, and one "
    "whose job did not finish is missing. Other columns are the mean ± SD of the runs that have a value."
)


def _context(job: Job) -> int:
    return VARIANTS.index(job.head) if job.head in VARIANTS else -1


def heads_of(observations: Sequence[Job]) -> list[Job]:
    """The evaluations of evidence heads."""
    return [job for job in observations if job.bundle == EVIDENCE]


def with_most_context(observations: Sequence[Job]) -> list[Job]:
    """One observation for each trained backbone and setting: the planned variant with the most context."""
    groups = grouped(heads_of(observations), lambda job: (job.checkpoint, job.setting))
    return [max(group, key=_context) for group in groups.values()]


def value(job: Job, metric: str) -> Any:
    """An evidence metric of one run, or the reason why it has none."""
    return stored_metric(job.summary["evidence"], metric) if "evidence" in job.summary else _NO_EVIDENCE


def values(jobs: Sequence[Job], metric: str) -> list[Any]:
    """The `value` of each job with a result."""
    return [value(job, metric) for job in finished(jobs)]


def above_benign(jobs: Sequence[Job], kind: str) -> Tally:
    """In how many runs a kind of region has more evidence than benign tissue."""
    return tally(values(jobs, f"{kind}_above_benign"), len(jobs))


def _cells(jobs: Sequence[Job]) -> dict[str, Any]:
    margins = map(difference, values(jobs, "evidence_lesion"), values(jobs, "evidence_benign"))
    return {heading: above_benign(jobs, kind) for kind, heading in DIRECTIONS.items()} | {
        "Lesion less benign": over_runs(list(margins)),
        "Cohen's d, lesion": over_runs(values(jobs, "cohens_d_lesion")),
        "Cohen's d, false positive": over_runs(values(jobs, "cohens_d_false_positive")),
        "Ratio, false positive to benign": over_runs(values(jobs, "false_positive_ratio")),
        "MAE": over_runs(values(jobs, "mae")),
    }


def _rows(jobs: Sequence[Job], **columns: str) -> list[dict[str, Any]]:
    return [named | _cells(group) for named, group in groups_by(jobs, **columns)]


def tables(observations: Sequence[Job]) -> list[Table]:
    """By setting, backbone, fold and run."""
    jobs = with_most_context(observations)
    held_out = [job for job in jobs if job.held_out]
    ideal = [job for job in held_out if job.ideal]
    rows = _rows(held_out, Setting="setting")
    if len(rows) > 1:
        rows.append({"Setting": "Held out, all scenarios"} | _cells(held_out))
    rows += _rows([job for job in jobs if not job.held_out], Setting="setting")
    caption = (
        f"Evidence is 1 - P(benign), from the {' or '.join(distinct(jobs, 'head_name'))} head. {_COUNTS}"
    )
    shown = [Table("evidence", "Evidence against benign tissue", caption, rows)]
    for heading, field in varying(ideal, Backbone="backbone", Fold="fold").items():
        rows = [
            *(row | {heading: str(row[heading])} for row in _rows(ideal, **{heading: field})),
            {heading: "Total"} | _cells(ideal),
        ]
        shown.append(Table(f"evidence-by-{field}", f"By {field}", "Held out, ideal scenario.", rows))
    columns = {"Setting": "setting", "Backbone": "backbone", "Fold": "fold", "Seed": "seed"}
    rows = _rows(heads_of(observations), **columns, Variant="head_name")
    return [*shown, Table("evidence-by-run", "Evidence, run by run", "", rows, folded=True, grouped=4)]


def by_variant(observations: Sequence[Job]) -> dict[str, list[Job]]:
    """Those that are held out and ideal, from the least context to the most."""
    jobs = [job for job in heads_of(observations) if job.held_out and job.ideal]
    return grouped(sorted(jobs, key=_context), lambda job: job.head_name)


def most_variants(experiment: Experiment) -> list[Job]:
    """The first of the analyses that compare the most variants."""
    return max(experiment.analyses.values(), key=lambda jobs: len(by_variant(jobs)), default=[])


def error_changes(jobs: Sequence[Job], baselines: Sequence[Job]) -> tuple[list[Any], Tally]:
    """Each run's MAE less that of the baseline on the same backbone, and how often it is lower."""
    pairs = [(job, base) for job in jobs for base in baselines if job.checkpoint == base.checkpoint]
    changes = [difference(*values(pair, "mae")) for pair in pairs if len(finished(pair)) == 2]
    return changes, tally(
        [change if isinstance(change, UndefinedError) else change < 0 for change in changes], len(pairs)
    )


def variants(observations: Sequence[Job]) -> Table:
    """Each variant's error, as in the paper's Table 3."""
    groups = by_variant(observations)
    rows, names = [], list(groups)
    for place, (name, jobs) in enumerate(groups.items()):
        row: dict[str, Any] = {"Variant": name, "Runs": runs_cell(jobs)}
        row |= {
            "Overall MAE": over_runs(values(jobs, "mae")),
            "Macro-F1": over_runs(values(jobs, "macro_f1")),
        }
        if place:
            row[f"MAE less {names[0]}"] = over_runs(error_changes(jobs, groups[names[0]])[0])
            row["Lower than the row above in"] = error_changes(jobs, groups[names[place - 1]])[1]
        rows.append(row)
    caption = (
        "The error of the six predicted contrasts, and F1 over benign, ISUP 2 and higher grades; held out, "
        "ideal scenario. Variants are paired by the backbone that they were trained on."
    )
    return Table("variants", "Evidence variants", caption, rows if len(rows) > 1 else [])


def scopes(experiment: Experiment) -> dict[str, list[Job]]:
    """What totals are taken over, the headline first. Each run is in a scope once.

    Extra seeds of a single fold give that fold more weight, so the paper counts only its cross-validation.
    """
    everything = with_most_context(experiment.observations)
    names = {name for name, jobs in experiment.analyses.items() if varying(heads_of(jobs), Fold="fold")}
    crossed = with_most_context([job for job in experiment.observations if names.intersection(job.analyses)])
    covers = all(
        set(distinct(crossed, key)) == set(distinct(everything, key)) for key in ("backbone", "setting")
    )
    narrower = {"Cross-validation": crossed} if covers and len(crossed) < len(everything) else {}
    return narrower | {"Whole study": everything}


def across_backbones(jobs: Sequence[Job]) -> list[Job]:
    """The held-out runs on unperturbed scans."""
    return [job for job in jobs if job.held_out and job.ideal]


def across_scenarios(jobs: Sequence[Job]) -> list[Job]:
    """The held-out runs of each trained backbone that met a perturbed scenario."""
    perturbed = {job.checkpoint for job in jobs if job.held_out and not job.ideal}
    return [job for job in jobs if job.held_out and job.checkpoint in perturbed]


def totals(experiment: Experiment) -> Table:
    """The counts over all analyses."""
    rows = []
    for scope, jobs in scopes(experiment).items():
        groups = {"Backbones": across_backbones(jobs), "Scenarios": across_scenarios(jobs)}
        groups |= grouped((job for job in jobs if not job.held_out), lambda job: job.cohort_name)
        rows += [
            {"Runs of": scope, "Across": name} | _cells(group) for name, group in groups.items() if group
        ]
    caption = "A run that two analyses share is counted once. Each run compares two means, and is no test."
    return Table("totals", "Totals", f"{caption} {_COUNTS}", rows, grouped=1)


def grids(jobs: Sequence[Job]) -> list[Table]:
    """Counts by backbone and fold, as in the paper's Table S-35backbones."""
    folds = sorted(distinct(jobs, "fold"), key=lambda fold: fold or 0)
    groups = [*grouped(jobs, lambda job: job.backbone).items(), ("Total", list(jobs))] if jobs else []

    def row(name: str | None, group: list[Job], kind: str) -> dict[str, Any]:
        cells = {
            fold: above_benign(runs, kind) for fold, runs in grouped(group, lambda job: job.fold).items()
        }
        by_fold = {f"Fold {fold}": cells.get(fold) for fold in folds if fold is not None}
        return {"Backbone": name} | by_fold | {"All folds": above_benign(group, kind)}

    return [
        Table(
            kind.replace("_", "-"),
            title,
            "Held out, ideal scenario.",
            [row(*group, kind) for group in groups],
        )
        for kind, title in DIRECTIONS.items()
    ]


def spread(jobs: Sequence[Job], metric: str) -> str:
    """A metric's mean and range over runs, in words; nothing if no run has it."""
    if not (known := defined(values(jobs, metric))):
        return ""
    extremes = f" (range {min(known):.2f} to {max(known):.2f})" if len(known) > 1 else ""
    return f"{sum(known) / len(known):.2f}{extremes}"
