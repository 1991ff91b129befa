"""Prostate158: its CSV tables, or its case folders where there is no table."""

import re
from pathlib import Path

from analysis.errors import InputError
from cspca.data.layouts.common import images_by_stem
from cspca.data.manifest import Case
from cspca.data.tables import Row, read_rows, read_text

_TABLES = ("train.csv", "valid.csv", "test.csv")
_COLUMNS = ("t2", "dwi", "adc", "t2_anatomy_reader1", "adc_tumor_reader1")
"""Also the files' names. In the order of `Case`: T2W, HBV, ADC, gland, lesion."""


def is_table(path: Path) -> bool:
    """Whether a CSV file is one of the cohort's, and not a manifest."""
    letters = re.sub(r"[\W_]", "", read_text(path).lower())
    return "t2anatomyreader1" in letters and "caseid" not in letters


def find_cases(source: Path, files: list[Path]) -> list[Case] | None:
    """The cases, or `None` if the files are not Prostate158's."""
    named = [file for file in files if file.name in _TABLES or (file == source and file.suffix == ".csv")]
    if tables := [file for file in named if is_table(file)]:
        return [_listed_case(row, table) for table in tables for row in read_rows(table, ("id", *_COLUMNS))]
    if not any(file.name == "t2_anatomy_reader1.nii.gz" for file in files):
        return None
    return [_folder_case(file.parent) for file in files if file.name == "t2.nii.gz"]


def _listed_case(row: Row, table: Path) -> Case:
    if (number := row.whole_number("id", highest=10**6)) is None:
        raise InputError(f"{row.where}: ID is empty")
    t2w, hbv, adc, gland, lesion = (row.source(name, table.parent) for name in _COLUMNS)
    return Case(f"{number:03}", t2w, hbv, adc, gland, lesion, strata={"split": table.stem})


def _folder_case(folder: Path) -> Case:
    images = images_by_stem(folder.glob("[!.]*"))
    t2w, hbv, adc, gland, lesion = map(images.get, _COLUMNS)
    lesion = lesion or images.get("empty")  # What the cohort gives its negatives.
    return Case(folder.name, t2w, hbv, adc, gland, lesion, strata={"split": folder.parent.name})
