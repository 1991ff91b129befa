"""Are false positives nearer cancer than benign tissue? Each patient counts once for each kind of region."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.bootstrap import (
    FEWEST_PATIENTS,
    Estimate,
    bootstrap,
    bootstrap_mean,
    require_patients,
    weighted_median,
)
from analysis.errors import UndefinedError
from analysis.prepared import SEQUENCES
from analysis.significance import paired_effect_size, paired_wilcoxon

ALL_SEQUENCES = "all"
KIND_NAMES = {
    "lesion": "lesion",
    "false_positive": "false positive",
    "bare_false_positive": "false positive of the backbone",
    "benign": "mirrored benign region",
    "control": "random control",
}


@dataclass(frozen=True)
class PairedContrast:
    """Two kinds of region, in the patients who have both."""

    patients: int
    difference: Estimate
    """The mean of the first kind's ratio less the second's."""
    effect_size: Estimate
    wilcoxon_p: float


def patient_contrasts(regions: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Each patient's mean ratios over their regions of one kind, in all their studies and under all seeds."""
    chosen = regions[regions["region"] == kind]
    return chosen.groupby("patient_id")[list(SEQUENCES)].mean().dropna(how="all")


def nearer_cancer(suspect: np.ndarray, lesion: np.ndarray, benign: np.ndarray) -> np.ndarray:
    """The distance to benign less the distance to the lesion. Sequences run along the first axis."""
    return np.linalg.norm(suspect - benign, axis=0) - np.linalg.norm(suspect - lesion, axis=0)


def resemblance(regions: pd.DataFrame, kind: str = "false_positive") -> dict[str, Estimate]:
    """`nearer_cancer` for the median patients, by sequence and under "all" for the sequences together.

    For "all", each sequence is divided by the standard deviation of its lesion and benign ratios.
    """
    groups = {name: patient_contrasts(regions, name) for name in (kind, "lesion", "benign")}
    for name, group in groups.items():
        if group.empty:
            raise UndefinedError(f"no {KIND_NAMES[name]} has a measurable contrast")
    for name, group in groups.items():
        require_patients(len(group), f"have a {KIND_NAMES[name]} with a contrast ratio")
    spread = pd.concat([groups["lesion"], groups["benign"]]).std()
    sequences = [
        name
        for name in SEQUENCES
        if spread[name] > 0 and all(g[name].count() >= FEWEST_PATIENTS for g in groups.values())
    ]
    if not sequences:
        raise UndefinedError("lesions and benign regions have the same contrast")
    table, scale = pd.concat(groups, axis=1), spread[sequences].to_numpy()[:, None]
    medians = [[weighted_median(table[group, name].to_numpy()) for name in sequences] for group in groups]

    def margins(weights: np.ndarray) -> np.ndarray:
        centres = np.array([[median(weights) for median in group] for group in medians])
        return np.vstack([nearer_cancer(*centres[:, None]), nearer_cancer(*centres / scale)])

    return dict(zip([*sequences, ALL_SEQUENCES], bootstrap(margins, table.index), strict=True))


def paired_contrast(regions: pd.DataFrame, first: str, second: str, sequence: str) -> PairedContrast:
    """Compare two kinds of region within the patients who have both."""
    differences = (patient_contrasts(regions, first) - patient_contrasts(regions, second))[sequence].dropna()
    require_patients(len(differences), "have both kinds of region")
    return PairedContrast(
        patients=len(differences),
        difference=bootstrap_mean(differences, differences.index),
        effect_size=paired_effect_size(differences),
        wilcoxon_p=paired_wilcoxon(differences),
    )
