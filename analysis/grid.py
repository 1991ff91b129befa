"""Voxel grids in physical (LPS) space. Arrays are indexed (slice, row, column), as SimpleITK gives them."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from analysis.masks import Box
from analysis.nifti import write_image
from analysis.separable import parallel_axes, sampled

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))


def _mapped(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ affine[:3, :3].T + affine[:3, 3]


@dataclass(frozen=True)
class Grid:
    """A grid in ITK's terms: `size`, `spacing` and the columns of `direction` run (column, row, slice)."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: sitk.Image) -> Self:
        return cls(image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{name: tuple(values) for name, values in fields.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size[::-1]

    @property
    def voxel_mm(self) -> tuple[float, ...]:
        """The spacing in array order."""
        return self.spacing[::-1]

    @property
    def voxel_mm3(self) -> float:
        return float(np.prod(self.spacing))

    @property
    def affine(self) -> np.ndarray:
        """The 4x4 map from (column, row, slice) to LPS millimetres."""
        return self._to_lps.copy()

    @cached_property
    def _to_lps(self) -> np.ndarray:
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = np.reshape(self.direction, (3, 3)) * self.spacing, self.origin
        return affine

    @cached_property
    def _from_lps(self) -> np.ndarray:
        return np.linalg.inv(self._to_lps)

    @property
    def ras_affine(self) -> np.ndarray:
        """The same map to RAS millimetres, as NIfTI states it."""
        return _LPS_TO_RAS @ self.affine

    def to_lps(self, indices: ArrayLike) -> np.ndarray:
        """Positions of array indices, shaped (..., 3)."""
        return _mapped(self._to_lps, np.asarray(indices)[..., ::-1])

    def to_indices(self, lps: ArrayLike) -> np.ndarray:
        """Fractional array indices of positions, shaped (..., 3)."""
        return _mapped(self._from_lps, np.asarray(lps))[..., ::-1]

    def corners_lps(self) -> np.ndarray:
        """The eight outer corners of the grid's voxels."""
        return self.to_lps(_CORNERS * self.shape - 0.5)

    def box_around(self, other: "Grid") -> Box:
        """The part of this grid that `other` can reach, at least one voxel wide."""
        corners = self.to_indices(other.corners_lps())
        last = np.subtract(self.shape, 1)
        low = np.clip(np.floor(corners.min(axis=0)), 0, last)
        high = np.clip(np.ceil(corners.max(axis=0)), 0, last)
        return tuple(slice(int(start), int(end) + 1) for start, end in zip(low, high, strict=True))

    def sub_grid(self, start: ArrayLike, shape: ArrayLike) -> Self:
        """A box of the same lattice, which may reach beyond this grid."""
        return replace(self, size=tuple(np.flip(shape).tolist()), origin=tuple(self.to_lps(start).tolist()))

    def cropped(self, box: Box) -> Self:
        return self.sub_grid([side.start for side in box], [side.stop - side.start for side in box])

    def image(self, array: np.ndarray) -> sitk.Image:
        array = np.ascontiguousarray(array)
        image = sitk.GetImageFromArray(array.view(np.uint8) if array.dtype == bool else array)
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image

    def resample(self, image: sitk.Image, *, nearest: bool = False) -> np.ndarray:
        """The image on this grid, 0 beyond its reach: linear in float32, or nearest in its own type."""
        resampled = sitk.Resample(
            image,
            size=self.size,
            transform=sitk.Transform(),
            interpolator=sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear,
            outputOrigin=self.origin,
            outputSpacing=self.spacing,
            outputDirection=self.direction,
            outputPixelType=image.GetPixelID() if nearest else sitk.sitkFloat32,
        )
        return sitk.GetArrayFromImage(resampled)

    def take(self, array: np.ndarray, source: "Grid", *, nearest: bool = False) -> np.ndarray:
        """`resample` for an array on the `source` grid, working only where the two grids meet."""
        to_source = (source._from_lps @ self._to_lps)[2::-1]
        if axes := parallel_axes(to_source[:, 2::-1], to_source[:, 3], self.shape):
            return sampled(array.view(np.uint8) if array.dtype == bool else array, axes, nearest)
        box, source_box = self.box_around(source), source.box_around(self)
        image = source.cropped(source_box).image(array[source_box])
        part = self.cropped(box).resample(image, nearest=nearest)
        if part.shape == self.shape:
            return part
        whole = np.zeros(self.shape, dtype=part.dtype)
        whole[box] = part
        return whole

    def nifti(self, array: np.ndarray, description: str = "") -> nib.Nifti1Image:
        affine = self.ras_affine
        image = nib.Nifti1Image(array.T, affine)
        image.set_qform(affine, code="scanner")
        image.set_sform(affine, code="scanner")
        image.header.set_xyzt_units("mm")
        image.header["descrip"] = description
        return image

    def write_nifti(self, path: Path, array: np.ndarray, description: str = "") -> None:
        write_image(path, self.nifti(array, description))
