"""The manifest: one row per study, naming its images and what is known about it."""

import re
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pandas as pd

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.sources import Source
from cspca.data.tables import Row, read_rows

IMAGE_COLUMNS = (*SEQUENCES, "gland", "lesion")
_REQUIRED = ("case_id", *SEQUENCES)
_COLUMNS = ("case_id", "patient_id", *IMAGE_COLUMNS, "label", "grade", "fold")
_OTHER_NAMES_FOR_PATIENT = {"patient", "patients", "patient_ids", "pid", "subject", "subject_id", "subjectid"}
# A case id names a folder, on any system, beside the run's own tables.
_UNSAFE_ID = re.compile(
    r"""[/\\:*?"<>|\x00-\x1f] | ^\. | \.$ | \.(csv|json)$ | ^(con|prn|aux|nul|com\d|lpt\d)(\.|$)""",
    re.IGNORECASE | re.VERBOSE,
)
_MAX_ID_BYTES = 200


@dataclass(frozen=True)
class Case:
    """A study's row: where its images are, and its truth as far as that is known."""

    case_id: str
    t2w: Source | None = None
    hbv: Source | None = None
    adc: Source | None = None
    gland: Source | None = None
    lesion: Source | None = None
    patient_id: str = ""
    """Defaults to `case_id`."""
    label: int | None = None
    """1 for significant cancer, as stated. `None` is unknown, never negative."""
    grade: int | None = None
    fold: int | None = None
    strata: dict[str, str] = field(default_factory=dict, hash=False)
    """The site and every further column."""

    def __post_init__(self) -> None:
        if not self.patient_id:
            object.__setattr__(self, "patient_id", self.case_id)

    @property
    def sources(self) -> dict[str, Source]:
        """The images and masks that are named, by column."""
        return {name: source for name in IMAGE_COLUMNS if (source := getattr(self, name))}

    def having(self, sequences: Container[str]) -> Self:
        """With the source of the HBV or ADC also named for the other, if that was computed from it."""
        hbv = self.hbv or (self.adc if "hbv" in sequences else None)
        return replace(self, hbv=hbv, adc=self.adc or (self.hbv if "adc" in sequences else None))


def read_manifest(path: Path, sequences: Sequence[str] = SEQUENCES) -> tuple[list[Case], list[str]]:
    """The cases of the rows that can be read, and every problem of the table. It needs these `sequences`."""
    rows = read_rows(path, ("case_id", *sequences), _COLUMNS)
    if rows and "patient_id" not in rows[0].cells:
        # Taken for a stratum, such a column would let one patient into both training and test.
        for name in _OTHER_NAMES_FOR_PATIENT.intersection(rows[0].cells):
            raise InputError(f"{path}: has a column {name} but no patient_id; rename it, or add patient_id")
    cases, problems = [], []
    for row in rows:
        try:
            cases.append(_case(row, path.absolute().parent))
        except InputError as error:
            problems.append(str(error))
    return cases, problems + (cohort_problems(cases, path) if cases or not problems else [])


def _case(row: Row, folder: Path) -> Case:
    if not row.cells["case_id"]:
        raise InputError(f"{row.where}: case_id is empty")
    t2w, hbv, adc, gland, lesion = (row.source(name, folder) for name in IMAGE_COLUMNS)
    return Case(
        row.cells["case_id"],
        t2w,
        hbv,
        adc,
        gland,
        lesion,
        patient_id=row.cells.get("patient_id", ""),
        label=row.truth("label"),
        grade=row.whole_number("grade", highest=5),
        fold=row.whole_number("fold", highest=999),
        strata={name: cell for name, cell in row.cells.items() if name not in _COLUMNS},
    )


def manifest_table(cases: Sequence[Case], folder: Path) -> pd.DataFrame:
    """The table to save in `folder`. Optional columns that no case fills are left out."""
    rows = []
    for case in cases:
        images = {name: source.to_cell(folder) for name, source in case.sources.items()}
        numbers = {
            name: str(n) for name in ("label", "grade", "fold") if (n := getattr(case, name)) is not None
        }
        rows.append({"case_id": case.case_id, "patient_id": case.patient_id} | images | numbers | case.strata)
    table = pd.DataFrame(rows)
    known = [name for name in _COLUMNS if name in _REQUIRED or name in table]
    return table.reindex(columns=[*known, *table.columns.difference(known, sort=False)])


def cohort_problems(cases: Sequence[Case], origin: Path) -> list[str]:
    """What keeps these cases from being used together."""
    problems = [*_id_problems(cases), *_fold_problems(cases)] if cases else ["holds no studies"]
    return [f"{origin}: {problem}" for problem in problems]


def _id_problems(cases: Sequence[Case]) -> list[str]:
    problems = []
    by_folder: dict[str, list[str]] = {}
    for case_id in (case.case_id for case in cases):
        by_folder.setdefault(unicodedata.normalize("NFC", case_id).casefold(), []).append(case_id)
        if _UNSAFE_ID.search(case_id) or not 0 < len(case_id.encode()) <= _MAX_ID_BYTES:
            problems.append(f"case id {case_id!r} cannot name a folder; use letters, digits, '-' and '_'")
    for ids in by_folder.values():
        if len(ids) > 1:
            spellings = " and ".join(map(repr, dict.fromkeys(ids)))
            hint = "; ids must differ in more than letter case" if len(set(ids)) > 1 else ""
            problems.append(f"case id {spellings} is repeated{hint}")
    return problems


def _fold_problems(cases: Sequence[Case]) -> list[str]:
    folds: dict[str, dict[int, str]] = {}
    for case in cases:
        if case.fold is not None:
            folds.setdefault(case.patient_id, {})[case.fold] = case.case_id
    return [
        f"patient {patient} is in more than one fold: "
        + ", ".join(f"{case_id} in fold {fold}" for fold, case_id in studies.items())
        for patient, studies in folds.items()
        if len(studies) > 1
    ]
