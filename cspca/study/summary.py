"""`study.json`, and the report that is made from it."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from analysis.files import write_json, write_text
from cspca.data.digests import content_digest
from cspca.study.jobs import Job
from cspca.study.plan import Plan
from cspca.study.store import LOG, RUN, Outcome

FORMAT_VERSION = 1
_SUMMARY = "study.json"
_DESCRIBED = ("name", "kind", "bundle", "head", "backbone", "fold", "seed", "scenario", "cohort", "analyses")


def refuse_foreign_files(out: Path) -> None:
    """A plan is easily saved as study.json, and another command's report as `report`."""
    summary = out / _SUMMARY
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(summary.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION and "jobs" in stored:
            return
    for path in filter(Path.exists, (summary, out / "report")):
        raise InputError(f"{path} is not from this command, and would be overwritten; choose another --out")


def write_summary(out: Path, plan: Plan, jobs: list[Job], outcomes: dict[str, Outcome]) -> None:
    entries = [_entry(job, outcomes[job.name]) for job in jobs]
    header = {"format_version": FORMAT_VERSION, "cspca": version("cspca"), "name": plan.name}
    write_json(out / _SUMMARY, header | {"plan": plan.source.value, "jobs": entries})


def update_report(out: Path) -> Path:
    """The report's page, which is left alone if it was made from this very `study.json`."""
    page, stamp = out / "report" / "index.html", out / "report" / ".made_from"
    digest = content_digest(out / _SUMMARY)
    if page.exists() and stamp.exists() and stamp.read_text(encoding="utf-8") == digest:
        return page
    from analysis.report.study import write_study_report  # Its plotting libraries are slow to import.

    stamp.unlink(missing_ok=True)
    page = write_study_report(out)
    write_text(stamp, digest)
    return page


def _entry(job: Job, outcome: Outcome) -> dict[str, Any]:
    has_run = job.kind == "evaluate" and outcome.status == "done"
    return {name: getattr(job, name) for name in _DESCRIBED} | {
        "status": outcome.status,
        "reason": outcome.reason,
        "run": f"{outcome.folder}/{RUN}" if has_run else None,
        "folder": outcome.folder,
        "log": outcome.folder and f"{outcome.folder}/{LOG}",
        "seconds": outcome.seconds,
        "finished": outcome.finished,
        "failed_studies": outcome.failed_studies,
    }
