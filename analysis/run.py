"""Reading a run folder. Volumes are loaded one at a time, when asked for."""

import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.filebasedimages import ImageFileError

from analysis.decision import OUTLINE_THRESHOLD
from analysis.errors import InputError
from analysis.evidence_metrics import NUMBER_COLUMNS, TEXT_COLUMNS
from analysis.files import read_table
from analysis.nifti import GZIP_ERRORS, read_voxels
from analysis.prepared import PreparedStudy
from analysis.run_folder import PREFIXES, TRAINED, TUNED, UNKNOWN, case_folder
from analysis.run_header import INFERENCE, RunHeader

_NUMERIC = ("label", "score", "flagged", "bare_score", "bare_flagged", "phantom", "demo_weights")


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run."""

    folder: Path
    header: RunHeader
    cases: pd.DataFrame
    """`cases.csv`, indexed by case id. An unknown label, or a failed case's score, is NaN."""

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        folder = Path(folder)
        header = RunHeader.read(folder)
        if header.moved_to:
            raise InputError(f"{folder}: this run has moved to {folder / header.moved_to}")
        if not header.complete:
            raise InputError(f"{folder}: this run is still going, or was stopped before it finished")
        path = folder / "cases.csv"
        cases = _read_numbers(path, ["case_id", "patient_id", "label", "status", "score", *header.strata])
        if len(repeated := cases["case_id"][cases["case_id"].duplicated()]):
            raise InputError(f"{path}: case {repeated.iloc[0]} is listed twice")
        if "seen" in header.strata:  # A manifest's column, from before the name was a result's.
            cases = cases.rename(columns={"seen": "manifest_seen"})
            header = replace(
                header, strata=["manifest_seen" if name == "seen" else name for name in header.strata]
            )
        # Runs without these columns: evaluation refused seen patients, but inference never looked.
        unrecorded = {"seen": UNKNOWN if header.kind == INFERENCE else ""}
        unrecorded |= {"missing_sequences": "", "computed_sequences": ""}
        cases = cases.assign(**{name: cell for name, cell in unrecorded.items() if name not in cases})
        return cls(folder, header, cases.set_index("case_id"))

    @property
    def threshold(self) -> float:
        """The probability above which a region flags its case."""
        return self.header.threshold

    @property
    def bare_threshold(self) -> float:
        """The same for the backbone under a head."""
        return self.header.decision("bare").threshold

    def outline_threshold(self, model: str = "model") -> float:
        """Where a model's regions are outlined. A high case threshold would leave only their cores."""
        return min(OUTLINE_THRESHOLD, self.bare_threshold if model == "bare" else self.threshold)

    @property
    def models(self) -> dict[str, str]:
        """Column prefixes by name: "model", and "bare" in a refined run."""
        return {
            name: prefix for name, prefix in PREFIXES.items() if not prefix or f"{prefix}score" in self.cases
        }

    @property
    def strata(self) -> list[str]:
        """The columns of `cases` that came from the manifest."""
        return self.header.strata

    @property
    def objective(self) -> str | None:
        """What a refinement head was trained for, if not by the paper's recipe."""
        return self.header.provenance.get("training", {}).get("settings", {}).get("objective")

    @property
    def phantom(self) -> bool:
        return bool((self.cases["phantom"] == 1).any())

    @property
    def scored(self) -> pd.DataFrame:
        """The cases that metrics can use: see `scorable`."""
        return self.cases[scorable(self.cases)]

    def tune_scores(self) -> pd.DataFrame | None:
        """The tune set's `label`, `score` and `bare_score`, when the run has them."""
        path = self.folder / "tune.csv"
        columns = ["label", *(f"{prefix}score" for prefix in self.models.values())]
        return _read_numbers(path, columns) if path.exists() else None

    def evidence(self) -> pd.DataFrame | None:
        """The rows of `evidence.csv`, which an evidence head's evaluation has."""
        path = self.folder / "evidence.csv"
        columns = [*TEXT_COLUMNS, *NUMBER_COLUMNS]
        return _read_numbers(path, columns, NUMBER_COLUMNS) if path.exists() else None

    def study(self, case_id: str) -> PreparedStudy:
        prepared_dir = self.folder / self.header.prepared_dir
        path = prepared_dir / str(self.cases.loc[case_id, "prepared"])
        if not path.exists():
            raise InputError(
                f"{self.folder}: the prepared study of {case_id} is not at {os.path.normpath(path)}. A run "
                "needs the cache that it was made with: copy the cache's `prepared` folder there, or set "
                "prepared_dir in run.json to where it is, or make the run again"
            )
        return PreparedStudy.load(path)

    def logits(self, case_id: str, model: str = "model") -> np.ndarray:
        """Lesion log-odds on the prepared grid."""
        with self._reading(case_id, "logits.npz") as path, np.load(path) as stored:
            return stored[f"{PREFIXES[model]}logits"]

    def probability(self, case_id: str, model: str = "model") -> np.ndarray:
        """Lesion probability on the scan's own grid."""
        with self._reading(case_id, f"{PREFIXES[model]}probability.nii.gz") as path:
            return read_voxels(path, nib.Nifti1Image.from_filename(path))

    def described(self, case_id: str) -> dict[str, Any]:
        """A case's `findings.json`."""
        with self._reading(case_id, "findings.json") as path:
            return json.loads(path.read_bytes())

    @contextmanager
    def _reading(self, case_id: str, name: str) -> Iterator[Path]:
        path = case_folder(self.folder, case_id) / name
        try:
            yield path
        except (*GZIP_ERRORS, ValueError, ImageFileError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot read this file ({error})") from error


def scorable(cases: pd.DataFrame) -> pd.Series:
    """Whether each case was processed, is of known truth, and neither trained nor tuned the weights."""
    usable = (cases["status"] == "ok") & cases["label"].notna()
    return usable & ~cases["seen"].isin([TRAINED, TUNED]) if "seen" in cases else usable


def _read_numbers(path: Path, required: list[str], numeric: Sequence[str] = _NUMERIC) -> pd.DataFrame:
    table = read_table(path)
    if missing := [name for name in required if name not in table]:
        raise InputError(f"{path}: no column named {', '.join(missing)}")
    for name in table.columns.intersection(list(numeric)):
        try:
            table[name] = np.array([float(cell or "nan") for cell in table[name]])
        except ValueError as error:
            raise InputError(f"{path}: column {name} must hold numbers ({error})") from error
    if "label" in table and not table["label"].dropna().isin([0, 1]).all():
        raise InputError(f"{path}: a label must be 0, 1 or blank")
    return table
