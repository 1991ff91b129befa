"""Writing a cohort of phantoms to disk."""

from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from analysis.errors import InputError
from analysis.files import write_table
from analysis.parallel import in_order
from analysis.prepared import PHANTOM_MARK, SEQUENCES
from cspca.data import masks
from cspca.data.preparation import Preparation, StudyImages, prepare_images
from cspca.data.specks import without_specks
from cspca.data.volume import Volume
from cspca.simulator.scanner import Scanner
from cspca.simulator.sites import SITES, Site
from cspca.simulator.slab import draw_slab

PHANTOM_VERSION = 2
"""Raise this when the same seed would give other phantoms."""
MAX_STUDIES = 100_000
CANCERS_IN_TEN = (1, 3, 6, 8)
"""A fixed pattern, so that even a tiny cohort has both classes."""
_COARSE = Preparation(spacing_mm=(4, 2.2, 2.2), field=(16, 32, 32))


def write_phantoms(folder: Path, n: int, seed: int = 0, site: str = "a") -> Path:
    """Write `n` studies and return their manifest. Study `i` depends on `seed`, `site` and `i` alone."""
    manifest = folder / "manifest.csv"
    if manifest.exists():
        raise InputError(f"{manifest} exists already; choose another folder")
    if not 1 <= n <= MAX_STUDIES or seed < 0:
        raise InputError(f"n must be from 1 to {MAX_STUDIES} and seed at least 0, not {n} and {seed}")
    studies = in_order(lambda index: _write_study(folder, seed, site, index), range(n))
    rows = list(tqdm(studies, total=n, desc="Drawing phantoms", unit="study"))
    write_table(manifest, pd.DataFrame(rows))
    return manifest


def _write_study(folder: Path, seed: int, site: str, index: int) -> dict[str, str | int]:
    rng = np.random.default_rng([seed, list(SITES).index(site), index])
    while (volumes := _scanned(rng, SITES[site], has_cancer=index % 10 in CANCERS_IN_TEN)) is None:
        pass
    case_id = f"phantom-{site}{seed}-{index:04d}"
    for name, volume in volumes.items():
        volume.grid.write_nifti(folder / case_id / f"{name}.nii.gz", volume.array, PHANTOM_MARK)
    grade = int(volumes["lesion"].array.max())
    return {
        "case_id": case_id,
        **{name: f"{case_id}/{name}.nii.gz" for name in volumes},
        "label": int(grade > 0),
        "grade": grade,
        "site": site,
    }


def _scanned(rng: np.random.Generator, site: Site, has_cancer: bool) -> dict[str, Volume] | None:
    """`None` for the few studies that a site would scan again, since preparation finds fault with them."""
    slab = draw_slab(rng, site, has_cancer)
    scanner = Scanner(rng, site, slab)
    hbv, adc = scanner.diffusion()
    arrays = {"t2w": scanner.t2w(), "hbv": hbv, "adc": adc}
    arrays |= {"lesion": scanner.on_t2w(slab.grades), "gland": scanner.on_t2w(slab.zones)}
    volumes = {
        name: Volume(array, scanner.diffusion_grid if name in ("hbv", "adc") else scanner.t2w_grid, name)
        for name, array in arrays.items()
    }
    try:
        if lesion := masks.as_mask(volumes["lesion"]):
            lesion = without_specks(lesion)
        scans = {name: volumes[name] for name in SEQUENCES}
        images = StudyImages(scans, masks.as_gland(volumes["gland"]), lesion, True, ())
        warnings = masks.warnings_in(prepare_images(images, _COARSE, pictures=False).notes)
    except InputError:
        return None
    is_sound = has_cancer == (lesion is not None) and (not warnings or slab.coil)
    return volumes if is_sound else None
