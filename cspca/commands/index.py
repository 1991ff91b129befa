"""`cspca index`: write the manifest of a cohort in a known layout."""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from analysis.errors import InputError
from analysis.files import write_table
from cspca.data.dataset import index_cases
from cspca.data.manifest import Case, manifest_table
from cspca.data.sources import Source

logger = logging.getLogger(__name__)

_CASE_ID = "{case_id}"
_IDS_SHOWN = 5
_WITHOUT = {
    "t2w": "will fail",
    **dict.fromkeys(("hbv", "adc"), "need a backbone trained with modality dropout"),
    "gland": "cannot train a new backbone unless --gland names their masks",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the cohort's folder, or a zip of DICOM")
    parser.add_argument("--out", type=Path, default=Path("manifest.csv"), help="default: %(default)s")
    for mask in ("gland", "lesion"):
        parser.add_argument(
            f"--{mask}", metavar="FILE", help=f"the {mask} masks, such as 'masks/{_CASE_ID}_{mask}.nii.gz'"
        )
    parser.add_argument("--overwrite", action="store_true", help="replace a different manifest at --out")


def run(arguments: argparse.Namespace) -> int:
    cases = index_cases(arguments.source)
    for mask in ("gland", "lesion"):
        if pattern := getattr(arguments, mask):
            cases = _with_masks(cases, mask, pattern)
    _write(arguments.out, cases, overwrite=arguments.overwrite)
    for name, consequence in _WITHOUT.items():
        _report_gap(f"no {name}, and {consequence}", [case for case in cases if name not in case.sources])
    unmasked = [case for case in cases if not case.lesion]
    _report_gap("cancer but no lesion mask", [case for case in unmasked if case.label])
    _report_gap("neither label nor lesion mask", [case for case in unmasked if case.label is None])
    patients = {case.patient_id for case in cases}
    print(f"Wrote {arguments.out} (studies: {len(cases)}, patients: {len(patients)})")
    print(f"Next: cspca check {arguments.out}")
    return 0


def _with_masks(cases: list[Case], mask: str, pattern: str) -> list[Case]:
    if len(cases) > 1 and _CASE_ID not in pattern:
        raise InputError(f"--{mask} {pattern}: there are {len(cases)} studies, so the path needs {_CASE_ID}")
    paths = [Path(pattern.replace(_CASE_ID, case.case_id)).expanduser() for case in cases]
    if not any(path.exists() for path in paths):
        raise InputError(f"--{mask} {pattern}: matches no file; looked first for {paths[0]}")
    sources = [Source(path) if path.exists() else None for path in paths]
    return [
        replace(case, gland=source) if mask == "gland" else replace(case, lesion=source)
        for case, source in zip(cases, sources, strict=True)
    ]


def _write(path: Path, cases: list[Case], *, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path}: is a folder; --out names a file, such as {path / 'manifest.csv'}")
    table = manifest_table(cases, path.parent)
    if path.exists() and not overwrite:
        with tempfile.TemporaryDirectory() as folder:
            write_table(fresh := Path(folder, "manifest.csv"), table)
            if fresh.read_bytes() != path.read_bytes():
                raise InputError(f"{path}: exists and differs; choose another --out, or add --overwrite")
    write_table(path, table)


def _report_gap(gap: str, cases: list[Case]) -> None:
    if cases:
        ids = ", ".join(case.case_id for case in cases[:_IDS_SHOWN]) + (", ..." * (len(cases) > _IDS_SHOWN))
        logger.warning("Studies that have %s: %d (%s)", gap, len(cases), ids)
