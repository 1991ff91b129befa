"""What the DICOM objects of one result have in common: their maker, their UIDs and their marks."""

import warnings
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from pydicom import Dataset

from analysis.prepared import PreparedStudy
from analysis.run_writer import DEMO_MARK
from analysis.sequences import sequence_marks
from cspca.data.alignment import MOVED
from cspca.data.diffusion import COMPUTED
from cspca.data.segments.dicom import OUR_MANUFACTURER
from cspca.weights.provenance import Provenance

SEGMENTATION, REPORT, KEY_IMAGES = 9001, 9002, 9003
"""The series numbers of a study's first result."""
_NUMBERS_AN_EDITION = 10
_RESEARCH_MARK = "cspca detections: research use, not a medical device"

# highdicom would print the name of each patient who has only one. Threads undo each other's
# temporary filters, so this one stays.
warnings.filterwarnings("ignore", ".*intended person name")


@dataclass(frozen=True)
class Edition:
    """One result for one study."""

    provenance: Provenance
    seed: str = field(default_factory=lambda: uuid4().hex)
    """The same seed gives the same UIDs, by which an archive knows an object that it has already."""
    replaces: tuple[Dataset, ...] = ()
    """The study's earlier reports. Their UIDs are enough."""

    @property
    def algorithm(self) -> str:
        return f"cspca {self.provenance.title}"

    def uid(self, name: str) -> str:
        """Derived from a UUID, as in PS3.5 B.2."""
        return f"2.25.{uuid5(NAMESPACE_OID, f'{self.seed} {name}').int}"

    def new_series(self, number: int, description: str) -> dict[str, Any]:
        """highdicom's arguments for a series of one object."""
        return {
            "series_instance_uid": self.uid(f"series {number}"),
            "series_number": number + _NUMBERS_AN_EDITION * len(self.replaces),
            "series_description": description,
            "sop_instance_uid": self.uid(f"instance {number}"),
            "instance_number": 1,
            "manufacturer": OUR_MANUFACTURER,
            "manufacturer_model_name": self.provenance.title,
            "software_versions": version("cspca"),
        }


def result_mark(provenance: Provenance, study: PreparedStudy) -> str:
    """The series description, which is all that an archive's list shows. It may have 64 characters."""
    marks = sequence_marks(study)
    gaps = {"NO": marks["missing_sequences"], COMPUTED: marks["computed_sequences"]}
    caveats = [f"{gap} {', '.join(names).upper()}" for gap, names in gaps.items() if names]
    caveats += ["DWI moved"] * any(note.startswith(MOVED) for note in study.notes)
    if not caveats:
        return DEMO_MARK if provenance.demo else _RESEARCH_MARK
    return "; ".join(["cspca DEMO" if provenance.demo else "cspca research use", *caveats])
