"""Writing a cohort of phantoms to disk."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from analysis.errors import InputError
from analysis.files import write_table
from analysis.prepared import PHANTOM_MARK
from cspca.simulator.scanner import Scanner
from cspca.simulator.sites import SITES
from cspca.simulator.slab import draw_slab

PHANTOM_VERSION = 2
"""Raise this when the same seed would give other phantoms."""
MAX_STUDIES = 100_000
CANCERS_IN_TEN = (1, 3, 6, 8)
"""A fixed pattern, so that even a tiny cohort has both classes."""


def write_phantoms(folder: Path, n: int, seed: int = 0, site: str = "a") -> Path:
    """Write `n` studies and return their manifest. Study `i` depends on `seed`, `site` and `i` alone."""
    manifest = folder / "manifest.csv"
    if manifest.exists():
        raise InputError(f"{manifest} exists already; choose another folder")
    if not 1 <= n <= MAX_STUDIES or seed < 0:
        raise InputError(f"n must be from 1 to {MAX_STUDIES} and seed at least 0, not {n} and {seed}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        studies = pool.map(lambda index: _write_study(folder, seed, site, index), range(n))
        rows = list(tqdm(studies, total=n, desc="Drawing phantoms", unit="study"))
    write_table(manifest, pd.DataFrame(rows))
    return manifest


def _write_study(folder: Path, seed: int, site: str, index: int) -> dict[str, str | int]:
    rng = np.random.default_rng([seed, list(SITES).index(site), index])
    has_cancer = index % 10 in CANCERS_IN_TEN
    slab = draw_slab(rng, SITES[site], has_cancer)
    while has_cancer and not slab.grades.any():  # A tiny one can fall between the slices.
        slab = draw_slab(rng, SITES[site], has_cancer)
    scanner = Scanner(rng, SITES[site], slab)
    lesion, (hbv, adc) = scanner.on_t2w(slab.grades), scanner.diffusion()
    volumes = {
        "t2w": (scanner.t2w_grid, scanner.t2w()),
        "hbv": (scanner.diffusion_grid, hbv),
        "adc": (scanner.diffusion_grid, adc),
        "lesion": (scanner.t2w_grid, lesion),
        "gland": (scanner.t2w_grid, scanner.on_t2w(slab.zones)),
    }

    case_id = f"phantom-{site}{seed}-{index:04d}"
    for name, (grid, array) in volumes.items():
        grid.write_nifti(folder / case_id / f"{name}.nii.gz", array, PHANTOM_MARK)
    return {
        "case_id": case_id,
        **{name: f"{case_id}/{name}.nii.gz" for name in volumes},
        "label": int(lesion.any()),
        "grade": int(lesion.max()),
        "site": site,
    }
