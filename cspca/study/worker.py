"""One job on a worker: done once, by one process at a time, with a log of its own."""

import gc
import multiprocessing
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from analysis.errors import InputError, WriteError
from cspca.data.digests import code_digest
from cspca.study.errors import JobFailedError, root_cause
from cspca.study.jobs import Job
from cspca.study.store import LOG, WEIGHTS, Outcome, Store

_MAX_STARTS = 3
# Random state and standard output belong to the process, and someone else's worker may have many threads.
_ONE_JOB_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Call:
    """What all jobs of one command share."""

    store: Store
    feature_cache_gb: float
    token: str


def run_job(job: Job, call: Call, weights: Outcome | None, _prepared: Outcome | None) -> Outcome:
    """Do a job unless it is done, or raise `JobFailedError`."""
    store = call.store
    if not store.jobs.is_dir():
        reason = f"the worker on {socket.gethostname()} cannot see {store.root}; use a shared file system"
        raise JobFailedError(job.name, Outcome("failed", reason))
    folder = store.folder(job, weights)
    folder.mkdir(parents=True, exist_ok=True)
    # A killed command's worker may still be at this job. The system frees its lock when it dies.
    with _ONE_JOB_AT_A_TIME, FileLock(folder / ".lock"):
        if store.finished(folder) is None:
            with _logged_to(folder / LOG):
                reason = _attempt(job, call, folder, weights)
                gc.collect()  # Workflows are full of cycles, and hold networks and the feature cache's claim.
            if reason:
                raise JobFailedError(job.name, Outcome("failed", reason, store.relative(folder)))
        outcome = store.finished(folder)
    assert outcome is not None
    return outcome


def _attempt(job: Job, call: Call, folder: Path, weights: Outcome | None) -> str:
    """The reason why the job failed, or nothing."""
    print(f"== {job.name}: started {_now()} on {socket.gethostname()}, process {os.getpid()}", flush=True)
    try:
        _refuse_to_kill_another_worker(folder, call.token)
        _refuse_changed_data(job, call.store)
        _take_over_process()
        from cspca.study import steps  # Seconds, so only where there is work, and once for each process.

        start, cpu_start = time.monotonic(), time.process_time()
        weights_file = call.store.root / str(weights.folder) / WEIGHTS if weights else None
        result = steps.run(job, folder, call.store.cache, weights_file, call.feature_cache_gb)
        seconds = round(time.monotonic() - start, 1)
        print(f"== finished in {seconds} s, with {time.process_time() - cpu_start:.1f} s of CPU")
        outcome = Outcome(
            "done", seconds=seconds, finished=_now(), failed_studies=result.failed_studies, code=code_digest()
        )
        call.store.record(folder, outcome, result.outputs)
    except Exception as error:  # Whatever one job does, the others go on.
        traceback.print_exc()
        _die_if_cuda_is_broken()
        return _reason(error)
    return ""


def _refuse_to_kill_another_worker(folder: Path, token: str) -> None:
    """Dask's own count of deaths also blames the jobs that were merely waiting on that worker.

    A training that has written a checkpoint since its last start was cut short from outside, and goes on.
    """
    progress = [path.stat().st_mtime_ns for path in folder.glob("*/checkpoint-*.pth")]
    start = f"{token} {progress}\n"
    with (folder / ".starts").open("a+", encoding="utf-8") as starts:
        starts.seek(0)
        if starts.readlines().count(start) >= _MAX_STARTS:
            raise InputError(f"its worker died {_MAX_STARTS} times. If memory ran out, use fewer --workers")
        starts.write(start)


def _refuse_changed_data(job: Job, store: Store) -> None:
    """The result would be filed under the hash of the data as it was, which may be weeks ago."""
    if replace(job, data=job.data.identified(store.root, store.memo())).key("") != job.key(""):
        raise InputError(f"{job.data.path} has changed since the command started; run the command again")


def _die_if_cuda_is_broken() -> None:
    """Some CUDA errors last as long as the process, which would fail every later job. Dask starts another."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def _take_over_process() -> None:
    import torch  # A dry run does without it.

    from cspca.networks.allocator import reuse_freed_memory

    reuse_freed_memory()
    torch.backends.cudnn.allow_tf32 = True  # An earlier job in float32 has turned it off.
    # Dask spawns daemons, which may have no children, and would spawn a data loader's anew for each epoch.
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(None, force=True)


def _reason(error: BaseException) -> str:
    error = root_cause(error)
    return str(error) if isinstance(error, InputError | WriteError) else f"{type(error).__name__}: {error}"


@contextmanager
def _logged_to(path: Path) -> Iterator[None]:
    """By file descriptor, which also catches compiled libraries, and handlers that outlive the job."""
    originals = {number: os.dup(number) for number in (1, 2)}
    with path.open("ab") as log:
        _point_streams(dict.fromkeys(originals, log.fileno()))
    try:
        yield
    finally:
        _point_streams(originals)
        for copy in originals.values():
            os.close(copy)


def _point_streams(targets: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for number, target in targets.items():
        os.dup2(target, number)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
