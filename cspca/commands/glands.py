"""`cspca glands`: each study's gland and zones, from its T2W alone."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tqdm import tqdm

from analysis.errors import InputError
from analysis.parallel import in_order
from cspca.data.dataset import load_dataset
from cspca.data.dicom.series import Catalogue, recent_series
from cspca.data.images import read_volume
from cspca.data.manifest import Case
from cspca.data.reading import t2w_source
from cspca.data.refused_gland import ImplausibleGlandError
from cspca.glands.shipped import shipped_finder

_MARK = "cspca glands: found by a network; 1 peripheral zone, 2 the rest"
_WORKERS = 2
"""One study is read or written while the network, which uses every core, looks at another."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a manifest, or anything that `cspca index` recognises")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for DIR/<case_id>.nii.gz")


def run(arguments: Namespace) -> int:
    cases, out = load_dataset(arguments.dataset, ["t2w"]), arguments.out
    paths = [out / f"{case.case_id}.nii.gz" for case in cases]
    if taken := [path for path in paths if path.exists()]:
        raise InputError(f"{taken[0]} exists, and may have been corrected by hand; choose another --out")
    catalogue = recent_series()
    failed = 0
    reasons = in_order(
        lambda number: _write_zones(cases[number], paths[number], catalogue), range(len(cases)), _WORKERS
    )
    for case, reason in zip(cases, tqdm(reasons, "Finding glands", len(cases), unit="study"), strict=True):
        if reason:
            failed += 1
            tqdm.write(f"{case.case_id} failed: {reason}")
    print(f"Wrote the glands of {len(cases) - failed} of {len(cases)} studies to {out}")
    return 1 if failed else 0


def _write_zones(case: Case, path: Path, catalogue: Catalogue) -> str:
    """Returns why the study failed, if it did."""
    try:
        if (source := t2w_source(case, catalogue)) is None:
            return "no t2w is named"
        t2w = read_volume(source, "t2w", catalogue)
        t2w.grid.write_nifti(path, shipped_finder().zones(t2w), _MARK)
    except ImplausibleGlandError as error:
        return error.with_picture(path.parent, case.case_id)
    except InputError as error:
        return str(error)
    return ""
