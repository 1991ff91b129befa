"""Reading a DICOM series into a volume."""

import random
import zipfile
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, RLELossless

from analysis.errors import InputError
from cspca.data.dataset import load_dataset
from cspca.data.images import read_volume
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from tests.data.builders import assert_same_study, zipped
from tests.data.dicom_builders import ADC, assert_is, changed, enhanced, item, save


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


def test_a_missing_slice_is_named(real_data):
    with pytest.raises(
        InputError, match=r"missing-slice.zip, series 8 .* is missing: .*dcm lie 6.0 mm apart"
    ):
        read_volume(Source(real_data / "prostatex/missing-slice.zip"), "hbv")


@pytest.mark.parametrize("copies", [slice(4, 5), slice(None)], ids=["one slice", "all"])
def test_slices_that_were_exported_twice_count_once(tmp_path, slices, by_itk, copies):
    again = changed(slices(ADC)[copies], SOPInstanceUID="1.2.3")
    assert_is(read_volume(save(tmp_path, slices(ADC) + again), "adc"), by_itk[ADC])


def test_another_image_at_a_slices_position_is_named(tmp_path, slices):
    other = changed(slices(ADC)[4:5], PixelData=slices(ADC)[5].PixelData)
    with pytest.raises(InputError, match="a slice is repeated: 004 and 019 have the same position but other"):
        read_volume(save(tmp_path, slices(ADC) + other), "adc")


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
