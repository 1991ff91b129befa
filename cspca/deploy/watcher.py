"""Giving each new prostate study in an archive its result, once.

The UIDs of a result follow from its images and its model. So whenever the process is killed, doing the study
again gives objects that the archive either has or still lacks.
"""

import logging
import re
import shutil
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

from pydicom import Dataset

from analysis.errors import InputError, WriteError
from cspca.api import Model
from cspca.data.digests import text_digest
from cspca.deploy.archive import AccessError, Archive, ArchiveError, Listed
from cspca.deploy.inputs import Inputs
from cspca.deploy.ledger import Entry, Ledger
from cspca.deploy.outcome import Outcome
from cspca.results.dicom.edition import Edition

logger = logging.getLogger(__name__)

TRIES = 3
"""After so many, an error that may pass is reported in the archive."""
RETRY_S = 3600
"""How often the study is tried from then on."""
_FATAL = (AccessError, WriteError)
_DESCRIPTIONS = ("StudyDescription", "SeriesDescription", "ProtocolName", "BodyPartExamined")


@dataclass(frozen=True)
class Rules:
    """Which studies count as new prostate studies, and how long their images may take to arrive."""

    match: re.Pattern[str]
    settle_s: float
    days: int
    since: date | None
    """Studies from this day on count as new. `date.min` takes in those with no date too."""
    dry_run: bool


