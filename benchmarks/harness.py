"""Timing jobs and commands, and printing the figures as Markdown. Memory is read as Linux reports it."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

Job = Callable[[], Any]
Setup = Callable[[], Job]
"""Runs once, untimed, in a new process. It is pickled: a module's function, or a `partial` of one."""

_job: Job
"""In a side's process, what its setup returned."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median wall time."""
    cpu_seconds: float
    peak_mb: float
    """The most that the whole process held after its setup, libraries included."""
    result: Any = None
    """What the first call returned."""


def compare(*sides: Setup, repeats: int = 5) -> list[Timing]:
    """Time each side's job in turns, after one call to warm up. A job on a GPU must wait for it.

    Each side has a process of its own, so that memory and process-wide settings are its own too.
    """
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in sides]
        results = [each.submit(_start, setup).result() for each, setup in zip(processes, sides, strict=True)]
        rounds = [[each.submit(_turn).result() for each in processes] for _ in range(repeats)]
    timings = []
    for result, *turns in zip(results, *rounds, strict=True):
        wall, cpu, peak = zip(*turns, strict=True)
        timings.append(Timing(statistics.median(wall), statistics.median(cpu), max(peak), result))
    return timings


def _start(setup: Setup) -> Any:
    global _job
    _job = setup()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    return _job()


def _turn() -> tuple[float, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    _job()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    # Not getrusage, whose peak starts from that of the parent process.
    return wall, cpu, int(_stated("/proc/self/status", "VmHWM").removesuffix("kB")) * 1024 / 1e6


def _stated(file: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)", Path(file).read_text(), re.MULTILINE)
    return found[1] if found else ""


def hardware() -> str:
    processor = _stated("/proc/cpuinfo", "model name") or platform.machine()
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {processor}, {gigabytes:.0f} GB, Python {platform.python_version()}"


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are printed as they come, so a generator shows its progress."""
    print(f"{title} ({hardware()})\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
