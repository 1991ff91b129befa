"""The one place where images enter."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from isal import isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from analysis.errors import InputError, WriteError
from analysis.nifti import GZIP_ERRORS, read_voxels
from analysis.prepared import SEQUENCES
from cspca.data.b_value_files import read_gradients
from cspca.data.dicom.choice import choose
from cspca.data.dicom.series import Catalogue, list_series
from cspca.data.dicom.stack import read_series, shells_of
from cspca.data.diffusion import Shells, fitted_adc, high_b_image, shell_of_each, trace
from cspca.data.limits import check_voxels
from cspca.data.segments.choice import chosen_mask
from cspca.data.segments.dicom import read_dicom_mask
from cspca.data.segments.label_maps import numbered_segments, slicer_numbers, slicer_segments
from cspca.data.sources import B_MARK, SEGMENT_MARK, TOGETHER, Source, b_value_file, voxel_file
from cspca.data.stacks import stack_notes, stacked_sequences, volume_index
from cspca.data.volume import Volume, checked_volume

_DIFFUSION = ("hbv", "adc")
_ITK_SUFFIXES = (".mha", ".mhd", ".nrrd")
_MM_PER_NIFTI_UNIT = {1: 1000.0, 3: 0.001}  # Metres and microns.
_MHA_TRUE = (b"true", b"t", b"1")
_READ_ERRORS = (*GZIP_ERRORS, ValueError, KeyError, RuntimeError, ImageFileError, HeaderDataError)
_INFLATED_AT_ONCE = 2**16


def read_volume(source: Source, sequence: str = "", catalogue: Catalogue = list_series) -> Volume:
    """`sequence`, a column of the manifest, says what to take where `source` holds several things."""
    if sequence in ("gland", "lesion"):
        return read_mask(source, sequence)
    if source.image is not None:
        return _from_memory(source.image, source.path, sequence)
    if sequence and (source.segment or (source.b_value and sequence != "hbv")):
        raise InputError(f"{source}: {SEGMENT_MARK} is for masks, and {B_MARK} for the HBV")
    with _named_if_damaged(source.path):
        if source.is_dicom:
            series = choose(catalogue(source.path), source, sequence)
            shells, read_whole = shells_of(series), partial(read_series, series)
        else:
            shells = read_shells(source, sequence) if sequence in _DIFFUSION else None
            read_whole = partial(_read_file, source.path, sequence)
        if shells and sequence == "hbv":
            return high_b_image(shells, source)
        if shells and sequence == "adc" and len(shells.b_values) > 1:
            return fitted_adc(shells)
        if source.b_value:
            raise InputError(f"{source}: states no b-values to choose from")
        return read_whole()


def read_shells(source: Source, sequence: str, catalogue: Catalogue = list_series) -> Shells | None:
    """The diffusion scan that `source` names, if its b-values are known."""
    if source.image is not None:
        return None
    with _named_if_damaged(source.path):
        if source.is_dicom:
            return shells_of(choose(catalogue(source.path), source, sequence))
        is_nifti = source.path.suffix.lower() not in _ITK_SUFFIXES
        return _nifti_shells(source.path) if is_nifti and b_value_file(source.path).is_file() else None


def read_mask(source: Source, role: str, scans: Sequence[Volume] = (), *, holds_both: bool = False) -> Volume:
    """The gland or the lesion. `scans` are those that a DICOM mask may have been drawn on."""
    path = source.path
    if source.image is not None:
        return _from_memory(source.image, path, role)
    with _named_if_damaged(path):
        if source.is_dicom:
            return read_dicom_mask(source, role, scans, holds_both=holds_both)
        if header := slicer_header(path):
            segments = slicer_segments(header, _itk_layers(path, _itk_header(path)))
            return chosen_mask(segments, source, role, holds_both=holds_both)
        volume = _read_file(path, "")
        if not source.segment:
            return volume
        segments = numbered_segments(volume, source.segment.split(TOGETHER))
        return chosen_mask(segments, source, role, holds_both=holds_both)


def slicer_header(path: Path) -> dict[str, str]:
    """The fields of an NRRD that names its segments, and none for any other file."""
    if path.suffix.lower() != ".nrrd":
        return {}
    with _named_if_damaged(path):
        reader = _itk_header(path)
    header = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    return header if slicer_numbers(header) else {}


@contextmanager
def _named_if_damaged(path: Path) -> Iterator[None]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    try:
        yield
    except (InputError, WriteError):
        raise
    except _READ_ERRORS as error:
        cause = str(error).strip().splitlines()[-1:]
        raise InputError(
            f"{path}: cannot be read; it may be truncated or damaged ({''.join(cause)})"
        ) from error


def _read_file(path: Path, sequence: str) -> Volume:
    if path.suffix.lower() not in _ITK_SUFFIXES:
        return _read_nifti(path, sequence)
    reader = _itk_header(path)
    if (components := reader.GetNumberOfComponents()) > 1:
        _check_size((*reader.GetSize(), components), path)
    return _itk_layers(path, reader, is_fitted=sequence in _DIFFUSION)[0]


def _check_size(size: Sequence[int], path: Path, hint: str = "") -> None:
    check_voxels(size, path)
    if len(size) < 3 or min(size) < 1 or any(length != 1 for length in size[3:]):
        raise InputError(f"{path}: has the shape {'x'.join(map(str, size))}; one 3D volume is needed{hint}")


def _open_nifti(path: Path) -> nib.Nifti1Image:
    """By nibabel, because ITK refuses a slightly skewed affine and overlooks missing bytes."""
    nifti = nib.load(path)
    if not isinstance(nifti, nib.Nifti1Image):
        raise InputError(f"{path}: is not a NIfTI volume")
    check_voxels(nifti.shape[:3], path)
    return nifti


def _lps_affine(nifti: nib.Nifti1Image, path: Path) -> np.ndarray:
    header = nifti.header
    if not (header["sform_code"] or header["qform_code"]):
        raise InputError(f"{path}: its header states no orientation, so left and right are unknown")
    mm = _MM_PER_NIFTI_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return np.diag([-mm, -mm, mm, 1]) @ header.get_best_affine()


def _read_nifti(path: Path, sequence: str) -> Volume:
    nifti = _open_nifti(path)
    description = nifti.header["descrip"].item().decode(errors="replace")
    is_stack = bool(stacked_sequences(description)) and nifti.shape[3:] == (len(SEQUENCES),)
    is_diffusion = sequence in _DIFFUSION
    hint = f", or the b-values in {b_value_file(path).name} beside it" * is_diffusion
    _check_size(nifti.shape[:3] if is_stack else nifti.shape, path, hint)
    affine, array = _lps_affine(nifti, path), read_voxels(path, nifti)
    if is_stack:
        array = array[volume_index(description, sequence, path)].copy()
    array, notes = array.reshape(nifti.shape[2::-1]), stack_notes(description, sequence)
    return checked_volume(array, affine, str(path), description, notes, is_fitted=is_diffusion)


def _nifti_shells(path: Path) -> Shells | None:
    """A single volume may have been cut from the scan that the b-values describe, or derived from it."""
    nifti = _open_nifti(path)
    check_voxels(nifti.shape, path)
    count = math.prod(nifti.shape[3:])
    b_values, directions = read_gradients(b_value_file(path))
    if len(nifti.shape) < 3 or (count == 1 and (len(b_values) > 1 or not any(b_values))):
        return None
    if len(b_values) != count:
        raise InputError(
            f"{path}: has {count} volumes, but {b_value_file(path).name} has {len(b_values)} b-values"
        )
    shell_of = shell_of_each(b_values)
    voxels = cache(lambda: read_voxels(path, nifti).reshape(count, *nifti.shape[2::-1]))

    def read(shell: float) -> Volume:
        places = [place for place, b in enumerate(b_values) if shell_of[b] == shell]
        with _named_if_damaged(path):
            image = trace(
                [voxels()[place] for place in places], [directions[place] for place in places], str(path)
            )
        return checked_volume(image, _lps_affine(nifti, path), str(path), is_fitted=True)

    return Shells(str(path), sorted(set(shell_of.values())), read, is_named=count == 1)


def _itk_header(path: Path) -> sitk.ImageFileReader:
    if path.suffix.lower() == ".mhd" and (file := voxel_file(path)) and not file.is_file():
        raise InputError(f"{path}: its voxels are in {file.name}, which is not beside it")
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _itk_layers(path: Path, reader: sitk.ImageFileReader, *, is_fitted: bool = False) -> list[Volume]:
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    _check_size(size, path)
    check_voxels((*size, components), path)
    is_nrrd = path.suffix.lower() == ".nrrd"
    array = sitk.GetArrayFromImage(reader.Execute()) if is_nrrd else _mha_voxels(path, reader)
    affine = _itk_affine(reader)
    layers = np.moveaxis(array.reshape(*size[2::-1], components), -1, 0)
    return [checked_volume(layer, affine, str(path), is_fitted=is_fitted) for layer in layers]


def _itk_affine(image: sitk.Image | sitk.ImageFileReader) -> np.ndarray:
    axes = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    return nib.affines.from_matvec(axes[:3, :3], image.GetOrigin()[:3])


def _from_memory(image: sitk.Image, name: Path, sequence: str) -> Volume:
    _check_size(image.GetSize(), name)
    _check_size((*image.GetSize(), image.GetNumberOfComponentsPerPixel()), name)
    array = sitk.GetArrayFromImage(image).reshape(image.GetSize()[2::-1])
    description = image.GetMetaData("descrip") if image.HasMetaDataKey("descrip") else ""
    return checked_volume(array, _itk_affine(image), str(name), description, is_fitted=sequence in _DIFFUSION)


def _mha_voxels(path: Path, reader: sitk.ImageFileReader) -> np.ndarray:
    """Compressed voxels are inflated here, because ITK returns an image even when that fails."""
    with path.open("rb") as stream:
        header = {}
        while b"elementdatafile" not in header and (line := stream.readline()):  # Always the last field.
            key, _, value = line.lower().partition(b"=")
            header[key.strip()] = value.strip()
        file, start = (
            (path, stream.tell()) if header.get(b"elementdatafile") == b"local" else (voxel_file(path), 0)
        )
    if file is None:
        raise InputError(f"{path}: its voxels are neither in it nor, for an .mhd, in one file beside it")
    dtype = sitk.GetArrayFromImage(sitk.Image(1, 1, reader.GetPixelID())).dtype
    length = math.prod(reader.GetSize()) * dtype.itemsize
    if header.get(b"compresseddata") not in _MHA_TRUE:
        if file != path and b"headersize" not in header and file.stat().st_size != length:
            raise ValueError(f"{file.name} has {file.stat().st_size} bytes, not {length}")
        return sitk.GetArrayFromImage(reader.Execute())
    with file.open("rb") as stream:
        stream.seek(start)
        voxels = _inflate(stream, length)
    byte_order = header.get(b"binarydatabyteordermsb", header.get(b"elementbyteordermsb"))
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
