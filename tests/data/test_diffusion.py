"""Shells and directions as each maker stores them, and the HBV and ADC that are computed from them."""

import shutil
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom.uid import generate_uid

from analysis.errors import InputError
from cspca.cli import main
from cspca.data.cohort import prepare_cohort
from cspca.data.dataset import load_dataset
from cspca.data.geometry import resampled
from cspca.data.images import read_volume
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from tests.data.builders import PROSTATEX_CONTRAST, grid_around, lesion_contrast, save_nifti
from tests.data.dicom_builders import (
    HBV,
    MULTI_B,
    T2W,
    assert_is,
    at_b,
    changed,
    enhanced,
    height,
    item,
    rebranded,
    save,
)
from tests.needs import require

AXES = np.eye(3).tolist()
GRID = grid_around(size=(6, 5, 4))


def private(dataset, group, creator, *elements):
    if creator:
        dataset.add_new((group, 0x10), "LO", creator)
    for offset, vr, value in elements:
        dataset.add_new((group, 0x1000 + offset), vr, value)


def ge(dataset, b, gradient, creators=("GEMS_PARM_01", "GEMS_ACQU_01")):
    private(dataset, 0x43, creators[0], (0x39, "IS", [b, 8, 0, 0]))
    private(dataset, 0x19, creators[1], *((0xBB + axis, "DS", gradient[axis]) for axis in range(3)))


def toshiba(dataset, b, gradient):
    if b:
        dataset.DiffusionBValue, dataset.DiffusionGradientOrientation = b, gradient


def canon(dataset, b, gradient):
    if b:
        dataset.DiffusionBValue, dataset.ImageComments = b, "b={}({:.3f},{:.3f},{:.3f})".format(b, *gradient)


def philips(dataset, b, gradient):
    private(dataset, 0x2001, "Philips Imaging DD 001", (0x03, "FL", b))
    private(dataset, 0x2005, "Philips MR Imaging DD 001", *((0xB0 + n, "FL", gradient[n]) for n in range(3)))
    dataset.DiffusionBValue = b


def united_imaging(dataset, b, gradient):
    private(dataset, 0x65, "Image Private Header", (0x09, "FD", b), (0x37, "FD", gradient))


def siemens_untyped(dataset, b, gradient):
    elements = (0x0C, "OB", b"%-4d" % b), (0x0E, "OB", struct.pack("<3d", *gradient))
    private(dataset, 0x19, "SIEMENS MR HEADER", *elements)


MAKERS = {
    "GE MEDICAL SYSTEMS": ge,
    "GE": lambda *stated: ge(*stated, creators=("", "")),
    "TOSHIBA_MEC": toshiba,
    "CANON_MEC": canon,
    "Philips": philips,
    "UIH": united_imaging,
    "SIEMENS": siemens_untyped,
}


def scan(slices, maker, volumes):
    """One series from each volume's (b, gradient, gain): a multiple of the HBV, or for b=0 of b=50."""
    datasets = []
    for b, gradient, gain in volumes:
        images = sorted(slices(HBV), key=height) if b else at_b(slices(MULTI_B), 50)
        for dataset in rebranded(images, maker=maker):
            dataset.PixelData = (dataset.pixel_array * gain).astype("<u2").tobytes()
            dataset.InstanceNumber, dataset.SOPInstanceUID = len(datasets) + 1, generate_uid()
            MAKERS[maker](dataset, b, gradient)
            datasets.append(dataset)
    return changed(datasets, SeriesInstanceUID="1.2.3", SeriesNumber=3, BitsStored=16, HighBit=15)


def directions(b_values=(1400, 1400, 1400)):
    """Their gains have a geometric mean of 12."""
    return [(0, [0, 0, 0], 12), *zip(b_values, AXES, (9, 12, 16), strict=True)]


@pytest.mark.parametrize("maker", MAKERS)
def test_each_makers_directions_give_their_geometric_mean(tmp_path, slices, by_itk, maker):
    volume = read_volume(save(tmp_path, scan(slices, maker, directions((1395, 1400, 1405)))), "hbv")
    assert_is(volume, by_itk[HBV], 12)
    assert volume.notes[0].endswith("b=1400 taken from 0, 1400")


@pytest.mark.parametrize("maker", ["GE", "Philips", "UIH", "SIEMENS"])
def test_the_scanners_trace_goes_before_its_directions(tmp_path, slices, by_itk, maker):
    volumes = [*directions(), (1400, [0, 0, 0], 13)]
    assert_is(read_volume(save(tmp_path, scan(slices, maker, volumes)), "hbv"), by_itk[HBV], 13)


def test_a_trace_series_goes_before_a_directional_one(tmp_path, slices, by_itk):
    trace = scan(slices, "Philips", [(0, [0, 0, 0], 1), (1400, [0, 0, 0], 13)])
    datasets = scan(slices, "Philips", directions()[1:]) + changed(trace, SeriesInstanceUID="1.2.4")
    assert_is(read_volume(save(tmp_path, datasets), "hbv"), by_itk[HBV], 13)


def test_directions_in_an_enhanced_file(tmp_path, slices, by_itk):
    merged = enhanced(scan(slices, "SIEMENS", directions()))
    for groups in merged.PerFrameFunctionalGroupsSequence:
        groups.MRDiffusionSequence[0].DiffusionGradientDirectionSequence = item()
    assert_is(read_volume(save(tmp_path, [merged]), "hbv"), by_itk[HBV], 12)


