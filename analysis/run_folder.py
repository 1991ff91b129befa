"""The names in a run folder, which its writer and its reader share."""

import re
from itertools import count
from pathlib import Path

EARLIER = "_earlier"
PREFIXES = {"model": "", "bare": "bare_"}
"""What each model's columns and files start with. Only a refined run has a bare backbone."""
MAP_SCORES = "map_scores.json"
RUN_FILES = ("cases.csv", "metrics.json", "regions.csv", "evidence.csv", "tune.csv", MAP_SCORES, "run.json")
VIEWER_PAGE, VIEWER_DATA, FINDINGS_TABLE = "index.html", "viewer_data.js", "findings.csv"
FIRST_BYTES = {
    VIEWER_PAGE: "<!doctype html><!-- cspca viewer -->",
    FINDINGS_TABLE: "\ufeffcase_id,patient_id,status,label,flagged,gland_ml,",
}
"""Users have files of these names too, even in a run folder, so ours are known by how they start."""
CASE_FILES = (
    "probability.nii.gz",
    "bare_probability.nii.gz",
    "detection.nii.gz",
    "findings.json",
    "segmentation.dcm",
    "report.dcm",
    "prepared.npz",
    VIEWER_DATA,
    "logits.npz",
)
RESULT_COLUMNS = (
    *("case_id", "patient_id", "label", "status", "score", "flagged", "bare_score", "bare_flagged"),
    *("reason", "phantom", "demo_weights", "prepared", "missing_sequences", "computed_sequences", "seen"),
)
TRAINED, TUNED, CALIBRATED, UNKNOWN = "trained", "tuned", "calibrated", "unknown"
"""What the `seen` column may say that the weights have had to do with a case's patient."""

_RESERVED_FOLDER = re.compile(
    f"_*({'|'.join(map(re.escape, (*RUN_FILES, FINDINGS_TABLE, EARLIER)))})", re.IGNORECASE
)
_RESERVED_COLUMN = re.compile(f"(manifest_)*({'|'.join(RESULT_COLUMNS)})", re.IGNORECASE)


def case_folder(run: Path, case_id: str) -> Path:
    """`run / case_id`, with an underscore before an id that the run itself uses as a name."""
    if case_id.lower() == VIEWER_PAGE and not (run / case_id).is_dir():
        # Runs without a viewer may hold `index.html/` and `_index.html/`, but no manifest's id ends in .json.
        return run / f"{case_id}.json"
    return run / (f"_{case_id}" if _RESERVED_FOLDER.fullmatch(case_id) else case_id)


def is_foreign(path: Path) -> bool:
    """Whether something that cspca did not write is at `path`, which has a name in `FIRST_BYTES`."""
    if not path.is_file():
        return path.exists()
    expected = FIRST_BYTES[path.name].encode()
    with path.open("rb") as file:
        return file.read(len(expected)) != expected


def has_viewer(folder: Path) -> bool:
    """Whether the folder's `index.html` is a viewer."""
    return (folder / VIEWER_PAGE).exists() and not is_foreign(folder / VIEWER_PAGE)


def next_earlier_folder(run: Path) -> Path:
    """The first unused `_earlier/N`, where results go that a new run would replace."""
    folders = (run / EARLIER / str(number) for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def stratum_column(name: str) -> str:
    """A manifest column's name in `cases.csv`, where it must not hide a result."""
    return f"manifest_{name}" if _RESERVED_COLUMN.fullmatch(name) else name
