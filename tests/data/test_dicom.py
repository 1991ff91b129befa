"""The real ProstateX series, stored again in the ways that hospitals have them."""

import copy
import io
import random
import struct
import zipfile
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, EnhancedMRImageStorage, RLELossless

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.dataset import load_dataset
from cspca.data.images import read_volume
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from tests.data.builders import assert_same_grid, assert_same_study, zipped

T2W, CORONAL, MULTI_B, ADC, HBV = 4, 5, 6, 7, 8
SIEMENS_B = (0x0019, 0x100C)


@pytest.fixture(scope="module")
def files(real_data):
    """The bytes of each file of ProstateX-0000, by series number."""
    by_series = defaultdict(list)
    with zipfile.ZipFile(real_data / "prostatex/ProstateX-0000.zip") as archive:
        for name in sorted(archive.namelist()):
            by_series[int(name.split("/")[2].partition(".")[0])].append(archive.read(name))
    return by_series


@pytest.fixture
def slices(files):
    return lambda number: [pydicom.dcmread(io.BytesIO(content)) for content in files[number]]


@pytest.fixture(scope="module")
def by_itk(files, tmp_path_factory):
    """The three sound series, as ITK's own series reader gives them."""
    images = {}
    for number in (T2W, ADC, HBV):
        folder = tmp_path_factory.mktemp("itk")
        for place, content in enumerate(files[number]):
            (folder / f"{place}.dcm").write_bytes(content)
        images[number] = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder))
    return images


def save(folder, datasets):
    folder.mkdir(parents=True, exist_ok=True)
    for place, dataset in enumerate(datasets):
        dataset.save_as(folder / f"{place:03}")
    return Source(folder)


def changed(datasets, **attributes):
    for dataset in datasets:
        dataset.update(attributes)
    return datasets


def item(**attributes):
    return changed([Dataset()], **attributes)


def doubled_b(datasets):
    for dataset in datasets:
        dataset[SIEMENS_B].value = b"%4d" % (2 * int(dataset[SIEMENS_B].value))
    return datasets


def b800_of(multi_b):
    highest = [dataset for dataset in multi_b if dataset.SequenceName == "*ep_b800t"]
    return np.stack(
        [dataset.pixel_array for dataset in sorted(highest, key=lambda d: d.ImagePositionPatient[2])]
    )


def enhanced(datasets):
    """One enhanced multi-frame file, with the frames shuffled and each scaled in its own way."""
    datasets = random.Random(0).sample(datasets, len(datasets))
    merged = copy.deepcopy(datasets[0])
    merged.remove_private_tags()
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SequenceName"):
        delattr(merged, keyword)
    merged.SOPClassUID = merged.file_meta.MediaStorageSOPClassUID = EnhancedMRImageStorage
    merged.NumberOfFrames = len(datasets)
    merged.PixelData = np.stack([d.pixel_array + place for place, d in enumerate(datasets)]).tobytes()
    merged.BitsStored, merged.HighBit = 16, 15
    merged.SharedFunctionalGroupsSequence = item(
        PixelMeasuresSequence=item(PixelSpacing=datasets[0].PixelSpacing),
        PlaneOrientationSequence=item(ImageOrientationPatient=datasets[0].ImageOrientationPatient),
    )
    merged.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=dataset.ImagePositionPatient),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-place),
            MRDiffusionSequence=item(DiffusionBValue=float(dataset[SIEMENS_B].value)),
        )[0]
        for place, dataset in enumerate(datasets)
    ]
    return merged


def assert_is(volume, image, factor=1):
    assert_same_grid(volume.grid, Grid.of(image))
    np.testing.assert_allclose(volume.array, sitk.GetArrayFromImage(image) * factor, rtol=1e-6)


@pytest.mark.parametrize(("sequence", "number"), [("t2w", T2W), ("hbv", HBV), ("adc", ADC)])
def test_the_right_series_is_chosen_and_read_as_itk_reads_it(real_data, by_itk, sequence, number):
    volume = read_volume(Source(real_data / "prostatex/ProstateX-0000.zip"), sequence)
    assert_is(volume, by_itk[number])
    assert volume.notes[0].startswith(f"series {number} (")


