"""ProstateX-0000's real lesion, written as DICOM and read back with pydicom alone."""

import io
import json
import random
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes
from scipy import ndimage

from analysis.errors import InputError
from analysis.files import write_table
from analysis.run_header import RunHeader
from analysis.run_writer import DEMO_MARK, CaseInfo, RunWriter
from cspca.data.dataset import load_dataset
from cspca.data.manifest import Case, manifest_table
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from cspca.glands.zones import with_zones
from cspca.results.dicom import write_dicom
from cspca.weights.provenance import Provenance
from tests.data.test_dicom import changed, item, save
from tests.deploy.studies import as_dicom, whole
from tests.needs import require

REAL = Provenance(
    **dict.fromkeys(("preparation", "training", "versions"), {}),  # noqa: RUF024
    **dict.fromkeys(("seed", "fold", "modality_dropout"), 0),
    bundle="p2a_refine",
    backbone="migf_nnunet",
    channels=[],
    threshold=0.5,
    min_volume_mm3=7.5,
    demo=False,
    sha256="a" * 64,
    backbone_sha256="b" * 64,
)


@pytest.fixture(scope="module")
def case(real_data):
    folder = real_data / "prostatex"
    masks = [Source(folder / f"ProstateX-0000_{name}.nii.gz") for name in ("gland", "lesion")]
    return Case("px", *[Source(folder / "ProstateX-0000.zip")] * 3, *masks)


@pytest.fixture(scope="module")
def study(case):
    return prepare_study(case, Preparation())


@pytest.fixture
def t2w(case):
    with zipfile.ZipFile(case.t2w.path) as archive:
        names = [name for name in archive.namelist() if name.split("/")[2].startswith("4.")]
        return [pydicom.dcmread(io.BytesIO(archive.read(name))) for name in names]


def results(case, folder, study, provenance=REAL, lesion=3.0, cube=1.0, explain=None):
    """The lesion, and a cube of 2 x 6 x 6 voxels away from it, at these log-odds."""
    logits = np.where(study.lesion > 0, lesion, -9.0)
    logits[18:20, 30:36, 80:86] = cube
    writer = RunWriter(folder / "run", folder, RunHeader(threshold=0.5))
    verdict = writer.add(CaseInfo("px", "px", 1), study, "", logits, explain=explain)
    write_dicom(case, verdict, provenance, folder / "run/px")
    return folder / "run/px"


def as_enhanced(slices):
    merged = pydicom.Dataset(slices[0].copy())
    merged.file_meta, merged.preamble = slices[0].file_meta, bytes(128)
    merged.SOPClassUID = merged.file_meta.MediaStorageSOPClassUID = pydicom.uid.EnhancedMRImageStorage
    merged.NumberOfFrames = len(slices)
    merged.SharedFunctionalGroupsSequence = item(
        PixelMeasuresSequence=item(PixelSpacing=merged.PixelSpacing, SliceThickness=3),
        PlaneOrientationSequence=item(ImageOrientationPatient=merged.ImageOrientationPatient),
    )
    merged.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=item(ImagePositionPatient=each.ImagePositionPatient))[0] for each in slices
    ]
    merged.PixelData = b"".join(each.PixelData for each in slices)
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        delattr(merged, keyword)
    return merged


def points_by_segment(segmentation):
    """The LPS position of every marked pixel, by the standard's own equation (PS3.3 C.7.6.2.1.1)."""
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    along_row, down_column = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    frames = segmentation.pixel_array.reshape(-1, segmentation.Rows, segmentation.Columns)
    points = {}
    for frame, groups in zip(frames, segmentation.PerFrameFunctionalGroupsSequence, strict=True):
        offsets = np.argwhere(frame) @ np.array([row_mm * down_column, column_mm * along_row])
        # What all frames have in common is stored once.
        segment, plane = (
            (groups.get(name) or shared.get(name))[0]
            for name in ("SegmentIdentificationSequence", "PlanePositionSequence")
        )
        points.setdefault(segment.ReferencedSegmentNumber, []).extend(offsets + plane.ImagePositionPatient)
    return {number: np.array(each) for number, each in points.items()}


