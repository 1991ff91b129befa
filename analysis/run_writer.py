"""Writing a run folder: maps and findings for each case, then `cases.csv` and `run.json`."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from analysis.decision import MIN_VOLUME_MM3, critical_threshold, detections, min_voxels
from analysis.errors import InputError
from analysis.files import read_table, write_json, write_table, written_whole
from analysis.findings import Explain, describe_findings, detection_map
from analysis.folders import claim, keep_aside, release
from analysis.masks import bounding_box
from analysis.prepared import PreparedStudy
from analysis.run_folder import (
    CASE_FILES,
    FORMAT,
    FORMAT_VERSION,
    MOVED_TO,
    PREFIXES,
    RESULT_COLUMNS,
    RUN_FILES,
    case_folder,
    read_header,
    stratum_column,
)
from analysis.scan_map import probability_on_scan
from analysis.sequences import sequence_marks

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
    """Decisions are made on the prepared grid; maps are written on the scan's own grid.

    `threshold` is a probability, and serves the bare backbone too unless that has its own.
    `description` goes into `run.json`. A case that cannot be recorded is
    marked as failed, and listed in `failures` with the reason. No other run can start in the folder until
    this one is finished.
    """

    def __init__(
        self,
        folder: Path,
        prepared_dir: Path,
        *,
        threshold: float,
        bare_threshold: float | None = None,
        min_volume_mm3: float = MIN_VOLUME_MM3,
        demo_weights: bool = False,
        description: Mapping[str, Any],
    ) -> None:
        if not 0 <= threshold <= 1:
            raise InputError(f"the threshold must be a probability between 0 and 1, not {threshold}")
        self.folder = folder
        self.threshold_logit = float(special.logit(float(threshold)))
        bare_threshold = threshold if bare_threshold is None else bare_threshold
        self.cuts = {"": self.threshold_logit, "bare_": float(special.logit(float(bare_threshold)))}
        self.min_volume_mm3 = min_volume_mm3
        self.demo_weights = demo_weights
        self.rows: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}
        versions = {name: version(name) for name in ("cspca", "numpy", "scipy", "picai_eval")}
        own = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "complete": False,
            "prepared_dir": Path(os.path.relpath(prepared_dir.resolve(), folder.resolve())).as_posix(),
            "threshold": float(threshold),
            "bare_threshold": float(bare_threshold),
            "min_volume_mm3": min_volume_mm3,
            "demo_weights": demo_weights,
            "versions": versions | description.get("versions", {}),
        }
        self.header = own | {key: value for key, value in description.items() if key not in own}
        _refuse_foreign_files(folder)
        self._lock = claim(folder)
        _make_room(folder)
        write_json(folder / "run.json", self.header)

    def add(
        self,
        case: CaseInfo,
        study: PreparedStudy,
        prepared_name: str,
        logits: np.ndarray,
        bare_logits: np.ndarray | None = None,
        *,
        explain: Explain | None = None,
    ) -> None:
        """Record one case from its lesion log-odds on the prepared grid. `explain` adds to its findings."""
        maps = {
            prefix: np.where(study.inside, each, -np.inf).astype(np.float32)
            for prefix, each in zip(PREFIXES.values(), (logits, bare_logits), strict=True)
            if each is not None
        }
        if not all((each < np.inf).all() for each in maps.values()):
            self.add_failure(case, "the network's output holds NaN or infinity")
        elif self._claim_folder(case, maps):
            min_size = min_voxels(study.grid.voxel_mm3, self.min_volume_mm3)
            scores = {prefix: critical_threshold(each, min_size) for prefix, each in maps.items()}
            for prefix, each in maps.items():
                grids = study.grid, study.scan_grid
                probability = probability_on_scan(each, scores[prefix], *grids, self.min_volume_mm3)
                self._write_map(case, study, f"{prefix}probability", probability)
            self._record(case, study, prepared_name, maps[""], scores, explain)

    def add_imported(self, case: CaseInfo, study: PreparedStudy, probability: np.ndarray) -> None:
        """Record another detector's map on `study.scan_grid` unchanged, scored over the whole scan.

        The prepared grid must be a box of the scan's own voxels that holds every detection. The study is
        saved beside the map, so the writer's `prepared_dir` must be its `folder`.
        """
        logits = _log_odds(study.grid.take(probability, study.scan_grid, nearest=True))
        if self._claim_folder(case, {"": logits}):
            prepared = case_folder(self.folder, case.case_id) / "prepared.npz"
            study.save(prepared)
            self._write_map(case, study, "probability", probability)
            min_size = min_voxels(study.grid.voxel_mm3, self.min_volume_mm3)
            signal = probability[bounding_box(probability)]
            level = max(critical_threshold(signal, min_size), 0) if signal.size else 0
            scores = {"": float(_log_odds(np.array(level, dtype=np.float32)))}
            self._record(case, study, prepared.relative_to(self.folder).as_posix(), logits, scores)

    def add_failure(self, case: CaseInfo, reason: str) -> None:
        self.failures[case.case_id] = reason
        self._add_row(
            case, status="failed", reason=reason, missing_sequences=" ".join(case.unnamed_sequences)
        )

    def finish(self, extra: Mapping[str, Any] | None = None, then: Callable[[], None] | None = None) -> None:
        """`extra` adds keys to `run.json`, and changes none. `then` runs before another run can start."""
        present = dict.fromkeys(column for row in self.rows for column in row)
        strata = [column for column in present if column not in RESULT_COLUMNS]
        results = [name for name in RESULT_COLUMNS if name in present or not name.startswith("bare_")]
        table = pd.DataFrame(self.rows, columns=results + strata, dtype=object)
        write_table(self.folder / "cases.csv", table)
        added = {key: value for key, value in (extra or {}).items() if key not in self.header}
        write_json(self.folder / "run.json", self.header | added | {"complete": True, "strata": strata})
        if then is not None:
            then()
        release(self._lock)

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
        marks = [DEMO_MARK] * self.demo_weights + [
            f"{kind.removesuffix('_sequences')} {' '.join(names).upper()}"
            for kind, names in sequence_marks(study).items()
            if names
        ]
        study.scan_grid.write_nifti(path, values, "; ".join(marks))

    def _record(
        self,
        case: CaseInfo,
        study: PreparedStudy,
        prepared: str,
        logits: np.ndarray,
        scores: dict[str, float],
        explain: Explain | None = None,
    ) -> None:
        regions = detections(
            logits, self.threshold_logit, min_voxels(study.grid.voxel_mm3, self.min_volume_mm3)
        )
        self._write_map(case, study, "detection", detection_map(regions, logits, study.grid, study.scan_grid))
        write_json(
            case_folder(self.folder, case.case_id) / "findings.json",
            {
                "case_id": case.case_id,
                "flagged": bool(regions),
                "demo_weights": self.demo_weights,
                "phantom": study.phantom,
                **sequence_marks(study),
                "notes": study.notes,
                "findings": describe_findings(regions, logits, study.grid, explain),
            },
        )
        decision: dict[str, float] = {}
        for prefix, score in scores.items():
            decision |= {f"{prefix}score": score, f"{prefix}flagged": int(score > self.cuts[prefix])}
        marks = {kind: " ".join(names) for kind, names in sequence_marks(study).items()}
        self._add_row(case, status="ok", **decision, **marks, phantom=int(study.phantom), prepared=prepared)

    def _add_row(self, case: CaseInfo, **outcome: Any) -> None:
        row = {"case_id": case.case_id, "patient_id": case.patient_id, "label": case.label, "seen": case.seen}
        strata = {stratum_column(name): value for name, value in case.strata.items()}
        self.rows.append(row | outcome | {"demo_weights": int(self.demo_weights)} | strata)


def _log_odds(probability: np.ndarray) -> np.ndarray:
    """Certainty gets a finite value, above that of every other float32 probability."""
    return special.logit(np.minimum(probability.astype(float), 1 - 2.0**-25)).astype(np.float32)


def _refuse_foreign_files(folder: Path) -> None:
    if taken := [folder / name for name in RUN_FILES if (folder / name).exists()]:
        try:
            read_header(folder)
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
    header, case_dirs = read_header(folder), _case_folders(folder)
    paths = [case_dir / name for case_dir in case_dirs for name in CASE_FILES]
    paths = [path for path in (*paths, *(folder / name for name in RUN_FILES[:-1])) if path.exists()]
    if MOVED_TO not in header:
        prepared_dir = "." if header["prepared_dir"] == "." else f"../../{header['prepared_dir']}"
        aside = keep_aside(folder, paths, {"run.json": header | {"prepared_dir": prepared_dir}})
        header |= {"complete": False, MOVED_TO: aside.relative_to(folder).as_posix()}
        write_json(folder / "run.json", header)
    for path in paths:
        if (folder / header[MOVED_TO] / path.relative_to(folder)).exists():
            path.unlink()
    for case_dir in case_dirs:
        if not any(case_dir.iterdir()):
            case_dir.rmdir()
    logger.info("The earlier run is kept in %s", folder / header[MOVED_TO])


def _case_folders(run: Path) -> list[Path]:
    """The folders that hold a run's maps. A run that was stopped has no list of them but the maps."""
    found = [path.parent for path in run.glob("*/logits.npz")]
    if not (run / "cases.csv").exists():
        return found
    cases = read_table(run / "cases.csv")
    listed = {case_folder(run, case_id) for case_id in cases["case_id"][cases["status"] == "ok"]}
    return [folder for folder in found if folder in listed]
