"""Size limits, checked on what a header declares, before any memory is taken."""

import math
from collections.abc import Sequence

from analysis.errors import InputError

MAX_VOXELS = 1024 * 1024 * 256
MAX_TABLE_BYTES = 64 * 2**20
MAX_WORKBOOK_CELLS = 2_000_000
MAX_DICOM_FILE_BYTES = 2**30
MAX_ARCHIVE_BYTES = 64 * 2**30


def check_voxels(shape: Sequence[int], what: object) -> None:
    """Refuse an image of more than `MAX_VOXELS`. The message starts with `what`."""
    if math.prod(map(int, shape)) > MAX_VOXELS:
        size = "x".join(map(str, shape))
        raise InputError(f"{what}: {size} voxels is over the limit of {MAX_VOXELS:,} for one image")


def check_bytes(size: int, limit: int, what: object) -> None:
    """Refuse a `size` above `limit`. The message starts with `what`."""
    if size > limit:
        raise InputError(f"{what}: {size:,} bytes is over the limit of {limit:,}")
