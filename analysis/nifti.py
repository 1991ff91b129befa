"""The voxels of NIfTI files, through ISA-L's gzip, which is several times faster than Python's."""

import zlib
from pathlib import Path
from typing import Any, cast

import nibabel as nib
import numpy as np
from isal import igzip, igzip_lib
from nibabel.volumeutils import apply_read_scaling

from analysis.files import written_whole

GZIP_ERRORS = (OSError, EOFError, zlib.error, cast(type[Exception], igzip_lib.IsalError))
"""What a damaged file raises. nibabel reads the header with zlib."""
_BYTES_AT_ONCE = 2**20
_MAX_SURPLUS_BYTES = 2**20


def read_voxels(path: Path, image: nib.Nifti1Image) -> np.ndarray:
    """The scaled voxels of the `image` that was opened from `path`, with their axes reversed."""
    proxy: Any = image.dataobj
    voxels = np.empty(proxy.shape[::-1], proxy.dtype)
    compressed = path.suffix.lower() == ".gz"
    with igzip.open(path) if compressed else path.open("rb") as stream:
        # By the standard, an offset that points into the header means just after it.
        stream.seek(max(proxy.offset, image.header.single_vox_offset))
        # In pieces, because gzip reads into a buffer by way of a copy.
        pieces = np.array_split(voxels.ravel().view(np.uint8), 1 + voxels.nbytes // _BYTES_AT_ONCE)
        if (length := sum(stream.readinto(piece.data) for piece in pieces)) != voxels.nbytes:
            raise EOFError(f"expected {voxels.nbytes} bytes of voxels, got {length}")
        # gzip tests its checksum only at the end, and damage can make a stream longer than its voxels.
        if compressed and len(stream.read(_MAX_SURPLUS_BYTES + 1)) > _MAX_SURPLUS_BYTES:
            raise OSError(f"over {_MAX_SURPLUS_BYTES} bytes follow the voxels")
    return apply_read_scaling(voxels, proxy.slope, proxy.inter)


def write_image(path: Path, image: nib.Nifti1Image) -> None:
    """Write a NIfTI file, compressed if its name ends in .gz."""
    with written_whole(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() != ".gz":
            image.to_stream(file)
            return
        # With no name or time in the gzip header, the same image gives the same file.
        with igzip.IGzipFile(filename="", mode="wb", fileobj=file, mtime=0) as stream:
            image.to_stream(stream)
