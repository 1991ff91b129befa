"""What every reader returns, and the checks that make it an image."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy.linalg import polar

from analysis.errors import InputError
from analysis.grid import Grid

# The cosine between two axes: what float32 leaves, and what rounding to three decimals can.
_UNREMARKABLE_SKEW = 1e-4
_MAX_SKEW = 3e-3


@dataclass(frozen=True)
class Identity:
    """Whose image it is, by its DICOM header. An empty field is unknown."""

    patient_id: str = ""
    study_uid: str = ""
    frame_of_reference: str = ""


@dataclass(frozen=True)
class Volume:
    """Finite voxels on a grid with perpendicular axes."""

    array: np.ndarray
    grid: Grid
    name: str
    """Where it came from, for messages."""
    description: str = ""
    notes: tuple[str, ...] = ()
    identity: Identity = Identity()
    undefined: np.ndarray | None = None
    """Where a diffusion map held NaN or infinity, and now holds 0."""
    header_skew: np.ndarray | None = None
    """What rounding left between the header's axes: two unit vectors' cosine is `u @ header_skew @ v`."""

    def image(self) -> sitk.Image:
        return self.grid.image(self.array)


def checked_volume(
    array: np.ndarray,
    affine: np.ndarray,
    name: str,
    description: str = "",
    notes: tuple[str, ...] = (),
    *,
    is_fitted: bool = False,
) -> Volume:
    """`array` runs (slice, row, column), and `affine` maps (column, row, slice) to LPS millimetres.

    An image that `is_fitted` to the signal may be undefined where there is none.
    """
    if array.dtype.kind not in "uif":
        raise InputError(f"{name}: holds colour or complex values, not one number per voxel")
    undefined = None
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        undefined, array = ~finite, np.where(finite, array, 0)
        fault = f"NaN or infinity in {np.count_nonzero(undefined):,} voxels"
        if not is_fitted:
            raise InputError(f"{name}: holds {fault}")
        notes = (*notes, f"{fault} taken as no signal")
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if not (np.isfinite(affine).all() and spacing.all()):
        raise InputError(f"{name}: its header gives no usable voxel size or position")
    direction = affine[:3, :3] / spacing
    skew = np.abs(direction.T @ direction - np.eye(3)).max()
    if skew > _MAX_SKEW:
        raise InputError(
            f"{name}: its axes are sheared by {np.degrees(np.arcsin(min(skew, 1))):.1f} degrees;"
            " resample it onto perpendicular axes"
        )
    if skew > _UNREMARKABLE_SKEW:
        notes = (*notes, f"axes made perpendicular; they were skewed by {np.degrees(skew):.2f} degrees")
    grid = Grid(
        size=array.shape[::-1],
        spacing=tuple(spacing.tolist()),
        origin=tuple(affine[:3, 3].tolist()),
        direction=tuple(polar(direction)[0].ravel().tolist()),
    )
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return Volume(
        array, grid, name, description, notes, undefined=undefined, header_skew=direction @ direction.T
    )
