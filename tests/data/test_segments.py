"""ProstateX-0000's masks as DICOM SEG, RTSTRUCT and Slicer's .seg.nrrd."""

from dataclasses import replace

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from contourpy import contour_generator
from pydicom.sr.codedict import codes
from pydicom.uid import ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.cli import main
from cspca.data.dataset import load_dataset
from cspca.data.geometry import resampled
from cspca.data.images import read_mask, read_volume
from cspca.data.masks import warnings_in
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from tests.data.builders import assert_same_study, saved_case, stored_as, zipped
from tests.data.dicom_builders import ADC, HBV, T2W, changed, height, item, save

pytestmark = pytest.mark.filterwarnings("ignore:.*intended person name")


@pytest.fixture(scope="module")
def drawn(prostatex_images):
    return {name: sitk.GetArrayFromImage(prostatex_images[name]) > 0 for name in ("gland", "lesion")}


@pytest.fixture(scope="module")
def scan(prostatex_case):
    return read_volume(prostatex_case.t2w, "t2w")


@pytest.fixture(scope="module")
def expected(prostatex_case, drawn, scan, tmp_path_factory):
    """The study with the same voxels as NIfTI masks."""
    masks = saved_case(
        tmp_path_factory.mktemp("masks"), {name: scan.grid.image(each) for name, each in drawn.items()}
    )
    return prepare_study(replace(prostatex_case, gland=masks.gland, lesion=masks.lesion), Preparation())


@pytest.fixture
def t2w(slices):
    return sorted(slices(T2W), key=height)


def segmentation(t2w, masks, kind="BINARY", types=(), number=300):
    types = types or [codes.SCT.Tissue] * len(masks)
    return hd.seg.Segmentation(
        source_images=t2w,
        pixel_array=np.stack(list(masks.values()), axis=-1),
        segmentation_type=kind,
        segment_descriptions=[
            hd.seg.SegmentDescription(place, name, codes.SCT.Tissue, code, "MANUAL")
            for place, (name, code) in enumerate(zip(masks, types, strict=True), start=1)
        ],
        series_instance_uid=generate_uid(),
        series_number=number,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        **dict.fromkeys(("manufacturer", "manufacturer_model_name", "software_versions"), "test"),
        device_serial_number="1",
    )


def structure_set(t2w, grid, masks):
    """Outlines halfway between the voxels inside and those outside."""
    dataset = pydicom.Dataset()
    dataset.update({key: t2w[0][key].value for key in ("PatientID", "StudyInstanceUID")})
    dataset.SOPClassUID, dataset.SOPInstanceUID = RTStructureSetStorage, generate_uid()
    dataset.ReferencedFrameOfReferenceSequence = item(
        FrameOfReferenceUID=t2w[0].FrameOfReferenceUID,
        RTReferencedStudySequence=item(
            RTReferencedSeriesSequence=item(SeriesInstanceUID=t2w[0].SeriesInstanceUID)
        ),
    )
    dataset.StructureSetROISequence, dataset.ROIContourSequence = [], []
    for number, (name, mask) in enumerate(masks.items(), start=1):
        outlines = [
            grid.to_lps(np.column_stack([np.full(len(line) - 1, place), line[:-1, ::-1]]))
            for place in np.flatnonzero(mask.any(axis=(1, 2)))
            for line in contour_generator(z=mask[place].astype(float)).lines(0.5)
        ]
        contours = [
            item(ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(3).ravel().tolist())[0]
            for points in outlines
        ]
        dataset.StructureSetROISequence += item(ROINumber=number, ROIName=name)
        dataset.ROIContourSequence += item(ReferencedROINumber=number, ContourSequence=contours)
    dataset.preamble, dataset.file_meta = bytes(128), pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def slicer(path, grid, masks, *, layered=True):
    layers = [mask.astype(np.uint8) for mask in masks.values()]
    flat = np.max([place * mask for place, mask in enumerate(layers, start=1)], axis=0)
    images = [stored_as(grid.image(each), (1, 0, 2), (True, False, True)) for each in (*layers, flat)]
    image = sitk.Compose(images[:-1]) if layered and len(layers) > 1 else images[-1]
    for place, name in enumerate(masks):
        fields = {"Name": name, "Layer": place * layered, "LabelValue": 1 if layered else place + 1}
        for key, value in fields.items():
            image.SetMetaData(f"Segment{place}_{key}", str(value))
    sitk.WriteImage(image, path, True, 1)
    return Source(path)


