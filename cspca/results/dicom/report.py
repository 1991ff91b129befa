"""Structured reports: of a study's findings, or of why it has no result."""

from typing import Any

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from analysis.privacy import without_paths
from analysis.verdict import Verdict
from cspca.data.manifest import Case
from cspca.results.dicom import terms
from cspca.results.dicom.edition import REPORT, Edition
from cspca.results.dicom.segmentation import Segment
from cspca.results.dicom.source import SourceImages, completed

FAILURE_MARK = "cspca FAILED: no result, and not a negative"
_REPLACES = "The study has changed, and this report replaces cspca's earlier results for it."


def measurement_report(
    case: Case,
    verdict: Verdict,
    source: SourceImages,
    segmentation: Dataset,
    segments: list[Segment],
    edition: Edition,
    mark: str,
) -> Dataset:
    """TID 1500: a group for the study, then one for each finding."""
    whole = sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(edition.uid("study"), mark),
        measurements=terms.study_measurements(case, len(segments), verdict.study.gland_ml),
    )
    whole[0].ContentSequence.extend(_comments([*map(without_paths, verdict.study.notes)], edition))
    groups = [_group(segmentation, number, segment, source) for number, segment in enumerate(segments, 1)]
    content = sr.MeasurementReport(
        observation_context=_observer(edition),
        procedure_reported=codes.DCM.MultiparametricMRIOfProstate,
        imaging_measurements=[whole, *groups],
    )
    return sr.Comprehensive3DSR(
        evidence=[*source.headers, segmentation],
        content=content,
        is_complete=True,
        previous_versions=edition.replaces or None,
        **edition.new_series(REPORT, mark),
    )


def failure_report(header: Dataset, reason: str, edition: Edition) -> Dataset:
    """`header` is that of any object of the study. It has no count of findings, which could be read as 0."""
    content: Any = sr.ContainerContentItem(
        terms.private("no_result", FAILURE_MARK), is_content_continuous=False
    )
    content.ContentSequence = [
        *_observer(edition),
        sr.CodeContentItem(codes.DCM.SummaryOfDetections, codes.DCM.Failed, "CONTAINS"),
        *_comments([reason], edition),
    ]
    return sr.EnhancedSR(
        evidence=[completed(header)],
        content=content,
        is_complete=True,
        previous_versions=edition.replaces or None,
        **edition.new_series(REPORT, FAILURE_MARK),
    )


def _observer(edition: Edition) -> Any:
    device = sr.DeviceObserverIdentifyingAttributes(
        uid=generate_uid(entropy_srcs=[edition.provenance.sha256]), name=edition.algorithm
    )
    return sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))


def _comments(texts: list[str], edition: Edition) -> list[Any]:
    texts = [_REPLACES] * bool(edition.replaces) + texts
    return [sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in texts]


def _group(segmentation: Dataset, number: int, segment: Segment, source: SourceImages) -> Any:
    # Not `from_segmentation`, which fails when there is only one segment.
    series = sr.SourceSeriesForSegmentation(segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID)
    reference = sr.ReferencedSegment(
        segmentation.SOPClassUID, segmentation.SOPInstanceUID, number, source_series=series
    )
    return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(segment.uid, segment.label),
        referenced_segment=reference,
        finding_type=codes.SCT.Lesion,
        finding_sites=[sr.FindingSite(codes.SCT.Prostate)],
        measurements=terms.finding_measurements(segment, source),
        qualitative_evaluations=terms.finding_places(segment.finding),
    )
