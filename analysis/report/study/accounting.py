"""What the experiment saw, and what it did not: cohorts, jobs without a result, and studies left out."""

from collections import Counter
from functools import cache
from pathlib import Path

from analysis.privacy import without_paths
from analysis.report.links import CaseLink, viewer_address
from analysis.report.series import Options
from analysis.report.study.observations import NO_RESULT, Experiment, Job, finished, groups_by
from analysis.report.table import Table

_COUNTS = {
    "cases": "Studies",
    "positive": "With cancer",
    "negative": "Without",
    "failed": "Failed",
    "unlabelled": "Unlabelled",
    "lesions": "Lesions",
    "positive_without_mask": "Cancers without a mask",
    "lesions_outside_field": "Lesions outside the field",
}
_RARE_COUNTS = {
    "missing_sequences": "Without HBV or ADC",
    "computed_hbv": "With a computed HBV",
    "computed_adc": "With a computed ADC",
    "unchecked": "Not checked against training",
}


def cohorts(experiment: Experiment) -> Table:
    """Each cohort's counts, as in the paper's Table 1."""
    held_out = groups_by([job for job in experiment.observations if job.held_out], Fold="fold")
    external = groups_by([job for job in experiment.observations if not job.held_out], Cohort="cohort_name")
    rows = []
    for _, group in held_out + external:
        fold = f", fold {group[0].fold}" if group[0].held_out and group[0].fold is not None else ""
        cells = {"Patients": NO_RESULT}
        if best := min(finished(group), key=lambda job: len(job.measured["left_out"]), default=None):
            cells = {"Patients": best.measured["patients"]}
            cells |= {heading: best.summary["counts"][name] for name, heading in _COUNTS.items()}
            counts = best.summary["counts"]
            cells |= {heading: counts[name] for name, heading in _RARE_COUNTS.items() if counts.get(name)}
        rows.append({"Cohort": group[0].cohort_name + fold} | cells)
    caption = (
        "As in the run that processed the most. Failed and unlabelled studies are in no metric. A cancer "
        "without a mask is never trained on, and counts only for case metrics. A lesion outside the field "
        "is a miss."
    )
    return Table("cohorts", "Cohorts", caption, rows)


def left_out(experiment: Experiment, out: Path, options: Options) -> Table:
    """The studies that some evaluation could not score, each linked to the first such run's viewer."""
    runs: dict[tuple[str, str, str], list[Job]] = {}
    for job in finished(experiment.observations):
        for case_id, reason in job.measured["left_out"].items():
            runs.setdefault((job.cohort_name, case_id, without_paths(reason)), []).append(job)

    @cache
    def viewer(job: Job) -> str | None:
        folder = experiment.folder
        return viewer_address(folder / str(job.run), out, any_names=options.link_viewer, own_below=folder)

    rows = [
        {
            "Cohort": cohort,
            "Study": CaseLink.of(case_id, viewer(jobs[0])),
            "Runs": len(jobs),
            "Reason": reason,
        }
        for (cohort, case_id, reason), jobs in runs.items()
    ]
    caption = "These were neither flagged nor cleared in so many runs."
    return Table("left-out", "Studies left out", caption, rows, folded=len(rows) > 20, grouped=1)


def not_trained_on(experiment: Experiment) -> Table:
    """A study of a fold that the plan never tests is in no run."""
    lines = (line for job in experiment.jobs if job.kind == "train" for line in job.failed_studies)
    rows = [
        {"Study": case_id, "Training jobs": count, "Reason": without_paths(reason)}
        for (case_id, _, reason), count in Counter(line.partition(": ") for line in lines).items()
    ]
    caption = "These could not be prepared."
    return Table("not-trained-on", "Studies left out of training", caption, rows, folded=len(rows) > 20)


def jobs(experiment: Experiment) -> list[Table]:
    """Failed and blocked jobs, and the counts of all."""
    statuses = dict.fromkeys(["done", "failed", "blocked", *(job.status for job in experiment.jobs)])
    counts = [
        named | {status.capitalize(): sum(job.status == status for job in group) for status in statuses}
        for named, group in groups_by(experiment.jobs, Kind="kind")
    ]
    unfinished = [
        (job.status == "failed", {"Job": job.name, "Reason": without_paths(job.reason or job.status)})
        for job in experiment.jobs
        if job.status != "done"
    ]
    failed, blocked = ([row for failed, row in unfinished if failed == which] for which in (True, False))
    versions = len({job.code for job in experiment.jobs if job.status == "done"})
    mixed = f" They were done by {versions} versions of cspca, which study.json tells apart." * (versions > 1)
    return [
        Table(
            "failed",
            "Failed jobs",
            "study.json names each job's log. Run the study again to retry them.",
            failed,
        ),
        Table(
            "blocked", "Blocked jobs", "These were not run to their end.", blocked, folded=len(blocked) > 10
        ),
        Table("counts", "Jobs", "A job that two analyses share is done once." + mixed, counts),
    ]


def shift_warnings(experiment: Experiment) -> list[str]:
    """By cohort, how many runs found the scans unlike their training scans, and what the first said."""
    warnings = []
    for named, group in groups_by(
        [job for job in finished(experiment.observations) if job.ideal], Cohort="cohort_name"
    ):
        if moved := [shift for job in group if (shift := job.measured["shift"]) and shift["moved"]]:
            warnings.append(f"{named['Cohort']}, in {len(moved)} of {len(group)} runs. {moved[0]['summary']}")
    return warnings