class Watcher:
    """Each `poll` scores the studies that have settled, and stores their results."""

    def __init__(self, archive: Archive, model: Model, ledger: Ledger, folder: Path, rules: Rules) -> None:
        self._archive, self._model, self._ledger, self._rules = archive, model, ledger, rules
        self._studies, self._fetched = folder / "studies", folder.resolve() / "fetched"
        self.faults = 0
        """Failed studies and failed requests so far."""
        self._reconsider = rules.since is not None
        """Whether to look again at the studies that other rules may have passed over."""
        for own in (self._studies, self._fetched):
            if ledger.first_day is None and own.exists():
                raise InputError(f"{own} is in the way; move it or choose another output folder")
        self._delete_images()

    def poll(self) -> None:
        """Look at the archive once, and do every study that is due."""
        try:
            self._poll()
        except ArchiveError as error:
            self.faults += 1
            logger.warning("%s. Nothing is lost; the next poll tries again.", error)

    def _poll(self) -> None:
        since, recent = self._rules.since, date.today() - timedelta(self._rules.days)
        first_day = since or min(self._ledger.first_day or recent, recent)
        studies = self._archive.studies(None if since == date.min else first_day)
        if self._ledger.listed_from is None or first_day < self._ledger.listed_from:
            self._widen([] if since else studies, first_day, recent)
        for study in studies:
            entry = self._ledger.get(study.uid)
            has_changed = entry.objects != study.images
            if has_changed or entry.is_unfinished or (self._reconsider and entry.is_passed_over):
                self._attend(study, entry)
        # The window stays put through an outage, an empty reply, and for as long as a study waits.
        if studies:
            self._reconsider = False
            waiting = [_day(study) for study in studies if self._ledger.get(study.uid).is_unfinished]
            self._ledger.save({}, first_day=min([recent, *filter(None, waiting)]))

    def _widen(self, studies: list[Listed], first_day: date, recent: date) -> None:
        """Studies of days that are listed for the first time were there before, and are not new."""
        known_from = self._ledger.listed_from or date.max
        past = [study for study in studies if (_day(study) or date.min) < known_from]
        entries = {study.uid: Entry(study.images, is_passed_over=True) for study in past}
        self._ledger.save(entries, first_day=self._ledger.first_day or recent, listed_from=first_day)
        if self._rules.since is None:
            logger.info("Starting from now. For the %d studies that are there, use --since.", len(past))

    def _attend(self, study: Listed, entry: Entry) -> None:
        try:
            series = self._mr_series(study)
            self._note_changes(study, series, entry)
            due = max(entry.changed_at + self._rules.settle_s, entry.retry_at)
            if not entry.is_open:
                entry.setbacks = 0
            elif time.time() >= due:
                self._process(study, series, entry)
        except _FATAL:
            raise
        except Exception as error:  # Whatever one study does, the others go on.
            self._set_back(study, entry, error)
        finally:
            self._delete_images()
            self._ledger.save({study.uid: entry})

    def _mr_series(self, study: Listed) -> list[Listed]:
        """Our own results are SEG, SR and OT, so they are never input, and never count as growth."""
        return [series for series in self._archive.series(study.uid) if series.text("Modality") == "MR"]

    def _note_changes(self, study: Listed, series: list[Listed], entry: Entry) -> None:
        texts = (listed.text(keyword) for listed in (study, *series) for keyword in _DESCRIPTIONS)
        is_prostate = bool(series) and any(map(self._rules.match.search, texts))
        entry.objects, entry.is_passed_over = study.images, not is_prostate
        if is_prostate and entry.images != _digest(series):
            if not entry.is_open:
                logger.info("%s: new images; it is due %g s after the last.", study.uid, self._rules.settle_s)
            entry.is_open, entry.images, entry.changed_at = True, _digest(series), time.time()
            entry.setbacks = entry.deaths = entry.retry_at = 0

    def _process(self, study: Listed, series: list[Listed], entry: Entry) -> None:
        inputs = Inputs.of(self._archive, study.uid, series)
        if inputs.digest != entry.inputs:
            entry.inputs = ""
            outcome = self._outcome(study, inputs, entry)
            if _digest(self._mr_series(study)) != entry.images:
                return  # It has grown meanwhile, as the next poll will see.
            self._deliver(study, outcome, entry)
            entry.inputs, entry.results = inputs.digest, entry.results + 1
        entry.is_open, entry.setbacks, entry.deaths = False, 0, 0

    def _outcome(self, study: Listed, inputs: Inputs, entry: Entry) -> Outcome:
        try:
            if entry.deaths >= TRIES:
                raise InputError(f"cspca was killed {TRIES} times while scoring it; is memory short?")
            case = inputs.fetch(self._archive, study.uid, self._fetched)
            with self._counting_deaths(study, entry):
                verdict = self._model.predict_case(case).verdict
                return Outcome.scored(case, verdict, self._edition(study, entry, inputs.digest))
        except AccessError:
            raise
        except InputError as error:
            folder = re.escape(str(self._fetched))
            reason = re.sub(r"(^|(?<=; )): ", "", re.sub(rf"{folder}[^,:;\s]*(, )?", "", str(error)))
            edition = self._edition(study, entry, f"failed {inputs.digest}")
            return Outcome.failed(self._archive.any_header(study), reason, edition)

    @contextmanager
    def _counting_deaths(self, study: Listed, entry: Entry) -> Iterator[None]:
        """Or else a study that exhausts the memory would stop the watcher at every start."""
        entry.deaths += 1
        self._ledger.save({study.uid: entry})
        try:
            yield
        finally:
            entry.deaths -= 1
            self._ledger.save({study.uid: entry})

    def _set_back(self, study: Listed, entry: Entry, error: Exception) -> None:
        self.faults += 1
        entry.setbacks += 1
        logger.warning("%s: try %d failed: %s.", study.uid, entry.setbacks, _cause(error))
        if not isinstance(error, ArchiveError):
            logger.warning("%s", "".join(traceback.format_tb(error.__traceback__)))
        if entry.is_open and entry.setbacks >= TRIES:
            entry.retry_at = time.time() + RETRY_S
            if entry.inputs:
                return  # Its result stands, since the late images may not be needed.
            edition = self._edition(study, entry, f"set back {entry.images}")
            reason = f"{_cause(error)}; cspca goes on trying"
            try:
                self._deliver(study, Outcome.failed(self._archive.any_header(study), reason, edition), entry)
            except _FATAL:
                raise
            except Exception as further:
                logger.warning("%s: its failure could not be reported: %s.", study.uid, _cause(further))

    def _edition(self, study: Listed, entry: Entry, basis: str) -> Edition:
        provenance, threshold = self._model.weights.provenance, self._model.decision.threshold
        seed = f"{study.uid} {entry.results} {basis} {provenance.sha256} {provenance.title} {threshold}"
        return Edition(provenance, seed, tuple(_reference(study.uid, uids) for uids in entry.reports))

    def _deliver(self, study: Listed, outcome: Outcome, entry: Entry) -> None:
        if not self._rules.dry_run:
            self._archive.store(study.uid, list(outcome.objects.values()))
        outcome.keep(self._studies, study.uid, with_dicom=self._rules.dry_run)
        report = outcome.objects["report.dcm"]
        uids = [report.SeriesInstanceUID, report.SOPClassUID, report.SOPInstanceUID]
        if uids not in entry.reports:
            entry.reports.append(uids)
        self.faults += bool(outcome.reason)
        logger.info("%s: %s. %s.", study.uid, outcome, "Not stored" if self._rules.dry_run else "Stored")

    def _delete_images(self) -> None:
        if self._fetched.exists():
            shutil.rmtree(self._fetched)


def _cause(error: Exception) -> str:
    """The text of an error that we did not word could quote a header."""
    return str(error) if isinstance(error, ArchiveError) else f"unexpected {type(error).__name__}"


def _reference(study: str, uids: list[str]) -> Dataset:
    report = Dataset()
    report.StudyInstanceUID = study
    report.SeriesInstanceUID, report.SOPClassUID, report.SOPInstanceUID = uids
    return report


def _digest(series: list[Listed]) -> str:
    return text_digest(str(sorted((listed.uid, listed.images) for listed in series)))


def _day(study: Listed) -> date | None:
    try:
        return date.fromisoformat(study.text("StudyDate"))
    except ValueError:
        return None
