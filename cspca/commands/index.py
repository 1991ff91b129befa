"""`cspca index`: write the manifest of a cohort in a known layout."""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from analysis.errors import InputError
from analysis.files import write_table
from cspca.data.dataset import index_cases
from cspca.data.dicom.series import recent_series
from cspca.data.manifest import Case, manifest_table
from cspca.data.repeats import RULES, Repeat, choose_repeats
from cspca.data.sources import EITHER, Source
from cspca.data.thumbnails import draw_repeats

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
    parser.add_argument(
        "--prefer",
        choices=RULES,
        help="where a sequence was scanned twice, and no mask says which series counts",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a different manifest at --out")


def run(arguments: argparse.Namespace) -> int:
    cases = index_cases(arguments.source)
    for mask in ("gland", "lesion"):
        if pattern := getattr(arguments, mask):
            cases = _with_masks(cases, mask, pattern)
    cases, repeats = _settled(cases, arguments.prefer)
    _write(arguments.out, cases, overwrite=arguments.overwrite)
    _report_repeats(repeats, arguments.out.with_name(f"{arguments.out.stem}-choices"))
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
    named = [Source.from_cell(pattern.replace(_CASE_ID, case.case_id), Path()) for case in cases]
    named = [replace(source, path=source.path.expanduser()) for source in named]
    sources = [source if source.path.exists() else None for source in named]
    if not any(sources):
        raise InputError(f"--{mask} {pattern}: matches no file; looked first for {named[0].path}")
    return [
        replace(case, gland=source) if mask == "gland" else replace(case, lesion=source)
        for case, source in zip(cases, sources, strict=True)
    ]


def _settled(cases: list[Case], rule: str | None) -> tuple[list[Case], list[Repeat]]:
    catalogue = recent_series()
    results = [
        choose_repeats(case, catalogue, rule)
        if any(EITHER in source.series for source in case.sources.values())
        else (case, [])
        for case in cases
    ]
    return [case for case, _ in results], [repeat for _, repeats in results for repeat in repeats]


def _report_repeats(repeats: list[Repeat], folder: Path) -> None:
    draw_repeats(folder, repeats)
    for repeat in repeats:
        lines = "".join(f"\n  {series} {series.details}" for series in repeat.series.values())
        logger.warning("%s: choose the %s in the manifest:%s", repeat.case_id, repeat.sequence, lines)
    if repeats:
        logger.warning("Those series are pictured in %s. `--prefer latest` settles them all", folder)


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
