"""DICOM as it is exported: any number of studies, in any nesting of folders, loose or in zips."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from tqdm import tqdm

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.dicom.choice import candidates, inventory, selector
from cspca.data.dicom.containers import is_zip
from cspca.data.dicom.kinds import kind_of
from cspca.data.dicom.series import Series, list_series
from cspca.data.diffusion import COMPUTED_B
from cspca.data.layouts.dicom_masks import MasksNearby
from cspca.data.manifest import Case
from cspca.data.reading import MASKS
from cspca.data.sources import EITHER, Source

logger = logging.getLogger(__name__)


def find_cases(source: Path, files: list[Path]) -> list[Case] | None:
    """A case for each study among the series. A zip that cannot be read is a case that fails."""
    found, unreadable = {source: list_series(source)}, []
    for path in tqdm([file for file in files if is_zip(file) and file != source], "Reading zips", delay=2):
        try:
            found[path] = list_series(path)
        except InputError as error:  # It becomes a study that fails, so that the others go on.
            logger.warning("%s", error)
            unreadable.append(Case(_safe(path.stem), Source(path), Source(path), Source(path)))
    studies = _studies([series for in_container in found.values() for series in in_container])
    if not studies and not unreadable:
        return None
    nearby = files if source.is_dir() else sorted(source.parent.iterdir())
    case_ids = _case_ids(studies)
    masks = MasksNearby(nearby, [*found], dict(zip(case_ids, studies, strict=True)))
    cases = []
    for case_id, study in zip(case_ids, studies, strict=True):
        t2w, hbv, adc = (_source(case_id, study, name, found) for name in SEQUENCES)
        gland, lesion = (masks.source(case_id, role) for role in MASKS)
        cases.append(Case(case_id, t2w, hbv, adc, gland, lesion, patient_id=study[0].identity.patient_id))
    return cases + unreadable


def _studies(found: list[Series]) -> list[list[Series]]:
    """The series by study, in order of patient and date. Of two copies of a series, the fuller counts."""
    studies: dict[tuple[str, str], dict[tuple[str, str], Series]] = {}
    for series in found:
        study = studies.setdefault((series.identity.patient_id, series.identity.study_uid), {})
        key = (series.uid, kind_of(series))
        study[key] = max(study.get(key, series), series, key=lambda copy: len(copy.frames))
    listed = [list(study.values()) for study in studies.values()]
    return sorted(
        listed,
        key=lambda study: (study[0].identity.patient_id, study[0].study_date, study[0].identity.study_uid),
    )


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name) or "study"


def _case_ids(studies: list[list[Series]]) -> list[str]:
    """The patient's id, with the date where that is not unique, and then with a running number."""
    ids = [_safe(study[0].identity.patient_id) for study in studies]
    dates = [re.sub(r"\D", "", study[0].study_date) for study in studies]
    ids = _told_apart(ids, dates)
    # Counted among namesakes only, so that another patient's arrival renames no study and moves no mask.
    counters: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
    return _told_apart(ids, [str(next(counters[case_id.casefold()])) for case_id in ids])


def _told_apart(ids: list[str], endings: list[str]) -> list[str]:
    counts = Counter(map(str.casefold, ids))
    return [
        f"{case_id}_{ending}" if ending and counts[case_id.casefold()] > 1 else case_id
        for case_id, ending in zip(ids, endings, strict=True)
    ]


def _source(
    case_id: str, study: list[Series], sequence: str, found: dict[Path, list[Series]]
) -> Source | None:
    """Where several series fit, the source lists them all, and preparation asks for a choice."""
    fitting = candidates(study, sequence)
    containers = {series.container for series in fitting}
    if len(containers) != 1:
        cause = f"several archives hold a {sequence}" if fitting else f"found no {sequence}"
        logger.warning("%s: %s among %s", case_id, cause, inventory(study))
        return None
    path = containers.pop()
    neighbours = found[path]
    if path.is_dir():  # The narrowest folder, so that preparing one study does not read all the others.
        files = [path / frame.file for series in fitting for frame in series.frames]
        folder = Path(os.path.commonpath([file.parent for file in files]))
        prefix = folder.relative_to(path).as_posix().removeprefix(".")
        path, neighbours = folder, [s for s in neighbours if s.frames[0].file.startswith(prefix)]
    is_computed = sequence == "hbv" and kind_of(fitting[0]) != "hbv"
    numbers = EITHER.join(selector(series, neighbours) for series in fitting)
    return Source(path, numbers, b_value=str(COMPUTED_B) * is_computed)
