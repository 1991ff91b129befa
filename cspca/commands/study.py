import logging
import math
import shutil
import uuid
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from analysis.errors import InputError
from analysis.optional import require_extra
from cspca.data.digests import code_digest
from cspca.data.memo import FileMemo
from cspca.runner.bundles import BUNDLES
from cspca.study.cohorts import Cohort
from cspca.study.jobs import Job, plan_jobs
from cspca.study.listing import disk_line, disk_needed, listing
from cspca.study.plan import BUILT_IN, Plan, read_plan
from cspca.study.progress import progress_line
from cspca.study.store import LOG, Outcome, Store
from cspca.study.summary import refuse_foreign_files, update_report, write_summary
from cspca.study.worker import Call

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("plan", metavar="PLAN", help=f"{', '.join(BUILT_IN)}, or a JSON file")
    add("--out", type=Path, metavar="DIR", help="where weights, runs, logs and the report go")
    add("--dataset_dir", metavar="DATASET", help="the cohort to train and test on, in place of the plan's")
    add(
        "--external_dir",
        action="append",
        default=[],
        metavar="[NAME=]DATASET",
        help="an external cohort of the plan; NAME is needed if it has several",
    )
    add("--dry_run", action="store_true", help="list the jobs and the disk that they need, and write nothing")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--scheduler", metavar="ADDRESS", help="a running Dask scheduler (default: a local cluster)")
    where("--workers", type=int, metavar="N", help="local workers (default: one for each GPU, or core)")
    add("--bundles", type=Path, default=BUNDLES, metavar="DIR", help="edited bundles, whose configs are used")
    add("--feature_cache_gb", type=float, default=64, metavar="GB", help="disk for features (default: 64)")


def run(arguments: Namespace) -> int:
    _check_options(arguments)
    store = Store((arguments.out or Path()).expanduser().resolve())
    memo = store.memo()
    plan = _with_data(read_plan(arguments.plan), arguments, store.root, memo)
    jobs = plan_jobs(plan, arguments.bundles.expanduser())
    if arguments.dry_run:
        finished = store.finished_jobs(jobs) if arguments.out else {}
        print(listing(jobs, finished))
        print(disk_line(disk_needed(jobs, finished, arguments.feature_cache_gb)))
        return 0
    refuse_foreign_files(store.root)
    store.jobs.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(store.jobs / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"{store.root}: another `cspca study` is at work here; wait for it") from error
    with lock:
        memo.save()
        outcomes = store.finished_jobs(jobs)
        try:
            _complete(jobs, outcomes, store, arguments)
        except KeyboardInterrupt:
            print("Stopped. Finished jobs are kept, and the same command goes on from here.", flush=True)
            stopped = {job.name: Outcome("stopped", "the command was stopped") for job in jobs}
            write_summary(store.root, plan, jobs, stopped | outcomes)
            print(f"The report on what is done is {update_report(store.root)}")
            return 130
        write_summary(store.root, plan, jobs, outcomes)
        _print_faults(outcomes, store)
        print(f"The report is {update_report(store.root)}")
    return int(any(outcome.status != "done" for outcome in outcomes.values()))


def _check_options(arguments: Namespace) -> None:
    if not arguments.dry_run and arguments.out is None:
        raise InputError("name the study's folder with --out DIR")
    if arguments.workers is not None and arguments.workers < 1:
        raise InputError(f"--workers must be at least 1, not {arguments.workers}")
    if not 0 <= arguments.feature_cache_gb < math.inf:
        raise InputError(f"--feature_cache_gb must be 0 or more, not {arguments.feature_cache_gb}")
    if not arguments.dry_run:
        require_extra("study", "cspca study", "distributed", "cryptography")


def _with_data(plan: Plan, arguments: Namespace, out: Path, memo: FileMemo) -> Plan:
    """The plan with the cohorts that the command line names, and with their hashes."""
    dataset = _cohort(arguments.dataset_dir) if arguments.dataset_dir else plan.dataset
    external = dict(plan.external)
    for given in arguments.external_dir:
        name, _, path = given.partition("=")
        if name not in external or not path:
            if len(external) != 1 or len(arguments.external_dir) > 1:
                known = ", ".join(f"{key}=DATASET" for key in external) or "no external cohort"
                raise InputError(f"--external_dir {given}: this plan takes {known}")
            (name,), path = external, given
        external[name] = _cohort(path)
    options = {"--dataset_dir DATASET": dataset}
    options |= {f"--external_dir {name}=DATASET": cohort for name, cohort in external.items()}
    missing = [option for option, cohort in options.items() if not (cohort.path or cohort.phantoms)]
    if missing and not arguments.dry_run:
        raise InputError(f"the plan {plan.name} needs its data: add {' '.join(missing)}")
    external = {name: cohort.identified(out, memo) for name, cohort in external.items()}
    return replace(plan, dataset=dataset.identified(out, memo), external=external)


def _cohort(path: str) -> Cohort:
    return Cohort(Path(path).expanduser().absolute())


def _complete(jobs: list[Job], outcomes: dict[str, Outcome], store: Store, arguments: Namespace) -> None:
    """Do the jobs that have no outcome, and add theirs as they end."""
    store.unlink_weights()
    for job in jobs:
        store.link_weights(job, outcomes.get(job.name))
    print(f"{len(outcomes)} of {len(jobs)} jobs are already done.", flush=True)
    trained = (outcomes[job.name] for job in jobs if job.kind == "train" and job.name in outcomes)
    if older := sum(outcome.code != code_digest() for outcome in trained):
        print(f"Trainings kept from another version of cspca: {older}. To redo them, use another --out.")
    if len(outcomes) == len(jobs):
        return
    needed = disk_needed(jobs, outcomes, arguments.feature_cache_gb)
    free = shutil.disk_usage(store.root).free
    print(f"{disk_line(needed)}; {free / 1e9:,.1f} GB is free.", flush=True)

    from cspca.study.cluster import connected  # Dask is an extra, and only needed where there is work.
    from cspca.study.schedule import run_jobs

    call = Call(store, arguments.feature_cache_gb, uuid.uuid4().hex)
    with connected(arguments.scheduler, arguments.workers, len(jobs) - len(outcomes)) as client:
        for job, outcome, workers in run_jobs(client, jobs, dict(outcomes), call):
            outcomes[job.name] = outcome
            store.link_weights(job, outcome)
            print(progress_line(job, jobs, outcomes, workers), flush=True)


def _print_faults(outcomes: dict[str, Outcome], store: Store) -> None:
    lines = {line for outcome in outcomes.values() for line in outcome.failed_studies}
    if left_out := sorted({line.partition(":")[0] for line in lines}):
        shown = ", ".join(left_out[:5]) + ", ..." * (len(left_out) > 5)
        logger.warning("Studies left out (%d), for reasons that study.json gives: %s", len(left_out), shown)
    for name, outcome in sorted(outcomes.items(), key=lambda item: item[1].status):
        if outcome.status != "done":
            log = f"\n  Its log is {store.root / outcome.folder / LOG}" if outcome.folder else ""
            logger.error("%s: %s: %s%s", outcome.status.capitalize(), name, outcome.reason, log)
