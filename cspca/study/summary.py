"""What an experiment leaves at its end: its record, and the report that is made from it."""

from contextlib import suppress
from pathlib import Path

from analysis.errors import InputError
from analysis.experiment_record import FILE_NAME, ExperimentRecord, JobRecord
from analysis.files import write_text
from analysis.folders import keep_aside
from cspca.data.digests import content_digest
from cspca.study.jobs import Job
from cspca.study.plan import Plan
from cspca.study.store import LOG, RUN, Outcome


def refuse_foreign_files(out: Path) -> None:
    """A plan is easily saved as study.json, and another command's report as `report`."""
    with suppress(InputError):
        ExperimentRecord.read(out)
        return
    for path in filter(Path.exists, (out / FILE_NAME, out / "report")):
        raise InputError(f"{path} is not from this command, and would be overwritten; choose another --out")


def write_summary(out: Path, plan: Plan, jobs: list[Job], outcomes: dict[str, Outcome]) -> None:
    """Write `study.json`. One with results that the new one lacks is kept, with its report's page."""
    records = [_record(job, outcomes[job.name]) for job in jobs]
    if (out / FILE_NAME).exists():
        earlier = {job.run for job in ExperimentRecord.read(out).jobs if job.run}
        if not earlier <= {job.run for job in records}:
            keep_aside(out, filter(Path.exists, (out / FILE_NAME, out / "report/index.html")))
    ExperimentRecord(name=plan.name, plan=plan.source.value, jobs=records).write(out)


def update_report(out: Path) -> Path:
    """The report's page, which is left alone if it was made from this very `study.json`."""
    page, stamp = out / "report" / "index.html", out / "report" / ".made_from"
    digest = content_digest(out / FILE_NAME)
    if page.exists() and stamp.exists() and stamp.read_text(encoding="utf-8") == digest:
        return page
    from analysis.report.study import write_study_report  # Its plotting libraries are slow to import.

    stamp.unlink(missing_ok=True)
    page = write_study_report(out)
    write_text(stamp, digest)
    return page


def _record(job: Job, outcome: Outcome) -> JobRecord:
    run = f"{outcome.folder}/{RUN}" if job.kind == "evaluate" and outcome.status == "done" else None
    log = outcome.folder and f"{outcome.folder}/{LOG}"
    return JobRecord.of(vars(job) | vars(outcome) | {"run": run, "log": log})