@pytest.mark.parametrize("in_zip", [False, True])
def test_a_shuffled_heap_among_other_files_gives_the_same_study(
    tmp_path, files, slices, prostatex_case, prostatex_study, in_zip
):
    report = changed(slices(ADC)[:1], SOPClassUID="1.2.840.10008.5.1.4.1.1.88.11", SeriesInstanceUID="1.2")[0]
    report.file_meta.MediaStorageSOPClassUID = report.SOPClassUID
    del report.PixelData, report.Rows
    heap = save(tmp_path / "heap", [report]).path
    contents = [content for series in files.values() for content in series] + [
        b"",
        b"<html>",
        b"\x08\0\xff" * 99,
    ]
    random.Random(0).shuffle(contents)
    for place, content in enumerate(contents):
        folder = heap.joinpath(*["sub é"] * (place % 3))
        folder.mkdir(exist_ok=True, parents=True)
        (folder / f"IM{place}").write_bytes(content)
    source = Source(zipped(heap, tmp_path / "heap.ZIP") if in_zip else heap)
    case = replace(prostatex_case, t2w=source, hbv=source, adc=source)
    assert_same_study(prepare_study(case, Preparation()), prostatex_study)


def test_series_are_known_without_their_descriptions(tmp_path, slices, by_itk):
    source = save(
        tmp_path, changed(slices(T2W) + slices(CORONAL) + slices(ADC) + slices(HBV), SeriesDescription="x")
    )
    for sequence, number in (("t2w", T2W), ("hbv", HBV), ("adc", ADC)):
        assert_is(read_volume(source, sequence), by_itk[number])


def test_old_files_without_a_preamble_are_read(tmp_path, slices, by_itk):
    for place, dataset in enumerate(slices(ADC)):
        bare = pydicom.FileDataset("", dict(dataset.items()), is_implicit_VR=True)
        bare.save_as(tmp_path / str(place))
    assert (tmp_path / "0").read_bytes()[:2] == b"\x08\0"
    assert_is(read_volume(Source(tmp_path), "adc"), by_itk[ADC])


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000", "RLE"])
def test_compressed_slices_are_rescaled_once(tmp_path, slices, by_itk, codec):
    datasets = changed(slices(ADC), RescaleSlope=0.5, RescaleIntercept=0, BitsStored=16, HighBit=15)
    for dataset in datasets:
        if codec == "RLE":
            dataset.compress(RLELossless)
            continue
        sitk.WriteImage(
            sitk.GetImageFromArray(dataset.pixel_array), tmp_path / "x.dcm", True, compressor=codec
        )
        compressed = pydicom.dcmread(tmp_path / "x.dcm")
        dataset["PixelData"] = compressed["PixelData"]
        dataset.file_meta.TransferSyntaxUID = UID(compressed.file_meta.TransferSyntaxUID)
    assert codec in datasets[0].file_meta.TransferSyntaxUID.name.replace(" ", "")
    assert_is(read_volume(save(tmp_path / "series", datasets), "adc"), by_itk[ADC], 0.5)


@pytest.mark.parametrize(
    "scaling",
    [
        {"RescaleSlope": "1e-6", "RescaleIntercept": 0},
        {"RealWorldValueMappingSequence": item(RealWorldValueSlope=1e-6, RealWorldValueIntercept=0.0)},
    ],
    ids=["rescale", "real-world mapping"],
)
def test_a_tiny_slope_is_applied_in_floating_point(tmp_path, slices, by_itk, scaling):
    assert_is(read_volume(save(tmp_path, changed(slices(ADC), **scaling)), "adc"), by_itk[ADC], 1e-6)


def test_pixel_spacing_gives_the_row_distance_first(tmp_path, slices):
    volume = read_volume(save(tmp_path, changed(slices(ADC), PixelSpacing=[2, 1.5])))
    assert volume.grid.voxel_mm == pytest.approx((3, 2, 1.5))


def test_an_enhanced_file_gives_the_same_image(tmp_path, slices, by_itk):
    enhanced(slices(ADC)).save_as(tmp_path / "adc.dcm")
    assert_is(read_volume(Source(tmp_path / "adc.dcm"), "adc"), by_itk[ADC])


