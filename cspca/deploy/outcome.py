"""What becomes of a study: a result or a failure, as DICOM for the archive and as files for the site."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydicom import Dataset

from analysis.files import write_json
from analysis.run_writer import DEMO_MARK
from analysis.verdict import Verdict
from cspca.data.digests import text_digest
from cspca.data.manifest import Case
from cspca.results.dicom import dicom_objects, save_objects
from cspca.results.dicom.edition import Edition
from cspca.results.dicom.report import failure_report


@dataclass(frozen=True)
class Outcome:
    """A study's DICOM objects, with its verdict or the reason why it has none."""

    objects: dict[str, Dataset]
    """By file name, in the order in which they are stored."""
    demo: bool
    verdict: Verdict | None = None
    reason: str = ""

    @classmethod
    def scored(cls, case: Case, verdict: Verdict, edition: Edition) -> Self:
        return cls(dicom_objects(case, verdict, edition, pictured=True), edition.provenance.demo, verdict)

    @classmethod
    def failed(cls, header: Dataset, reason: str, edition: Edition) -> Self:
        report = failure_report(header, reason, edition)
        return cls({"report.dcm": report}, edition.provenance.demo, reason=reason)

    def __str__(self) -> str:
        if self.verdict is None:
            return f"failed: {self.reason}"
        count = len(self.verdict.findings)
        found = f"flagged, with {count} finding{'s' * (count > 1)}" if self.verdict.flagged else "not flagged"
        return found + f" ({DEMO_MARK})" * self.demo

    def keep(self, studies: Path, uid: str, with_dicom: bool) -> None:
        """The DICOM objects name the patient, so they are kept only on request."""
        folder = studies / (uid if re.fullmatch(r"\d[\d.]{,63}", uid) else text_digest(uid))
        shutil.rmtree(folder, ignore_errors=True)  # An earlier result, which the archive has.
        facts: dict[str, Any] = {"study_uid": uid, "demo_weights": self.demo}
        if verdict := self.verdict:
            path = folder / "detection.nii.gz"
            verdict.study.scan_grid.write_nifti(path, verdict.detection, DEMO_MARK * self.demo)
            facts |= {"status": "ok", **verdict.described()}
        else:
            facts |= {"status": "failed", "reason": self.reason}
        if with_dicom:
            save_objects(self.objects, folder)
        write_json(folder / "findings.json", facts)
