"""Writing a run folder: maps and findings for each case, then `cases.csv` and `run.json`."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage, special

from analysis.decision import MIN_VOLUME_MM3, critical_threshold, min_voxels, regions_above
from analysis.files import write_json, write_table, written_whole
from analysis.prepared import PreparedStudy

FORMAT_VERSION = 1
EARLIER = "_earlier"
RUN_FILES = ("run.json", "cases.csv", "metrics.json", "regions.csv", "tune.csv")
DEMO_MARK = "cspca DEMO: weights trained on phantoms, not a clinical result"


@dataclass(frozen=True)
class CaseInfo:
    case_id: str
    patient_id: str
    label: int | None
    strata: Mapping[str, str] = field(default_factory=dict)


class RunWriter:
    """Decisions are made on the prepared grid; maps are written on the scan's own grid.

    `threshold` is a probability. `description` goes into `run.json` as it is.
    """

    def __init__(
        self,
        folder: Path,
        prepared_dir: Path,
        *,
        threshold: float,
        min_volume_mm3: float = MIN_VOLUME_MM3,
        demo_weights: bool = False,
        description: Mapping[str, Any],
    ) -> None:
        self.folder = folder
        self.threshold_logit = float(special.logit(threshold))
        self.min_volume_mm3 = min_volume_mm3
        self.demo_weights = demo_weights
        self.rows: list[dict[str, Any]] = []
        self.header = {
            "format_version": FORMAT_VERSION,
            "complete": False,
            "prepared_dir": Path(os.path.relpath(prepared_dir.resolve(), folder.resolve())).as_posix(),
            "threshold": threshold,
            "min_volume_mm3": min_volume_mm3,
            "demo_weights": demo_weights,
            "versions": {name: version(name) for name in ("cspca", "numpy", "scipy", "picai_eval")},
            **description,
        }
        _set_earlier_run_aside(folder)
        write_json(folder / "run.json", self.header)

    def add(
        self,
        case: CaseInfo,
        study: PreparedStudy,
        prepared_name: str,
        logits: np.ndarray,
        bare_logits: np.ndarray | None = None,
    ) -> None:
        """Record one case from its lesion log-odds on the prepared grid."""
        case_dir = self.folder / case.case_id
        maps = {"": logits} if bare_logits is None else {"": logits, "bare_": bare_logits}
        maps = {prefix: np.where(study.inside, each, -np.inf).astype(np.float32) for prefix, each in maps.items()}
        min_size = min_voxels(study.grid.voxel_mm3, self.min_volume_mm3)
        mark = DEMO_MARK if self.demo_weights else ""
        decision: dict[str, Any] = {}
        for prefix, each in maps.items():
            score = critical_threshold(each, min_size)
            decision |= {f"{prefix}score": score, f"{prefix}flagged": int(score > self.threshold_logit)}
            probability = study.scan_grid.resample(study.grid.image(special.expit(each)))
            study.scan_grid.write_nifti(case_dir / f"{prefix}probability.nii.gz", probability, mark)
        with written_whole(case_dir / "logits.npz") as scratch:
            np.savez(scratch, allow_pickle=False, **{f"{prefix}logits": each for prefix, each in maps.items()})

        regions, _ = regions_above(maps[""], self.threshold_logit, min_size)
        detection, findings = _findings(study, maps[""], regions)
        study.scan_grid.write_nifti(case_dir / "detection.nii.gz", detection, mark)
        write_json(
            case_dir / "findings.json",
            {
                "case_id": case.case_id,
                "flagged": bool(findings),
                "demo_weights": self.demo_weights,
                "phantom": study.phantom,
                "notes": study.notes,
                "findings": findings,
            },
        )
        self._add_row(case, status="ok", **decision, phantom=int(study.phantom), prepared=prepared_name)

    def add_failure(self, case: CaseInfo, reason: str) -> None:
        self._add_row(case, status="failed", reason=reason)

    def _add_row(self, case: CaseInfo, **outcome: Any) -> None:
        row = {"case_id": case.case_id, "patient_id": case.patient_id, "label": case.label}
        row |= dict.fromkeys(["status", "score", "flagged", "reason"]) | outcome
        self.rows.append(row | {"demo_weights": int(self.demo_weights), **case.strata})

    def finish(self) -> None:
        write_table(self.folder / "cases.csv", pd.DataFrame(self.rows, dtype=object))
        write_json(self.folder / "run.json", self.header | {"complete": True})


def _findings(study: PreparedStudy, logits: np.ndarray, regions: np.ndarray) -> tuple[np.ndarray, list[dict]]:
    """Each region's description, and a map on the scan's grid with each filled by its peak probability."""
    findings = []
    peaks = np.zeros(regions.shape, dtype=np.float32)
    for voxels in ndimage.value_indices(regions, ignore_value=0).values():
        peaks[voxels] = peak = special.expit(logits[voxels].max())
        findings.append(
            {
                "probability": float(peak),
                "volume_mm3": len(voxels[0]) * study.grid.voxel_mm3,
                "centroid_lps_mm": study.grid.to_lps(np.mean(voxels, axis=1)).round(2).tolist(),
            }
        )
    findings.sort(key=lambda finding: -finding["probability"])
    return study.scan_grid.resample(study.grid.image(peaks), nearest=True), findings


def _set_earlier_run_aside(folder: Path) -> None:
    """Move an earlier run into `_earlier/N`, where it stays readable."""
    if not (folder / "run.json").exists():
        return
    header = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    number = 1
    while (aside := folder / EARLIER / str(number)).exists():
        number += 1
    aside.mkdir(parents=True)
    case_dirs = [path.parent for path in folder.glob("*/probability.nii.gz")]
    for path in [*case_dirs, *(folder / name for name in RUN_FILES)]:
        if path.exists():
            path.rename(aside / path.name)
    write_json(aside / "run.json", header | {"prepared_dir": f"../../{header['prepared_dir']}"})