@pytest.mark.parametrize("as_enhanced", [False, True])
def test_the_highest_b_value_is_taken_and_recorded(tmp_path, slices, by_itk, as_enhanced):
    multi_b = doubled_b(slices(MULTI_B))
    volume = read_volume(
        save(tmp_path, slices(ADC) + ([enhanced(multi_b)] if as_enhanced else multi_b)), "hbv"
    )
    np.testing.assert_array_equal(volume.array, b800_of(multi_b))
    assert_same_grid(volume.grid, Grid.of(by_itk[ADC]))
    assert volume.notes[0].endswith("b=1600 taken from 100, 800, 1600")


@pytest.mark.parametrize(
    ("group", "creator", "offset", "vr", "encode"),
    [
        (0x0019, "SIEMENS MR HEADER", 0x0C, "IS", str),
        (0x0043, "GEMS_PARM_01", 0x39, "IS", lambda b: [10**9 + b, 8, 0, 0]),
        (0x0043, "GEMS_PARM_01", 0x39, "OB", lambda b: b"%4d\\8\\0\\0" % b),
        (0x2001, "Philips Imaging DD 001", 0x03, "FL", float),
        (0x2001, "Philips Imaging DD 001", 0x03, "OB", lambda b: struct.pack("<f", b)),
    ],
)
def test_each_vendors_b_value_is_found(tmp_path, slices, group, creator, offset, vr, encode):
    multi_b = slices(MULTI_B)
    for dataset in multi_b:
        b_value = 2 * int(dataset[SIEMENS_B].value)
        dataset.remove_private_tags()
        dataset.private_block(group, creator, create=True).add_new(offset, vr, encode(b_value))
    assert read_volume(save(tmp_path, multi_b), "hbv").notes[0].endswith("b=1600 taken from 100, 800, 1600")


def test_a_separate_high_b_series_goes_before_a_multi_b_one(tmp_path, slices, by_itk):
    assert_is(read_volume(save(tmp_path, doubled_b(slices(MULTI_B)) + slices(HBV)), "hbv"), by_itk[HBV])


def test_b800_is_taken_only_when_it_is_named(tmp_path, slices):
    multi_b = slices(MULTI_B)
    for dataset in multi_b:
        dataset.remove_private_tags()  # The sequence's name still tells.
    alone = save(tmp_path / "alone", multi_b)
    with pytest.raises(InputError, match=r"reaches only b=800.*#series=6"):
        read_volume(alone, "hbv")
    save(tmp_path / "adc", slices(ADC))
    with pytest.raises(
        InputError, match=r"found no hbv among series 6 .*: diffusion up to b=800 only, series 7"
    ):
        read_volume(Source(tmp_path), "hbv")
    np.testing.assert_array_equal(read_volume(Source(tmp_path, "6"), "hbv").array, b800_of(multi_b))


def test_an_adc_map_within_its_diffusion_series_is_told_apart(tmp_path, slices, by_itk):
    both = changed(
        slices(HBV) + slices(ADC), SeriesInstanceUID="1.2.3", SeriesNumber=9, SeriesDescription="DWI"
    )
    source = replace(save(tmp_path, both), series="9")
    assert_is(read_volume(source, "adc"), by_itk[ADC])
    assert_is(read_volume(source, "hbv"), by_itk[HBV])


def test_two_candidates_are_listed_and_either_can_be_chosen(real_data):
    path = real_data / "prostatex/ProstateX-0001.zip"
    with pytest.raises(
        InputError, match=r"0001.zip: 2 series could be the t2w; .*#series=6 .* or #series=10"
    ):
        read_volume(Source(path), "t2w")
    first, second = (read_volume(Source(path, number), "t2w") for number in ("6", "10"))
    assert not np.array_equal(first.array, second.array)
    uid = second.notes[0].rpartition("UID ")[2]
    np.testing.assert_array_equal(read_volume(Source(path, uid), "t2w").array, second.array)
    with pytest.raises(InputError, match=r"has no series 11; it holds series 3 .*: a localiser"):
        read_volume(Source(path, "11"), "t2w")


