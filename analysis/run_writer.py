"""Writing a run folder: maps and findings for each case, then its tables, `run.json` and the viewer."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.errors import InputError, UndefinedError
from analysis.files import read_table, write_json, write_table, written_whole
from analysis.findings_table import write_findings_table
from analysis.folders import claim, keep_aside, release
from analysis.parallel import Backlog
from analysis.prepared import PreparedStudy
from analysis.psa import psa_fields
from analysis.run import Run
from analysis.run_folder import (
    CASE_FILES,
    FINDINGS_TABLE,
    FIRST_BYTES,
    PREFIXES,
    RESULT_COLUMNS,
    RUN_FILES,
    VIEWER_PAGE,
    case_folder,
    is_foreign,
    stratum_column,
)
from analysis.run_header import RunHeader
from analysis.sequences import sequence_marks
from analysis.verdict import Explain, ImportedVerdict, Verdict
from analysis.viewer.case_data import write_case_data
from analysis.viewer.page import write_page

DEMO_MARK = "cspca DEMO: phantom weights, not a clinical result"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseInfo:
    case_id: str
    patient_id: str
    label: int | None
    strata: Mapping[str, str] = field(default_factory=dict)
    seen: str = ""
    """How the weights have met this patient, as in the `seen` column."""
    unnamed_sequences: tuple[str, ...] = ()
    """Those that the manifest lacks, which is all that is known of a case that failed."""


class RunWriter:
    """Decides each case as `header` says. No other run can start in the folder until this one is finished.

    A case that cannot be recorded is marked as failed, and listed in `failures` with the reason.
    """

    def __init__(self, folder: Path, prepared_dir: Path, header: RunHeader, viewer: bool = True) -> None:
        self.viewer = viewer
        self.folder = folder
        self.decisions = {prefix: header.decision(model) for model, prefix in PREFIXES.items()}
        self.header = replace(
            header,
            prepared_dir=Path(os.path.relpath(prepared_dir.resolve(), folder.resolve())).as_posix(),
            bare_threshold=header.decision("bare").threshold,
        )
        self._rows: dict[str, dict[str, Any]] = {}
        self._backlog = Backlog[None]()
        self._described: dict[str, dict[str, Any]] = {}
        _refuse_foreign_files(folder)
        self._lock = claim(folder)
        _make_room(folder)
        self.header.write(folder)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Those of `cases.csv`, once the cases in the background are done."""
        self._backlog.rest()
        return list(filter(None, self._rows.values()))

    @property
    def failures(self) -> dict[str, str]:
        return {row["case_id"]: row["reason"] for row in self.rows if row["status"] == "failed"}

    def in_background(self, case_id: str, job: Callable[[], None]) -> None:
        """Start a `job` that adds this case. Its row keeps its place, and a later call raises its error."""
        self._rows[case_id] = {}
        self._backlog.add(job)

    def add(
        self,
        case: CaseInfo,
        study: PreparedStudy,
        prepared_name: str,
        *log_odds: np.ndarray,
        explain: Explain | None = None,
    ) -> Verdict | None:
        """Record a case from the model's log-odds, then the bare backbone's if any. `None` if it fails."""
        try:
            verdicts = {
                prefix: decision(values, study, explain)
                for (prefix, decision), values in zip(self.decisions.items(), log_odds, strict=False)
            }
        except UndefinedError as error:
            self.add_failure(case, str(error))
            return None
        return verdicts[""] if self._record(case, prepared_name, verdicts) else None

    def add_imported(
        self, case: CaseInfo, study: PreparedStudy, probability: np.ndarray, explain: Explain | None = None
    ) -> None:
        """Record another detector's map. The study is saved beside it, so `prepared_dir` must be `folder`."""
        prepared = case_folder(self.folder, case.case_id) / "prepared.npz"
        verdict = ImportedVerdict(self.decisions[""], study, probability, explain)
        if self._record(case, prepared.relative_to(self.folder).as_posix(), {"": verdict}):
            study.save(prepared)

    def add_failure(self, case: CaseInfo, reason: str) -> None:
        self._add_row(
            case, status="failed", reason=reason, missing_sequences=" ".join(case.unnamed_sequences)
        )

    def finish(
        self,
        extra: Mapping[str, Any] | None = None,
        *,
        shift: dict[str, Any] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        """`extra` adds keys to `run.json`, and changes none. `then` runs before another run can start."""
        present = dict.fromkeys(column for row in self.rows for column in row)
        strata = [column for column in present if column not in RESULT_COLUMNS]
        results = [name for name in RESULT_COLUMNS if name in present or not name.startswith("bare_")]
        table = pd.DataFrame(self.rows, columns=results + strata, dtype=object)
        write_table(self.folder / "cases.csv", table)
        replace(self.header, complete=True, strata=strata, shift=shift, further=dict(extra or {})).write(
            self.folder
        )
        self._write_overviews()
        if then is not None:
            then()
        release(self._lock)

    def _write_overviews(self) -> None:
        run = Run.load(self.folder)
        writers = {FINDINGS_TABLE: write_findings_table} | ({VIEWER_PAGE: write_page} if self.viewer else {})
        for name, write in writers.items():
            if (self.folder / name).exists():  # An earlier run's has been moved.
                logger.warning(
                    "%s was there already, and is left as it is. To get this run's, rename it and run: "
                    "python -m analysis viewer %s",
                    *(self.folder / name, self.folder),
                )
            else:
                write(run, self._described)

    def _claim_folder(self, case: CaseInfo, maps: dict[str, np.ndarray]) -> bool:
        """Write `logits.npz`, which marks the case's files as ours, unless someone else's are in the way."""
        folder = case_folder(self.folder, case.case_id)
        for path in (folder, *(folder / name for name in CASE_FILES)):
            if path.is_file():
                self.add_failure(case, f"{path} is in the way; move it or choose another output folder")
                return False
        with written_whole(folder / "logits.npz") as scratch:
            np.savez(
                scratch, allow_pickle=False, **{f"{prefix}logits": each for prefix, each in maps.items()}
            )
        return True

    def _write_map(self, case: CaseInfo, study: PreparedStudy, name: str, values: np.ndarray) -> None:
        path = case_folder(self.folder, case.case_id) / f"{name}.nii.gz"
        marks = [DEMO_MARK] * self.header.demo_weights + [
            f"{kind.removesuffix('_sequences')} {' '.join(names).upper()}"
            for kind, names in sequence_marks(study).items()
            if names
        ]
        study.scan_grid.write_nifti(path, values, "; ".join(marks))

    def _record(self, case: CaseInfo, prepared: str, verdicts: dict[str, Verdict]) -> bool:
        if not self._claim_folder(case, {prefix: verdict.log_odds for prefix, verdict in verdicts.items()}):
            return False
        own, study = verdicts[""], verdicts[""].study
        results: dict[str, float] = {}
        for prefix, verdict in verdicts.items():
            self._write_map(case, study, f"{prefix}probability", verdict.probability)
            results |= {f"{prefix}score": verdict.score, f"{prefix}flagged": int(verdict.flagged)}
        self._write_map(case, study, "detection", own.detection)
        folder = case_folder(self.folder, case.case_id)
        described = {"case_id": case.case_id, "demo_weights": self.header.demo_weights, **own.described()}
        described |= psa_fields(case.case_id, case.strata, described["gland_ml"])
        write_json(folder / "findings.json", described)
        self._described[case.case_id] = described
        if self.viewer:
            write_case_data(folder, *verdicts.values())
        marks = {kind: " ".join(names) for kind, names in sequence_marks(study).items()}
        self._add_row(case, status="ok", **results, **marks, phantom=int(study.phantom), prepared=prepared)
        return True

    def _add_row(self, case: CaseInfo, **outcome: Any) -> None:
        row = {"case_id": case.case_id, "patient_id": case.patient_id, "label": case.label, "seen": case.seen}
        strata = {stratum_column(name): value for name, value in case.strata.items()}
        self._rows[case.case_id] = row | outcome | {"demo_weights": int(self.header.demo_weights)} | strata


def _refuse_foreign_files(folder: Path) -> None:
    if taken := [folder / name for name in RUN_FILES if (folder / name).exists()]:
        try:
            RunHeader.read(folder)
        except InputError as error:
            raise InputError(
                f"{taken[-1]} would be overwritten; choose another output folder ({error})"
            ) from error


def _make_room(folder: Path) -> None:
    """Move an earlier run into `_earlier/N`. Other files stay where they are.

    Nothing is removed until the copy is whole, so a kill at any moment leaves a run that can be read.
    """
    if not (folder / "run.json").exists():
        return
    header, case_dirs = RunHeader.read(folder), _case_folders(folder)
    paths = [case_dir / name for case_dir in case_dirs for name in CASE_FILES]
    paths += [folder / name for name in FIRST_BYTES if not is_foreign(folder / name)]
    paths = [path for path in (*paths, *(folder / name for name in RUN_FILES[:-1])) if path.exists()]
    if not (moved_to := header.moved_to):
        prepared_dir = "." if header.prepared_dir == "." else f"../../{header.prepared_dir}"
        aside = keep_aside(folder, paths, {"run.json": replace(header, prepared_dir=prepared_dir).stored()})
        moved_to = aside.relative_to(folder).as_posix()
        replace(header, complete=False, moved_to=moved_to).write(folder)
    for path in paths:
        if (folder / moved_to / path.relative_to(folder)).exists():
            path.unlink()
    for case_dir in case_dirs:
        if not any(case_dir.iterdir()):
            case_dir.rmdir()
    logger.info("The earlier run is kept in %s", folder / moved_to)


def _case_folders(run: Path) -> list[Path]:
    """The folders that hold a run's maps. A run that was stopped has no list of them but the maps."""
    found = [path.parent for path in run.glob("*/logits.npz")]
    if not (run / "cases.csv").exists():
        return found
    cases = read_table(run / "cases.csv")
    listed = {case_folder(run, case_id) for case_id in cases["case_id"][cases["status"] == "ok"]}
    return [folder for folder in found if folder in listed]
