"""Remembering what was learnt from reading a file, for as long as the file is untouched."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis.files import write_text
from cspca.data.digests import text_digest
from cspca.data.sources import files_below

_SETTLED_NS = 3 * 10**9
"""File times move in steps of up to 2 s, so a file this new could change again and keep its times."""


class FileMemo:
    """Kept in one JSON file, which only saves time: jobs may share it, overwrite it or lose it.

    Any write moves a file's status-change time, which, unlike its modification time, no copy can set back.
    Windows reports no such time, so nothing is remembered there.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stored = self._read()
        self._learnt: dict[str, list[Any]] = {}

    def of(self, path: Path, read: Callable[[Path], Any]) -> Any:
        """`read(path)`, for a file or a folder. The result must be JSON."""
        now = time.time_ns()
        stats = [file.stat() for file in (files_below(path) if path.is_dir() else [path])]
        stamp = _short_digest([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])
        key = _short_digest([str(path.absolute()), read.__name__])  # A path may name a patient.
        match self._stored.get(key):
            case [stored_stamp, value] if stored_stamp == stamp:
                return value
        value = read(path)
        if os.name == "posix" and all(now - stat.st_ctime_ns > _SETTLED_NS for stat in stats):
            self._learnt[key] = [stamp, value]
        return value

    def save(self) -> None:
        if self._learnt:
            with suppress(OSError):  # A cache may be read-only.
                write_text(self._file, json.dumps(self._read() | self._learnt))

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._file.read_bytes()))
        return {}


def _short_digest(content: object) -> str:
    return text_digest(json.dumps(content))[:32]
