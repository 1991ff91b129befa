"""Whom each fold of a source has learned from."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from analysis.errors import InputError
from cspca.adoption.source import SourceModel
from cspca.data.cohort import PreparedCase
from cspca.data.dataset import load_dataset
from cspca.data.digests import scan_digest
from cspca.data.images import read_volume
from cspca.data.layouts.common import PICAI_ID, read_json
from cspca.data.manifest import Case
from cspca.data.sources import Source
from cspca.weights.fingerprints import Fingerprints
from cspca.weights.record import TrainingRecord, case_keys

logger = logging.getLogger(__name__)


def read_splits(
    path: Path, folds: Sequence[int | None] | None = None, part: str = "train"
) -> list[list[str]]:
    """The cases in one `part` of `folds`, or of every fold. The fold `None` has all cases in each part."""
    splits = read_json(path)
    try:
        everyone = {case for split in splits for case in (*split["train"], *split["val"])}
        chosen = range(len(splits)) if folds is None else folds
        return [sorted(map(str, everyone if fold is None else splits[fold][part])) for fold in chosen]
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(
            f'{path}: expected a list with an entry for each fold, with its case ids under "train" and "val"'
        ) from error


def known_patients(source: SourceModel, dataset: Path | None) -> tuple[TrainingRecord | None, Fingerprints]:
    """Ids alone leave the record partial, since the same scans may go by other names here."""
    cases = {case_id: _case(case_id, Source(file)) for case_id, file in source.images.items()}
    if dataset:
        given = {case.case_id: case for case in load_dataset(dataset, ["t2w"])}
        if (listed := set().union(*source.trained_on)) and not given.keys() & listed:
            raise InputError(f"{dataset}: has none of the source's training cases, such as {min(listed)}")
        cases |= given
    # Without splits, any fold may have learned from any case.
    trained_on = source.trained_on or [list(cases)] * len(source.files)
    if not (everyone := sorted(set().union(*trained_on))):
        return None, Fingerprints()
    studies = {
        case_id: _with_scan(cases.get(case_id) or _case(case_id, None))
        for case_id in tqdm(everyone, "Reading the source's training scans", unit="study", disable=not cases)
    }
    scanned = [study for study in studies.values() if study.scan_digest]
    folds = [sorted({key for case_id in ids for key in case_keys(studies[case_id])}) for ids in trained_on]
    is_whole = len(scanned) == len(studies) and bool(source.trained_on or len(cases) >= source.case_count)
    record = TrainingRecord("", [], [], {"label": [], "score": []}, partial=not is_whole, folds=folds)
    return record, Fingerprints(Fingerprints.of(scanned, ()).trained, complete=is_whole)


def _case(case_id: str, t2w: Source | None) -> Case:
    return Case(
        case_id, t2w, patient_id=picai["patient"] if (picai := PICAI_ID.fullmatch(case_id)) else case_id
    )


def _with_scan(case: Case) -> PreparedCase:
    try:
        return PreparedCase(
            case, None, scan_digest=scan_digest(read_volume(case.t2w, "t2w")) if case.t2w else ""
        )
    except InputError as error:
        logger.warning("%s is known by its id alone: %s", case.case_id, error)
        return PreparedCase(case, None)
