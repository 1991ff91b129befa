"""A study's slices as small JPEGs, on the T2W's own planes and with the patient's right on the left."""

import base64
import io
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from PIL import Image

from analysis.grid import Grid
from analysis.masks import bounding_box
from analysis.prepared import PreparedStudy

ADC_WINDOW = (0, 2500)
"""It is fixed, as the ADC's values mean the same on every scanner."""
_ADC_WHITE = 3000
_FIELD_MM = (60, 100, 100)
"""The least that is shown around the model's field, where the scans reach that far."""
_FINEST_PIXEL_MM = 0.4
_DIFFUSION_PIXEL_MM = 1.25
_QUALITY = 85


def take_pictures(
    scans: Mapping[str, tuple[np.ndarray, Grid]], study: PreparedStudy, adc_factor: float = 1
) -> dict[str, Any]:
    """The study's field and its surroundings, from `scans` on their own grids. It is plain JSON."""
    spare = np.maximum(np.divide(_FIELD_MM, study.grid.voxel_mm) - study.grid.shape, 0)
    wide = study.grid.sub_grid(-spare / 2, (study.grid.shape + spare).round().astype(int))
    return _pictures(scans, study, wide, adc_factor)


def prepared_pictures(study: PreparedStudy) -> dict[str, Any]:
    """The same for a study whose scans are not at hand: only its field, at the model's resolution."""
    scans = {name: (values, study.grid) for name, values in study.signal.items()}
    return _pictures(scans, study, study.grid, 1) | {"resampled_mm": max(study.grid.voxel_mm[1:])}


def _pictures(
    scans: Mapping[str, tuple[np.ndarray, Grid]], study: PreparedStudy, field: Grid, adc_factor: float
) -> dict[str, Any]:
    view = _scan_voxels_in(field, study.scan_grid)
    sequences = {}
    for name, (array, grid) in scans.items():
        pixels = _no_finer_than(view, _FINEST_PIXEL_MM if name == "t2w" else _DIFFUSION_PIXEL_MM)
        values = pixels.take(array, grid) * np.float32(adc_factor if name == "adc" else 1)
        white, window = _grey_scale(name, values, pixels.take(study.gland, study.grid, nearest=True))
        grey = np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8)
        sequences[name] = {"white": white, "window": window, "slices": list(map(_jpeg, grey))}
    return {"grid": asdict(view), "sequences": sequences}


def _scan_voxels_in(field: Grid, scan: Grid) -> Grid:
    """The box of the scan's voxels whose centres lie in `field`, with axes that run as the field's."""
    corners, last = scan.to_indices(field.corners_lps()), np.subtract(scan.shape, 1)
    low, high = np.clip([np.ceil(corners.min(axis=0)), np.floor(corners.max(axis=0))], 0, last).astype(int)
    axes = np.reshape(scan.direction, (3, 3))
    cosines = axes.T @ np.reshape(field.direction, (3, 3))
    order = np.abs(cosines).argmax(axis=0)
    signs = np.sign(cosines[order, range(3)])
    is_reversed = np.isin(range(3), order[signs < 0])[::-1]
    return Grid(
        size=tuple(np.maximum(high - low + 1, 1)[::-1][order].tolist()),
        spacing=tuple(np.take(scan.spacing, order).tolist()),
        origin=tuple(scan.to_lps(np.where(is_reversed, high, low)).tolist()),
        direction=tuple((axes[:, order] * signs).ravel().tolist()),
    )


def _no_finer_than(view: Grid, pixel_mm: float) -> Grid:
    """The same slices with the same edges."""
    extent = np.multiply(view.size, view.spacing)
    size = np.minimum(view.size, [*np.ceil(extent[:2] / pixel_mm), view.size[2]]).astype(int)
    first = view.to_lps((np.divide(view.size, size)[::-1] - 1) / 2)
    return replace(view, size=tuple(size.tolist()), spacing=tuple(extent / size), origin=tuple(first))


def _grey_scale(name: str, values: np.ndarray, gland: np.ndarray) -> tuple[float, tuple[float, float]]:
    """The signal that is stored as white, and the window to start with, which suits the gland."""
    if name == "adc":
        return _ADC_WHITE, ADC_WINDOW
    near = values[bounding_box(gland)] if gland.any() else values
    # A small cancer is often the brightest thing on the HBV, and must not be lost in white.
    top = float(np.percentile(near, 99.8) * (1.25 if name == "hbv" else 1.1)) or 1.0
    return max(1.25 * top, float(near.max()) if name == "hbv" else 0), (0, top)


def _jpeg(grey: np.ndarray) -> str:
    Image.fromarray(grey).save(file := io.BytesIO(), format="jpeg", quality=_QUALITY)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