@pytest.fixture
def stored(tmp_path, t2w, scan):
    def stored(form, masks):
        if form in ("flat", "layered"):
            return slicer(tmp_path / "m.seg.nrrd", scan.grid, masks, layered=form == "layered")
        dataset = (
            structure_set(t2w, scan.grid, masks) if form == "RTSTRUCT" else segmentation(t2w, masks, form)
        )
        dataset.save_as(tmp_path / "m.dcm")
        return Source(tmp_path / "m.dcm")

    return stored


def on(scan, mask):
    return resampled(mask, scan.grid, nearest=True) > 0


@pytest.mark.parametrize("form", ["BINARY", "FRACTIONAL", "LABELMAP", "RTSTRUCT", "flat", "layered"])
def test_one_file_in_both_columns_gives_each_mask(stored, drawn, prostatex_case, expected, form):
    gland, lesion = drawn["gland"], drawn["lesion"]
    bladder = np.roll(lesion, -120, axis=1)
    may_overlap = form not in ("LABELMAP", "flat")
    masks = {"Prostate": gland if may_overlap else gland & ~lesion, "PZ Lesion_1": lesion, "Bladder": bladder}
    source = stored(form, masks)
    study = prepare_study(replace(prostatex_case, gland=source, lesion=source), Preparation())
    assert_same_study(study, expected)
    assert not warnings_in(study.notes)


def test_a_file_with_only_the_gland_is_a_negative_only_in_both_columns(stored, drawn, prostatex_case):
    source = stored("flat", {"Prostate": drawn["gland"]})
    assert not prepare_study(replace(prostatex_case, gland=source, lesion=source), Preparation()).lesion.any()
    with pytest.raises(InputError, match=r"no segment is known to be the lesion among 1 'Prostate'"):
        prepare_study(replace(prostatex_case, lesion=source), Preparation())


@pytest.mark.parametrize("name", ["Segment_2", "left PZ apex"])
def test_a_segment_of_unclear_name_must_be_chosen(stored, drawn, scan, name):
    source = stored("layered", {"Prostate": drawn["gland"], name: drawn["lesion"]})
    with pytest.raises(InputError, match=r"m.seg.nrrd: no segment is known to be the lesion.*#segment=NAME"):
        read_mask(source, "lesion", holds_both=True)
    for choice in (name.upper(), "2"):
        chosen = Source.from_cell(f"m.seg.nrrd#segment={choice}", source.path.parent)
        np.testing.assert_array_equal(on(scan, read_mask(chosen, "lesion")), drawn["lesion"])
    with pytest.raises(InputError, match="has no segment '3'; it holds 1 'Prostate', 2"):
        read_mask(replace(source, segment="3"), "lesion")


def test_values_of_a_plain_label_map_can_be_chosen(tmp_path, drawn, scan):
    scan.grid.write_nifti(
        path := tmp_path / "m.nii", np.where(drawn["lesion"], 2, drawn["gland"]).astype("u1")
    )
    for choice, expected in (("2", drawn["lesion"]), ("1+2", drawn["gland"] | drawn["lesion"]), ("3", False)):
        assert (on(scan, read_mask(Source(path, segment=choice), "lesion")) == expected).all()


def test_codes_decide_where_names_do_not(tmp_path, t2w, drawn, scan):
    masks = {"A": drawn["lesion"], "B": drawn["gland"]}
    segmentation(t2w, masks, types=[codes.SCT.Neoplasm, codes.SCT.Prostate]).save_as(tmp_path / "m.dcm")
    for role, expected in drawn.items():
        np.testing.assert_array_equal(on(scan, read_mask(Source(tmp_path / "m.dcm"), role)), expected)


@pytest.mark.parametrize("form", ["BINARY", "RTSTRUCT"])
def test_holes_and_skipped_slices_stay_empty(stored, scan, form):
    mask = np.zeros(scan.grid.shape, bool)
    mask[[3, 9], 100:120, 200:230] = True
    mask[3, 105:110, 205:210] = False
    np.testing.assert_array_equal(on(scan, read_mask(stored(form, {"GTV": mask}), "lesion", [scan])), mask)


