"""What a report may say. It gets passed around, and paths and manifests often hold patients' names."""

import re

CLINICAL_COLUMNS = {
    *("site", "centre", "center", "split", "negative_type", "grade", "isup", "pirads", "pi_rads", "zone"),
    *("vendor", "manufacturer", "scanner", "scanner_model", "field_strength", "coil"),
    *("missing_sequences", "computed_sequences"),
}
"""Those that results are split by unasked."""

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
