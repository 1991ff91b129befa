"""How well an evidence head predicts, and how its evidence differs between kinds of region."""

from typing import Any

import numpy as np
import pandas as pd

from analysis.errors import UndefinedError, attempt
from analysis.evidence import CLASSES, TARGETS, UNGRADED
from analysis.resemblance import KIND_NAMES
from analysis.significance import cohens_d

KINDS = ("lesion", "false_positive", "benign", "control")
SUSPECTS = KINDS[:2]
TEXT_COLUMNS = ("case_id", "patient_id", "region", "shape_of", "truth")
NUMBER_COLUMNS = (
    "number",
    *(f"{source}_{name}" for source in ("measured", "predicted") for name in TARGETS),
    *(f"probability_{name}" for name in CLASSES),
    "evidence",
)
"""With `TEXT_COLUMNS`, those of `evidence.csv`."""
METRIC_NAMES = {
    "mae": "Overall MAE",
    "macro_f1": "Macro-F1",
    **{f"evidence_{kind}": f"Evidence, {KIND_NAMES[kind]}" for kind in KINDS},
    **{f"cohens_d_{kind}": f"Cohen's d, {KIND_NAMES[kind]} against benign" for kind in SUSPECTS},
    "false_positive_ratio": "Evidence ratio, false positive to benign",
    **{f"{kind}_above_benign": f"{KIND_NAMES[kind].capitalize()} above benign" for kind in SUSPECTS},
}


def target_name(target: str) -> str:
    """Such as "ADC to ring"."""
    sequence, reference = target.split("_")
    return f"{sequence.upper()} to {reference}"


def patient_evidence(rows: pd.DataFrame, kind: str) -> pd.Series:
    """Each patient's mean evidence over their regions of one kind."""
    return rows[rows["region"] == kind].groupby("patient_id")["evidence"].mean()


def evidence_metrics(rows: pd.DataFrame) -> dict[str, Any]:
    """Each metric of the rows of `evidence.csv`, or the `UndefinedError` that says why it has no value."""
    taught = rows[rows["region"].isin(["lesion", "benign"])]
    errors = {f"mae_{name}": attempt(_mae, taught, name) for name in TARGETS}
    defined = [value for value in errors.values() if not isinstance(value, UndefinedError)]
    return {
        "mae": float(np.mean(defined)) if defined else errors[f"mae_{TARGETS[0]}"],
        **errors,
        **{f"r2_{name}": attempt(_r_squared, taught, name) for name in TARGETS},
        "macro_f1": attempt(_macro_f1, taught),
        **{f"evidence_{kind}": attempt(_mean, rows, kind) for kind in KINDS},
        **{f"cohens_d_{kind}": attempt(_effect_size, rows, kind) for kind in SUSPECTS},
        "false_positive_ratio": attempt(_ratio, rows),
        **{f"{kind}_above_benign": attempt(_is_above_benign, rows, kind) for kind in SUSPECTS},
    }


def evidence_counts(rows: pd.DataFrame) -> dict[str, int]:
    """Regions by kind, and the lesions of unknown grade."""
    counts = {kind: int((rows["region"] == kind).sum()) for kind in KINDS}
    return counts | {"ungraded_lesions": int((rows["truth"] == UNGRADED).sum())}


def _pairs(rows: pd.DataFrame, target: str) -> tuple[pd.Series, pd.Series]:
    known = rows.dropna(subset=f"measured_{target}")
    if known.empty:
        raise UndefinedError("no lesion or benign region has this contrast")
    return known[f"measured_{target}"], known[f"predicted_{target}"]


def _mae(rows: pd.DataFrame, target: str) -> float:
    measured, predicted = _pairs(rows, target)
    return float((measured - predicted).abs().mean())


def _r_squared(rows: pd.DataFrame, target: str) -> float:
    from sklearn.metrics import r2_score  # Slow to import, and every reader of runs imports this module.

    measured, predicted = _pairs(rows, target)
    if measured.nunique() < 2:
        raise UndefinedError("the measured contrast does not vary")
    return float(r2_score(measured, predicted))


def _macro_f1(rows: pd.DataFrame) -> float:
    """Over the classes that occur or are predicted. An ungraded lesion takes its likelier cancer class."""
    from sklearn.metrics import f1_score

    if rows.empty:
        raise UndefinedError("there are no outlined lesions")
    names, probabilities = np.array(CLASSES), rows[[f"probability_{name}" for name in CLASSES]].to_numpy()
    truth = np.where(rows["truth"] == UNGRADED, names[1 + probabilities[:, 1:].argmax(axis=1)], rows["truth"])
    return float(f1_score(truth, names[probabilities.argmax(axis=1)], average="macro"))


def _patients(rows: pd.DataFrame, kind: str) -> pd.Series:
    if (values := patient_evidence(rows, kind)).empty:
        raise UndefinedError(f"there is no {KIND_NAMES[kind]}")
    return values


def _mean(rows: pd.DataFrame, kind: str) -> float:
    return float(_patients(rows, kind).mean())


def _effect_size(rows: pd.DataFrame, kind: str) -> float:
    return cohens_d(_patients(rows, kind), _patients(rows, "benign"))


def _ratio(rows: pd.DataFrame) -> float:
    if not (benign := _mean(rows, "benign")):
        raise UndefinedError("benign regions have no evidence at all")
    return _mean(rows, "false_positive") / benign


def _is_above_benign(rows: pd.DataFrame, kind: str) -> bool:
    return _mean(rows, kind) > _mean(rows, "benign")
