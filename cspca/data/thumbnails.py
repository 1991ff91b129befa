"""Pictures for checking at a glance: prepared studies with their masks, and series to choose between."""

import math
import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.errors import InputError
from analysis.files import written_whole
from analysis.prepared import SEQUENCES, PreparedStudy
from cspca.data.dicom.stack import read_series
from cspca.data.geometry import upright
from cspca.data.repeats import Repeat
from cspca.data.sources import SERIES_MARK

STUDIES_PER_SHEET = 48
_STUDIES_PER_ROW = 4
_PANEL_INCHES, _TITLE_INCHES, _HEADING_INCHES = 1.3, 0.25, 0.35
_REPEAT_INCHES = 4
_GLAND_COLOUR, _LESION_COLOUR = "#00d0ff", "#ff9500"
_ADC_WINDOW = (0, 3000)


def draw_sheet(path: Path, studies: Sequence[tuple[str, Path]]) -> None:
    """Draw one slice of each prepared study under its title: through the lesion, or else mid-gland."""
    columns = min(len(studies), _STUDIES_PER_ROW)
    rows = math.ceil(len(studies) / columns)
    cell_width, cell_height = 3.1 * _PANEL_INCHES, _PANEL_INCHES + _TITLE_INCHES
    width, height = columns * cell_width, rows * cell_height + _HEADING_INCHES
    figure = Figure(figsize=(width, height), dpi=110, facecolor="black")
    heading = "T2W | HBV | ADC.  Blue: gland.  Orange: lesion."
    figure.text(0.05 / width, 1 - 0.1 / height, heading, color="white", size=9, va="top")
    for place, (title, file) in enumerate(studies):
        row, column = divmod(place, columns)
        left, bottom = column * cell_width + 0.05, (rows - 1 - row) * cell_height
        axes = figure.add_axes(
            (left / width, bottom / height, 3 * _PANEL_INCHES / width, _PANEL_INCHES / height)
        )
        _draw_study(axes, title, PreparedStudy.load(file))
    with written_whole(path) as scratch:
        figure.savefig(scratch)


def draw_repeats(folder: Path, repeats: Sequence[Repeat]) -> None:
    """One picture for each choice that is open, with the middle slice of each series that fits."""
    for stale in folder.glob("choose-*.png"):
        stale.unlink()
    for repeat in repeats:
        figure = Figure(
            figsize=(_REPEAT_INCHES * len(repeat.series), _REPEAT_INCHES + 0.6), facecolor="black"
        )
        for axes, (name, series) in zip(
            figure.subplots(1, len(repeat.series)), repeat.series.items(), strict=True
        ):
            title = f"{SERIES_MARK}{name}: {series.description}\n{textwrap.fill(series.details, 50)}"
            with suppress(InputError):  # A series that cannot be read is shown as a blank.
                volume = upright(read_series(series))
                middle, (_, row_mm, column_mm) = volume.array[len(volume.array) // 2], volume.grid.voxel_mm
                axes.imshow(middle, cmap="gray", vmax=np.percentile(middle, 99.5), aspect=row_mm / column_mm)
            axes.set_title(title, color="white", size=8, parse_math=False)
            axes.set_axis_off()
        safe_id = re.sub(r"[^\w.-]", "_", repeat.case_id)[:200]  # `check` goes on past ids that name no file.
        figure.subplots_adjust(0.01, 0.01, 0.99, 0.87, wspace=0.02)
        with written_whole(folder / f"choose-{safe_id}-{repeat.sequence}.png") as scratch:
            figure.savefig(scratch)


def _draw_study(axes: Axes, title: str, study: PreparedStudy) -> None:
    lesion = np.zeros_like(study.gland) if study.lesion is None else study.lesion > 0
    shown = (lesion if lesion.any() else study.gland).sum(axis=(1, 2)).argmax()
    panels = []
    for name in SEQUENCES:
        values = study.signal.get(name, np.zeros(study.grid.shape))
        window = _ADC_WINDOW if name == "adc" else np.percentile(values[study.inside], (0.5, 99.8))
        panels.append(np.interp(values[shown], window, (0, 1)))
    _, row_mm, column_mm = study.grid.voxel_mm
    axes.imshow(np.hstack(panels), cmap="gray", vmin=0, vmax=1, aspect=row_mm / column_mm)
    for mask, colour in ((study.gland[shown], _GLAND_COLOUR), (lesion[shown], _LESION_COLOUR)):
        if mask.any():
            axes.contour(np.tile(mask, len(panels)), levels=[0.5], colors=colour, linewidths=0.6)
    title += " (phantom)" if study.phantom else ""
    axes.set_title(title, color="white", size=8, loc="left", pad=2, parse_math=False)
    axes.set_axis_off()
