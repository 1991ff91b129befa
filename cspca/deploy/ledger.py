"""What the watcher remembers of each study, across restarts. It holds UIDs, and no names."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

from filelock import FileLock, Timeout

from analysis.errors import InputError


@dataclass
class Entry:
    """How far the watcher has got with one study."""

    objects: int = -1
    """How many it had, of any kind, when it was last looked into. While that stays, it is left alone."""
    is_passed_over: bool = False
    """Whether it was there before the first poll, or was not taken for a prostate."""
    is_open: bool = False
    """Whether it still needs a result."""
    images: str = ""
    """The digest of its MR series and their sizes."""
    changed_at: float = 0
    inputs: str = ""
    """The digest of the images on which its last result rests, unless they are known to have changed."""
    results: int = 0
    """How many it has had, failures included. Reports of setbacks are not."""
    reports: list[list[str]] = field(default_factory=list)
    """The series, class and instance UID of each report that was stored."""
    setbacks: int = 0
    """Tries in a row that ended in an error which may pass."""
    retry_at: float = 0
    deaths: int = 0
    """Tries in a row during which the process was killed while scoring."""

    @property
    def is_unfinished(self) -> bool:
        """Open, or not yet known to need nothing."""
        return self.is_open or self.setbacks > 0


class Ledger:
    """An `Entry` for each study UID, kept in SQLite."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS studies (uid TEXT PRIMARY KEY, entry TEXT)")
        database.execute("CREATE TABLE IF NOT EXISTS days (name TEXT PRIMARY KEY, day TEXT)")

    @property
    def first_day(self) -> date | None:
        """No study before it is waited for. `None` until the first poll."""
        return self._day("first_day")

    @property
    def listed_from(self) -> date | None:
        """The archive has never been asked for studies before it."""
        return self._day("listed_from")

    def get(self, uid: str) -> Entry:
        row = self._database.execute("SELECT entry FROM studies WHERE uid = ?", [uid]).fetchone()
        return Entry(**json.loads(row[0])) if row else Entry()

    def save(self, entries: dict[str, Entry], **days: date) -> None:
        """All or nothing. `days` are `first_day` and `listed_from`."""
        with self._database:
            rows = [(uid, json.dumps(asdict(entry))) for uid, entry in entries.items()]
            self._database.executemany("REPLACE INTO studies VALUES (?, ?)", rows)
            dated = [(name, day.isoformat()) for name, day in days.items()]
            self._database.executemany("REPLACE INTO days VALUES (?, ?)", dated)

    def _day(self, name: str) -> date | None:
        row = self._database.execute("SELECT day FROM days WHERE name = ?", [name]).fetchone()
        return row and date.fromisoformat(row[0])


@contextmanager
def open_ledger(folder: Path) -> Iterator[Ledger]:
    """The folder is this process's alone meanwhile."""
    path = folder / "watch.sqlite"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with FileLock(folder / "watch.lock", timeout=0), closing(sqlite3.connect(path)) as database:
            yield Ledger(database)
    except Timeout:
        raise InputError(f"{folder}: another `cspca watch` is using it") from None
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path}: cannot be used ({error})") from error
