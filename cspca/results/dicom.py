"""A study's detections as a DICOM segmentation and a measurement report on its T2W series."""

import warnings
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from analysis.errors import InputError
from analysis.files import written_whole
from analysis.grid import Grid
from analysis.prepared import PreparedStudy
from analysis.run_writer import DEMO_MARK
from analysis.sequences import sequence_marks
from analysis.verdict import Verdict
from cspca.data.alignment import MOVED
from cspca.data.dicom.choice import choose
from cspca.data.dicom.containers import opened
from cspca.data.dicom.series import Series, list_series
from cspca.data.diffusion import COMPUTED
from cspca.data.manifest import Case
from cspca.data.reading import t2w_source
from cspca.data.segments.dicom import OUR_MANUFACTURER
from cspca.weights.provenance import Provenance

_RESEARCH_MARK = "cspca detections: research use, not a medical device"
_FINDING_COUNT = Code("FINDINGS", "99CSPCA", "Number of findings")
_SEGMENTATION_SERIES, _REPORT_SERIES = 9001, 9002
# The standard lets these be empty, and anonymisers drop them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


@dataclass(frozen=True)
class _Segment:
    label: str
    probability: float
    volume_mm3: float
    uid: str


def require_highdicom() -> Any:
    try:
        import highdicom
    except ImportError as error:
        raise InputError("DICOM output needs highdicom. Install it with: pip install highdicom") from error
    return highdicom


def write_dicom(case: Case, verdict: Verdict, provenance: Provenance, case_dir: Path) -> None:
    """Add `segmentation.dcm` and `report.dcm` to a case's results."""
    if case.t2w is None or not case.t2w.is_dicom:
        raise InputError(f"its T2W, {case.t2w}, is not DICOM")
    require_highdicom()
    catalogue = cache(list_series)
    series = choose(catalogue(case.t2w.path), t2w_source(case, catalogue) or case.t2w, "t2w")
    # A slice that was exported twice is referred to once.
    series = replace(series, frames=list({frame.position: frame for frame in series.frames}.values()))
    segments, labels = _segments(verdict)
    mark = _mark(provenance, verdict.study)
    sources, slices = _sources(series, verdict.study.scan_grid)
    try:
        with warnings.catch_warnings():
            # highdicom would print the name of each patient who has only one.
            warnings.filterwarnings("ignore", ".*intended person name")
            segmentation = _segmentation(sources, labels[slices], segments, provenance, mark)
            report = _report(sources, segmentation, segments, provenance, mark)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{case.t2w}: DICOM output cannot refer to {series} ({error})") from error
    with (
        written_whole(case_dir / "report.dcm") as second,
        written_whole(case_dir / "segmentation.dcm") as first,
    ):
        segmentation.save_as(first)
        report.save_as(second)


def _segments(verdict: Verdict) -> tuple[list[_Segment], np.ndarray]:
    """The findings that have a voxel on the scan's grid, and a map that numbers those without a gap."""
    present, sizes = np.unique(verdict.numbers[verdict.numbers > 0], return_counts=True)
    segments = [
        _Segment(
            label=f"Finding {number}",
            probability=verdict.findings[number - 1]["probability"],
            volume_mm3=size * verdict.study.scan_grid.voxel_mm3,
            uid=generate_uid(None),
        )
        for number, size in zip(present.tolist(), sizes.tolist(), strict=True)
    ]
    return segments, np.searchsorted(present, verdict.numbers, side="right").astype(np.uint16)


def _sources(series: Series, grid: Grid) -> tuple[list[Dataset], np.ndarray]:
    """The series' headers, and the slice of `grid` at which each of their frames lies."""
    positions = grid.to_indices([frame.position for frame in series.frames])
    slices = positions[:, 0].round().astype(int)
    if (len(slices), *series.frames[0].shape) != grid.shape or not np.array_equal(
        np.sort(slices), np.arange(len(slices))
    ):
        raise InputError(f"the result does not lie on the slices of {series.container}, {series}")
    headers = []
    with opened(series.container) as container:
        for name in dict.fromkeys(frame.file for frame in series.frames):
            with container.open(name) as stream:
                header = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
            headers.append(_completed(header, round(grid.spacing[2], 4)))
    return headers, slices


