"""`cspca check`: prepare every study, and report every problem at once."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from PIL import Image

from analysis.errors import InputError
from analysis.files import read_table, write_table
from analysis.prepared import PreparedStudy
from cspca.data.cohort import PreparedCase, Preparer, repeated_scans
from cspca.data.dataset import read_dataset
from cspca.data.dicom.series import recent_series
from cspca.data.gaps import Gaps
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation
from cspca.data.repeats import choose_repeats
from cspca.data.thumbnails import Sheets, draw_repeats, thumbnail
from cspca.glands.shipped import ShippedFinder
from cspca.runner.bundles import find_bundle

_LABEL_NAMES = {1: "positive", 0: "negative", None: "unknown"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a manifest, or anything that `cspca index` recognises")
    parser.add_argument(
        "--out", type=Path, default=Path("cspca-check"), help="for the table and sheets; default: %(default)s"
    )
    parser.add_argument("--cache_dir", type=Path, help="keep the prepared studies here, for later runs")
    parser.add_argument("--bundle", type=Path, help="check for this trained bundle, which may excuse gaps")


def run(arguments: argparse.Namespace) -> int:
    cases, problems = read_dataset(arguments.dataset)
    preparation, gaps = _needs(arguments.bundle)
    table = arguments.out / "studies.csv"
    if table.exists() and list(read_table(table)) != list(_table([], [])):
        raise InputError(f"{table} would be overwritten; choose another --out")
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = _prepare_and_draw(
        cases, Preparer(preparation, gaps, arguments.cache_dir, arguments.out), arguments.out
    )
    catalogue = recent_series()
    repeats = [
        repeat for result in results if result.reason for repeat in choose_repeats(result.case, catalogue)[1]
    ]
    draw_repeats(arguments.out, repeats)
    found = list(_study_problems(results))
    write_table(table, _table(results, found))
    problems += [
        f"{r.case.case_id}: {text}" for r, texts in zip(results, found, strict=True) for text in texts
    ]
    for problem in problems:
        print(problem)
    labels = Counter(result.label for result in results if not result.reason)
    counts = ", ".join(f"{labels[label]} {name}" for label, name in _LABEL_NAMES.items())
    print(f"Prepared {labels.total()} of {len(results)} studies ({counts}). Problems: {len(problems)}.")
    print(f"Notes and thumbnails are in {arguments.out}")
    return 1 if problems else 0


def _needs(bundle: Path | None) -> tuple[Preparation, Gaps]:
    if bundle is None:
        return Preparation(), Gaps(gland_finder=ShippedFinder())
    from cspca.weights import open_model  # Imports torch, which takes seconds.

    weights = open_model(find_bundle(bundle))
    return weights.preparation, weights.gaps


def _study_problems(results: list[PreparedCase]) -> Iterator[list[str]]:
    originals = {repeat.case.case_id: first for first, repeat in repeated_scans(results)}
    for result in results:
        if result.reason:
            yield [result.reason]
            continue
        problems = result.warnings
        if result.label and not result.has_lesion_mask:
            problems.append("is positive but has no lesion mask")
        if first := originals.get(result.case.case_id):
            problems.append(f"{result.case.t2w} is the same scan as that of {first.case.case_id}")
        yield problems


def _table(results: list[PreparedCase], problems: list[list[str]]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "case_id": [result.case.case_id for result in results],
            "status": ["failed" if result.reason else "ok" for result in results],
            "label": pd.array([result.label for result in results], dtype="Int64"),
            "problems": ["; ".join(texts) for texts in problems],
            "notes": ["; ".join(result.notes) for result in results],
        }
    )


def _prepare_and_draw(cases: list[Case], preparer: Preparer, folder: Path) -> list[PreparedCase]:
    for stale in folder.glob("thumbnails-[0-9][0-9][0-9].png"):
        stale.unlink()
    results, sheets = [], Sheets(folder)
    for result, picture in preparer.each(cases, _thumbnail):
        results.append(result)
        if picture:
            sheets.add(picture)
    sheets.flush()
    return results


def _thumbnail(result: PreparedCase, study: PreparedStudy) -> Image.Image:
    title = f"{result.case.case_id}: {_LABEL_NAMES[result.label]}" + ", see problems" * bool(result.warnings)
    return thumbnail(title, study)