def assert_matches_nifti(case_dir):
    nifti = nib.load(case_dir / "detection.nii.gz")
    points = np.vstack(list(points_by_segment(pydicom.dcmread(case_dir / "segmentation.dcm")).values()))
    indices = nib.affines.apply_affine(np.linalg.inv(nifti.affine), points * (-1, -1, 1))
    assert np.abs((indices - indices.round()) * nifti.header.get_zooms()).max() < 0.01
    assert sorted(indices.round().tolist()) == np.argwhere(nifti.get_fdata()).tolist()


def measurements(case_dir):
    """Each group's values by name, under its tracking identifier."""
    report = hd.sr.srread(case_dir / "report.dcm").content
    groups = report.get_image_measurement_groups() + report.get_volumetric_roi_measurement_groups()
    return {
        group.tracking_identifier: {each.name.meaning: each.value for each in group.get_measurements()}
        for group in groups
    }


def comments(report):
    return [
        item.TextValue for item in hd.sr.utils.find_content_items(report, codes.DCM.Comment, recursive=True)
    ]


def assert_valid(path):
    require(shutil.which("dciodvfy"), "dciodvfy, from dicom3tools")
    checked = subprocess.run(
        ["dciodvfy", path], capture_output=True, text=True, errors="replace", check=False
    )
    assert (checked.returncode, "Error" in checked.stderr) == (0, False), checked.stderr


def test_the_segmentation_lies_where_the_nifti_does_and_the_report_measures_it(tmp_path, case, study, t2w):
    case_dir = results(case, tmp_path, study)
    assert_matches_nifti(case_dir)
    segmentation, report = (pydicom.dcmread(case_dir / name) for name in ("segmentation.dcm", "report.dcm"))
    np.testing.assert_allclose(points_by_segment(segmentation)[1].mean(axis=0), (28.0, 33.2, -38.4), atol=0.1)
    count, lesion, cube = measurements(case_dir).values()
    assert count == {"Number of findings": 2, "Gland volume": 44.3}
    sizes = [group[name] for group in (lesion, cube) for name in ("Volume", "Certainty of Finding")]
    assert sizes == pytest.approx([414 * 0.75, 95.2574, 72 * 0.75, 73.1059])

    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == t2w[0].SeriesInstanceUID
    assert segmentation.FrameOfReferenceUID == t2w[0].FrameOfReferenceUID
    evidence = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    assert {each.SeriesInstanceUID for each in evidence} == {
        t2w[0].SeriesInstanceUID,
        segmentation.SeriesInstanceUID,
    }
    for output in (segmentation, report):
        assert (output.PatientID, output.StudyInstanceUID) == (t2w[0].PatientID, t2w[0].StudyInstanceUID)
        assert "DEMO" not in str(output)


def measured_image(case_dir):
    """The reference to the image on which the first finding's diameter was measured."""
    group = hd.sr.srread(case_dir / "report.dcm").content.get_volumetric_roi_measurement_groups()[0]
    return group.get_measurements(codes.SCT.LongAxis)[0].referenced_images[0].ReferencedSOPSequence[0]


def widest_image(case_dir):
    """The reference to the image on which the first segment has the most pixels."""
    segmentation = pydicom.dcmread(case_dir / "segmentation.dcm")
    frames = zip(segmentation.pixel_array, segmentation.PerFrameFunctionalGroupsSequence, strict=True)
    first = [pair for pair in frames if pair[1].SegmentIdentificationSequence[0].ReferencedSegmentNumber == 1]
    return max(first, key=lambda pair: pair[0].sum())[1].DerivationImageSequence[0].SourceImageSequence[0]


def test_the_report_describes_the_real_lesion_in_a_radiologists_terms(tmp_path, case, study, t2w):
    case_dir = results(replace(case, strata={"psa": "8,86"}), tmp_path, study, explain=with_zones(study))
    assert_valid(case_dir / "report.dcm")
    assert_valid(case_dir / "segmentation.dcm")
    whole, lesion, _ = measurements(case_dir).values()
    assert whole["Prostate specific Antigen Density"] == 0.2
    assert lesion["Long axis"] == 9.9
    assert lesion["Apparent Diffusion Coefficient"] == pytest.approx(1157, abs=2)
    assert lesion["Share in the gland"] == pytest.approx(100 * study.gland[study.lesion > 0].mean(), abs=0.1)
    uid = widest_image(case_dir).ReferencedSOPInstanceUID
    assert measured_image(case_dir).ReferencedSOPInstanceUID == uid
    assert [lesion["T2W image number"]] == [
        image.InstanceNumber for image in t2w if image.SOPInstanceUID == uid
    ]
    report = hd.sr.srread(case_dir / "report.dcm")
    places = report.content.get_volumetric_roi_measurement_groups()[0].get_qualitative_evaluations()
    assert {place.name.meaning: place.value.meaning for place in places} == {
        "Laterality": "Right",
        "Level": "Mid-gland",
        "Zone": "Peripheral zone of the prostate",
    }
    assert comments(report) == list(study.notes)


