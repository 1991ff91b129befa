"""Scanning synthetic anatomy into a cohort on disk."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from analysis.errors import InputError
from analysis.files import write_table, written_whole
from analysis.grid import Grid
from analysis.prepared import PHANTOM_MARK, SEQUENCES
from cspca.data.phantom_anatomy import draw_anatomy

PHANTOM_VERSION = 1
"""Raise this when the same seed would give other phantoms."""
MAX_STUDIES = 100_000
CANCERS_IN_TEN = (1, 3, 6, 8)
"""A fixed pattern, so that even a tiny cohort has both classes."""


@dataclass(frozen=True)
class Scanner:
    """Each setting is in the order T2W, HBV, ADC."""

    gain: tuple[float, float, float]
    offset: tuple[float, float, float]
    noise: tuple[float, float, float]
    shine_through: float = 0
    """The share of T2W signal left in the HBV, as at a lower b-value."""


SITES = {
    "a": Scanner(gain=(1, 1, 1), offset=(0, 0, 0), noise=(22, 3.5, 70)),
    "b": Scanner(gain=(1.5, 1.2, 1.2), offset=(0, 14, 0), noise=(42, 6, 85), shine_through=0.2),
}


def write_phantoms(folder: Path, n: int, seed: int = 0, site: str = "a") -> Path:
    """Write `n` studies and return their manifest. Study `i` depends on `seed`, `site` and `i` alone."""
    manifest = folder / "manifest.csv"
    if manifest.exists():
        raise InputError(f"{manifest} exists already; choose another folder")
    if not 1 <= n <= MAX_STUDIES or seed < 0:
        raise InputError(f"n must be from 1 to {MAX_STUDIES} and seed at least 0, not {n} and {seed}")
    with ThreadPoolExecutor() as pool:
        studies = pool.map(lambda index: _write_study(folder, seed, site, index), range(n))
        rows = list(tqdm(studies, total=n, desc="Drawing phantoms", unit="study"))
    write_table(manifest, pd.DataFrame(rows))
    return manifest


def _write_study(folder: Path, seed: int, site: str, index: int) -> dict[str, str | int]:
    rng = np.random.default_rng([seed, list(SITES).index(site), index])
    canvas, t2w_grid, diffusion_grid = _grids(rng)
    anatomy = draw_anatomy(rng, canvas, has_cancer=index % 10 in CANCERS_IN_TEN)

    volumes = {}
    bias = _bias_field(rng, canvas)
    for channel, name in enumerate(SEQUENCES):
        # The coil's bias cancels in ADC, which is a ratio of two images.
        tissue = anatomy.signal[channel] + (name == "hbv") * SITES[site].shine_through * anatomy.signal[0]
        signal = tissue * (1 if name == "adc" else bias * rng.uniform(0.8, 1.25))
        if name != "t2w":
            signal = ndimage.gaussian_filter(signal, (0, 0.9, 0.9))
        grid = t2w_grid if name == "t2w" else diffusion_grid
        volumes[name] = grid, _scan(rng, grid.resample(canvas.image(signal)), SITES[site], channel)
    lesion = np.zeros(t2w_grid.shape, dtype=np.uint8)
    for grade, share in anatomy.cancers:
        lesion[t2w_grid.resample(canvas.image(share)) >= 0.5] = grade
    volumes["lesion"] = t2w_grid, lesion
    volumes["gland"] = t2w_grid, (t2w_grid.resample(canvas.image(anatomy.gland)) >= 0.5).astype(np.uint8)

    case_id = f"phantom-{site}{seed}-{index:04d}"
    for name, (grid, array) in volumes.items():
        # By zlib, not `write_nifti`: caches know a phantom by its bytes, which other compressors change.
        with written_whole(folder / case_id / f"{name}.nii.gz") as scratch:
            grid.nifti(array, PHANTOM_MARK).to_filename(scratch)
    return {
        "case_id": case_id,
        **{name: f"{case_id}/{name}.nii.gz" for name in volumes},
        "label": int(lesion.any()),
        "grade": int(lesion.max()),
        "site": site,
    }


def _grids(rng: np.random.Generator) -> tuple[Grid, Grid, Grid]:
    """The grid to paint on, and those of T2W and diffusion: one oblique plane, off the scanner's centre."""
    tilt = Rotation.from_euler("xyz", rng.uniform((-28, -4, -4), (5, 4, 4)), degrees=True)
    centre = rng.uniform(-40, 40, 3)
    slice_mm = float(rng.choice([3.0, 3.0, 3.3, 3.6]))

    def centred(width_mm: float, pixel_mm: float) -> Grid:
        count = round(width_mm / pixel_mm)
        grid = Grid(
            (count, count, 20), (pixel_mm, pixel_mm, slice_mm), (0, 0, 0), tuple(tilt.as_matrix().flat)
        )
        return replace(grid, origin=tuple(centre - grid.to_lps((np.array(grid.shape) - 1) / 2)))

    return centred(92, 1.0), centred(84, float(rng.choice([0.5, 0.6, 0.7]))), centred(90, 2.0)


def _bias_field(rng: np.random.Generator, canvas: Grid) -> np.ndarray:
    ramps = [
        np.linspace(-1, 1, count, dtype=np.float32) * float(rng.normal(0, 0.12)) for count in canvas.shape
    ]
    return np.exp(sum(np.ix_(*ramps)))


def _scan(rng: np.random.Generator, signal: np.ndarray, scanner: Scanner, channel: int) -> np.ndarray:
    """A magnitude image, whose noise is Rician."""
    real, imaginary = scanner.noise[channel] * rng.standard_normal((2, *signal.shape), dtype=np.float32)
    magnitude = np.hypot(signal * scanner.gain[channel] + scanner.offset[channel] + real, imaginary)
    return magnitude.round().astype(np.int16)
