"""A run's slow measurements, kept in its folder so that a report on hundreds of runs opens no volume."""

from pathlib import Path
from typing import Any

import pandas as pd

from analysis.files import write_json, write_text
from analysis.map_scores import MapScores, content_key, read_kept
from analysis.region_table import run_regions
from analysis.run import Run
from analysis.run_header import IDEAL
from analysis.summary import summarise

# The names are as released. No case id ends in .json, so these are never in a case's way.
_RESULTS, _REGIONS = "digest.json", "digest-regions.json"


def read_measurements(folder: Path) -> dict[str, Any]:
    """A run's `summary` (as in `metrics.json`), `patients`, `left_out` and `shift`, measured if need be."""
    key = content_key(folder)
    stored = read_kept(folder / _RESULTS)
    if stored.get("key") != key or stored["regions_bytes"] not in (None, _size(folder / _REGIONS)):
        write_json(folder / _RESULTS, _measure(Run.load(folder)) | {"key": key})
        stored = read_kept(folder / _RESULTS)
    return stored


def read_regions(folder: Path) -> pd.DataFrame:
    """`run_regions` of a measured run in the ideal scenario."""
    return pd.read_json(folder / _REGIONS, orient="table", precise_float=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _measure(run: Run) -> dict[str, Any]:
    # A scenario spoils the network's input and not the scan, so no table shows contrast under one.
    if ideal := run.header.scenario == IDEAL:
        regions = run_regions(run).to_json(orient="table", index=False, double_precision=15)
        write_text(run.folder / _REGIONS, regions)
    left_out = run.cases.drop(run.scored.index)
    unscored = left_out["label"].isna().map({True: "it has no label", False: "the weights have seen it"})
    return {
        "summary": summarise(run, MapScores.kept(run) or MapScores.measure(run)),
        "patients": run.cases["patient_id"].nunique(),
        "left_out": left_out["reason"].where(left_out["status"] != "ok", unscored).to_dict(),
        "shift": run.header.shift,
        "regions_bytes": _size(run.folder / _REGIONS) if ideal else None,
    }
