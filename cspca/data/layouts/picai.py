"""PI-CAI: the images anywhere below the source, with a checkout of picai_labels."""

import logging
import math
import re
from dataclasses import replace
from pathlib import Path

from analysis.clinical_columns import highest_pirads
from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.layouts.common import PICAI_ID, images_by_stem, read_folds
from cspca.data.manifest import Case
from cspca.data.sources import Source, image_stem
from cspca.data.tables import Row, read_rows

logger = logging.getLogger(__name__)

_IMAGE = re.compile(rf"{PICAI_ID.pattern}_(t2w|hbv|adc)")
_GLANDS = "anatomical_delineations/whole_gland/AI/Bosma22b"
# Not `original`, where some masks are on the diffusion grid. Pooch25 has the cancers that `resampled` lacks.
_EXPERT_LESIONS = "csPCa_lesion_delineations/human_expert/resampled"
_POOCH_LESIONS = "csPCa_lesion_delineations/human_expert/Pooch25"
_MARKSHEET_COLUMNS = ("patient_id", "study_id", "case_cspca", "case_isup", "histopath_type", "center")
_CLINICAL_COLUMNS = {"age": "patient_age", "psa": "psa", "psad": "psad"}


def find_cases(source: Path, files: list[Path]) -> list[Case] | None:
    """The cases, or `None` if the files are not PI-CAI's."""
    images = images_by_stem(file for file in files if _IMAGE.fullmatch(image_stem(file) or ""))
    if not images:
        return None
    marksheet = _marksheet(source, files)
    rows = _rows_by_case(marksheet)
    glands = _masks(marksheet, _GLANDS)
    lesions = _masks(marksheet, _POOCH_LESIONS) | _masks(marksheet, _EXPERT_LESIONS)
    folds = _folds(source, files)
    cases = []
    for case_id in sorted({stem.rpartition("_")[0] for stem in images}):
        t2w, hbv, adc = (images.get(f"{case_id}_{name}") for name in SEQUENCES)
        case = Case(case_id, t2w, hbv, adc, glands.get(case_id), lesions.get(case_id))
        case = replace(case, patient_id=case_id.partition("_")[0], fold=folds.get(case_id))
        cases.append(_with_findings(case, rows.pop(case_id, Row("", {}))))
    if rows:
        logger.info("%d studies of the marksheet have no images here, and are left out", len(rows))
    return cases


def _marksheet(source: Path, files: list[Path]) -> Path:
    found = [file for file in files if file.name == "marksheet.csv"]
    if len(found) != 1:
        raise InputError(
            f"{source}: holds PI-CAI images and {len(found)} files named marksheet.csv;"
            " name a folder that holds both the images and one copy of picai_labels, or links to them"
        )
    return found[0]


def _rows_by_case(marksheet: Path) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for row in read_rows(marksheet, _MARKSHEET_COLUMNS):
        case_id = "_".join(str(row.whole_number(name, highest=10**7)) for name in ("patient_id", "study_id"))
        if not PICAI_ID.fullmatch(case_id):
            raise InputError(f"{row.where}: patient_id needs five digits, and study_id seven")
        if rows.setdefault(case_id, row) is not row:
            raise InputError(f"{row.where}: study {case_id} is repeated")
    return rows


def _masks(marksheet: Path, folder: str) -> dict[str, Source]:
    return images_by_stem(marksheet.parent.parent.glob(f"{folder}/*"))


def _folds(source: Path, files: list[Path]) -> dict[str, int]:
    found = [file for file in files if file.name == "splits.json"]
    if len(found) > 1:  # picai_baseline has several; its folder `picai` covers the public studies.
        official = [file for file in found if file.parent.name == "picai"]
        if len(official) != 1:
            raise InputError(f"{source}: keep only one of {', '.join(map(str, found))}")
        found = official
    if not found:
        logger.warning("%s: holds no splits.json, so the studies do not get their official folds", source)
    return read_folds(found[0]) if found else {}


def _with_findings(case: Case, row: Row) -> Case:
    label, grade = row.truth("case_cspca"), row.whole_number("case_isup", highest=5)
    if label != 0:
        negative_type = ""
    elif grade == 1:
        negative_type = "ISUP 1"
    else:
        negative_type = "biopsy-negative" if row.value("histopath_type") else "never biopsied"
    strata = {"site": row.value("center"), "negative_type": negative_type}
    strata |= {name: row.value(column) for name, column in _CLINICAL_COLUMNS.items()}
    pirads = highest_pirads(row.value("lesion_pirads"))
    strata["pirads"] = "" if math.isnan(pirads) else f"{pirads:g}"
    return replace(case, label=label, grade=grade, strata=strata)
