"""What a page may say. It gets passed around, and paths and manifests often hold patients' names."""

import re
from collections.abc import Iterable

import pandas as pd

_PLAIN_WORDS = {
    *("run", "runs", "out", "output", "outputs", "result", "results", "report", "study", "maps", "cspca"),
    *("evaluate", "evaluation", "eval", "inference", "import", "imported", "test", "val", "external", "real"),
    *("fold", "seed", "cv", "model", "backbone", "refine", "refined", "evidence", "p2a", "p2b", "a2"),
    *("demo", "phantom", "phantoms", "picai", "prostatex", "prostate", "nnunet", "mine", "tmp"),
}
_PLACEHOLDER = "[path]"
_SUFFIX = r"\.(?:nii\.gz|nii|mh[ad]|raw|nrrd|dcm|ima|zip|np[yz]|csv|xlsx|bval|pth?)\b(?:#\S+)?"
_BETWEEN_CLAUSES = re.compile(r"(: |; |\n)")
_ROOT = r"(?<![\w)%\]])(?:[A-Za-z]:[\\/]|\\\\|~?/|\.\.?/)(?=\S)"
# A path may hold spaces, so it runs to its clause's last suffix, or else to the clause's end.
_ROOTED_PATH = re.compile(rf"{_ROOT}(?:.*{_SUFFIX}(?!.*[\\/])|.*)", re.IGNORECASE)
_FILE_NAME = re.compile(rf"\S+{_SUFFIX}", re.IGNORECASE)
_UNITS = re.compile(r"mm[2²]/s|s/mm[2²]|\d/\d")


def without_paths(message: str) -> str:
    """A failure's cause, less the files that it names. The run's `cases.csv` has those."""
    parts = _BETWEEN_CLAUSES.split(message)
    for index in range(0, len(parts), 2):
        clause = _ROOTED_PATH.sub(_PLACEHOLDER, parts[index])
        # What is left with a slash is a relative path, or the rest of one with a colon in its name.
        is_relative = re.search(r"[\\/]", _UNITS.sub("", clause))
        is_subject = parts[index + 1 : index + 2] == [": "] and re.search(
            f"{_SUFFIX}$", clause, re.IGNORECASE
        )
        parts[index] = _PLACEHOLDER if is_relative or is_subject else _FILE_NAME.sub(_PLACEHOLDER, clause)
    return "".join(parts)


def is_plain_name(folder: str) -> bool:
    """Whether a folder's name is made of common words and short numbers, so that it can identify no one."""
    words = [word for word in re.split(r"[-_. ]", folder.lower()) if word]
    is_common = all(
        word in _PLAIN_WORDS or word.rstrip("0123456789") in {*_PLAIN_WORDS, ""} for word in words
    )
    return is_common and sum(map(str.isdigit, folder)) <= 4


def patient_numbers(tables: Iterable[pd.DataFrame]) -> dict[str, str]:
    """A stand-in for each patient id. Their order is that of the case ids, so it tells nothing more."""
    patients = pd.concat([cases["patient_id"] for cases in tables]).sort_index(kind="stable").unique()
    return {patient: f"patient-{number}" for number, patient in enumerate(patients, start=1)}
