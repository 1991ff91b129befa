"""Slices through the most confident false positives."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from analysis.key_images import grey_levels, view_through
from analysis.prepared import SEQUENCES
from analysis.region_table import FALSE_POSITIVE_KINDS, false_positives_in
from analysis.report.series import MeasuredRun, Series
from analysis.suppression import GONE


@dataclass(frozen=True)
class Exhibit:
    """One region's picture."""

    region: dict[Any, Any]
    """Its row of the region table."""
    slices: dict[str, bytes]
    """PNG by sequence."""
    outlines: dict[str, str]
    """SVG paths, in voxels."""
    rows: int
    columns: int
    aspect: float
    """Width over height in millimetres."""

    @property
    def missing(self) -> list[str]:
        return [name for name in SEQUENCES if name not in self.slices]


def gallery(series: Series) -> list[Exhibit]:
    """At most one region of a case in each group: those that remain, then some that the head removed."""
    ranked = series.regions.sort_values("peak_probability", ascending=False, kind="stable")
    remaining = ranked[ranked["region"] == FALSE_POSITIVE_KINDS["model"]].drop_duplicates("case_id")
    gone = ranked[ranked["fate"] == GONE].drop_duplicates("case_id")
    room = series.options.gallery
    remaining = remaining.head(room - min(len(gone), room // 3))
    runs = {measured.name: measured for measured in series.runs}
    chosen = pd.concat([remaining, gone]).head(room)
    return [_exhibit(runs[row["run"]], row) for row in chosen.to_dict("records")]


def _exhibit(measured: MeasuredRun, row: dict[Any, Any]) -> Exhibit:
    run, model = measured.run, "model" if row["region"] == FALSE_POSITIVE_KINDS["model"] else "bare"
    study, logits = run.study(row["case_id"]), run.logits(row["case_id"], model)
    found = false_positives_in(study, logits, measured.region_thresholds[model], run.header.min_volume_mm3)
    region = found[row["number"] - 1]
    view = view_through(study, region)
    masks = {"gland": study.gland, "lesion": study.lesion, "suspect": region.full(study.grid.shape)}
    outlines = {name: _outline(mask[view] > 0) for name, mask in masks.items() if mask is not None}
    slices = {name: _png(name, signal[view]) for name, signal in study.signal.items()}
    (rows, columns), (_, row_mm, column_mm) = study.gland[view].shape, study.grid.voxel_mm
    return Exhibit(row, slices, outlines, rows, columns, columns * column_mm / (rows * row_mm))


def _png(sequence: str, plane: np.ndarray) -> bytes:
    picture = io.BytesIO()
    Image.fromarray(grey_levels(sequence, plane)).save(picture, format="png")
    return picture.getvalue()


def _outline(mask: np.ndarray) -> str:
    """The voxel edges that separate a mask from its surroundings."""
    above = np.argwhere(np.diff(mask, axis=0, prepend=False, append=False))
    beside = np.argwhere(np.diff(mask, axis=1, prepend=False, append=False))
    return "".join([*(f"M{x} {y}h1" for y, x in above), *(f"M{x} {y}v1" for y, x in beside)])
