"""Every planned evaluation is an observation, whether it gave a result or not."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from analysis.errors import InputError, UndefinedError
from analysis.experiment_record import ExperimentRecord, JobRecord
from analysis.measurements import read_measurements
from analysis.report.table import OverSeeds, Tally, over_seeds
from analysis.run_header import IDEAL

HELD_OUT = "test"
REFINEMENT, EVIDENCE = "p2a_refine", "p2b_evidence"
NO_RESULT = UndefinedError("no job gave a result")

Key = TypeVar("Key", bound=Hashable)
logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Job(JobRecord):
    """A job with what was measured on its run."""

    measured: dict[str, Any] = field(default_factory=dict)
    """Empty unless this is an evaluation with a result."""

    @property
    def summary(self) -> dict[str, Any]:
        return self.measured["summary"]

    @property
    def checkpoint(self) -> tuple[Any, ...]:
        """Which trained backbone it stands on."""
        return self.backbone, self.fold, self.seed

    @property
    def ideal(self) -> bool:
        return self.scenario in (None, IDEAL)

    @property
    def held_out(self) -> bool:
        return self.cohort == HELD_OUT

    @property
    def cohort_name(self) -> str:
        return "Held out" if self.held_out else f"{self.cohort} (external)"

    @property
    def setting(self) -> str:
        """Its cohort and scenario."""
        return self.cohort_name if self.ideal else f"{self.cohort_name}, {self.scenario}"

    @property
    def head_name(self) -> str:
        return (self.head or "").replace("_", "-")


@dataclass(frozen=True, eq=False)
class Experiment:
    """An experiment's jobs, with their runs' measurements."""

    folder: Path
    name: str
    jobs: list[Job]
    observations: list[Job]
    """The evaluations, each once: held-out before external, and ideal before the other scenarios."""
    analyses: dict[str, list[Job]]
    """Each one's observations. The first is the primary analysis."""

    def any_run(self, flag: str) -> bool:
        return any(job.summary[flag] for job in finished(self.observations))

    @property
    def synthetic(self) -> bool:
        return self.any_run("phantom") or self.any_run("demo_weights")


def load_experiment(folder: Path) -> Experiment:
    """Read the record, and measure any run that is not yet measured."""
    folder = folder.absolute()
    record = ExperimentRecord.read(folder)
    jobs = [_measured(Job.of(vars(job)), folder) for job in record.jobs]
    planned = record.plan.get("analyses", {}).items()
    has_heads = {name: bool(plan.get("refinement") or plan.get("evidence")) for name, plan in planned}
    observations = _in_order([job for job in jobs if job.kind == "evaluate"])
    names = dict.fromkeys([*has_heads, *(name for job in jobs for name in job.analyses)])
    analyses = {
        # An analysis without heads borrows other analyses' runs for their backbone's results alone.
        name: [job if has_heads.get(name, True) else replace(job, bundle=None) for job in used]
        for name in names
        if (used := [job for job in observations if name in job.analyses])
    }
    return Experiment(folder, record.name, jobs, observations, analyses)


def _measured(job: Job, folder: Path) -> Job:
    """A run that cannot be read counts as a failed job, and does not stop the report."""
    try:
        return (
            replace(job, measured=read_measurements(folder / job.run))
            if job.run and job.status == "done"
            else job
        )
    except InputError as error:
        logger.warning("%s", error)
        return replace(job, status="failed", reason=f"its run cannot be read: {error}")


def _in_order(observations: list[Job]) -> list[Job]:
    """Names keep the order in which the jobs first give them."""
    places = {
        column: list(dict.fromkeys(getattr(job, column) for job in observations))
        for column in ("cohort", "scenario", "backbone", "head")
    }

    def place(job: Job) -> tuple[Any, ...]:
        cohort, scenario, backbone, head = (names.index(getattr(job, key)) for key, names in places.items())
        setting = not job.held_out, cohort, not job.ideal, scenario
        return *setting, backbone, job.fold or 0, job.seed or 0, head

    return sorted(observations, key=place)


def finished(observations: Iterable[Job]) -> list[Job]:
    """Those with a result."""
    return [job for job in observations if job.measured]


def grouped(observations: Iterable[Job], key: Callable[[Job], Key]) -> dict[Key, list[Job]]:
    """By `key`, in the order of first appearance."""
    groups: dict[Key, list[Job]] = {}
    for job in observations:
        groups.setdefault(key(job), []).append(job)
    return groups


def distinct(observations: Iterable[Job], column: str) -> list[Any]:
    """An attribute's values, in the order of first appearance."""
    return list(dict.fromkeys(getattr(job, column) for job in observations))


def groups_by(observations: Sequence[Job], **columns: str) -> list[tuple[dict[str, Any], list[Job]]]:
    """Each group's leading cells and its observations. `columns` gives the attribute under each heading."""
    groups = grouped(observations, lambda job: tuple(getattr(job, column) for column in columns.values()))
    orders = [distinct(observations, column) for column in columns.values()]
    keys = sorted(
        groups, key=lambda key: [order.index(part) for order, part in zip(orders, key, strict=True)]
    )
    return [(dict(zip(columns, key, strict=True)), groups[key]) for key in keys]


def varying(observations: Sequence[Job], **columns: str) -> dict[str, str]:
    """Those of the columns that tell some observations from others."""
    return {heading: column for heading, column in columns.items() if len(distinct(observations, column)) > 1}


def tally(outcomes: Sequence[Any], planned: int) -> Tally:
    """`outcomes` holds, for each run with a result, a truth value or the reason why there is none."""
    known = defined(outcomes)
    return Tally(sum(map(bool, known)), planned, len(outcomes) - len(known), planned - len(outcomes))


def defined(values: Sequence[Any]) -> list[Any]:
    """Without the reasons that stand in for values."""
    return [value for value in values if not isinstance(value, UndefinedError)]


def difference(first: Any, second: Any) -> Any:
    """The first less the second, or the reason why one has no value."""
    return (
        next((value for value in (first, second) if isinstance(value, UndefinedError)), None)
        or first - second
    )


def over_runs(values: Sequence[Any]) -> OverSeeds | UndefinedError:
    """The mean and deviation of the runs that have a value."""
    return over_seeds(defined(values) or list(values) or [NO_RESULT])


def runs_cell(observations: Sequence[Job]) -> Tally:
    """How many of the planned runs gave a result."""
    return Tally(len(finished(observations)), len(observations))
