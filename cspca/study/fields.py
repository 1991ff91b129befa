"""Reading JSON that people have typed, with errors that say where it is wrong."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self, TypeVar

from analysis.errors import InputError
from cspca.data.limits import check_bytes
from cspca.data.tables import read_text

MAX_BYTES = 2**20
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,39}", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Field:
    """A value, and its place in a file."""

    value: Any
    file: Path
    place: str = ""

    @classmethod
    def read(cls, file: Path) -> Self:
        if not file.is_file():
            raise InputError(f"{file}: no such file")
        check_bytes(file.stat().st_size, MAX_BYTES, file)
        text = read_text(file)
        try:
            return cls(json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse), file)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}: cannot be read as JSON: {error}") from error

    def error(self, fault: str) -> InputError:
        return InputError(f"{self.file}: {self.place or 'the file'} {fault}")

    def must_be(self, expected: str) -> InputError:
        return self.error(f"must be {expected}, not {json.dumps(self.value, ensure_ascii=False)[:60]}")

    def entries(self, known: Collection[str] | None = None) -> dict[str, "Field"]:
        if not isinstance(self.value, dict):
            raise self.must_be("an object, in { }")
        for key in self.value:
            if known is not None and key not in known:
                raise self.error(f"has the unknown key {key[:60]!r}. {suggestion(key, known)}")
        return {key: self._child(key, value) for key, value in self.value.items()}

    def named_entries(self) -> dict[str, "Field"]:
        """Entries whose keys the user chose."""
        return {self._child("(a key)", key).name(): entry for key, entry in self.entries().items()}

    def with_defaults(self, defaults: dict[str, Any]) -> dict[str, "Field"]:
        return {key: self._child(key, value) for key, value in defaults.items()} | self.entries(defaults)

    def listed(self, read: Callable[["Field"], Item], may_be_empty: bool = False) -> tuple[Item, ...]:
        """A single value stands for a list of one."""
        values = self.value if isinstance(self.value, list) else [self.value]
        items = tuple(read(Field(item, self.file, self.place)) for item in values)
        if not items and not may_be_empty:
            raise self.error("is empty")
        for item, count in Counter(items).items():
            if count > 1:
                raise self.error(f"lists {item} more than once")
        return items

    def choice(self, known: Collection[str]) -> str:
        if not isinstance(self.value, str):
            raise self.must_be("a name in quotes")
        if self.value not in known:
            raise self.error(f"cannot be {self.value[:60]!r}. {suggestion(self.value, known)}")
        return self.value

    def whole_number(self, lowest: int, highest: int) -> int:
        if type(self.value) is not int or not lowest <= self.value <= highest:
            raise self.must_be(f"a whole number from {lowest} to {highest}")
        return self.value

    def name(self) -> str:
        """Text that can be part of a folder's name anywhere."""
        if not isinstance(self.value, str) or not _NAME.fullmatch(self.value):
            raise self.must_be("a name of at most 40 letters, digits, '_' and '-'")
        return self.value

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value.strip() or _CONTROL.search(self.value):
            raise self.must_be("a line of text in quotes")
        return self.value

    def path(self) -> Path:
        """A relative path starts at the file's own folder."""
        return self.file.absolute().parent / Path(self.text().strip().replace("\\", "/")).expanduser()

    def _child(self, key: str, value: Any) -> "Field":
        return Field(value, self.file, f"{self.place}.{key}" if self.place else key)


def suggestion(word: str, known: Collection[str]) -> str:
    """The nearest known word, or the whole choice, for a message."""
    if guess := get_close_matches(word[:60].lower(), list(known), n=1):
        return f"Did you mean {guess[0]!r}?"
    return f"Choose from {', '.join(known)}" if known else "The plan defines none"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated")
    return dict(pairs)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")
