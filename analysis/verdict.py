"""From a model's output to its verdict on a study. Training, runs, MONAI Label and the API all come here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from analysis.decision import MIN_VOLUME_MM3, anchored, critical_threshold, detections, min_voxels
from analysis.errors import InputError, UndefinedError
from analysis.findings import describe_finding
from analysis.masks import Region, bounding_box
from analysis.prepared import PreparedStudy
from analysis.scan_map import detection_on_scan, numbers_on_scan, probability_on_scan
from analysis.sequences import sequence_marks

EVEN_ODDS = 0.5
Explain = Callable[[list[Region]], list[dict[str, Any]]]
"""From all of a study's findings to further fields for each, in the same order."""


@dataclass(frozen=True)
class Decision:
    """The rule by which a region is a finding: above a probability, large enough, and near the gland."""

    threshold: float = EVEN_ODDS
    min_volume_mm3: float = MIN_VOLUME_MM3
    within_mm: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise InputError(f"the threshold must be a probability between 0 and 1, not {self.threshold}")

    @property
    def cut(self) -> float:
        """The threshold in log-odds."""
        return float(special.logit(float(self.threshold)))

    def __call__(
        self, log_odds: np.ndarray, study: PreparedStudy, explain: Explain | None = None
    ) -> "Verdict":
        """The verdict on a network's lesion log-odds on the prepared grid."""
        values = np.where(study.inside, log_odds, -np.inf).astype(np.float32)
        if not (values < np.inf).all():
            raise UndefinedError("the network's output holds NaN or infinity")
        if self.within_mm is not None:
            values = anchored(values, study.gland_distance_mm <= self.within_mm)
        return Verdict(self, study, values, explain)


@dataclass(eq=False)
class Verdict:
    """What is decided on the prepared grid, and how that looks on the scan's own."""

    decision: Decision
    study: PreparedStudy
    log_odds: np.ndarray
    """On the prepared grid: none in padding, and no region too far from the gland."""
    explain: Explain | None = None

    @property
    def min_size(self) -> int:
        """The fewest voxels that make a finding."""
        return min_voxels(self.study.grid.voxel_mm3, self.decision.min_volume_mm3)

    @cached_property
    def score(self) -> float:
        """In log-odds. The study is flagged at every threshold below it, and at no other."""
        return critical_threshold(self.log_odds, self.min_size)

    @property
    def flagged(self) -> bool:
        return self.score > self.decision.cut

    @cached_property
    def regions(self) -> list[Region]:
        """The findings' voxels, most probable first. Every output numbers findings in this order."""
        found = detections(self.log_odds, self.decision.cut, self.min_size)
        return sorted(found, key=lambda region: -region.values(self.log_odds).max())

    @cached_property
    def findings(self) -> list[dict[str, Any]]:
        further = self.explain(self.regions) if self.explain else [{}] * len(self.regions)
        return [
            describe_finding(region, self.log_odds, self.study) | fields
            for region, fields in zip(self.regions, further, strict=True)
        ]

    @cached_property
    def probability(self) -> np.ndarray:
        """On the scan's grid."""
        grids = self.study.grid, self.study.scan_grid
        return probability_on_scan(self.log_odds, self.score, *grids, self.decision.min_volume_mm3)

    @cached_property
    def numbers(self) -> np.ndarray:
        """On the scan's grid: each finding's number, counted from 1."""
        return numbers_on_scan(self.regions, self.log_odds, self.study.grid, self.study.scan_grid)

    @property
    def detection(self) -> np.ndarray:
        """On the scan's grid: each finding filled with its peak probability, as picai_eval expects."""
        peaks = [region.values(self.log_odds).max() for region in self.regions]
        return detection_on_scan(self.numbers, special.expit(np.array(peaks, np.float32)))

    def described(self) -> dict[str, Any]:
        """What `findings.json` and MONAI Label's reply have in common."""
        return {
            "flagged": self.flagged,
            "gland_ml": self.study.gland_ml,
            "phantom": self.study.phantom,
            **sequence_marks(self.study),
            "notes": list(self.study.notes),
            "findings": self.findings,
        }


class ImportedVerdict(Verdict):
    """Another detector's map on the scan's grid, kept unchanged and scored over the whole scan.

    The prepared grid must be a box of the scan's own voxels that holds every finding.
    """

    def __init__(
        self,
        decision: Decision,
        study: PreparedStudy,
        probability: np.ndarray,
        explain: Explain | None = None,
    ) -> None:
        in_field = study.grid.take(probability, study.scan_grid, nearest=True)
        super().__init__(decision, study, _log_odds(in_field), explain)
        signal = probability[bounding_box(probability)]
        level = max(critical_threshold(signal, self.min_size), 0) if signal.size else 0
        self.probability = probability
        self.score = float(_log_odds(np.array(level, dtype=np.float32)))


def _log_odds(probability: np.ndarray) -> np.ndarray:
    """Certainty gets a finite value, above that of every other float32 probability."""
    return special.logit(np.minimum(probability.astype(float), 1 - 2.0**-25)).astype(np.float32)
