"""What each case's map shows against its uncropped lesion mask.

This is the slow part of measuring a run, so it is kept in the run's folder for the report.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from analysis import picai
from analysis.files import write_text
from analysis.masks import bounding_box, mask_dice
from analysis.parallel import in_order
from analysis.prepared import PreparedStudy
from analysis.regions import lesions
from analysis.run import Run
from analysis.run_folder import MAP_SCORES, next_earlier_folder
from analysis.run_header import IMPORTED

_FORMAT_VERSION = 2


@dataclass(frozen=True)
class MapScore(picai.CaseMatches):
    """One model on one case. Without a lesion there is no Dice."""

    dice: float | None = None


@dataclass
class MapScores:
    """Those of a run's scored cases."""

    models: dict[str, dict[str, MapScore]] = field(default_factory=dict)
    """By model and case id."""
    shares_in_field: list[float] = field(default_factory=list)
    """For each lesion, the share of it that the model was shown."""
    positive_without_mask: int = 0

    def add(self, run: Run, case_id: str, study: PreparedStudy) -> None:
        lesion = study.scan_lesion()
        if lesion is None:
            if run.cases.at[case_id, "label"]:
                self.positive_without_mask += 1
                return
            lesion = np.zeros(study.scan_grid.shape, dtype=bool)
        if run.header.kind != IMPORTED:
            for region in lesions(lesion):
                shown = study.scan_grid.cropped(region.box).take(study.inside, study.grid, nearest=True)
                self.shares_in_field.append(float(shown[region.mask].mean()))
        for model in run.models:
            probability = run.probability(case_id, model)
            box = bounding_box((probability != 0) | lesion)  # Most of a large scan lies outside the field.
            probability, truth = probability[box], lesion[box]
            matches, level = picai.match_lesions(probability, truth), np.float64(run.outline_threshold(model))
            rows = [(int(hit), float(peak), float(overlap)) for hit, peak, overlap in matches.rows]
            dice = mask_dice(probability > level, truth) if truth.any() else None
            self.models.setdefault(model, {})[case_id] = MapScore(rows, matches.confidence, dice)

    @classmethod
    def measure(cls, run: Run) -> Self:
        """From the maps, which are then no longer needed: the result is kept in the run's folder."""
        scores, sources = cls(), {"key": content_key(run.folder), "checksums": _checksums(run.folder)}
        for part in in_order(partial(cls._of_case, run), run.scored.index):
            for model, cases in part.models.items():
                scores.models.setdefault(model, {}).update(cases)
            scores.shares_in_field += part.shares_in_field
            scores.positive_without_mask += part.positive_without_mask
        mark = {"demo_weights": run.header.demo_weights}
        write_text(run.folder / MAP_SCORES, json.dumps(asdict(scores) | sources | mark))
        return scores

    @classmethod
    def _of_case(cls, run: Run, case_id: str) -> Self:
        scores = cls()
        scores.add(run, case_id, run.study(case_id))
        return scores

    @classmethod
    def kept(cls, run: Run) -> Self | None:
        """What `measure` left, unless the run or one of its maps has changed since."""
        stored = read_kept(run.folder / MAP_SCORES)
        if stored.pop("key", None) != content_key(run.folder):
            return None
        if not _checksums(run.folder).items() <= stored.pop("checksums", {}).items():
            return None
        models = {
            model: {case_id: MapScore(**score) for case_id, score in cases.items()}
            for model, cases in stored.pop("models").items()
        }
        return cls(models, stored["shares_in_field"], stored["positive_without_mask"])


def _checksums(folder: Path) -> dict[str, str]:
    """Of each map that is still there. A gzip file ends with its content's CRC and length."""
    found = {}
    for path in sorted(folder.glob("*/*probability.nii.gz")):
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
            found[path.relative_to(folder).as_posix()] = file.read().hex()
    return found


def content_key(folder: Path) -> str:
    """Changes with a run's results. A new run in the same folder takes up another `_earlier` folder."""
    sources = [folder / name for name in ("run.json", "cases.csv", "evidence.csv")]
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else "" for path in sources]
    return " ".join([str(_FORMAT_VERSION), version("cspca"), next_earlier_folder(folder).name, *hashes])


def read_kept(path: Path) -> dict[str, Any]:
    """Nothing for a file that is absent or damaged, since it can be made again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
