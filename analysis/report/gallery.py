"""Slices through the largest missed cancers and the most confident false positives."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from analysis.key_images import grey_levels, view_through
from analysis.prepared import SEQUENCES
from analysis.region_table import FALSE_POSITIVE_KINDS, false_positives_in, lesion_voxels
from analysis.regions import lesions
from analysis.report.case_tables import missed_lesions
from analysis.report.links import CaseLink, Linker
from analysis.report.series import MeasuredRun, Series
from analysis.suppression import GONE


@dataclass(frozen=True)
class Exhibit:
    """One region's picture."""

    case: CaseLink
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


@dataclass(frozen=True)
class Gallery:
    """Pictures of one kind of mistake."""

    title: str
    caption: str
    exhibits: list[Exhibit]


def galleries(series: Series, links: dict[MeasuredRun, Linker]) -> list[Gallery]:
    """Missed cancers; then the false positives that remain, with some that the head removed."""
    runs, room = {series.name(measured): measured for measured in series.runs}, series.options.gallery
    missed = pd.concat([missed_lesions(measured).assign(run=name) for name, measured in runs.items()])
    missed = _ranked(missed, "volume_mm3").drop_duplicates(["case_id", "number"])
    remaining = _ranked(
        series.regions[series.regions["region"] == FALSE_POSITIVE_KINDS["model"]], "peak_probability"
    )
    gone = _ranked(series.regions[series.regions["fate"] == GONE], "peak_probability")

    def exhibits(rows: pd.DataFrame) -> list[Exhibit]:
        return [_exhibit(runs[row["run"]], links, row) for row in rows.to_dict("records")]

    return [
        Gallery(
            "Pictures of missed cancers", _share(len(missed), room, "largest"), exhibits(missed.head(room))
        ),
        Gallery(
            "Pictures of false positives",
            _share(len(remaining), room, "most confident"),
            exhibits(remaining.head(room)),
        ),
        Gallery(
            "Pictures of false positives that the head removed",
            "The most confident ones.",
            exhibits(gone.head(room // 3)),
        ),
    ]


def _ranked(regions: pd.DataFrame, column: str) -> pd.DataFrame:
    """Highest first, except that every case's first region comes before any case's second."""
    regions = regions.sort_values(column, ascending=False, kind="stable")
    return regions.iloc[np.argsort(regions.groupby("case_id").cumcount().to_numpy(), kind="stable")]


def _share(count: int, room: int, adjective: str) -> str:
    return (
        f"The {room} {adjective} of {count:,}; the table above has every case."
        if count > room
        else "All of them."
    )


def _exhibit(measured: MeasuredRun, links: dict[MeasuredRun, Linker], row: dict[Any, Any]) -> Exhibit:
    run, study = measured.run, measured.run.study(row["case_id"])
    masks = {"gland": study.gland, "lesion": study.lesion}
    if row["region"] == "lesion":
        region = lesions(lesion_voxels(study))[row["number"] - 1]
    else:
        model = "model" if row["region"] == FALSE_POSITIVE_KINDS["model"] else "bare"
        logits, threshold = run.logits(row["case_id"], model), measured.region_thresholds[model]
        region = false_positives_in(study, logits, threshold, run.header.min_volume_mm3)[row["number"] - 1]
        masks["suspect"] = region.full(study.grid.shape)
    view = view_through(study, region)
    outlines = {name: _outline(mask[view] > 0) for name, mask in masks.items() if mask is not None}
    slices = {name: _png(name, signal[view]) for name, signal in study.signal.items()}
    (rows, columns), (_, row_mm, column_mm) = study.gland[view].shape, study.grid.voxel_mm
    return Exhibit(
        links[measured](row["case_id"]),
        row,
        slices,
        outlines,
        rows,
        columns,
        columns * column_mm / (rows * row_mm),
    )


def _png(sequence: str, plane: np.ndarray) -> bytes:
    picture = io.BytesIO()
    Image.fromarray(grey_levels(sequence, plane)).save(picture, format="png")
    return picture.getvalue()


def _outline(mask: np.ndarray) -> str:
    """The voxel edges that separate a mask from its surroundings."""
    above = np.argwhere(np.diff(mask, axis=0, prepend=False, append=False))
    beside = np.argwhere(np.diff(mask, axis=1, prepend=False, append=False))
    return "".join([*(f"M{x} {y}h1" for y, x in above), *(f"M{x} {y}v1" for y, x in beside)])
