"""One man as he lies in the scanner: his anatomy bent, turned and cut into thick slices."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from analysis.grid import Grid
from cspca.simulator import canvas as canvas_module
from cspca.simulator.canvas import Canvas, Tissue
from cspca.simulator.lesions import paint_lesions
from cspca.simulator.noise import smooth_noise
from cspca.simulator.pelvis import Pelvis
from cspca.simulator.prostate import Prostate
from cspca.simulator.sites import Site
from cspca.simulator.tissues import Tissues

_LAYERS = 3
"""Samples through each slice, for its partial volumes. The middle one gives the masks."""


@dataclass(frozen=True)
class Slab:
    """Noise-free maps on `grid`, which has the scan's slices and 1 mm pixels."""

    grid: Grid
    t2w: np.ndarray
    adc: np.ndarray
    fat: np.ndarray
    water: np.ndarray
    zones: np.ndarray
    grades: np.ndarray
    rectum_mm: np.ndarray
    """Each pixel's distance from the rectum's axis behind the gland."""
    coil: bool


def draw_slab(rng: np.random.Generator, site: Site, has_cancer: bool) -> Slab:
    """A random man's pelvis, on a grid that `site` might choose."""
    canvas = Canvas(rng)
    prostate = Prostate(canvas, Tissues(rng))
    pelvis = Pelvis(prostate, coil=rng.random() < site.endorectal_share)
    prostate.paint(pelvis.paint())
    paint_lesions(prostate, has_cancer)

    grid = _grid(rng, site, prostate)
    room = np.multiply(grid.shape, grid.voxel_mm) / 2 - 1.15 * prostate.radii - 3
    offset = np.clip(rng.normal(0, (5, 8, 4)), -room.clip(0), room.clip(0))
    voxels = _canvas_voxels(rng, grid, offset)
    labels = canvas.labels.take(voxels)
    maps = _textured(rng, grid, canvas.tissues, labels)
    grades = np.array([tissue.grade for tissue in canvas.tissues], dtype=np.uint8)
    behind, aside = (_centred(grid, axis) + offset[axis] for axis in (1, 2))
    rectum_mm = np.hypot(behind[:, None] - np.interp(0, canvas_module.HEAD, pelvis.rectum_back), aside)
    zones = canvas.zones.take(voxels[:, _LAYERS // 2])
    return Slab(grid, *maps, zones, grades[labels[:, _LAYERS // 2]], rectum_mm, pelvis.coil)


def _grid(rng: np.random.Generator, site: Site, prostate: Prostate) -> Grid:
    """An oblique plane off the scanner's centre, with slices that cover the gland."""
    slice_mm = round(rng.uniform(*site.slice_mm), 1)
    slices = int(max(rng.uniform(57, 85), 2.5 * prostate.height + 10) / slice_mm) + 1
    pixels = int(max(rng.uniform(*site.field_of_view_mm), 2.5 * prostate.radii[1:].max() + 15))
    tilt = Rotation.from_euler("xyz", rng.uniform((-28, -4, -4), (5, 4, 4)), degrees=True).as_matrix()
    grid = Grid((pixels, pixels, slices), (1.0, 1.0, slice_mm), (0, 0, 0), tuple(tilt.flat))
    middle = grid.to_lps((np.array(grid.shape) - 1) / 2)
    return replace(grid, origin=tuple(rng.uniform(-40, 40, 3) - middle))


def _centred(grid: Grid, axis: int, layers: int = 1) -> np.ndarray:
    count = grid.shape[axis] * layers
    return ((np.arange(count) - (count - 1) / 2) * grid.voxel_mm[axis] / layers).astype(np.float32)


def _canvas_voxels(rng: np.random.Generator, grid: Grid, offset: np.ndarray) -> np.ndarray:
    """Flat indices into the canvas, shaped (slice, layer, row, column)."""
    turn = Rotation.from_euler("xyz", rng.normal(0, (3.5, 2.5, 11)), degrees=True).as_matrix()
    head, back, left = _centred(grid, 0, _LAYERS), _centred(grid, 1), _centred(grid, 2)
    shape, layer_mm = (len(head), *grid.shape[1:]), (grid.voxel_mm[0] / _LAYERS, *grid.voxel_mm[1:])
    flat = np.zeros(shape, dtype=np.int32)
    for row, first, mm, count in zip(
        turn, canvas_module.FIRST_MM, canvas_module.VOXEL_MM, canvas_module.SHAPE, strict=True
    ):
        per_head, per_back, per_left = (row / mm).tolist()
        index = smooth_noise(rng, shape, layer_mm, 28)
        index *= rng.uniform(0.8, 2.4) / mm
        index += per_back * back[:, None] + per_left * left + float((row @ offset - first) / mm + 0.5)
        index += per_head * head[:, None, None]
        flat *= count
        flat += index.clip(0, count - 1, out=index).astype(np.int32)
    return flat.reshape(-1, _LAYERS, *shape[1:])


def _textured(
    rng: np.random.Generator, grid: Grid, tissues: list[Tissue], labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    table = np.array(tissues, dtype=np.float32) / _LAYERS
    mixed = table.take(labels[:, 0], axis=0)
    for layer in range(1, _LAYERS):
        mixed += table.take(labels[:, layer], axis=0)
    t2w, adc, fat, grain, patches, strands, dots, water, _ = np.moveaxis(mixed, -1, 0)

    def field(low_mm: float, high_mm: float) -> np.ndarray:
        return smooth_noise(rng, grid.shape, grid.voxel_mm, rng.uniform(low_mm, high_mm))

    texture = grain * field(1.2, 2.4) + patches * field(4, 8)
    lines = np.maximum(1 - np.abs(field(2.5, 5)) * rng.uniform(1.8, 3.5), 0)
    spots = np.clip((field(1.6, 3) - rng.uniform(1.3, 2)) * 2, 0, 1)
    signal = np.maximum(t2w * np.exp(texture) + strands * lines + dots * spots, 0.3 * t2w)
    # Glandular tissue is bright on T2W and diffuses freely, so the two textures go together.
    return signal, adc * np.exp(0.4 * texture + 0.06 * field(3, 6)), fat, water