def test_sequences_of_two_studies_are_never_mixed(tmp_path, slices):
    source = save(tmp_path, slices(HBV) + changed(slices(ADC), StudyInstanceUID="1.2.3"))
    with pytest.raises(InputError, match="holds several studies"):
        read_volume(source, "adc")


def test_swapped_series_are_refused(real_data):
    path = real_data / "prostatex/ProstateX-0000.zip"
    with pytest.raises(InputError, match=r"series 7 .* is an ADC map, but is given as hbv"):
        prepare_study(Case("a", Source(path), Source(path, "7"), Source(path, "8")), Preparation())


def test_a_missing_slice_is_named(real_data):
    with pytest.raises(
        InputError, match=r"missing-slice.zip, series 8 .* is missing: .*dcm lie 6.0 mm apart"
    ):
        read_volume(Source(real_data / "prostatex/missing-slice.zip"), "hbv")


def test_a_repeated_slice_is_named(tmp_path, slices):
    with pytest.raises(InputError, match="a slice is repeated: 004 and 019 have the same position"):
        read_volume(save(tmp_path, [*slices(ADC), slices(ADC)[4]]), "adc")


@pytest.mark.parametrize(
    ("shift_mm", "cause"),
    [(lambda place: 0.3 * place, "sheared by 5.7 degrees"), (lambda place: place == 5, "not evenly spaced")],
)
def test_slices_that_form_no_grid_are_refused(tmp_path, slices, shift_mm, cause):
    datasets = slices(ADC)
    for place, dataset in enumerate(datasets):
        dataset.ImagePositionPatient[0] = round(dataset.ImagePositionPatient[0] + shift_mm(place), 5)
    with pytest.raises(InputError, match=cause):
        read_volume(save(tmp_path, datasets), "adc")


@pytest.mark.parametrize("kept", [140, 300, 457, 700, 1500, 3000, 10_000, -2])
def test_a_truncated_last_slice_is_named(tmp_path, slices, kept):
    source = save(tmp_path, slices(ADC))
    (tmp_path / "018").write_bytes((tmp_path / "018").read_bytes()[:kept])
    with pytest.raises(InputError, match="018: is truncated or damaged"):
        read_volume(source, "adc")


def test_a_truncated_zip_is_refused(tmp_path, real_data):
    (tmp_path / "a.zip").write_bytes((real_data / "prostatex/missing-slice.zip").read_bytes()[:-5000])
    with pytest.raises(InputError, match=r"a.zip: cannot be opened; the zip may be truncated"):
        load_dataset(tmp_path / "a.zip")


def test_a_truncated_zip_among_others_fails_alone(tmp_path, slices):
    save(tmp_path / "loose", slices(ADC))
    (tmp_path / "half copied.zip").write_bytes(b"PK")
    sound, broken = load_dataset(tmp_path)
    assert (sound.adc, broken.case_id) == (Source(tmp_path / "loose", "7"), "half_copied")
    with pytest.raises(InputError, match=r"half copied.zip: cannot be opened"):
        prepare_study(broken, Preparation())


def test_slices_that_declare_a_huge_size_are_refused(tmp_path, slices):
    with pytest.raises(InputError, match="19x60000x60000 voxels is over the limit"):
        read_volume(save(tmp_path, changed(slices(ADC), Rows=60_000, Columns=60_000)), "adc")


@pytest.mark.parametrize("declared", [2**31, 2**40], ids=["one file", "in all"])
def test_an_archive_that_declares_a_huge_size_is_refused(tmp_path, declared):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("1.dcm", bytes(128) + b"DICM" + bytes(9000))
        archive.getinfo("1.dcm").file_size = declared
    with pytest.raises(InputError, match=f"a.zip.*: {declared:,} bytes is over the limit"):
        read_volume(Source(tmp_path / "a.zip"))


