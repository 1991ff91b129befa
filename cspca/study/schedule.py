"""Handing the jobs to Dask as one graph, and collecting what became of each."""

from collections.abc import Iterator
from contextlib import suppress

from distributed import Client, Future, KilledWorker, as_completed

from cspca.study.cluster import KeepBalancing, job_resources
from cspca.study.errors import JobFailedError
from cspca.study.jobs import Job
from cspca.study.store import Outcome
from cspca.study.worker import Call, run_job


def run_jobs(
    client: Client, jobs: list[Job], finished: dict[str, Outcome], call: Call
) -> Iterator[tuple[Job, Outcome, int]]:
    """Run those that are not `finished`, earlier ones first. Yields each as it ends, and the workers."""
    client.register_plugin(KeepBalancing())
    resources = job_resources(client)
    results: dict[str | None, Outcome | Future | None] = {None: None}
    results.update(finished.items())
    futures: dict[str, Future] = {}
    submitted: dict[str, Job] = {}
    for number, job in enumerate(jobs):
        if job.name not in finished:
            # One prefix for all, so that Dask balances by count: it takes an untimed kind for half a second.
            key = f"cspca-{call.token}{number:05}"
            submitted[key] = job
            results[job.name] = futures[key] = client.submit(
                run_job,
                *(job, call, results[job.weights_from], results[job.prepared_by]),
                key=key,
                priority=-number,
                resources=None if job.kind == "prepare" else resources,
            )
    workers = 1
    for future in as_completed(futures.values(), loop=client.loop):
        job = submitted[future.key]
        try:
            outcome = future.result()
        except JobFailedError as error:
            outcome = _blamed(job, *error.args)
        except KilledWorker as error:
            outcome = _blamed(
                job, submitted[str(error.task)].name, Outcome("failed", "its workers kept dying")
            )
        except Exception as error:  # Such as a scheduler that is gone, or a worker without cspca.
            outcome = Outcome("failed", f"{type(error).__name__}: {error}")
        with suppress(Exception):  # The outcomes still count if the scheduler is gone.
            workers = len(client.nthreads())
        yield job, outcome, workers


def _blamed(job: Job, culprit: str, outcome: Outcome) -> Outcome:
    return outcome if culprit == job.name else Outcome("blocked", f"it needs {culprit}, which failed")