def test_contours_on_planes_of_their_own_keep_their_volume_and_place(tmp_path, t2w, scan):
    coronal = Grid((40, 40, 10), (0.7, 0.7, 2), (20, 10, -20), (1, 0, 0, 0, 0, 1, 0, -1, 0))
    mask = np.zeros(coronal.shape, bool)
    mask[2:7, 10:30, 5:25] = True
    structure_set(t2w, coronal, {"Tumor": mask}).save_as(tmp_path / "m.dcm")
    read = read_mask(Source(tmp_path / "m.dcm"), "lesion", [scan])
    assert read.array.sum() * read.grid.voxel_mm3 == pytest.approx(14 * 14 * 10, rel=0.08)
    centre = read.grid.to_lps(np.argwhere(read.array).mean(axis=0))
    np.testing.assert_allclose(centre, coronal.to_lps((4, 19.5, 14.5)), atol=0.3)


def test_another_mans_or_a_truncated_segmentation_is_refused(stored, t2w, drawn, prostatex_case):
    changed(t2w, PatientID="B")
    source = stored("BINARY", {"Lesion": drawn["lesion"]})
    with pytest.raises(InputError, match=r"m.dcm: is of another patient than"):
        prepare_study(replace(prostatex_case, lesion=source), Preparation())
    source.path.write_bytes(source.path.read_bytes()[:-3000])
    with pytest.raises(InputError, match=r"m.dcm: is truncated or damaged"):
        read_mask(source, "lesion")


@pytest.mark.parametrize("in_zip", [False, True])
def test_index_finds_masks_beside_the_series_and_takes_the_t2w_that_they_refer_to(
    tmp_path, slices, t2w, drawn, scan, expected, in_zip
):
    repeat = changed(slices(T2W), SeriesInstanceUID="1.2.3", SeriesNumber=20, RescaleSlope=2)
    masks = [
        structure_set(t2w, scan.grid, {"Prostate": drawn["gland"]}),
        segmentation(t2w, {"PCa": drawn["lesion"]}),
    ]
    export = save(tmp_path / "export", [*t2w, *repeat, *slices(ADC), *slices(HBV), *masks]).path
    export = zipped(export, tmp_path / "export.zip") if in_zip else export
    assert main(["index", str(export), "--out", str(tmp_path / "manifest.csv"), "--prefer", "latest"]) == 0
    (case,) = load_dataset(tmp_path)
    assert case.t2w.series == "4"
    assert_same_study(prepare_study(case, Preparation()), expected)
    unnamed = dict.fromkeys(("t2w", "gland", "lesion"), Source(export))
    assert_same_study(prepare_study(replace(case, **unnamed), Preparation()), expected)


def test_index_gives_a_slicer_file_to_the_study_in_whose_folder_it_lies(tmp_path, slices, drawn, scan):
    for name in "abc":
        uids = {"StudyInstanceUID": f"1.{ord(name)}", "SeriesInstanceUID": f"2.{ord(name)}"}
        save(tmp_path / name / "t2w", changed(slices(T2W)[:2], PatientID=name, **uids))
    both = slicer(tmp_path / "a/Segmentation.seg.nrrd", scan.grid, drawn)
    gland = slicer(tmp_path / "b.seg.nrrd", scan.grid, {"Prostate": drawn["gland"]})
    found = [(case.gland, case.lesion) for case in load_dataset(tmp_path)]
    assert found == [(both, both), (gland, None), (None, None)]


def test_several_lesion_files_are_chosen_from_or_joined(tmp_path, t2w, drawn, scan):
    second = np.roll(drawn["lesion"], 40, axis=2)
    masks = [segmentation(t2w, {"Lesion": mask}, number=n) for n, mask in ((1, drawn["lesion"]), (2, second))]
    source = save(tmp_path, masks)
    with pytest.raises(InputError, match=r"2 DICOM masks .* #series=1 for 'Lesion' or #series=2"):
        read_mask(source, "lesion")
    both = read_mask(replace(source, series="1+2"), "lesion")
    np.testing.assert_array_equal(on(scan, both), drawn["lesion"] | second)
