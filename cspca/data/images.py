"""The one place where images enter."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from analysis.errors import InputError
from cspca.data.dicom.choice import choose
from cspca.data.dicom.series import Catalogue, list_series
from cspca.data.dicom.stack import read_series
from cspca.data.limits import check_voxels
from cspca.data.sources import Source, image_stem
from cspca.data.volume import Volume, checked_volume

_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    RuntimeError,
    zlib.error,
    ImageFileError,
    HeaderDataError,
)


def read_image(source: Source | Path | str) -> sitk.Image:
    """A NIfTI, MHA or NRRD file or a DICOM series, as a finite 3D image with perpendicular axes."""
    return read_volume(source if isinstance(source, Source) else Source(Path(source))).image()


def read_volume(source: Source, sequence: str = "", catalogue: Catalogue = list_series) -> Volume:
    """`sequence` says which series to take where `source` holds several."""
    path = source.path
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    try:
        if path.is_dir() or not image_stem(path):
            return read_series(choose(catalogue(path), source, sequence))
        return _read_with_itk(path) if path.suffix.lower() in (".mha", ".nrrd") else _read_nifti(path)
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


def _read_nifti(path: Path) -> Volume:
    """By nibabel, because ITK refuses a slightly skewed affine and overlooks missing bytes."""
    nifti = nib.load(path)
    if not isinstance(nifti, nib.Nifti1Image):
        raise InputError(f"{path}: is not a NIfTI volume")
    header = nifti.header
    _check_size(nifti.shape, path)
    if not (header["sform_code"] or header["qform_code"]):
        raise InputError(f"{path}: its header states no orientation, so left and right are unknown")
    with ImageOpener(str(path)) as stream:
        array = np.asarray(nifti.from_stream(stream.fobj).dataobj)
        stream.read(1)  # gzip tests its checksum only at the end of the file.
    mm = _MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    affine = np.diag([-mm, -mm, mm, 1]) @ header.get_best_affine()
    description = header["descrip"].item().decode(errors="replace")
    return checked_volume(array.reshape(nifti.shape[:3], order="F").T, affine, str(path), description)


def _read_with_itk(path: Path) -> Volume:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    _check_size(size if components == 1 else (*size, components), path)
    image = reader.Execute()
    axes = np.reshape(image.GetDirection(), (len(size), len(size))) * image.GetSpacing()
    affine = nib.affines.from_matvec(axes[:3, :3], image.GetOrigin()[:3])
    return checked_volume(sitk.GetArrayFromImage(image).reshape(size[2::-1]), affine, str(path))
