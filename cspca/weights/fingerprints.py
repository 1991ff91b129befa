"""The scans that weights have seen, in a form that may travel with them.

A fingerprint is 36 bits of the hash of a T2W's voxels. Only someone who has that scan can recognise it.
"""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from cspca.data.cohort import PreparedCase

_LETTERS = 6
_MOST = 2600
"""What fits in the provenance. Of more, a sample still shows that two cohorts overlap."""


@dataclass(frozen=True)
class Fingerprints:
    """Those of the training scans and the tune scans. `|` adds a further layer's."""

    trained: frozenset[str] = frozenset()
    tuned: frozenset[str] = frozenset()
    complete: bool = False
    """Whether these are all the scans that any layer has seen."""

    @classmethod
    def of(cls, trained: Iterable[PreparedCase], tuned: Iterable[PreparedCase]) -> Self:
        return cls(frozenset(map(fingerprint, trained)), frozenset(map(fingerprint, tuned)), complete=True)

    def __or__(self, other: Self) -> Self:
        complete = self.complete and other.complete
        return type(self)(self.trained | other.trained, self.tuned | other.tuned, complete)

    def stored(self) -> dict[str, Any]:
        everything = sorted(self.trained | self.tuned)
        kept = set(everything[:_MOST])
        return {
            "trained": "".join(sorted(self.trained & kept)),
            "tuned": "".join(sorted((self.tuned - self.trained) & kept)),
            "complete": self.complete and len(everything) <= _MOST,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any] | None) -> Self:
        if stored is None:
            return cls()
        trained, tuned = (
            frozenset(text[start : start + _LETTERS] for start in range(0, len(text), _LETTERS))
            for text in (stored["trained"], stored["tuned"])
        )
        return cls(trained, tuned, stored["complete"])


def fingerprint(study: PreparedCase) -> str:
    """Empty for a study that could not be read."""
    digest = hashlib.sha256(study.scan_digest.encode()).digest()
    return base64.urlsafe_b64encode(digest).decode()[:_LETTERS] if study.scan_digest else ""