@pytest.mark.parametrize("storage", ["folders", "flat", "zip"])
def test_an_export_of_several_studies_becomes_one_case_each(tmp_path, slices, by_itk, storage):
    visits = [("007", "20200101"), ("007", "20210101"), ("../x y", "20200101")]
    series = [
        changed(
            slices(number),
            PatientID=patient,
            StudyDate=date,
            StudyInstanceUID=f"1.{visit}",
            SeriesInstanceUID=f"1.{visit}.{number}",
            RescaleSlope=visit,
        )
        for visit, (patient, date) in enumerate(visits, start=1)
        for number in (ADC, HBV)
    ]
    export = tmp_path / "export"
    for place, datasets in enumerate([[d for s in series for d in s]] if storage == "flat" else series):
        save(export / str(place), datasets)
    cases = load_dataset(zipped(export, tmp_path / "export.zip") if storage == "zip" else export)
    assert [(case.case_id, case.patient_id) for case in cases] == [
        ("_x_y", "../x y"),
        ("007_20200101", "007"),
        ("007_20210101", "007"),
    ]
    for case, visit in zip(cases, (3, 1, 2), strict=True):
        assert case.t2w is None
        assert_is(read_volume(case.adc, "adc"), by_itk[ADC], visit)


def test_a_deflated_file_is_read_and_limited_by_its_unpacked_size(tmp_path, slices, by_itk, monkeypatch):
    monkeypatch.setattr("cspca.data.dicom.containers.MAX_DICOM_FILE_BYTES", 2**20)
    datasets = slices(ADC)
    for dataset in datasets:
        dataset.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian
    save(tmp_path / "a", datasets)
    read = read_volume(Source(zipped(tmp_path / "a", tmp_path / "a.zip")), "adc")
    np.testing.assert_array_equal(read.array, sitk.GetArrayFromImage(by_itk[ADC]))
    source = save(tmp_path / "b", changed(datasets[:1], PixelData=bytes(2**23)))
    assert (source.path / "000").stat().st_size < 2**20
    with pytest.raises(InputError, match=r"000, unpacked.* over the limit"):
        read_volume(source, "adc")


def test_a_computed_high_b_image_is_not_judged_by_the_acquired_values_in_its_name(tmp_path, slices, by_itk):
    computed = changed(slices(HBV), SeriesDescription="ep2d_diff_b50_400_800_CALC_BVAL", SequenceName="")
    for dataset in computed:
        dataset.remove_private_tags()
    read = read_volume(save(tmp_path, computed + slices(ADC)), "hbv")
    np.testing.assert_array_equal(read.array, sitk.GetArrayFromImage(by_itk[HBV]))
    assert "b=50" not in read.notes[0]


def test_an_exponential_adc_map_alone_in_its_folder_is_not_taken_for_adc(tmp_path, slices):
    source = save(tmp_path, changed(slices(ADC), SeriesDescription="DWI_eADC"))
    with pytest.raises(InputError, match="looks like another diffusion map, but is given as adc"):
        read_volume(source, "adc")
    assert read_volume(replace(source, series=str(ADC)), "adc").array.any()


def test_two_masks_of_one_name_are_not_guessed_between(tmp_path, slices):
    save(tmp_path / "dicom", slices(ADC)[:2])
    for reader in ("first", "second"):
        (tmp_path / reader).mkdir()
        (tmp_path / reader / "scratch.nii.gz").touch()
        (tmp_path / reader / "ProstateX-0000_lesion.nii.gz").touch()
    with pytest.raises(InputError, match=r"first.*second|second.*first"):
        load_dataset(tmp_path)
    (tmp_path / "first/ProstateX-0000_lesion.nii.gz").unlink()
    assert load_dataset(tmp_path)[0].lesion.path.parent.name == "second"


def test_a_new_patient_does_not_move_a_mask_to_another_study(tmp_path, slices):
    def export(patient, visit):
        uids = {"StudyInstanceUID": f"1.{visit}", "SeriesInstanceUID": f"2.{visit}"}
        save(tmp_path / str(visit), changed(slices(ADC)[:2], PatientID=patient, StudyDate="", **uids))

    export("b", 1)
    export("b", 2)
    (tmp_path / "b_2_lesion.nii.gz").touch()
    before = load_dataset(tmp_path)
    export("a", 3)
    assert [case.adc.path.name for case in before if case.lesion] == ["2"]
    assert load_dataset(tmp_path)[1:] == before
