"""Jobs done and time left."""

from collections import defaultdict
from datetime import timedelta
from statistics import fmean

from cspca.study.jobs import Job
from cspca.study.store import Outcome


def progress_line(job: Job, jobs: list[Job], outcomes: dict[str, Outcome], workers: int) -> str:
    """What to print when a job ends."""
    outcome = outcomes[job.name]
    done = sum(result.status == "done" for result in outcomes.values())
    left = seconds_left(jobs, outcomes, workers)
    ahead = "time left unknown" if left is None else f"about {_clock(left)} left"
    return f"[{done}/{len(jobs)} done, {ahead}] {job.name} {_what_happened(job, outcome)}"


def _what_happened(job: Job, outcome: Outcome) -> str:
    """Faults are told at once. The report may be weeks away, and mending a study then redoes every job."""
    if outcome.status != "done":
        return f"{outcome.status}: {outcome.reason}"
    left_out = outcome.failed_studies if job.kind == "prepare" else []
    return "\n  Left out ".join([f"took {_clock(outcome.seconds)}", *left_out])


def seconds_left(jobs: list[Job], outcomes: dict[str, Outcome], workers: int) -> float | None:
    """Each remaining job is taken to last as long as the finished ones that are most like it."""
    seconds = defaultdict(list)
    for job in jobs:
        if (outcome := outcomes.get(job.name)) and outcome.status == "done":
            for likeness in _likenesses(job):
                seconds[likeness].append(outcome.seconds)
    means = {likeness: fmean(times) for likeness, times in seconds.items()}
    remaining = [job for job in jobs if job.name not in outcomes]
    if not remaining:
        return 0
    if ("train",) not in means and any(job.kind == "train" for job in remaining):
        return None
    expected = [
        next((means[likeness] for likeness in _likenesses(job) if likeness in means), 0) for job in remaining
    ]
    return max(sum(expected) / max(1, workers), *expected)


def _likenesses(job: Job) -> list[tuple[object, ...]]:
    traits = (job.kind, job.bundle, job.backbone, job.head, job.cohort)
    return [traits[:count] for count in range(len(traits), 0, -1)]


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
