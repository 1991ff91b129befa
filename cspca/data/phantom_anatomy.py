"""A synthetic pelvis: gland, zones, graded cancers, and benign mimics that only context tells from them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from analysis.grid import Grid

# Signal in the order T2W, HBV, ADC.
MUSCLE = (130, 14, 950)
FAT = (560, 8, 450)
BLADDER = (900, 8, 2700)
RECTUM = (70, 10, 600)
PERIPHERAL_ZONE = (520, 28, 1650)
TRANSITION_ZONE = (350, 34, 1350)
CAPSULE = (200, 16, 1100)
NODULE_RIM = (560, 22, 1750)
SUSPICIOUS = np.array([230, 62, 930])
"""An ISUP 2 cancer. Each step of severity adds `SEVERITY_STEP`, for cancers and mimics alike."""
SEVERITY_STEP = np.array([-12, 6, -65])
TEXTURE = np.array([0.09, -0.04, 0.05], dtype=np.float32)
SUSPICIOUS_SPREAD = np.array([25, 4, 50])


@dataclass(frozen=True)
class Anatomy:
    signal: np.ndarray
    """Noise-free T2W, HBV and ADC."""
    gland: np.ndarray
    """The share of each voxel that is gland."""
    cancers: list[tuple[int, np.ndarray]]
    """Each cancer's ISUP grade and share of each voxel."""


def smooth_noise(rng: np.random.Generator, grid: Grid, scale_mm: float) -> np.ndarray:
    """A random field of unit variance with features of about `scale_mm`."""
    noise = rng.standard_normal(grid.shape, dtype=np.float32)
    noise = ndimage.gaussian_filter(noise, scale_mm / 3 / np.array(grid.voxel_mm), truncate=2.5)
    return noise / noise.std()


