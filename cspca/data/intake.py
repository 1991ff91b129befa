"""How a model from elsewhere takes a scan: the steps of the framework that trained it, as data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.masks import bounding_box
from analysis.prepared import ModelInput
from cspca.data.geometry import rearranged, resampled, same_lattice, upright
from cspca.data.interpolation import along, centres, interpolation
from cspca.data.limits import check_voxels
from cspca.data.scaling import RULES, Step, scaled
from cspca.data.volume import Volume

_SIDES = "SIPALR"
"""For each axis of an upright array, the side that it runs towards, then the other."""
_ANISOTROPIC = 3
_LARGEST_WINDOW = 320**3
_EXACT_IN_HALF_PRECISION = 100
"""Scaled signal is stored in 16 bits. Beyond this it is a scanner's own, which needs more."""


@dataclass(frozen=True, kw_only=True)
class Intake:
    """Sizes are in the order of the model's own axes."""

    framework: str
    """Whose resampling is followed: "nnunet", "picai" or "monai"."""
    channels: tuple[str, ...]
    spacing_mm: tuple[float, ...]
    window: tuple[int, ...]
    orientation: str | None = None
    """The sides that a training file's x, y and z run towards, like "LPS". `None` follows each scan."""
    transpose: tuple[int, ...] = (0, 1, 2)
    """Which of a file's (z, y, x) each of the model's axes is."""
    before_resampling: tuple[Step, ...] = ()
    after_resampling: tuple[Step, ...] = ()
    order: int = 1
    separate_slices: bool | None = None
    """Whether nnU-Net takes the nearest slice. `None` leaves that to the voxels' shape."""
    adc_unit: float = 1.0
    """That of the training scans, in 1e-6 mm2/s."""
    trim: tuple[float, float] = (0, 0)
    """The share that is cut from each side of a slice, and the width in mm at which cutting stops."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # JSON has made lists of them.
            object.__setattr__(self, name, _as_tuples(value))
        for name in ("before_resampling", "after_resampling"):
            object.__setattr__(self, name, tuple(Step(*step) for step in getattr(self, name)))
        if not all(0 < size < np.inf for size in (*self.spacing_mm, *self.window)):
            raise InputError(f"the spacing {self.spacing_mm} and the window {self.window} must be positive")
        if len(self.window) != 3 or math.prod(self.window) > _LARGEST_WINDOW:
            raise InputError(
                f"the window {self.window} needs 3 sizes, and {_LARGEST_WINDOW:,} voxels at most"
            )
        for step in (*self.before_resampling, *self.after_resampling):
            if step.rule not in RULES:
                raise InputError(f"the intensity step {step.rule!r} is unknown to this release")
        if self.orientation and sorted(_SIDES.find(side) // 2 for side in self.orientation) != [0, 1, 2]:
            raise InputError(f"the orientation {self.orientation!r} must be like LPS, RAS or SPL")

    def __call__(self, scans: Mapping[str, Volume], adc_factor: float | None = None) -> ModelInput:
        """`adc_factor` turns the study's ADC into 1e-6 mm2/s."""
        if absent := [name for name in self.channels if name not in scans]:
            raise InputError(f"{scans['t2w'].name}: the adopted model needs this study's {absent[0].upper()}")
        volumes = [scans[name] for name in self.channels]
        if adc_factor not in (None, self.adc_unit) and "adc" in self.channels:
            gain = np.float32((adc_factor or 1) / self.adc_unit)
            volumes[self.channels.index("adc")] = replace(scans["adc"], array=scans["adc"].array * gain)
        if self.framework == "picai":
            taken = self._as_picai_prep([self._arranged(volume) for volume in volumes])
        else:
            arranged = [self._arranged(_on_grid_of(scans["t2w"], volume)) for volume in volumes]
            image, grid = np.stack([volume.array for volume in arranged], dtype=np.float32), arranged[0].grid
            is_nnunet, skew = self.framework == "nnunet", scans["t2w"].header_skew
            taken = self._as_nnunet(image, grid) if is_nnunet else self._as_monai(image, grid, skew)
        image = scaled(taken.array, self.after_resampling)
        fits = np.abs(image).max() < _EXACT_IN_HALF_PRECISION
        return _padded(replace(taken, array=image.astype(np.float16) if fits else image), self.window)

    def _arranged(self, scan: Volume) -> Volume:
        """A file's own directions are followed only if its axes are in the usual order."""
        volume = upright(scan)
        if self.orientation:
            sides = [_SIDES.index(letter) for letter in self.orientation[::-1]]
            volume = rearranged(volume, [side // 2 for side in sides], [side % 2 == 1 for side in sides])
        elif np.allclose(np.abs(volume.grid.direction), np.abs(scan.grid.direction)):
            volume = scan
        return rearranged(volume, self.transpose, [False] * 3)

    def _as_nnunet(self, image: np.ndarray, grid: Grid) -> ModelInput:
        """Cropped to the signal, scaled, and then resized with its outer edges kept in place."""
        box = bounding_box(np.asarray(image.any(axis=0)))
        image, grid = scaled(image[:, *box], self.before_resampling), grid.cropped(box)
        shape, thick = self._resized(grid), self._thick_axis(_stated_mm(grid), self.spacing_mm)
        smooth = tuple(axis + 1 for axis in range(3) if axis != thick)
        low, high = image.min(axis=smooth, keepdims=True), image.max(axis=smooth, keepdims=True)
        for axis in sorted(range(3), key=lambda axis: axis == thick):
            if (size := grid.shape[axis]) != shape[axis]:
                order = 0 if axis == thick else self.order
                if axis == thick:
                    image, low, high = image.clip(low, high), -np.inf, np.inf
                image = along(image, axis, interpolation(size, centres(size, shape[axis]), order))
        step = np.divide(grid.shape, shape)
        lattice = _respaced(grid, (step - 1) / 2, step, shape)
        return _whole(image.clip(low, high), lattice, self._thick_axis(self.spacing_mm, _stated_mm(grid)))

    def _resized(self, grid: Grid) -> np.ndarray:
        """The shape that covers `grid` at the model's spacing."""
        shape = np.round(np.divide(_stated_mm(grid), self.spacing_mm) * grid.shape).astype(int).clip(1)
        check_voxels(shape.tolist(), "the scan at the adopted model's spacing")
        return shape

    def _thick_axis(self, before: tuple[float, ...], after: tuple[float, ...]) -> int:
        """The axis along which nnU-Net takes the nearest voxel, or -1."""
        for spacing in (before, after):
            forced = self.separate_slices
            if max(spacing) / min(spacing) > _ANISOTROPIC if forced is None else forced:
                (thickest,) = np.nonzero(np.equal(spacing, max(spacing)))
                return int(thickest[0]) if len(thickest) == 1 else -1
        return -1

    def _as_monai(self, image: np.ndarray, grid: Grid, skew: np.ndarray | None) -> ModelInput:
        """As by `Spacing`."""
        share, least_mm = self.trim
        spare = (np.array(grid.shape) - least_mm / np.array(grid.voxel_mm)) / 2
        cuts = np.minimum(share * np.array(grid.shape), spare).clip(0).astype(int)
        cuts[np.abs(grid.direction[:5:-1]).argmax()] = 0  # Every slice is kept.
        box = tuple(map(slice, cuts.tolist(), (grid.shape - cuts).tolist()))
        image, grid = scaled(image[:, *box], self.before_resampling), grid.cropped(box)
        step = np.divide(self.spacing_mm, grid.voxel_mm)
        shape = np.round(np.subtract(grid.shape, 1) / step + 1).astype(int)
        check_voxels(shape.tolist(), "the scan at the adopted model's spacing")
        first = np.zeros(3) if self._keeps_first_voxel(grid, skew) else (grid.shape - step * shape) / 2
        for axis, size in enumerate(grid.shape):
            positions = first[axis] + step[axis] * np.arange(shape[axis])
            image = along(image, axis, interpolation(size, positions, self.order))
        return _whole(image, _respaced(grid, first, step, shape))

    def _keeps_first_voxel(self, grid: Grid, skew: np.ndarray | None) -> bool:
        """`Spacing` aligns the middles instead if a header's rounding leans any axis backwards at all."""
        axes = np.reshape(grid.direction, (3, 3))[:, ::-1]
        leaning = np.triu(axes.T @ (np.eye(3) if skew is None else skew) @ axes, 1)
        voxels = leaning * np.subtract(grid.shape, 1) * grid.voxel_mm / np.array(self.spacing_mm)[:, None]
        return bool((voxels.clip(max=0).sum(axis=1) >= -1e-8).all())

    def _as_picai_prep(self, volumes: list[Volume]) -> ModelInput:
        """Each sequence is cut to the window about its own middle, and only then put on the first's grid."""
        cuts = [self._central_window(volume) for volume in volumes]
        first, grid, span = cuts[0]
        others = [array if own == grid else _by_spline(own.image(array), grid) for array, own, _ in cuts[1:]]
        return ModelInput(np.stack([first, *others]), grid, span)

    def _central_window(self, volume: Volume) -> tuple[np.ndarray, Grid, tuple[tuple[int, int], ...]]:
        step = np.divide(self.spacing_mm, volume.grid.voxel_mm)
        shape = self._resized(volume.grid)
        lattice = _respaced(volume.grid, np.zeros(3), step, shape)
        start = np.trunc((shape - self.window) / 2).astype(int)
        kept, window = (
            lattice.sub_grid(start.clip(0), np.minimum(shape, self.window)),
            lattice.sub_grid(start, self.window),
        )
        array = window.take(_by_spline(volume.image(), kept), kept, nearest=True)
        return array, window, tuple(zip((-start).tolist(), (shape - start).tolist(), strict=True))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _stated_mm(grid: Grid) -> tuple[float, ...]:
    """As a header states the spacing. An oblique affine's rounding would decide ties, such as 28.5 slices."""
    return tuple(float(np.float32(f"{mm:.6g}")) for mm in grid.voxel_mm)


def _on_grid_of(t2w: Volume, scan: Volume) -> Volume:
    """Voxels that are the T2W's already stay as they are, so that a zero stays a zero."""
    return replace(t2w, array=resampled(scan, t2w.grid, nearest=same_lattice(scan.grid, t2w.grid)))


def _respaced(grid: Grid, first: np.ndarray, step: np.ndarray, shape: np.ndarray) -> Grid:
    """`first` and `step` are in voxels of `grid`."""
    return replace(grid.sub_grid(first, shape), spacing=tuple((step * grid.voxel_mm)[::-1].tolist()))


def _by_spline(image: sitk.Image, grid: Grid) -> np.ndarray:
    """In the image's own pixel type."""
    place = grid.origin, grid.spacing, grid.direction
    return sitk.GetArrayFromImage(sitk.Resample(image, grid.size, sitk.Transform(), sitk.sitkBSpline, *place))


def _whole(image: np.ndarray, grid: Grid, stepwise_axis: int = -1) -> ModelInput:
    return ModelInput(image, grid, tuple((0, size) for size in grid.shape), stepwise_axis)


def _padded(taken: ModelInput, window: tuple[int, ...]) -> ModelInput:
    """With zeros on both sides of an axis that is shorter than the window."""
    lacking = np.subtract(window, taken.grid.shape).clip(0)
    before = lacking // 2
    return replace(
        taken,
        array=np.pad(taken.array, [(0, 0), *zip(before, lacking - before, strict=True)]),
        grid=taken.grid.sub_grid(-before, taken.grid.shape + lacking),
        span=_as_tuples((taken.span + before[:, None]).tolist()),
    )
