"""Sharing an output folder: one writer at a time, and earlier results kept whole."""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from analysis.errors import InputError
from analysis.files import write_json, writing
from analysis.run_folder import next_earlier_folder

LOCK = ".lock"


def claim(folder: Path) -> BaseFileLock:
    """Keep other commands out of `folder` until the lock is released or dropped, or the process dies."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.resolve() / LOCK, is_singleton=True)
        lock.release(force=True)  # If this very thread holds it, that is for a run that ended in an error.
        try:
            lock.acquire(blocking=False)
            if not Path(lock.lock_file).exists():  # Its last holder has removed the file that was opened.
                lock.release()
                lock.acquire(blocking=False)
        except Timeout as error:
            raise InputError(
                f"{folder}: another command is writing here; wait for it, or choose another output folder"
            ) from error
    return lock


def release(lock: BaseFileLock) -> None:
    """End a claim, and leave no file of it among the results."""
    with suppress(OSError):  # Windows removes no open file.
        Path(lock.lock_file).unlink()
    lock.release()


def keep_aside(folder: Path, files: Iterable[Path], rewritten: Mapping[str, Any] | None = None) -> Path:
    """Copy `files` of a claimed `folder` to a new `_earlier/N`, which appears whole or not at all.

    `rewritten` gives JSON files that take the place of theirs, by name.
    """
    aside = next_earlier_folder(folder)
    scratch = aside.with_name(".incoming")
    with writing(aside):
        shutil.rmtree(scratch, ignore_errors=True)
        for path in files:
            copy = scratch / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, copy)
            except OSError:  # Not every file system has links.
                shutil.copy2(path, copy)
        for name, content in (rewritten or {}).items():
            write_json(scratch / name, content)
        scratch.rename(aside)
    return aside
