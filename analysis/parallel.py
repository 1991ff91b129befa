"""Working on several studies at once, in threads, with only a few of them in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")
_MOST_WORKERS = 8
"""More would only wait for Python's lock."""


def usable_cores() -> int:
    """Those that this process may run on, which a cluster's job has fewer of than its machine."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Backlog(Generic[Value]):
    """Jobs whose results, and errors, come back in the order in which they were added."""

    def __init__(self, most_workers: int | None = None) -> None:
        workers = min(most_workers or _MOST_WORKERS, usable_cores())
        self._pool, self._room = ThreadPoolExecutor(workers), 2 * workers
        self._pending: deque[Future[Value]] = deque()

    def add(self, job: Callable[[], Value]) -> list[Value]:
        """Start `job`. If too many are pending, this waits for the oldest, and gives its result."""
        self._pending.append(self._pool.submit(job))
        return [self._oldest()] if len(self._pending) > self._room else []

    def rest(self) -> list[Value]:
        """Wait for all that are pending."""
        return [self._oldest() for _ in range(len(self._pending))]

    def stop(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self._pool.shutdown(cancel_futures=True)

    def _oldest(self) -> Value:
        try:
            return self._pending.popleft().result()
        except BaseException:
            self.stop()
            raise


def in_order(
    function: Callable[[Item], Value], items: Iterable[Item], most_workers: int | None = None
) -> Iterator[Value]:
    """As `map`, working a little ahead."""
    backlog = Backlog[Value](most_workers)
    try:
        for item in items:
            yield from backlog.add(partial(function, item))
        yield from backlog.rest()
    finally:
        backlog.stop()
