"""Preparing a whole cohort in parallel, through a cache."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from analysis.errors import InputError, WriteError
from analysis.parallel import in_order
from analysis.prepared import PreparedStudy
from cspca.data.dicom.series import list_series
from cspca.data.digests import content_digest, readers_digest, scan_digest, text_digest
from cspca.data.gaps import NO_GAPS, Gaps
from cspca.data.manifest import Case
from cspca.data.masks import warnings_in
from cspca.data.memo import FileMemo
from cspca.data.preparation import Preparation, checked_label, prepare_images, read_study
from cspca.data.refused_gland import ImplausibleGlandError

logger = logging.getLogger(__name__)

Look = TypeVar("Look")
_MEMO_NAME = "files_read.json"


@dataclass(frozen=True)
class PreparedCase:
    """Where a case's prepared study is kept and what it showed, or else why it failed."""

    case: Case
    path: Path | None
    """The prepared study, or `None` if it failed or no cache was given."""
    reason: str = ""
    """Why it failed: the file and the cause."""
    label: int | None = None
    """The stated label, else what the uncropped mask shows, else unknown."""
    has_lesion_mask: bool = False
    phantom: bool = False
    scan_digest: str = ""
    """Identifies the T2W by its voxels, under any case id."""
    notes: tuple[str, ...] = ()

    @property
    def warnings(self) -> list[str]:
        """The notes that say that a mask looks wrong, or that part of it was lost."""
        return warnings_in(self.notes)


def prepare_cohort(
    cases: Sequence[Case],
    preparation: Preparation,
    cache_dir: Path | str,
    workers: int | None = None,
    *,
    gaps: Gaps = NO_GAPS,
    log_warnings: bool = True,
    pictures: Path | None = None,
) -> list[PreparedCase]:
    """One result per case, in order. A bad study is returned as failed; a full disk stops the cohort.

    A refused gland is drawn in `pictures`, or else in the cache.
    """
    preparer = Preparer(preparation, gaps, Path(cache_dir), pictures or Path(cache_dir))
    prepared = [result for result, _ in preparer.each(cases, workers=workers)]
    for result in prepared if log_warnings else ():
        for warning in result.warnings:
            logger.warning("%s: %s", result.case.case_id, warning)
    return prepared


def repeated_scans(studies: Iterable[PreparedCase]) -> Iterator[tuple[PreparedCase, PreparedCase]]:
    """The first study with a scan, and each later one with the same."""
    first_with_scan: dict[str, PreparedCase] = {}
    for study in studies:
        if study.scan_digest and (first := first_with_scan.setdefault(study.scan_digest, study)) is not study:
            yield first, study


class Preparer:
    """Prepares studies in parallel. Without a `cache_dir` it keeps none, which is all that a check needs."""

    def __init__(self, preparation: Preparation, gaps: Gaps, cache_dir: Path | None, pictures: Path) -> None:
        self._pictures = pictures
        self._preparation = preparation
        self._gaps = gaps
        self._cache = cache_dir and _Cache(cache_dir, preparation, gaps)
        self._catalogue = lru_cache(maxsize=64)(list_series)  # Many studies may share one archive or folder.

    def each(
        self,
        cases: Sequence[Case],
        look: Callable[[PreparedCase, PreparedStudy], Look] | None = None,
        workers: int | None = None,
    ) -> Iterator[tuple[PreparedCase, Look | None]]:
        """In order, each case's result, and what `look` makes of its study unless it failed."""

        def work(case: Case) -> tuple[PreparedCase, Look | None]:
            if self._cache and (stored := self._cache.find(case)):
                assert stored.path is not None
                return stored, look(stored, PreparedStudy.load(stored.path)) if look else None
            result, study = self._afresh(case)
            return result, look(result, study) if look and study else None

        yield from tqdm(in_order(work, cases, workers), total=len(cases), desc="Preparing", unit="study")
        if self._cache:
            self._cache.memo.save()

    def _afresh(self, case: Case) -> tuple[PreparedCase, PreparedStudy | None]:
        try:
            images = read_study(case, self._catalogue, self._gaps)
            study = prepare_images(images, self._preparation, pictures=bool(self._cache))
            digest = scan_digest(images.scans["t2w"])
            path = self._cache.place_for(case, digest) if self._cache else None
        except ImplausibleGlandError as error:
            reason = error.with_picture(self._pictures, case.case_id)
        except WriteError:
            raise
        except (InputError, OSError) as error:
            reason = str(error)
        except Exception as error:  # Whatever a strange file does to a library, the batch goes on.
            reason = f"{case.t2w}: cannot prepare this study ({type(error).__name__}: {error})"
        else:
            if path:
                _save(study, path)
            return _result(case, path, digest, **_facts(study)), study
        return PreparedCase(case, None, reason, case.label), None


class _Cache:
    """Each entry is one file, `<key>-<scan digest>.npz`, so it is there whole or not at all.

    One that expires is no longer found by its key, but stays for the runs that point at it.
    """

    def __init__(self, cache_dir: Path, preparation: Preparation, gaps: Gaps) -> None:
        self.memo = FileMemo(cache_dir / _MEMO_NAME)
        self._folder = cache_dir / "prepared"
        self._preparation = preparation
        self._gaps = gaps
        self._entries = {path.name.partition("-")[0]: path for path in self._folder.glob("*-*.npz")}
        self._digest = cache(partial(self.memo.of, read=content_digest))

    def find(self, case: Case) -> PreparedCase | None:
        with suppress(Exception):  # Reading the study afresh mends the entry or names the fault.
            if path := self._entries.get(self._key(case)):
                facts = dict(self.memo.of(path, _stored_facts))
                if not self._gaps.faults(case.having(facts.pop("sequences"))):
                    return _result(case, path, path.stem.partition("-")[2], **facts)
        return None

    def place_for(self, case: Case, digest: str) -> Path:
        return self._folder / f"{self._key(case)}-{digest}.npz"

    def _key(self, case: Case) -> str:
        content = {
            name: [*map(self._digest, source.files), source.choice] for name, source in case.sources.items()
        }
        if case.gland is None and self._gaps.gland_finder:
            content["gland"] = [self._gaps.gland_finder.digest]
        inputs = (readers_digest(), asdict(self._preparation), content)
        return text_digest(json.dumps(inputs))[:32]


def _save(study: PreparedStudy, path: Path) -> None:
    try:
        study.save(path)
    except OSError as error:
        raise InputError(f"{path.parent}: cannot write the cache ({error.strerror or error})") from error


def _stored_facts(path: Path) -> dict[str, Any]:
    """Loading the whole entry tests its checksums."""
    study = PreparedStudy.load(path)
    return _facts(study) | {"sequences": list(study.signal)}


def _facts(study: PreparedStudy) -> dict[str, Any]:
    voxels = study.scan_lesion_voxels
    has_lesion = None if voxels is None else voxels.size > 0
    return {"has_lesion": has_lesion, "phantom": study.phantom, "notes": study.notes}


def _result(
    case: Case, path: Path | None, digest: str, has_lesion: bool | None, phantom: bool, notes: Sequence[str]
) -> PreparedCase:
    return PreparedCase(
        case=case,
        path=path,
        label=case.label if has_lesion is None else checked_label(case, has_lesion),
        has_lesion_mask=has_lesion is not None,
        phantom=phantom,
        scan_digest=digest,
        notes=tuple(notes),
    )
