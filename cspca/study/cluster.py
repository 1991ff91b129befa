"""The Dask cluster: one that starts by itself on this machine, or the user's."""

import logging
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, SchedulerPlugin, Security, SpecCluster
from distributed.system import MEMORY_LIMIT

from analysis.errors import InputError

logger = logging.getLogger(__name__)

GPU = "GPU"
_HOST = "127.0.0.1"
_BYTES_FOR_A_JOB = 8e9
_LOCAL_CONFIG = {
    # A job counts the deaths of its own workers; Dask would also blame the jobs that wait behind it.
    "distributed.scheduler.allowed-failures": 10**6,
    # Dask always opens an HTTP port. With no routes, it serves nothing.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.work-stealing-interval": "200ms",
    "distributed.admin.tick.interval": "1s",
    # Jobs run outside the main thread, whose arena alone would keep freed memory for reuse.
    "distributed.nanny.pre-spawn-environ.MALLOC_ARENA_MAX": 1,
}


class KeepBalancing(SchedulerPlugin):
    """Dask calls a worker idle while the others have much more to do, and looks again only when its own
    task ends. Until then, which can be a day, nothing that waits there is moved to a free worker."""

    name = "cspca-keep-balancing"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def transition(self, *_: Any, **__: Any) -> None:
        for worker in self.scheduler.workers.values():
            self.scheduler.check_idle_saturated(worker)


@contextmanager
def connected(address: str | None, workers: int | None, jobs: int) -> Iterator[Client]:
    """A client of the scheduler at `address`, or else of a local cluster."""
    with _remote(address) if address else _local(workers, jobs) as client:
        yield client


def job_resources(client: Client) -> dict[str, int] | None:
    """What a training or an evaluation asks for: a GPU, if any worker offers one."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return {GPU: 1} if any(GPU in worker["resources"] for worker in workers) else None


def worker_options(gpus: Sequence[str], cores: int, memory: float, asked: int | None) -> list[dict[str, Any]]:
    """A worker for each GPU; or, without any, for each core that has the memory for a job."""
    count = len(gpus[:asked]) or asked or max(1, min(cores, int(memory // _BYTES_FOR_A_JOB)))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, cores // count)))
    if not gpus:
        return [{"env": threads} for _ in range(count)]
    return [{"env": threads | {"CUDA_VISIBLE_DEVICES": gpu}, "resources": {GPU: 1}} for gpu in gpus[:count]]


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. CUDA ignores that list from its first invalid entry on."""
    import torch  # Not at the top: the user's own cluster needs none of it here.

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.strip() for gpu in named.split(",")][:count] if named else list(map(str, range(count)))


@contextmanager
def local_cluster(options: list[dict[str, Any]]) -> Iterator[Client]:
    """On loopback, with throwaway TLS keys, so that the machine's other users cannot run code in it."""
    common = {"host": _HOST, "protocol": "tls://", "security": Security.temporary()}
    scheduler = {
        "cls": Scheduler,
        "options": common | {"dashboard": False, "dashboard_address": f"{_HOST}:0"},
    }
    with dask.config.set(_LOCAL_CONFIG), tempfile.TemporaryDirectory() as scratch:
        # A memory limit of 0 turns off spilling, pausing and killing.
        every_worker = common | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
        every_worker |= {"local_directory": scratch, "dashboard_address": f"{_HOST}:0"}
        workers = {
            number: {"cls": Nanny, "options": every_worker | own} for number, own in enumerate(options)
        }
        with (
            SpecCluster(
                workers, scheduler, security=common["security"], silence_logs=logging.CRITICAL
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client


@contextmanager
def _local(workers: int | None, jobs: int) -> Iterator[Client]:
    gpus = visible_gpus()
    options = worker_options(gpus, CPU_COUNT, MEMORY_LIMIT, workers)[:jobs]
    logger.info("Starting a local cluster. Workers: %d, on the %s.", len(options), "GPUs" if gpus else "CPU")
    for name in ("distributed", "distributed.client"):  # Jobs report their own faults.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with local_cluster(options) as client:
        client.run(_leave_ctrl_c_to_the_command)
        yield client


def _leave_ctrl_c_to_the_command() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def _remote(address: str) -> Iterator[Client]:
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {address}: cannot reach a Dask scheduler there ({error})") from error
    with client:
        if not client.nthreads():
            logger.info("Waiting for the first worker to join %s.", address)
        client.wait_for_workers(1)
        yield client
