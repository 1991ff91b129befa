"""A volume of tissue labels, and the shapes painted on it.

Positions are in mm from the gland's centre, as (head, back, left).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from analysis.masks import Box
from cspca.simulator.noise import smooth_noise

VOXEL_MM = (2.0, 1.0, 1.0)
FIRST_MM = (-62.0, -100.0, -100.0)
SHAPE = (66, 201, 201)
HEAD, BACK, LEFT = (
    first + mm * np.arange(count, dtype=np.float32)
    for first, mm, count in zip(FIRST_MM, VOXEL_MM, SHAPE, strict=True)
)
PERIPHERAL_ZONE, INNER_GLAND = 1, 2


class Tissue(NamedTuple):
    """The signal and texture of whatever is painted with one label."""

    t2w: float
    """On a scale where fat is about 1."""
    adc: float
    """Of its water, in 1e-3 mm2/s."""
    fat: float = 0
    """The share of the signal that diffusion scans try to suppress."""
    grain: float = 0.06
    patches: float = 0.06
    """Like `grain`, the relative spread of a texture; patches are the coarser one."""
    strands: float = 0
    dots: float = 0
    """Like `strands`, the T2W signal that a pattern adds: septa and streaks, or vessels and cysts."""
    water: float = 1
    """Diffusion's signal at b=0, against what T2W alone would predict."""
    grade: int = 0
    """The ISUP grade of a significant cancer."""


class Shape(NamedTuple):
    """A mask within a box of the canvas."""

    box: Box
    mask: np.ndarray


def along(*knots: tuple[float, float]) -> np.ndarray:
    """A value for each slice, linear between (height, value) pairs and level beyond them."""
    heights, values = zip(*sorted(knots), strict=True)
    return np.interp(HEAD, heights, values)


def dome(centre: float, radius: float, power: float = 2) -> np.ndarray:
    """How an ellipsoid's section shrinks from 1 at the height `centre` to 0."""
    return np.maximum(1 - np.abs((HEAD - centre) / radius) ** power, 0) ** (1 / power)


@dataclass
class Canvas:
    """Each voxel's tissue and zone, before any scanner has seen them."""

    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.labels = np.zeros(SHAPE, dtype=np.uint16)
        self.zones = np.zeros(SHAPE, dtype=np.uint8)
        self.tissues: list[Tissue] = []
        self._roughness = smooth_noise(self.rng, SHAPE, VOXEL_MM, 5)

    def tube(
        self,
        back: ArrayLike,
        left: ArrayLike,
        depth: ArrayLike,
        width: ArrayLike,
        *,
        slant: ArrayLike = 0,
        flare: float = 0,
        power: float = 2,
        rough: float = 0.04,
    ) -> Shape:
        """A superellipse in each slice, from its centre and half axes. It is absent where either is 0.

        Towards the back, `slant` moves it to the left and `flare` widens it.
        """
        table = np.array(np.broadcast_arrays(HEAD, back, left, depth, width, slant), dtype=np.float32)[1:]
        if not len(present := np.flatnonzero((table[2] > 0) & (table[3] > 0))):
            return Shape((slice(0, 0),) * 3, np.zeros((0, 0, 0), dtype=bool))
        slices = slice(present[0], present[-1] + 1)
        y, x, ry, rx, shear = table[:, slices, None, None]
        slack = 1 + rough + abs(flare)
        box = (slices, _span(BACK, y, ry * slack), _span(LEFT, x, (rx + abs(shear) * ry) * slack))
        behind = BACK[box[1], None] - y
        rows = behind / np.maximum(ry, 1e-3)
        columns = (LEFT[box[2]] - x - shear * behind) / (
            np.maximum(rx, 1e-3) * (1 + flare * rows.clip(-1, 1))
        )
        reach = columns * columns if power == 2 else np.abs(columns) ** power
        reach += np.abs(rows) ** power
        return Shape(box, reach < 1 + 2 * rough * self._roughness[box])

    def blob(
        self,
        centre: ArrayLike,
        radii: ArrayLike,
        *,
        slant: float = 0,
        lean: tuple[float, float] = (0, 0),
        power: float = 2,
        rough: float = 0.04,
    ) -> Shape:
        """An ellipsoid. Towards the head, `lean` moves it back and to the left."""
        (head, back, left), (height, depth, width) = np.asarray(centre), np.broadcast_to(radii, 3)
        section, above = dome(head, height, power), HEAD - head
        centres = back + lean[0] * above, left + lean[1] * above
        return self.tube(*centres, depth * section, width * section, slant=slant, power=power, rough=rough)

    def paint(
        self, shape: Shape, tissue: Tissue, *, within: np.ndarray | None = None, paired: bool = False
    ) -> None:
        """`within` is a mask of the whole canvas. A `paired` shape is mirrored to the other side too."""
        self.tissues.append(tissue)
        for side in (1, -1) if paired else (1,):
            mask = shape.mask if within is None else shape.mask & within[..., ::side][shape.box]
            np.copyto(self.labels[..., ::side][shape.box], len(self.tissues) - 1, where=mask)

    def mask(self, *shapes: Shape) -> np.ndarray:
        """The union of the shapes, over the whole canvas."""
        whole = np.zeros(SHAPE, dtype=bool)
        for shape in shapes:
            whole[shape.box] |= shape.mask
        return whole


def _span(axis: np.ndarray, centres: np.ndarray, radii: np.ndarray) -> slice:
    return slice(*np.searchsorted(axis, [(centres - radii).min(), (centres + radii).max()]).tolist())
