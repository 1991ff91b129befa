import gzip
import tracemalloc
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.images import read_volume
from cspca.data.sources import Source
from tests.data.builders import assert_same_grid, grid_around, save_nifti, stored_as

GRID = grid_around(size=(20, 24, 10))
VALUES = np.random.default_rng(0).uniform(0, 1000, GRID.shape).astype(np.float32)
FORMATS = [
    (".nii", False),
    (".nii.gz", True),
    (".mha", False),
    (".mha", True),
    (".nrrd", False),
    (".nrrd", True),
]


def read_image(path):
    return read_volume(Source(path)).image()


def assert_is_the_image(image, values=VALUES, grid=GRID):
    assert_same_grid(Grid.of(image), grid)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), values)


@pytest.mark.parametrize(("suffix", "compress"), FORMATS)
def test_each_format_gives_what_itk_wrote(tmp_path, suffix, compress):
    image = stored_as(GRID.image(VALUES), (1, 2, 0), (True, False, False))
    sitk.WriteImage(image, path := tmp_path / f"étude 1{suffix}", compress)
    assert_is_the_image(read_image(path), sitk.GetArrayFromImage(image), Grid.of(image))


def test_real_files_are_read_as_itk_reads_them(real_data):
    paths = [*real_data.glob("picai_study/*/*.nii.gz"), *real_data.glob("prostate158/*/*/*.nii.gz")]
    assert len(paths) == 12
    for path in paths:
        expected = sitk.ReadImage(path)
        assert_is_the_image(read_image(path), sitk.GetArrayFromImage(expected), Grid.of(expected))


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_a_trailing_axis_of_length_one_is_dropped(tmp_path, suffix):
    if suffix == ".nii.gz":
        path = save_nifti(tmp_path / "a.nii.gz", VALUES[None], GRID.affine)
    else:
        sitk.WriteImage(sitk.JoinSeries([GRID.image(VALUES)]), path := tmp_path / f"a{suffix}")
    assert_is_the_image(read_image(path))


@pytest.mark.parametrize("suffix", [".nii", ".mha", ".nrrd"])
@pytest.mark.parametrize("join", [sitk.JoinSeries, sitk.Compose, lambda images: images[0][:, :, 0]])
def test_anything_but_one_volume_is_refused(tmp_path, suffix, join):
    sitk.WriteImage(join([GRID.image(VALUES)] * 2), path := tmp_path / f"a{suffix}")
    with pytest.raises(InputError, match=f"a{suffix}: has the shape .* one 3D volume is needed"):
        read_image(path)


def test_nifti_scaling_byte_order_and_units_are_applied(tmp_path):
    stored = VALUES.astype(">i2")
    in_metres = np.diag([-1e-3, -1e-3, 1e-3, 1]) @ GRID.affine
    nifti = nib.Nifti1Image(stored.T, in_metres, nib.Nifti1Header(endianness=">"), dtype=">i2")
    nifti.header.set_xyzt_units("meter")
    nib.save(nifti, tmp_path / "plain.nii")
    assert_is_the_image(read_image(tmp_path / "plain.nii"), stored)
    nifti.header.set_slope_inter(0.5, 7)
    nib.save(nifti, tmp_path / "scaled.nii")
    assert_is_the_image(read_image(tmp_path / "scaled.nii"), stored * 0.5 + 7)


def test_a_compressed_big_endian_mha_is_read(tmp_path):
    voxels = zlib.compress(np.arange(24, dtype=">i2").tobytes())
    header = "NDims = 3\nDimSize = 4 3 2\nElementType = MET_SHORT\nBinaryDataByteOrderMSB = True\n"
    header += f"CompressedData = True\nCompressedDataSize = {len(voxels)}\nElementDataFile = LOCAL\n"
    (tmp_path / "a.mha").write_bytes(header.encode() + voxels)
    assert sitk.GetArrayFromImage(read_image(tmp_path / "a.mha")).ravel().tolist() == list(range(24))


def test_an_affine_rounded_to_three_decimals_is_mended(tmp_path):
    image = read_image(save_nifti(tmp_path / "a.nii", VALUES, GRID.affine.round(3)))
    direction = np.reshape(image.GetDirection(), (3, 3))
    np.testing.assert_allclose(direction.T @ direction, np.eye(3), atol=1e-12)
    assert_is_the_image(image)


def test_real_shear_is_refused(tmp_path):
    affine = np.diag([1.0, 1, 3, 1])
    affine[1, 2] = 3 * np.tan(np.radians(5))
    with pytest.raises(InputError, match=r"a.nii: its axes are sheared by 5.0 degrees"):
        read_image(save_nifti(tmp_path / "a.nii", VALUES, affine))


def test_a_nifti_without_orientation_is_refused(tmp_path):
    nib.save(nib.Nifti1Image(VALUES, None), tmp_path / "a.nii")
    with pytest.raises(InputError, match=r"a.nii: its header states no orientation"):
        read_image(tmp_path / "a.nii")


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_is_refused(tmp_path, suffix, value):
    values = VALUES.copy()
    values[3, 4, 5:7] = value
    sitk.WriteImage(GRID.image(values), path := tmp_path / f"a{suffix}")
    with pytest.raises(InputError, match=f"a{suffix}: holds NaN or infinity in 2 voxels"):
        read_image(path)


