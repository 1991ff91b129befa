"""The findings' voxels as a DICOM Segmentation."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes

from analysis.verdict import Verdict
from cspca.results.dicom.edition import SEGMENTATION, Edition


@dataclass(frozen=True)
class Segment:
    """A finding as the segmentation and the report both know it. Its volume is on the scan's grid."""

    label: str
    finding: dict[str, Any]
    volume_mm3: float
    uid: str


def segments_of(verdict: Verdict, edition: Edition) -> tuple[list[Segment], np.ndarray]:
    """The findings that have a voxel on the scan's grid, and a map that numbers those without a gap."""
    present, sizes = np.unique(verdict.numbers[verdict.numbers > 0], return_counts=True)
    segments = [
        Segment(
            label=f"Finding {number}",
            finding=verdict.findings[number - 1],
            volume_mm3=size * verdict.study.scan_grid.voxel_mm3,
            uid=edition.uid(f"finding {number}"),
        )
        for number, size in zip(present.tolist(), sizes.tolist(), strict=True)
    ]
    return segments, np.searchsorted(present, verdict.numbers, side="right").astype(np.uint16)


def segmentation(
    sources: list[Dataset], labels: np.ndarray, segments: list[Segment], edition: Edition, mark: str
) -> Dataset:
    """`labels` has a plane for each frame of `sources`, in their order."""
    provenance = edition.provenance
    algorithm = hd.AlgorithmIdentificationSequence(
        name=edition.algorithm,
        family=codes.DCM.ArtificialIntelligence,
        version=version("cspca"),
        parameters={"weights": provenance.sha256},
    )
    # A SEG needs one segment, so a study with no findings gets an empty one.
    names = [(segment.label, segment.uid) for segment in segments] or [("No findings", edition.uid("none"))]
    descriptions = [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=f"DEMO {label}" if provenance.demo else label,
            segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
            segmented_property_type=codes.SCT.Lesion,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            tracking_uid=uid,
            tracking_id=label,
            anatomic_regions=[codes.SCT.Prostate],
        )
        for number, (label, uid) in enumerate(names, start=1)
    ]
    outlines = hd.seg.Segmentation(
        source_images=sources,
        pixel_array=labels,
        segmentation_type="BINARY",
        segment_descriptions=descriptions,
        device_serial_number=provenance.sha256,
        content_label="CSPCA_DEMO" if provenance.demo else "CSPCA",
        omit_empty_frames=bool(segments),
        **edition.new_series(SEGMENTATION, mark),
    )
    outlines.ContentQualification = "RESEARCH"
    return outlines
