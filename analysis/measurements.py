"""A run's slow measurements, kept in its folder so that a report on hundreds of runs opens no volume."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.files import write_json, write_text
from analysis.region_table import run_regions
from analysis.run import Run
from analysis.run_folder import next_earlier_folder
from analysis.run_header import IDEAL
from analysis.summary import score_maps, summarise

FORMAT_VERSION = 2
# The names are as released. No case id ends in .json, so these are never in a case's way.
_RESULTS, _REGIONS = "digest.json", "digest-regions.json"
_SOURCES = ("run.json", "cases.csv", "evidence.csv")


def read_measurements(folder: Path) -> dict[str, Any]:
    """A run's `summary` (as in `metrics.json`), `patients`, `left_out` and `shift`, measured if need be."""
    key = _key(folder)
    stored = _read_json(folder / _RESULTS)
    if stored.get("key") != key or stored["regions_bytes"] not in (None, _size(folder / _REGIONS)):
        write_json(folder / _RESULTS, _measure(Run.load(folder)) | {"key": key})
        stored = _read_json(folder / _RESULTS)
    return stored


def read_regions(folder: Path) -> pd.DataFrame:
    """`run_regions` of a measured run in the ideal scenario."""
    return pd.read_json(folder / _REGIONS, orient="table", precise_float=True)


def _key(folder: Path) -> str:
    """Maps change only when a new run replaces this one, which takes up another `_earlier` folder."""
    sources = [folder / name for name in _SOURCES]
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else "" for path in sources]
    return " ".join([str(FORMAT_VERSION), version("cspca"), next_earlier_folder(folder).name, *hashes])


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _read_json(path: Path) -> dict[str, Any]:
    """Nothing for a file that is absent or damaged, since it can be made again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _measure(run: Run) -> dict[str, Any]:
    # A scenario spoils the network's input and not the scan, so no table shows contrast under one.
    if ideal := run.header.scenario == IDEAL:
        regions = run_regions(run).to_json(orient="table", index=False, double_precision=15)
        write_text(run.folder / _REGIONS, regions)
    left_out = run.cases.drop(run.scored.index)
    unscored = left_out["label"].isna().map({True: "it has no label", False: "the weights have seen it"})
    return {
        "summary": _evaluation_summary(run) or summarise(run, score_maps(run)),
        "patients": run.cases["patient_id"].nunique(),
        "left_out": left_out["reason"].where(left_out["status"] != "ok", unscored).to_dict(),
        "shift": run.header.shift,
        "regions_bytes": _size(run.folder / _REGIONS) if ideal else None,
    }


def _evaluation_summary(run: Run) -> dict[str, Any]:
    """The `metrics.json` that evaluation wrote, if neither the run nor the software has changed since."""
    path, sources = run.folder / "metrics.json", [run.folder / name for name in _SOURCES]
    changed = max(source.stat().st_mtime_ns for source in sources if source.exists())
    current = path.exists() and path.stat().st_mtime_ns >= changed
    return _read_json(path) if current and run.header.versions["cspca"] == version("cspca") else {}
