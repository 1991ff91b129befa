"""Choosing a study's series from an archive's headers, by the rules that hold for files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.dicom.choice import candidates, inventory
from cspca.data.dicom.kinds import kind_of
from cspca.data.dicom.series import MR_IMAGES, Series, list_series, series_in
from cspca.data.digests import text_digest
from cspca.data.layouts.dicom import find_cases
from cspca.data.manifest import Case
from cspca.deploy.archive import Archive, Listed


@dataclass(frozen=True)
class Inputs:
    """The series that a study's result rests on."""

    needed: list[Listed]
    digest: str
    """It stays the same when a series arrives that would not be used."""
    inventory: str

    @classmethod
    def of(cls, archive: Archive, study: str, listed: list[Listed]) -> Self:
        listed = sorted(listed, key=lambda series: series.text("SeriesNumber").zfill(12))
        found = [series for entry in listed for series in _from_headers(archive, study, entry)]
        chosen = {sequence: candidates(found, sequence) for sequence in SEQUENCES}
        needed = [series for fitting in chosen.values() for series in fitting]
        if not (chosen["hbv"] and chosen["adc"]):
            # An archive may leave out of its headers the private attributes that give b-values.
            needed += [series for series in found if kind_of(series).startswith(("diffusion", "hbv"))]
        uids = {series.uid for series in needed}
        images = sorted({frame.file for series in needed for frame in series.frames})
        digest = text_digest(" ".join([study, *images]))
        return cls(
            [entry for entry in listed if entry.uid in uids], digest, inventory(found) or "no MR images"
        )

    def fetch(self, archive: Archive, study: str, folder: Path) -> Case:
        """Raises `InputError` unless the files give exactly one series for each sequence."""
        folder.mkdir(mode=0o700)
        for number, series in enumerate(self.needed):
            archive.fetch(study, series, folder / str(number))
        found = list_series(folder)
        if faults := [fault for sequence in SEQUENCES if (fault := _fault(found, sequence))]:
            raise InputError(f"{'; '.join(faults)}. The study holds {self.inventory}")
        if len({series.identity.patient_id for series in found}) > 1:
            raise InputError("its series have different Patient IDs")
        cases = find_cases(folder, [])
        assert cases
        return replace(cases[0], case_id="study")  # Its own is the patient's, and would get into messages.


def _from_headers(archive: Archive, study: str, series: Listed) -> list[Series]:
    headers = archive.headers(study, series)
    uids = sorted(uid for uid, header in headers.items() if header.get("SOPClassUID") in MR_IMAGES)
    try:
        return series_in(Path(), uids, headers.get)
    except InputError:  # No header places its image, as in a scanner's screenshots.
        return []


def _fault(found: list[Series], sequence: str) -> str:
    if not (fitting := candidates(found, sequence)):
        return f"found no {sequence.upper()}"
    listed = " or ".join(f"{series} {series.details}" for series in fitting)
    return f"{len(fitting)} series could be the {sequence.upper()}: {listed}" * (len(fitting) > 1)
