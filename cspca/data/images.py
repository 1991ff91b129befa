"""The one place where images enter."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from isal import isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from analysis.errors import InputError
from analysis.nifti import GZIP_ERRORS, read_voxels
from analysis.prepared import SEQUENCES
from cspca.data.dicom.choice import choose
from cspca.data.dicom.series import Catalogue, list_series
from cspca.data.dicom.stack import read_series
from cspca.data.limits import check_voxels
from cspca.data.sources import Source, image_stem
from cspca.data.stacks import stacked_sequences, volume_index
from cspca.data.volume import Volume, checked_volume

_MM_PER_NIFTI_UNIT = {1: 1000.0, 3: 0.001}  # Metres and microns.
_MHA_TRUE = (b"true", b"t", b"1")
_READ_ERRORS = (*GZIP_ERRORS, ValueError, KeyError, RuntimeError, ImageFileError, HeaderDataError)
_INFLATED_AT_ONCE = 2**16


def read_volume(source: Source, sequence: str = "", catalogue: Catalogue = list_series) -> Volume:
    """`sequence` says which series to take where `source` holds several."""
    path = source.path
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    try:
        if path.is_dir() or not image_stem(path):
            return read_series(choose(catalogue(path), source, sequence))
        return (
            _read_with_itk(path) if path.suffix.lower() in (".mha", ".nrrd") else _read_nifti(path, sequence)
        )
    except InputError:
        raise
    except _READ_ERRORS as error:
        cause = str(error).strip().splitlines()[-1:]
        raise InputError(
            f"{path}: cannot be read; it may be truncated or damaged ({''.join(cause)})"
        ) from error


def _check_size(size: Sequence[int], path: Path) -> None:
    check_voxels(size, path)
    if len(size) < 3 or min(size) < 1 or any(length != 1 for length in size[3:]):
        raise InputError(f"{path}: has the shape {'x'.join(map(str, size))}; one 3D volume is needed")


def _read_nifti(path: Path, sequence: str) -> Volume:
    """By nibabel, because ITK refuses a slightly skewed affine and overlooks missing bytes."""
    nifti = nib.load(path)
    if not isinstance(nifti, nib.Nifti1Image):
        raise InputError(f"{path}: is not a NIfTI volume")
    header = nifti.header
    description = header["descrip"].item().decode(errors="replace")
    is_stack = bool(stacked_sequences(description)) and nifti.shape[3:] == (len(SEQUENCES),)
    _check_size(nifti.shape[:3] if is_stack else nifti.shape, path)
    if not (header["sform_code"] or header["qform_code"]):
        raise InputError(f"{path}: its header states no orientation, so left and right are unknown")
    array = read_voxels(path, nifti)
    mm = _MM_PER_NIFTI_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    affine = np.diag([-mm, -mm, mm, 1]) @ header.get_best_affine()
    if is_stack:
        array = array[volume_index(description, sequence, path)].copy()
    return checked_volume(array.reshape(nifti.shape[2::-1]), affine, str(path), description)


def _read_with_itk(path: Path) -> Volume:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    _check_size(size if components == 1 else (*size, components), path)
    array = (
        _mha_voxels(path, reader)
        if path.suffix.lower() == ".mha"
        else sitk.GetArrayFromImage(reader.Execute())
    )
    axes = np.reshape(reader.GetDirection(), (len(size), len(size))) * reader.GetSpacing()
    affine = nib.affines.from_matvec(axes[:3, :3], reader.GetOrigin()[:3])
    return checked_volume(array.reshape(size[2::-1]), affine, str(path))


def _mha_voxels(path: Path, reader: sitk.ImageFileReader) -> np.ndarray:
    """Compressed voxels are inflated here, because ITK returns an image even when that fails."""
    with path.open("rb") as stream:
        header = {}
        while b"elementdatafile" not in header and (line := stream.readline()):  # Always the last field.
            key, _, value = line.lower().partition(b"=")
            header[key.strip()] = value.strip()
        if header.get(b"elementdatafile") != b"local":
            raise ValueError("its voxels are not in the file itself")
        if header.get(b"compresseddata") not in _MHA_TRUE:
            return sitk.GetArrayFromImage(reader.Execute())
        byte_order = header.get(b"binarydatabyteordermsb", header.get(b"elementbyteordermsb"))
        dtype = sitk.GetArrayFromImage(sitk.Image(1, 1, reader.GetPixelID())).dtype
        voxels = _inflate(stream, math.prod(reader.GetSize()) * dtype.itemsize)
    return voxels.view(dtype.newbyteorder(">" if byte_order in _MHA_TRUE else "<"))


def _inflate(stream: BinaryIO, length: int) -> np.ndarray:
    """Exactly `length` bytes, inflated in pieces so that the image is held only once."""
    inflater = isal_zlib.decompressobj(isal_zlib.MAX_WBITS | 32)  # With a zlib or a gzip header.
    voxels, filled = np.empty(length, np.uint8), 0
    while filled <= length and not inflater.eof and (compressed := stream.read(_INFLATED_AT_ONCE)):
        piece = inflater.decompress(compressed, length + 1 - filled)
        voxels.data[filled : filled + len(piece)] = piece[: length - filled]
        filled += len(piece)
    if filled != length or not inflater.eof:
        raise ValueError("its voxels do not match the size in its header")
    return voxels