class _Painter:
    """Positions are in mm from the gland's centre, as (head, back, left)."""

    def __init__(self, rng: np.random.Generator, canvas: Grid) -> None:
        self.rng = rng
        self.canvas = canvas
        shift = rng.uniform(-1, 1, 3) * (3, 6, 6)
        axes = [
            ((np.arange(count) - (count - 1) / 2) * mm - offset).astype(np.float32)
            for count, mm, offset in zip(canvas.shape, canvas.voxel_mm, shift, strict=True)
        ]
        self.position = np.meshgrid(*axes, indexing="ij", sparse=True)
        self.radii = rng.uniform((15, 15, 19), (20, 20, 26))
        self.roughness = smooth_noise(rng, canvas, 7)
        self.signal = np.empty((3, *canvas.shape), dtype=np.float32)
        self.signal[:] = np.reshape(MUSCLE, (3, 1, 1, 1))
        self.gland = self.ellipsoid((0, 0, 0), self.radii, rough_mm=0.3)

    def ellipsoid(self, centre: ArrayLike, radii: ArrayLike, rough_mm: float = 0.0) -> np.ndarray:
        centre, radii = np.asarray(centre, np.float32), np.broadcast_to(np.asarray(radii, np.float32), 3)
        reach = np.sqrt(sum(((p - c) / r) ** 2 for p, c, r in zip(self.position, centre, radii, strict=True)))
        depth_mm = (1 - reach) * radii.min() + rough_mm * self.roughness
        return np.clip(0.5 + depth_mm / 1.5, 0, 1)

    def paint(self, share: np.ndarray, tissue: ArrayLike) -> None:
        self.signal += share * (np.asarray(tissue, np.float32).reshape(3, 1, 1, 1) - self.signal)

    def paint_suspicious(self, share: np.ndarray, severity: float) -> None:
        self.paint(share, self.rng.normal(SUSPICIOUS + severity * SEVERITY_STEP, SUSPICIOUS_SPREAD))

    def place(self, degrees_from_back: tuple[float, float], reach: tuple[float, float]) -> np.ndarray:
        """A point on either side of the gland; `reach` is 0 at its centre and 1 at its capsule."""
        angle = np.radians(self.rng.uniform(*degrees_from_back)) * self.rng.choice([-1, 1])
        outwards = self.rng.uniform(*reach) * np.array([0, np.cos(angle), np.sin(angle)])
        return (outwards + np.array([self.rng.uniform(-0.3, 0.3), 0, 0])) * self.radii

    def pelvis(self) -> None:
        height, depth, _ = self.radii
        self.paint(self.ellipsoid((0, 0, 0), self.radii + 11, rough_mm=2), FAT)
        self.paint(self.ellipsoid((height + 14, -10, 0), (17, 24, 28)), BLADDER)
        self.paint(self.ellipsoid((0, depth + 13, 0), (90, 10, 13), rough_mm=0.6), RECTUM)
        self.paint(self.ellipsoid((0, 0, 0), self.radii + 1.2, rough_mm=0.3), CAPSULE)
        self.paint(self.gland, PERIPHERAL_ZONE * self.rng.normal(1, 0.05, 3))
        inner = self.ellipsoid((1, -0.25 * depth, 0), self.radii * self.rng.uniform(0.62, 0.75), rough_mm=0.5)
        self.paint(inner * self.gland, TRANSITION_ZONE * self.rng.normal(1, 0.05, 3))

    def nodule(self, severity: float) -> None:
        """Round, central and set in a rim."""
        centre, radius = self.place((60, 170), (0.2, 0.42)), self.rng.uniform(5, 7.5)
        self.paint(self.ellipsoid(centre, radius + 2.5) * self.gland, NODULE_RIM)
        self.paint_suspicious(self.ellipsoid(centre, radius) * self.gland, severity)

    def wedge(self, severity: float) -> None:
        """Narrow sectors of the peripheral zone that point at the centre, one on each side."""
        height, back, left = self.place((25, 75), (0.85, 0.95))
        bearing = np.arctan2(self.position[2], self.position[1])
        for side in (left, -left):
            aside = np.abs(bearing - np.arctan2(side, back))
            sector = np.clip((self.rng.uniform(0.13, 0.21) - aside) * 12 + 0.5, 0, 1)
            self.paint_suspicious(sector * self.ellipsoid((height, back, side), 10) * self.gland, severity)

    def midline(self, severity: float) -> None:
        """Symmetric stroma at the front, or central zone at the back."""
        centre = self.radii * (self.rng.uniform(0, 0.3), self.rng.choice([-0.78, 0.7]), 0)
        radii = self.rng.uniform((6, 4.5, 5), (10, 6.5, 9))
        self.paint_suspicious(self.ellipsoid(centre, radii) * self.gland, severity)

    def cancer(self, grade: int) -> np.ndarray:
        """Irregular, off the midline and without a rim; most are peripheral."""
        centre = self.place((25, 85) if self.rng.random() < 0.75 else (95, 150), (0.58, 0.75))
        radii = self.rng.uniform(5, 7.5, 3) + 0.3 * (grade - 2)
        share = self.ellipsoid(centre, radii, rough_mm=0.7) * self.gland
        self.paint_suspicious(share, grade - 2)
        return share


def draw_anatomy(rng: np.random.Generator, canvas: Grid, has_cancer: bool) -> Anatomy:
    painter = _Painter(rng, canvas)
    painter.pelvis()
    count = rng.choice([1, 2], p=[0.9, 0.1]) if has_cancer else 0
    # Cancers take the place of mimics, so that the amount of suspicious tissue does not give them away.
    mimics = rng.choice(["nodule", "wedge", "midline"], size=max(1, rng.integers(2, 4) - count)).tolist()
    for mimic in mimics:
        getattr(painter, mimic)(rng.uniform(-1, 2.5))
    grades = rng.choice([2, 3, 4, 5], size=count, p=[0.5, 0.25, 0.13, 0.12]).tolist()
    cancers = [(grade, painter.cancer(grade)) for grade in sorted(grades)]
    texture = 1 + smooth_noise(rng, canvas, 4) * TEXTURE.reshape(3, 1, 1, 1)
    return Anatomy(painter.signal * texture, painter.gland, cancers)
