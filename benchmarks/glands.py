"""The shipped gland finder's Dice on the public scans that have masks.

python -m benchmarks.glands DATA    # the folder that docs/development.md describes
"""

import sys
import time
from pathlib import Path

import pandas as pd

from analysis.masks import mask_dice
from cspca.data.geometry import resampled
from cspca.data.images import read_volume
from cspca.data.sources import Source
from cspca.glands.shipped import shipped_finder

Scan = tuple[Path, Path, Path | None, int]
"""The T2W, the gland, the zones if there are any, and their label for the peripheral one."""


def real_scans(data: Path) -> dict[str, Scan]:
    picai, prostate158 = data / "picai_study/10000", data / "prostate158/test/001"
    anatomy = prostate158 / "t2_anatomy_reader1.nii.gz"
    return {
        folder.name: (folder / "t2w.nii.gz", folder / "gland.nii.gz", folder / "zones.nii.gz", 1)
        for folder in sorted(data.glob("real_studies/ProstateX-*"))
    } | {
        "PI-CAI 10000": (picai / "t2w.nii.gz", picai / "whole_gland.nii.gz", None, 0),
        "Prostate158 001": (prostate158 / "t2.nii.gz", anatomy, anatomy, 2),
    }


def measured(scans: dict[str, Scan]) -> pd.DataFrame:
    rows, finder = {}, shipped_finder()
    for name, (scan, gland, zones, peripheral) in scans.items():
        t2w, start = read_volume(Source(scan)), time.perf_counter()
        found = finder.zones(t2w)
        rows[name] = {"seconds": time.perf_counter() - start}
        rows[name]["gland"] = mask_dice(
            found > 0, resampled(read_volume(Source(gland)), t2w.grid, nearest=True) > 0
        )
        if zones:
            truth = resampled(read_volume(Source(zones)), t2w.grid, nearest=True)
            rows[name]["peripheral_zone"] = mask_dice(found == 1, truth == peripheral)
            rows[name]["inner_gland"] = mask_dice(found == 2, truth == 3 - peripheral)
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    table = measured(real_scans(Path(sys.argv[1])))
    print(pd.concat([table, table.agg(["median", "min"])]).round(3).to_string())
