"""Pictures for checking at a glance: prepared studies with their masks, and series to choose between."""

import itertools
import math
import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from analysis.errors import InputError
from analysis.files import written_whole
from analysis.prepared import SEQUENCES, PreparedStudy
from cspca.data.dicom.stack import read_series
from cspca.data.geometry import upright
from cspca.data.repeats import Repeat
from cspca.data.sources import SERIES_MARK

_STUDIES_PER_SHEET, _STUDIES_PER_ROW = 48, 4
_PANEL, _TITLE, _GAP = 144, 26, 12
"""In pixels."""
_CELL = 3 * _PANEL + _GAP, _PANEL + _TITLE
_REPEAT_INCHES = 4
_GLAND_COLOUR, _LESION_COLOUR = "#00d0ff", "#ff9500"
_ADC_WINDOW = (0, 3000)
_FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


def thumbnail(title: str, study: PreparedStudy) -> Image.Image:
    """One slice of each sequence: through the lesion, or else mid-gland."""
    lesion = np.zeros_like(study.gland) if study.lesion is None else study.lesion > 0
    shown = np.count_nonzero(lesion if lesion.any() else study.gland, axis=(1, 2)).argmax()
    extent = np.multiply(study.grid.size, study.grid.spacing)[:2]
    width, height = np.ceil(extent * _PANEL / extent.max()).astype(int).clip(max=_PANEL).tolist()

    def fitted(plane: np.ndarray) -> Image.Image:
        return Image.fromarray((plane * 255).astype(np.uint8)).resize((width, height))

    masks = {_GLAND_COLOUR: study.gland[shown], _LESION_COLOUR: lesion[shown]}
    outlines = {colour: _edge(np.asarray(fitted(mask)) > 100) for colour, mask in masks.items()}
    cell = Image.new("RGB", _CELL)
    for place, name in enumerate(SEQUENCES):
        corner = (_GAP // 2 + place * width, _TITLE)
        if (values := study.signal.get(name)) is not None:
            sample = values[study.inside][:: 1 + values.size // 2**15]
            window = _ADC_WINDOW if name == "adc" else np.percentile(sample, (0.5, 99.8))
            cell.paste(fitted(np.interp(values[shown], window, (0, 1))), corner)
        for colour, outline in outlines.items():
            cell.paste(colour, corner, outline)
    _write(cell, title + " (phantom)" * study.phantom)
    return cell


def _edge(mask: np.ndarray) -> Image.Image:
    """The pixels just outside, so that none of a small lesion is hidden."""
    return Image.fromarray(ndimage.binary_dilation(mask) & ~mask)


def _write(image: Image.Image, text: str) -> None:
    font = ImageFont.truetype(_FONT, 12, layout_engine=ImageFont.Layout.BASIC)
    ImageDraw.Draw(image).text((_GAP // 2, _TITLE - 17), text, "white", font)


class Sheets:
    """Thumbnails in numbered files, each written once it is full."""

    def __init__(self, folder: Path) -> None:
        self._paths = (folder / f"thumbnails-{number:03}.png" for number in itertools.count(1))
        self._cells: list[Image.Image] = []

    def add(self, cell: Image.Image) -> None:
        self._cells.append(cell)
        if len(self._cells) == _STUDIES_PER_SHEET:
            self.flush()

    def flush(self) -> None:
        if not self._cells:
            return
        columns, (width, height) = min(len(self._cells), _STUDIES_PER_ROW), _CELL
        sheet = Image.new(
            "RGB", (columns * width, math.ceil(len(self._cells) / columns) * height + _TITLE + _GAP)
        )
        _write(sheet, "T2W | HBV | ADC.  Blue: gland.  Orange: lesion.")
        for place, cell in enumerate(self._cells):
            row, column = divmod(place, columns)
            sheet.paste(cell, (column * width, _TITLE + row * height))
        with written_whole(next(self._paths)) as scratch:
            sheet.save(scratch, compress_level=1)
        self._cells.clear()


def draw_repeats(folder: Path, repeats: Sequence[Repeat]) -> None:
    """One picture for each choice that is open, with the middle slice of each series that fits."""
    for stale in folder.glob("choose-*.png"):
        stale.unlink()
    for repeat in repeats:
        from matplotlib.figure import Figure  # Slow to import, and seldom needed.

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
