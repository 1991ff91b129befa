"""Who a set of weights has seen. It stays on the machine that trained them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from analysis.files import write_json
from cspca.data.cohort import PreparedCase
from cspca.data.digests import text_digest
from cspca.data.layouts.common import read_json
from cspca.data.manifest import Case


@dataclass(frozen=True)
class TrainingRecord:
    """Hashes of the patients in each role, and the tune set's scores."""

    cohort: str
    """Identifies the dataset by its case ids."""
    trained: list[str]
    """Hashed patient ids and scans that gave gradients."""
    tuned: list[str]
    """The same for those that chose an epoch."""
    tune_scores: dict[str, list[float]]
    held_out: list[str] = field(default_factory=list)
    """Hashed ids of the test patients."""
    calibrated: list[str] = field(default_factory=list)
    """Hashed patient ids and scans that set the threshold at a site."""
    partial: bool = False
    """Whether these weights build on others whose patients are not in here."""
    network: dict[str, Any] = field(default_factory=dict)
    """The config of a network of the user's own, which an export needs."""
    folds: list[list[str]] = field(default_factory=list)
    """For each fold of an adopted model, the hashed ids and scans that it learned from."""

    def earlier_roles(self, cases: Sequence[Case]) -> dict[str, bool]:
        """Whether each patient known here was held out, so that a cohort can grow and keep its test set."""
        held_out, seen = set(self.held_out), {*self.trained, *self.tuned}
        all_known = self.cohort == cohort_digest(cases)
        keys = {case.patient_id: _digest(case.patient_id) for case in cases}
        return {
            patient: key in held_out and key not in seen
            for patient, key in keys.items()
            if all_known or key in held_out or key in seen
        }

    def folds_that_know(self, studies: Sequence[PreparedCase]) -> dict[str, set[int]]:
        """By patient id, the places in `folds` of those that learned from any of his studies."""
        found: dict[str, set[int]] = {}
        for place, known in enumerate(map(set, self.folds)):
            for study in studies:
                if known & case_keys(study):
                    found.setdefault(study.case.patient_id, set()).add(place)
        return found

    def save(self, path: Path) -> None:
        write_json(path, {name: value for name, value in asdict(self).items() if name != "folds" or value})

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**read_json(path))


def cohort_digest(cases: Iterable[Case]) -> str:
    """The same for the same case ids, in any order."""
    return _digest(json.dumps(sorted(case.case_id for case in cases)))


def identities(studies: Iterable[PreparedCase]) -> set[str]:
    """A study is known by its patient and by its scan, so that renaming it hides nothing."""
    return {key for study in studies for key in (_digest(study.case.patient_id), study.scan_digest) if key}


def case_keys(study: PreparedCase) -> set[str]:
    """Its `identities`, and its case id, which is all that another program's splits give."""
    return identities([study]) | {_digest(study.case.case_id)}


def known_cases(studies: Iterable[PreparedCase], known: Iterable[str]) -> list[str]:
    """The ids of the studies whose patient or scan is in `known`."""
    known = set(known)
    return [study.case.case_id for study in studies if identities([study]) & known]


def _digest(text: str) -> str:
    return text_digest(text)[:32]
