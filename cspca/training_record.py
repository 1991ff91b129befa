"""Who a set of weights has seen. It stays on the machine that trained them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from analysis.files import write_json
from cspca.data.cohort import PreparedCase
from cspca.data.manifest import Case


@dataclass(frozen=True)
class TrainingRecord:
    cohort: str
    """Identifies the dataset by its case ids."""
    trained: list[str]
    """Hashed patient ids and scans that gave gradients."""
    tuned: list[str]
    """The same for those that chose a checkpoint or a threshold."""
    tune_scores: dict[str, list[float]]

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text(encoding="utf-8")))


def cohort_digest(cases: Iterable[Case]) -> str:
    return _digest(json.dumps(sorted(case.case_id for case in cases)))


def identities(studies: Iterable[PreparedCase]) -> set[str]:
    """A study is known by its patient and by its scan, so that renaming it hides nothing."""
    return {key for study in studies for key in (_digest(study.case.patient_id), study.scan_digest) if key}


def among(studies: Iterable[PreparedCase], known: Iterable[str]) -> list[str]:
    """The ids of the studies whose patient or scan is in `known`."""
    known = set(known)
    return [study.case.case_id for study in studies if identities([study]) & known]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