def test_what_cannot_be_sorted_is_refused_by_its_cause(tmp_path, slices):
    with pytest.raises(InputError, match=r"an image is missing or repeated: the slice of .* has 2 at this"):
        read_volume(save(tmp_path / "gap", scan(slices, "Philips", directions())[:-1]), "hbv")
    with pytest.raises(InputError, match="holds 3 volumes, and no b-values that tell them apart"):
        read_volume(save(tmp_path / "bare", rebranded(slices(MULTI_B), "DWI b1400")), "hbv")
    with pytest.raises(InputError, match="their b-values may have been overwritten"):
        read_volume(save(tmp_path / "same", changed(slices(MULTI_B), DiffusionBValue=1400)), "hbv")


@pytest.mark.parametrize("maker", ["GE MEDICAL SYSTEMS", "TOSHIBA_MEC", "CANON_MEC", "Philips", "UIH"])
def test_dcm2niix_agrees_and_its_files_are_read(tmp_path, slices, maker):
    require(shutil.which("dcm2niix"), "dcm2niix")
    source = save(tmp_path / "dicom", scan(slices, maker, directions()))
    subprocess.run(["dcm2niix", "-z", "n", "-f", "dwi", "-o", tmp_path, source.path], check=True)
    assert sorted(np.loadtxt(tmp_path / "dwi.bval")) == [0, 1400, 1400, 1400]
    for sequence in ("hbv", "adc"):
        ours, theirs = read_volume(source, sequence), read_volume(Source(tmp_path / "dwi.nii"), sequence)
        np.testing.assert_allclose(
            resampled(theirs, ours.grid, nearest=True), ours.array, rtol=1e-4, atol=0.01
        )


def decay(folder, b_values, adc=1.2e-3, stated=None):
    signal = np.stack([np.full(GRID.shape, 500.0) * np.exp(-b * adc) for b in b_values])
    (folder / "dwi.bval").write_text(" ".join(map(str, b_values)) if stated is None else stated)
    return Source(save_nifti(folder / "dwi.nii.gz", signal, GRID.affine))


def test_a_known_decay_gives_its_adc_and_its_signal_at_any_b(tmp_path):
    adc = np.random.default_rng(0).uniform(0.4e-3, 3e-3, GRID.shape)
    source = decay(tmp_path, [800, 0, 100], adc)
    np.testing.assert_allclose(read_volume(source, "adc").array, 1e6 * adc, rtol=1e-5)
    for asked, b in (("", 1400), ("2000", 2000)):
        computed = read_volume(replace(source, b_value=asked), "hbv")
        np.testing.assert_allclose(computed.array, 500 * np.exp(-b * adc), rtol=1e-5)


def test_where_there_is_no_signal_nothing_bright_is_computed(tmp_path):
    signal = np.random.default_rng(0).integers(0, 4, (3, *GRID.shape)).astype(np.int16)
    signal[:, 0], signal[:, 1] = np.reshape([[900, 500, 250], [20, 0, 30]], (2, 3, 1, 1))
    source = decay(tmp_path, [50, 400, 800])
    save_nifti(source.path, signal, GRID.affine)
    hbv, adc = (read_volume(source, name).array for name in ("hbv", "adc"))
    assert not hbv[2:].any()
    assert not adc[1:].any()
    assert hbv[1].max() <= 30 < hbv[0].min()


@pytest.mark.parametrize(
    ("b_values", "stated", "cause"),
    [
        ([0, 800], "0 400 800", "has 2 volumes, but dwi.bval has 3 b-values"),
        ([0, 800], "b0 b800", "dwi.bval: holds something other than numbers"),
        ([0, 100], None, "has only b=0, 100"),
        ([50], None, "has only b=50"),
    ],
)
def test_a_4d_file_that_gives_no_hbv_is_refused(tmp_path, b_values, stated, cause):
    with pytest.raises(InputError, match=cause):
        read_volume(decay(tmp_path, b_values, stated=stated), "hbv")


def test_a_4d_file_without_b_values_asks_for_them(tmp_path):
    sitk.WriteImage(sitk.JoinSeries([sitk.Image(4, 4, 4, sitk.sitkInt16)] * 2), tmp_path / "dwi.nii")
    with pytest.raises(InputError, match=r"or the b-values in dwi.bval beside it"):
        read_volume(Source(tmp_path / "dwi.nii"), "hbv")


def test_a_study_with_only_low_b_values_is_completed_and_marked(tmp_path, slices, prostatex_case):
    save(tmp_path / "dicom", slices(T2W) + slices(MULTI_B))
    masks = ["--gland", str(prostatex_case.gland), "--lesion", str(prostatex_case.lesion)]
    assert main(["index", str(tmp_path / "dicom"), "--out", str(tmp_path / "manifest.csv"), *masks]) == 0
    (case,) = load_dataset(tmp_path)
    study = prepare_study(case, Preparation())
    assert lesion_contrast(study)[1:] == pytest.approx([0.567, -0.232], abs=0.003)
    assert lesion_contrast(study)[2] == pytest.approx(PROSTATEX_CONTRAST[2], abs=0.02)
    assert np.median(study.signal["adc"][study.gland]) == pytest.approx(1442, abs=5)
    assert {"hbv: computed at b=1400 from b=50, 400, 800", "adc: computed from b=50, 400, 800"} < {
        *study.notes
    }

    for _ in ("cold", "warm"):
        (without_adc,) = prepare_cohort([replace(case, adc=None)], Preparation(), tmp_path / "cache")
        assert without_adc.notes == study.notes

    assert main(["stack", str(tmp_path), "--out", str(tmp_path / "stacks")]) == 0
    stacked = prepare_study(load_dataset(tmp_path / "stacks")[0], Preparation())
    assert stacked.notes == ("hbv: computed before it was stacked", "adc: computed before it was stacked")