def test_the_report_gives_the_evidence_heads_reason_less_what_was_not_measured(tmp_path, case, study):
    reason = {
        "measured_contrast": {"adc_ring": -0.25, "hbv_mirror": None},
        "predicted_contrast": {"adc_ring": -0.2, "hbv_mirror": None},
        "class_probability": {"benign": 0.1, "isup_2": 0.3, "isup_3_or_higher": 0.6},
        "evidence": 0.9,
    }
    case_dir = results(case, tmp_path, study, cube=-9, explain=lambda _: [reason])
    assert_valid(case_dir / "report.dcm")
    assert list(measurements(case_dir)["Finding 1"].items())[6:] == [
        ("Evidence of cancer", 90),
        ("Probability of benign", 10),
        ("Probability of ISUP 2", 30),
        ("Probability of ISUP 3 or higher", 60),
        ("Measured ADC contrast to the surrounding tissue", -0.25),
        ("Predicted ADC contrast to the surrounding tissue", -0.2),
    ]


def test_shuffled_anonymised_files_get_each_frame_on_its_own_slice(tmp_path, case, study, t2w):
    for each in changed(t2w, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg"):
        del each.PatientBirthDate, each.AccessionNumber, each.StudyID, each.SliceThickness
    source = save(tmp_path / "t2w", random.Random(0).sample(t2w, len(t2w)))
    case_dir = results(replace(case, t2w=source), tmp_path, study)
    assert_matches_nifti(case_dir)
    segmentation = pydicom.dcmread(case_dir / "segmentation.dcm")
    positions = {each.SOPInstanceUID: each.ImagePositionPatient for each in t2w}
    for frame in segmentation.PerFrameFunctionalGroupsSequence:
        uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        np.testing.assert_allclose(frame.PlanePositionSequence[0].ImagePositionPatient, positions[uid])
    assert segmentation.PatientName == pydicom.dcmread(case_dir / "report.dcm").PatientName == "Müller^Jörg"


def test_an_enhanced_file_with_shuffled_frames(tmp_path, case, study, t2w):
    source = save(tmp_path / "t2w", [as_enhanced(random.Random(0).sample(t2w, len(t2w)))])
    case_dir = results(replace(case, t2w=source), tmp_path, study)
    assert_matches_nifti(case_dir)
    frame = widest_image(case_dir).ReferencedFrameNumber
    assert measured_image(case_dir).ReferencedFrameNumber == frame
    assert measurements(case_dir)["Finding 1"]["T2W image number"] == frame


@pytest.mark.parametrize("slices", [1, 3])
def test_a_single_finding(tmp_path, case, study, slices):
    lesion = np.zeros_like(study.lesion)
    lesion[14 : 14 + slices, 60:66, 60:66] = 1
    case_dir = results(case, tmp_path, replace(study, lesion=lesion), cube=-9)
    assert_matches_nifti(case_dir)
    assert measurements(case_dir)["Finding 1"]["Volume"] == pytest.approx(slices * 36 * 0.75)


def test_saturated_findings_stay_apart(tmp_path, case, study):
    case_dir = results(case, tmp_path, study, lesion=30, cube=40)
    findings = json.loads((case_dir / "findings.json").read_text())["findings"]
    points = points_by_segment(pydicom.dcmread(case_dir / "segmentation.dcm"))
    assert ndimage.label(nib.load(case_dir / "detection.nii.gz").get_fdata() == 1)[1] == len(points) == 2
    for number, finding in enumerate(findings, start=1):
        np.testing.assert_allclose(points[number].mean(axis=0), finding["centroid_lps_mm"], atol=0.02)


def test_no_findings_give_valid_output_which_demo_weights_mark(tmp_path, case, study):
    case_dir = results(case, tmp_path, study, lesion=-9, cube=-9, provenance=replace(REAL, demo=True))
    segmentation = hd.seg.segread(case_dir / "segmentation.dcm")
    assert segmentation.pixel_array.shape == (19, 384, 384)
    assert not segmentation.pixel_array.any()
    assert segmentation.SegmentSequence[0].SegmentLabel == "DEMO No findings"
    assert measurements(case_dir) == {DEMO_MARK: {"Number of findings": 0, "Gland volume": 44.3}}
    report = pydicom.dcmread(case_dir / "report.dcm")
    assert segmentation.SeriesDescription == report.SeriesDescription == DEMO_MARK


@pytest.mark.parametrize(
    ("absent", "notes", "mark"),
    [
        (["hbv", "adc"], (), "cspca research use; NO HBV, ADC"),
        (
            [],
            (
                "hbv: computed at b=1400 from b=50, 800",
                "adc: computed from b=50, 800",
                "diffusion: moved ADC",
            ),
            "cspca research use; computed HBV, ADC; DWI moved",
        ),
    ],
)
def test_both_objects_say_what_the_scanner_did_not_supply(tmp_path, case, study, absent, notes, mark):
    signal = {name: values for name, values in study.signal.items() if name not in absent}
    case_dir = results(case, tmp_path, replace(study, signal=signal, notes=notes))
    for name in ("segmentation.dcm", "report.dcm"):
        assert pydicom.dcmread(case_dir / name).SeriesDescription == mark
    assert mark in measurements(case_dir)


def test_a_slice_that_was_exported_twice_is_referred_to_once(tmp_path, case, study, t2w):
    source = save(tmp_path / "t2w", [*t2w, t2w[7]])
    case_dir = results(replace(case, t2w=source), tmp_path, study)
    assert_matches_nifti(case_dir)


def test_our_own_findings_beside_the_scan_are_not_indexed_as_its_lesions(tmp_path, case, study, t2w):
    results(replace(case, t2w=save(tmp_path / "t2w", t2w)), tmp_path, study)
    assert [each.lesion for each in load_dataset(tmp_path)] == [None]


def test_an_ensemble_is_named_as_one(tmp_path, case, study):
    ensemble = replace(REAL, extras={"ensemble": {"size": 15, "flip": True}})
    case_dir = results(case, tmp_path, study, provenance=ensemble)
    segmentation = pydicom.dcmread(case_dir / "segmentation.dcm")
    assert (
        segmentation.SegmentSequence[0].SegmentAlgorithmName == "cspca p2a_refine ensemble of 15 with flips"
    )


def test_a_series_with_no_frame_of_reference_is_refused(tmp_path, case, study, t2w):
    for each in t2w:
        del each.FrameOfReferenceUID
    with pytest.raises(InputError, match="cannot refer to series 4"):
        results(replace(case, t2w=save(tmp_path / "t2w", t2w)), tmp_path, study)
    assert not list(tmp_path.rglob("*.dcm"))


def test_only_dicom_input_needs_highdicom(tmp_path, case, study, monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(InputError, match="is not DICOM"):
        results(replace(case, t2w=case.gland), tmp_path, study)
    with pytest.raises(InputError, match="needs highdicom"):
        results(case, tmp_path, study)


def test_the_inference_config_writes_dicom_on_request(tmp_path, site, case):
    write_table(tmp_path / "manifest.csv", manifest_table([case], tmp_path))
    options = {"dicom_output": True, "allow_demo_weights": True, "threshold": 0.001}
    case_dir = site.run("p2a_refine", "inference", dataset_dir=tmp_path / "manifest.csv", **options) / "px"
    assert nib.load(case_dir / "detection.nii.gz").get_fdata().any()
    assert_matches_nifti(case_dir)
    assert DEMO_MARK in measurements(case_dir)


def test_no_patients_name_is_printed_while_threads_write_dicom(tmp_path, site, unseen):
    for number in range(8):
        images = changed(
            whole(as_dicom(unseen / "phantom-a2-0001")), PatientName="Cher", PatientID=f"P{number}"
        )
        images[0].PixelData = bytes([number]) + images[0].PixelData[1:]
        save(tmp_path / "scans" / str(number), images)
    settings = {"dataset_dir": tmp_path / "scans", "dicom_output": True, "allow_demo_weights": True}
    done = site.shell("p2a_refine", "inference", **settings)
    assert done.returncode == 0, done.stderr
    assert len(list(site.folder.glob("runs/**/report.dcm"))) == 8
    assert "Cher" not in done.stdout + done.stderr