def _completed(header: Dataset, slice_mm: float) -> Dataset:
    """Fill in what highdicom copies from a source, and a valid source may leave blank."""
    header.decode()
    header.SpecificCharacterSet = "ISO_IR 192"
    for keyword in _MAY_BE_EMPTY:
        header.setdefault(keyword, "")
    header.SliceThickness = header.get("SliceThickness") or slice_mm
    header.SpacingBetweenSlices = slice_mm
    return header


def _segmentation(
    sources: list[Dataset], labels: np.ndarray, segments: list[_Segment], provenance: Provenance, mark: str
) -> Dataset:
    hd = require_highdicom()
    algorithm = hd.AlgorithmIdentificationSequence(
        name=_algorithm(provenance),
        family=codes.DCM.ArtificialIntelligence,
        version=version("cspca"),
        parameters={"weights": provenance.sha256},
    )
    # A SEG needs one segment, so a study with no findings gets an empty one.
    names = [(each.label, each.uid) for each in segments] or [("No findings", generate_uid(None))]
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
    segmentation = hd.seg.Segmentation(
        source_images=sources,
        pixel_array=labels,
        segmentation_type="BINARY",
        segment_descriptions=descriptions,
        device_serial_number=provenance.sha256,
        content_label="CSPCA_DEMO" if provenance.demo else "CSPCA",
        omit_empty_frames=bool(segments),
        **_new_series(_SEGMENTATION_SERIES, provenance, mark),
    )
    segmentation.ContentQualification = "RESEARCH"
    return segmentation


def _report(
    sources: list[Dataset], segmentation: Dataset, segments: list[_Segment], provenance: Provenance, mark: str
) -> Dataset:
    sr = require_highdicom().sr
    device = sr.DeviceObserverIdentifyingAttributes(
        uid=generate_uid(entropy_srcs=[provenance.sha256]), name=_algorithm(provenance)
    )
    count = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(generate_uid(None), mark),
        measurements=[sr.Measurement(_FINDING_COUNT, len(segments), codes.UCUM.NoUnits)],
    )
    groups = [_measurements(segmentation, number, each) for number, each in enumerate(segments, start=1)]
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(
            observer_device_context=sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=codes.DCM.MultiparametricMRIOfProstate,
        imaging_measurements=[count, *groups],
    )
    return sr.Comprehensive3DSR(
        evidence=[*sources, segmentation],
        content=content,
        is_complete=True,
        **_new_series(_REPORT_SERIES, provenance, mark),
    )


def _measurements(segmentation: Dataset, number: int, segment: _Segment) -> Any:
    sr = require_highdicom().sr
    # Not `from_segmentation`, which fails when there is only one segment.
    source = sr.SourceSeriesForSegmentation(segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID)
    reference = sr.ReferencedSegment(
        segmentation.SOPClassUID, segmentation.SOPInstanceUID, number, source_series=source
    )
    return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(segment.uid, segment.label),
        referenced_segment=reference,
        finding_type=codes.SCT.Lesion,
        finding_sites=[sr.FindingSite(codes.SCT.Prostate)],
        measurements=[
            sr.Measurement(codes.SCT.Volume, round(segment.volume_mm3, 2), codes.UCUM.CubicMillimeter),
            sr.Measurement(
                codes.DCM.CertaintyOfFinding, round(100 * segment.probability, 4), codes.UCUM.Percent
            ),
        ],
    )


def _new_series(number: int, provenance: Provenance, mark: str) -> dict[str, Any]:
    return {
        "series_instance_uid": generate_uid(None),
        "series_number": number,
        "series_description": mark,
        "sop_instance_uid": generate_uid(None),
        "instance_number": 1,
        "manufacturer": OUR_MANUFACTURER,
        "manufacturer_model_name": provenance.title,
        "software_versions": version("cspca"),
    }


def _algorithm(provenance: Provenance) -> str:
    return f"cspca {provenance.title}"


def _mark(provenance: Provenance, study: PreparedStudy) -> str:
    """The series description, which is all that an archive's list shows. It may have 64 characters."""
    marks = sequence_marks(study)
    gaps = {"NO": marks["missing_sequences"], COMPUTED: marks["computed_sequences"]}
    caveats = [f"{gap} {', '.join(names).upper()}" for gap, names in gaps.items() if names]
    caveats += ["DWI moved"] * any(note.startswith(MOVED) for note in study.notes)
    if not caveats:
        return DEMO_MARK if provenance.demo else _RESEARCH_MARK
    return "; ".join(["cspca DEMO" if provenance.demo else "cspca research use", *caveats])
