"""A study's result as DICOM: a segmentation, a measurement report and key images, on its T2W series."""

from contextlib import ExitStack
from pathlib import Path

from pydicom import Dataset

from analysis.errors import InputError
from analysis.files import written_whole
from analysis.optional import require_extra
from analysis.verdict import Verdict
from cspca.data.manifest import Case
from cspca.results.dicom.edition import Edition, result_mark
from cspca.results.dicom.source import SourceImages
from cspca.weights.provenance import Provenance


def write_dicom(case: Case, verdict: Verdict, provenance: Provenance, case_dir: Path) -> None:
    """Add `segmentation.dcm` and `report.dcm` to a case's results."""
    save_objects(dicom_objects(case, verdict, Edition(provenance)), case_dir)


def dicom_objects(
    case: Case, verdict: Verdict, edition: Edition, pictured: bool = False
) -> dict[str, Dataset]:
    """By file name, with the key images if `pictured`. The report comes last."""
    if case.t2w is None or not case.t2w.is_dicom:
        raise InputError(f"its T2W, {case.t2w}, is not DICOM")
    require_extra("dicom", "DICOM output", "highdicom")
    # These import highdicom, which is optional and slow to import.
    from cspca.results.dicom.capture import capture
    from cspca.results.dicom.report import measurement_report
    from cspca.results.dicom.segmentation import segmentation, segments_of

    source = SourceImages.of(case, case.t2w, verdict.study.scan_grid)
    segments, labels = segments_of(verdict, edition)
    mark = result_mark(edition.provenance, verdict.study)
    try:
        outlines = segmentation(source.headers, labels[source.slices], segments, edition, mark)
        objects = {"segmentation.dcm": outlines}
        if pictured:
            objects["key_images.dcm"] = capture(source.headers[0], verdict, edition, mark)
        report = measurement_report(case, verdict, source, outlines, segments, edition, mark)
        return objects | {"report.dcm": report}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{case.t2w}: DICOM output cannot refer to {source.series} ({error})") from error


def save_objects(objects: dict[str, Dataset], folder: Path) -> None:
    """No file appears until all are written."""
    with ExitStack() as files:
        for name, dataset in objects.items():
            dataset.save_as(files.enter_context(written_whole(folder / name)))