@pytest.mark.parametrize(("suffix", "compress"), FORMATS)
@pytest.mark.parametrize("kept", [0, 100, 9000, -20])
def test_a_truncated_file_is_refused(tmp_path, suffix, compress, kept):
    sitk.WriteImage(GRID.image(VALUES), path := tmp_path / f"a{suffix}", compress)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"a{suffix}: cannot be read; it may be truncated"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_a_changed_byte_in_a_compressed_file_is_refused(tmp_path, suffix):
    sitk.WriteImage(GRID.image(VALUES), path := tmp_path / f"a{suffix}", True)
    content = bytearray(path.read_bytes())
    content[9000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"a{suffix}: cannot be read"):
        read_image(path)


@pytest.mark.parametrize(("surplus", "cause"), [(100_000, "CRC"), (2**21, "follow the voxels")])
def test_damage_that_lengthens_a_gzip_stream_is_refused(tmp_path, surplus, cause):
    GRID.write_nifti(path := tmp_path / "a.nii.gz", VALUES)
    sound = path.read_bytes()
    plain = gzip.decompress(sound)
    path.write_bytes(gzip.compress(plain[:9000] + bytes(surplus) + plain[9000:])[:-8] + sound[-8:])
    with pytest.raises(InputError, match=cause):
        read_image(path)


def test_a_nifti_with_no_offset_in_several_padded_gzip_members_is_read(tmp_path):
    plain = bytearray(GRID.nifti(VALUES).to_bytes())
    plain[108:112] = bytes(4)  # vox_offset
    (path := tmp_path / "a.nii.gz").write_bytes(
        b"".join(map(gzip.compress, (plain[:100], plain[100:9000], plain[9000:], bytes(512))))
    )
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(path)), VALUES)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha"])
def test_a_file_that_is_inflated_in_many_pieces_is_read_whole(tmp_path, suffix):
    values = np.random.default_rng(0).integers(999, size=(9, 301, 303), dtype=np.uint16)
    values[3:7] = 0
    sitk.WriteImage(sitk.GetImageFromArray(values), path := tmp_path / f"a{suffix}", True)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(path)), values)


@pytest.mark.parametrize("slices", [b"9", b"11"])
def test_compressed_voxels_must_match_the_size_in_the_header(tmp_path, slices):
    sitk.WriteImage(GRID.image(VALUES), path := tmp_path / "a.mha", True)
    path.write_bytes(path.read_bytes().replace(b"DimSize = 20 24 10", b"DimSize = 20 24 " + slices))
    with pytest.raises(InputError, match="do not match the size in its header"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_itk_reads_what_was_written_and_the_bytes_repeat(tmp_path, suffix):
    first, second = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    GRID.write_nifti(first, VALUES)
    GRID.write_nifti(second, VALUES)
    assert_is_the_image(sitk.ReadImage(first))
    assert first.read_bytes() == second.read_bytes()


def huge_nifti():
    header = nib.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    return gzip.compress(header.binaryblock + bytes(100))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.nii.gz", huge_nifti()),
        ("a.mha", b"NDims = 3\nDimSize = 2000 2000 2000\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"),
        (
            "a.nrrd",
            b"NRRD0004\ntype: float\ndimension: 3\nsizes: 2000 2000 2000\nendian: little\nencoding: raw\n\n",
        ),
    ],
    ids=["nifti", "mha", "nrrd"],
)
def test_a_huge_header_is_refused_before_memory_is_taken(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    tracemalloc.start()
    with pytest.raises(InputError, match=f"{name}: 2000x2000x2000 voxels is over the limit"):
        read_image(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_four_times_the_largest_picai_scan_is_read(tmp_path):
    sitk.WriteImage(sitk.Image(2048, 2048, 27, sitk.sitkUInt8), tmp_path / "a.mha")
    assert read_image(tmp_path / "a.mha").GetSize() == (2048, 2048, 27)


@pytest.mark.parametrize("compress", [False, True])
def test_an_mhd_is_read_with_the_voxels_beside_it(tmp_path, compress):
    sitk.WriteImage(GRID.image(VALUES), path := tmp_path / "a b.mhd", compress)
    assert_is_the_image(read_image(path))
    (voxels,) = tmp_path.glob("*raw")
    voxels.write_bytes(voxels.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"a b.mhd: cannot be read; it may be truncated"):
        read_image(path)
    voxels.unlink()
    with pytest.raises(InputError, match=f"its voxels are in {voxels.name}, which is not beside it"):
        read_image(path)


def test_an_mhd_cannot_name_a_file_in_another_folder(tmp_path):
    sitk.WriteImage(GRID.image(VALUES), tmp_path / "a.mhd")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.mhd").write_text((tmp_path / "a.mhd").read_text().replace("a.raw", "../a.raw"))
    with pytest.raises(InputError, match="in one file beside it"):
        read_image(tmp_path / "sub/a.mhd")


def test_a_file_of_another_kind_is_refused(tmp_path):
    np.savez(tmp_path / "softmax.npz", VALUES)
    with pytest.raises(InputError, match=r"softmax.npz: is not NIfTI, MHA or NRRD"):
        read_image(tmp_path / "softmax.npz")
