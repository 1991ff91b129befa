"""A DICOMweb archive. No message from here holds a credential or any part of a reply."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from dicomweb_client.api import DICOMwebClient
from pydicom import Dataset
from pydicom.dataelem import DataElement

from analysis.errors import InputError, WriteError
from analysis.files import written_whole
from cspca.data.dicom.series import text_of
from cspca.data.limits import MAX_ARCHIVE_BYTES, check_bytes

USER, PASSWORD, TOKEN = "CSPCA_ARCHIVE_USER", "CSPCA_ARCHIVE_PASSWORD", "CSPCA_ARCHIVE_TOKEN"
_TIMEOUT_S = (10, 300)
"""To connect, and for the reply's next byte."""
_SERIES_FIELDS = ["SeriesDescription", "ProtocolName", "BodyPartExamined", "NumberOfSeriesRelatedInstances"]
_STUDY_FIELDS = ["StudyDescription", "IssuerOfPatientID", "NumberOfStudyRelatedInstances"]


class ArchiveError(Exception):
    """A request that failed, and may succeed later."""


class AccessError(InputError):
    """No request will succeed until the user has mended something."""


@dataclass(frozen=True)
class Listed:
    """A study or a series, as a search gives it."""

    uid: str
    images: int
    header: Dataset

    def text(self, keyword: str) -> str:
        return text_of(self.header, keyword)


class Archive:
    """Searches, retrieves and stores at `url`, with credentials from the environment."""

    def __init__(self, url: str) -> None:
        if "@" in url or "?" in url:
            raise InputError(
                f"the URL must hold no credentials or query; set {USER} and {PASSWORD}, or {TOKEN}"
            )
        if not re.fullmatch(r"https?://[\w.-]+(:\d{1,5})?(/\S*)?", url):
            raise InputError(f"{url}: is not a DICOMweb root, such as https://pacs.example.org/dicom-web")
        self._host = urlsplit(url).netloc
        self._client = DICOMwebClient(url.rstrip("/"), _session(), permissive_uid=True, timeout=_TIMEOUT_S)
        self._client.set_http_retry_params(retry=False)  # The next poll is the retry.

    def studies(self, first_day: date | None) -> list[Listed]:
        """The MR studies that are dated from that day on, or all."""
        filters = {"ModalitiesInStudy": "MR"}
        if first_day:
            filters["StudyDate"] = f"{first_day.isoformat().replace('-', '')}-"
        search = partial(self._client.search_for_studies, fields=_STUDY_FIELDS, search_filters=filters)
        with self._asking("to list studies"):
            return [
                Listed(uid, int(header.get("NumberOfStudyRelatedInstances") or self._count(uid)), header)
                for uid, header in _every_page(search, "StudyInstanceUID").items()
            ]

    def series(self, study: str) -> list[Listed]:
        search = partial(self._client.search_for_series, study, fields=_SERIES_FIELDS)
        with self._asking("to list the study's series"):
            if not (found := _every_page(search, "SeriesInstanceUID")):
                raise ArchiveError("the archive listed no series for the study")
            return [
                Listed(
                    uid, int(header.get("NumberOfSeriesRelatedInstances") or self._count(study, uid)), header
                )
                for uid, header in found.items()
            ]

    def headers(self, study: str, series: Listed) -> dict[str, Dataset]:
        """Of all of a series' objects, by their UIDs. No pixels travel."""
        with self._asking("for a series' headers"):
            headers = map(_dataset, self._client.retrieve_series_metadata(study, series.uid))
            by_uid = {str(header.SOPInstanceUID): header for header in headers}
        _check_whole(len(by_uid), series)
        return by_uid

    def fetch(self, study: str, series: Listed, folder: Path) -> None:
        """Save a series as the archive keeps it, compressed or not."""
        received, size = set(), 0
        with self._asking("for a series' images"):
            for image in self._client.iter_series(study, series.uid, (("application/dicom", "*"),)):
                received.add(image.SOPInstanceUID)
                with written_whole(folder / f"{len(received)}.dcm") as scratch:
                    image.save_as(scratch)
                    check_bytes(size := size + scratch.stat().st_size, MAX_ARCHIVE_BYTES, "a series")
        _check_whole(len(received), series)

    def any_header(self, study: Listed) -> Dataset:
        """The study's patient and study attributes, with the UIDs of one of its MR images."""
        series = min(self.series(study.uid), key=lambda series: series.text("Modality") != "MR")
        with self._asking("to list a series' images"):
            image = _dataset(self._client.search_for_instances(study.uid, series.uid, limit=1)[0])
            header = Dataset({element.tag: element for element in study.header})
            header.SOPClassUID, header.SOPInstanceUID = image.SOPClassUID, image.SOPInstanceUID
        header.SeriesInstanceUID = series.uid
        return header

    def store(self, study: str, objects: Sequence[Dataset]) -> None:
        """In this order, and only those that the archive lacks. Each is alone in its series."""
        held = {series.uid for series in self.series(study)}
        for dataset in objects:
            if dataset.SeriesInstanceUID not in held:
                with self._asking("to store a result"):
                    # A refusal may come with the status 202, which is no HTTP error.
                    if self._client.store_instances([dataset], study).get("FailedSOPSequence"):
                        raise ArchiveError(
                            f"the archive refused to store a {dataset.SOPClassUID.name} object"
                        )

    def _count(self, study: str, series: str | None = None) -> int:
        return len(_every_page(partial(self._client.search_for_instances, study, series), "SOPInstanceUID"))

    @contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ArchiveError, InputError, WriteError):
            raise
        except Exception as error:  # The client and pydicom fail in many ways on a broken reply.
            raise self._explained(error, what) from None

    def _explained(self, error: Exception, what: str) -> Exception:
        if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            return AccessError(
                f"{self._host}: its certificate cannot be verified; set REQUESTS_CA_BUNDLE to the file of"
                " the authority that signed it"
            )
        if isinstance(error, requests.TooManyRedirects):
            return ArchiveError(
                f"{self._host} redirected the request {what}; give the final address as the URL"
            )
        if isinstance(error, requests.HTTPError) and error.response is not None:
            if (status := error.response.status_code) == HTTPStatus.UNAUTHORIZED:
                return AccessError(
                    f"{self._host}: refused the credentials; set {USER} and {PASSWORD}, or {TOKEN}"
                )
            return ArchiveError(f"{self._host} answered HTTP {status} when asked {what}")
        if isinstance(error, requests.ConnectionError):
            return ArchiveError(f"{self._host} could not be reached, or fell silent, when asked {what}")
        return ArchiveError(f"{self._host} gave no usable reply when asked {what} ({type(error).__name__})")


