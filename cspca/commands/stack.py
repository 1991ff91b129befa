"""`cspca stack`: a folder of studies that MONAI Label can serve."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from tqdm import tqdm

from analysis.errors import InputError
from analysis.files import write_table
from analysis.parallel import in_order
from cspca.data import masks
from cspca.data.dataset import load_dataset
from cspca.data.dicom.series import list_series
from cspca.data.geometry import resampled
from cspca.data.manifest import Case, manifest_table
from cspca.data.reading import read_volumes
from cspca.data.sources import Source
from cspca.data.stacks import write_stack

_MASK_FOLDERS = {"gland": "glands", "lesion": "labels/final"}
_MAX_WORKERS = 4
"""Each holds about 0.7 GB on a 1024 x 1024 grid."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a manifest, or anything that `cspca index` recognises")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def run(arguments: Namespace) -> int:
    cases, out = load_dataset(arguments.dataset), arguments.out
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out}: is not empty, and may hold labels drawn by hand; choose another --out")

    def attempt(case: Case) -> Case | None:
        try:
            return _stack(case, out)
        except InputError as error:
            tqdm.write(f"{case.case_id} failed: {error}")
            return None

    stacked = list(
        filter(None, tqdm(in_order(attempt, cases, _MAX_WORKERS), "Stacking", len(cases), unit="study"))
    )
    if stacked:
        write_table(out / "manifest.csv", manifest_table(stacked, out))
    print(f"Wrote {len(stacked)} of {len(cases)} studies to {out}")
    return 0 if len(stacked) == len(cases) else 1


def _stack(case: Case, out: Path) -> Case:
    if case.t2w is None:
        raise InputError("no t2w is named")
    volumes, faults = read_volumes(case, cache(list_series))
    if faults:
        raise InputError("; ".join(dict.fromkeys(faults)))
    t2w, name = volumes.pop("t2w"), f"{case.case_id}.nii.gz"
    drawn = {kind: masks.as_mask(volumes.pop(kind)) for kind in _MASK_FOLDERS if kind in volumes}
    if lesion := drawn.get("lesion"):
        masks.voxels_on_scan(lesion, t2w.grid)  # Refuses one that would come out empty, and so negative.
    write_stack(out / name, t2w, volumes)
    paths = dict.fromkeys(["t2w", *volumes], out / name)
    for kind, mask in drawn.items():
        paths[kind] = out / _MASK_FOLDERS[kind] / name
        array = np.zeros(t2w.grid.shape, bool) if mask is None else resampled(mask, t2w.grid, nearest=True)
        t2w.grid.write_nifti(paths[kind], (array > 0).astype(np.uint8))
    return replace(case, **{kind: Source(path) for kind, path in paths.items()})  # type: ignore[arg-type]
