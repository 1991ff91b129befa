"""Choosing each sequence among DICOM series."""

import struct
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.dicom.kinds import kind_of
from cspca.data.dicom.series import list_series
from cspca.data.images import read_volume
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from tests.data.builders import assert_same_grid
from tests.data.dicom_builders import (
    ADC,
    CORONAL,
    HBV,
    MULTI_B,
    SIEMENS_B,
    T2W,
    assert_is,
    at_b,
    changed,
    doubled_b,
    enhanced,
    rebranded,
    save,
    shell_of,
)


@pytest.mark.parametrize(("sequence", "number"), [("t2w", T2W), ("hbv", HBV), ("adc", ADC)])
def test_the_right_series_is_chosen_and_read_as_itk_reads_it(real_data, by_itk, sequence, number):
    volume = read_volume(Source(real_data / "prostatex/ProstateX-0000.zip"), sequence)
    assert_is(volume, by_itk[number])
    assert volume.notes[0].startswith(f"series {number} (")


def test_series_are_known_without_their_descriptions(tmp_path, slices, by_itk):
    source = save(
        tmp_path, changed(slices(T2W) + slices(CORONAL) + slices(ADC) + slices(HBV), SeriesDescription="x")
    )
    for sequence, number in (("t2w", T2W), ("hbv", HBV), ("adc", ADC)):
        assert_is(read_volume(source, sequence), by_itk[number])


@pytest.mark.parametrize("as_enhanced", [False, True])
def test_the_highest_b_value_is_taken_and_recorded(tmp_path, slices, by_itk, as_enhanced):
    multi_b = doubled_b(slices(MULTI_B))
    volume = read_volume(
        save(tmp_path, slices(ADC) + ([enhanced(multi_b)] if as_enhanced else multi_b)), "hbv"
    )
    np.testing.assert_array_equal(volume.array, shell_of(multi_b, 800))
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


def test_a_separate_high_b_series_goes_before_a_multi_b_one_unless_its_b_is_too_low(tmp_path, slices, by_itk):
    multi_b = doubled_b(slices(MULTI_B))
    source = save(tmp_path, multi_b + changed(slices(HBV), DiffusionBValue=1400))
    assert_is(read_volume(source, "hbv"), by_itk[HBV])
    source = save(tmp_path, multi_b + changed(slices(HBV), DiffusionBValue=1000))
    np.testing.assert_array_equal(read_volume(source, "hbv").array, shell_of(multi_b, 800))


def test_b800_is_taken_as_it_is_only_when_it_is_named(tmp_path, slices):
    multi_b = slices(MULTI_B)
    for dataset in multi_b:
        dataset.remove_private_tags()  # The sequence's name still tells.
    with pytest.raises(InputError, match=r"has only b=800; the HBV needs b=1000 or more.*#b=800"):
        read_volume(save(tmp_path / "alone", at_b(multi_b, 800)), "hbv")
    source = save(tmp_path / "all", multi_b)
    assert read_volume(source, "hbv").notes[-1] == "computed at b=1400 from b=50, 400, 800"
    for named in (replace(source, series="6"), replace(source, b_value="800")):
        np.testing.assert_array_equal(read_volume(named, "hbv").array, shell_of(multi_b, 800))


@pytest.mark.parametrize(
    ("number", "description", "attributes", "kind"),
    [
        *[(HBV, name, {}, "hbv") for name in ("sB1400", "sb-1400", "DIFF bv1400", "Ax FOCUS DWI 1400")],
        *[(HBV, name, {}, "hbv") for name in ("DWIb2000", "dwi_1500b", "cDWI", "DWI b50 800 1400")],
        (HBV, "DWI 3mm 128x1400", {}, "diffusion with no high b-value stated"),
        *[(ADC, name, {"DiffusionBValue": 1500}, "adc") for name in ("ADCmap", "ADC1500", "dADC b1500")],
        (ADC, "mono-exponential ADC", {}, "adc"),
        *[(ADC, name, {}, "another diffusion map") for name in ("ExpADC", "eADC", "ep2d_diff_EXP")],
        (
            ADC,
            "ADC",
            {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "DIFFUSION_ATTNTD"]},
            "another diffusion map",
        ),
        *[(T2W, name, {}, "fat-suppressed") for name in ("AX T2FS", "t2_tse_fs_tra", "T2 SPAIR", "T2FatSat")],
        (T2W, "Ax T2", {"ScanOptions": ["FAST_GEMS", "FS"]}, "fat-suppressed"),
        *[(T2W, name, {}, "a T2 map") for name in ("T2map", "t2_tse_mapping", "T2_Images")],
        *[(T2W, name, {}, "t2w") for name in ("Ax T2 FSE", "T2FRFSE", "t2_tse_tra_FA120", "T2W_TSE SB 20")],
    ],
)
def test_series_are_known_by_the_names_that_sites_give(
    tmp_path, slices, number, description, attributes, kind
):
    (series,) = list_series(save(tmp_path, rebranded(slices(number)[:1], description, **attributes)).path)
    assert kind_of(series) == kind


def test_a_t2_map_is_not_taken_unasked_even_alone(tmp_path, slices):
    echoes = [each for ms in (40, 80, 120) for each in changed(slices(T2W)[:2], EchoTime=ms)]
    with pytest.raises(InputError, match="looks like a T2 map, but is given as t2w"):
        read_volume(save(tmp_path, echoes), "t2w")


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


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"PatientID": "B"}, "another patient"),
        ({"StudyInstanceUID": "1.2", "FrameOfReferenceUID": "1.3"}, "another study"),
        ({"StudyInstanceUID": "1.2"}, ""),
        ({"FrameOfReferenceUID": "1.3"}, ""),
    ],
)
def test_diffusion_must_be_of_the_same_man_and_visit(tmp_path, slices, prostatex_case, attributes, cause):
    other = save(tmp_path, changed(slices(HBV) + slices(ADC), **attributes))
    case = replace(prostatex_case, hbv=other, adc=other)
    if not cause:
        assert prepare_study(case, Preparation()).signal.keys() == {"t2w", "hbv", "adc"}
        return
    with pytest.raises(InputError, match=rf"series 8 .*: is of {cause} than .*0000.zip, series 4"):
        prepare_study(case, Preparation())


def test_swapped_series_are_refused(real_data):
    path = real_data / "prostatex/ProstateX-0000.zip"
    with pytest.raises(InputError, match=r"series 7 .* is an ADC map, but is given as hbv"):
        prepare_study(Case("a", Source(path), Source(path, "7"), Source(path, "8")), Preparation())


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
