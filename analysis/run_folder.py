"""The names in a run folder, which its writer and its reader share."""

import re
from itertools import count
from pathlib import Path

EARLIER = "_earlier"
PREFIXES = {"model": "", "bare": "bare_"}
"""What each model's columns and files start with. Only a refined run has a bare backbone."""
RUN_FILES = ("cases.csv", "metrics.json", "regions.csv", "evidence.csv", "tune.csv", "run.json")
CASE_FILES = (
    "probability.nii.gz",
    "bare_probability.nii.gz",
    "detection.nii.gz",
    "findings.json",
    "segmentation.dcm",
    "report.dcm",
    "prepared.npz",
    "logits.npz",
)
RESULT_COLUMNS = (
    *("case_id", "patient_id", "label", "status", "score", "flagged", "bare_score", "bare_flagged"),
    *("reason", "phantom", "demo_weights", "prepared", "missing_sequences", "computed_sequences", "seen"),
)
TRAINED, TUNED, CALIBRATED, UNKNOWN = "trained", "tuned", "calibrated", "unknown"
"""What the `seen` column may say that the weights have had to do with a case's patient."""

_RESERVED_FOLDER = re.compile(f"_*({'|'.join(map(re.escape, (*RUN_FILES, EARLIER)))})", re.IGNORECASE)
_RESERVED_COLUMN = re.compile(f"(manifest_)*({'|'.join(RESULT_COLUMNS)})", re.IGNORECASE)


def case_folder(run: Path, case_id: str) -> Path:
    """`run / case_id`, with an underscore before an id that the run itself uses as a name."""
    return run / (f"_{case_id}" if _RESERVED_FOLDER.fullmatch(case_id) else case_id)


def next_earlier_folder(run: Path) -> Path:
    """The first unused `_earlier/N`, where results go that a new run would replace."""
    folders = (run / EARLIER / str(number) for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def stratum_column(name: str) -> str:
    """A manifest column's name in `cases.csv`, where it must not hide a result."""
    return f"manifest_{name}" if _RESERVED_COLUMN.fullmatch(name) else name
