"""Time preparation against picai_prep and against bare SimpleITK, from the same files to the same field size.

pip install picai_prep
python -m benchmarks.preparation [--repeats 3]
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from analysis.grid import Grid
from analysis.prepared import SEQUENCES
from benchmarks.harness import Job, compare, print_table
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source

PREPARATION = Preparation()
T2W_GRIDS = {
    (384, 384, 19): (0.5, 0.5, 3.0),
    (640, 640, 19): (0.3, 0.3, 3.6),
    (1024, 1024, 27): (0.34, 0.34, 3.0),
}
"""Sizes and spacings that are common in PI-CAI."""


def oblique_grid(size: tuple[int, ...], spacing: tuple[float, ...]) -> Grid:
    direction = Rotation.from_euler("x", 16, degrees=True).as_matrix()
    origin = -direction @ (np.subtract(size, 1) / 2 * spacing)
    return Grid(size, spacing, tuple(origin.tolist()), tuple(direction.ravel().tolist()))


def write_study(folder: Path, scan: Grid) -> Case:
    """Noisy gradients and two balls, stored as PI-CAI is: compressed MHA images, and gzipped NIfTI masks."""
    random = np.random.default_rng(0)
    diffusion = oblique_grid((84, 128, scan.size[2]), (2.0, 2.0, scan.spacing[2]))
    sources = {}
    for name, grid, level in (("t2w", scan, 300), ("hbv", diffusion, 40), ("adc", diffusion, 1300)):
        sources[name] = Source(folder / f"{name}.mha")
        gradient = np.linspace(0, 2 * level, grid.shape[2])  # Noise alone would be refused.
        signal = random.normal(gradient, level / 8, grid.shape).clip(1).astype(np.uint16)
        sitk.WriteImage(grid.image(signal), sources[name].path, useCompression=True)
    axes = zip(np.ogrid[tuple(map(slice, scan.shape))], scan.shape, scan.voxel_mm, strict=True)
    squared_mm = sum(((index - length / 2) * mm) ** 2 for index, length, mm in axes)
    for name, radius_mm in (("gland", 23), ("lesion", 7)):
        sources[name] = Source(folder / f"{name}.nii.gz")
        sitk.WriteImage(scan.image(squared_mm < radius_mm**2), sources[name].path)
    return Case("benchmark", **sources)


def read(case: Case) -> dict[str, sitk.Image]:
    return {name: sitk.ReadImage(source.path) for name, source in case.sources.items()}


def by_picai_prep(case: Case, interpolator: int) -> None:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a banner. Only its own process imports it.
        from picai_prep.preprocessing import PreprocessingSettings, Sample

    images = read(case)
    settings = PreprocessingSettings(
        matrix_size=PREPARATION.field, spacing=PREPARATION.spacing_mm, scan_interpolator=interpolator
    )
    scans = [images[name] for name in SEQUENCES]
    Sample(scans=scans, lbl=images["lesion"], seg=images["gland"], settings=settings).preprocess()


def by_simpleitk(case: Case, field: Grid) -> None:
    """The least that the job can be: read, and resample once onto a given field. Nothing is checked."""
    for name, image in read(case).items():
        field.resample(image, nearest=name not in SEQUENCES)


def by_cspca(case: Case) -> None:
    prepare_study(case, PREPARATION)


def on_one_core(method: Callable[..., None], *arguments: object) -> Job:
    """A cohort keeps every core busy with its own study."""
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    return partial(method, *arguments)


def rows(repeats: int) -> Iterator[list[str]]:
    for size, spacing in T2W_GRIDS.items():
        with tempfile.TemporaryDirectory() as folder:
            case = write_study(Path(folder), oblique_grid(size, spacing))
            methods = {
                "cspca": (by_cspca, case),
                "picai_prep, its defaults": (by_picai_prep, case, sitk.sitkBSpline),
                "picai_prep, linear": (by_picai_prep, case, sitk.sitkLinear),
                "Bare SimpleITK": (by_simpleitk, case, prepare_study(case, PREPARATION).grid),
            }
            timings = compare(*(partial(on_one_core, *each) for each in methods.values()), repeats=repeats)
        for name, timing in zip(methods, timings, strict=True):
            ratio = timing.seconds / timings[0].seconds
            figures = f"{timing.seconds:.3f}", f"{ratio:.1f}x", f"{timing.peak_mb:.0f}"
            yield ["x".join(map(str, size)), name, *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    columns = ["T2W", "Method", "Seconds per study", "Time over cspca's", "Peak (MB)"]
    print_table(f"Preparation on one core, medians of {repeats}", columns, rows(repeats))


if __name__ == "__main__":
    main()