def _session() -> requests.Session:
    session = requests.Session()
    session.max_redirects = 0  # Results and credentials go to the given address alone.
    if token := os.environ.get(TOKEN, "").strip():
        session.headers["Authorization"] = f"Bearer {token}"
    elif USER in os.environ:
        session.auth = requests.auth.HTTPBasicAuth(
            *(os.environ.get(name, "").encode() for name in (USER, PASSWORD))
        )
    return session


def _every_page(search: Callable[..., list[dict[str, Any]]], uid_keyword: str) -> dict[str, Dataset]:
    """The archive sets the size of a page.

    Orthanc 1.10 gives all at once. Asked for pages, it ends after the first; asked for an offset alone, it
    starts again, so the client's own paging would never end.
    """
    found: dict[str, Dataset] = {}
    entries, offset = search(), 0
    limit = len(entries)
    while True:
        page = map(_dataset, entries)
        new = {uid: header for header in page if (uid := text_of(header, uid_keyword)) and uid not in found}
        if not new:
            return found
        found |= new
        offset += len(entries)
        entries = search(offset=offset, limit=limit)


def _dataset(entry: dict[str, Any]) -> Dataset:
    """Without bulk data and malformed attributes. In a file, those only matter if they are read."""
    header = Dataset()
    for tag, element in entry.items():
        if element.get("vr") == "SQ":
            header.add_new(tag, "SQ", [_dataset(item or {}) for item in element.get("Value") or ()])
        elif "BulkDataURI" not in element:
            with suppress(TypeError, ValueError, OverflowError):
                key = next((key for key in ("Value", "InlineBinary") if key in element), None)
                header.add(DataElement.from_json(Dataset, tag, element["vr"], element.get(key), key))
    return header


def _check_whole(count: int, series: Listed) -> None:
    if count < series.images:
        number = series.text("SeriesNumber")
        raise ArchiveError(f"the archive sent {count} of the {series.images} objects of series {number}")
