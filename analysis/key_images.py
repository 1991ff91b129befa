"""A picture of a verdict: the sequences side by side, on a slice through each finding."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from analysis.findings import widest_slice
from analysis.masks import Region, bounding_box
from analysis.pictures import ADC_WINDOW
from analysis.prepared import SEQUENCES, PreparedStudy
from analysis.verdict import Verdict

_MARGIN_MM = 8
_PANEL = 320
_MOST_FINDINGS = 4
_OUTLINE = (255, 196, 0)


def key_images(verdict: Verdict) -> Image.Image:
    """A row for each of the strongest findings, or one through the gland if there is none."""
    study, regions = verdict.study, verdict.regions[:_MOST_FINDINGS]
    sheet = Image.new("RGB", (_PANEL * len(SEQUENCES), _PANEL * max(1, len(regions))))
    for row, region in enumerate(regions or [Region.of(study.gland)]):
        view = view_through(study, region)
        outlined = region.full(study.grid.shape)[view] if regions else None
        for column, name in enumerate(SEQUENCES):
            if name in study.signal:
                title = name.upper() + (f", finding {row + 1}" if regions else "")
                panel = _panel(grey_levels(name, study.signal[name][view]), outlined, study, title)
                sheet.paste(panel, (column * _PANEL, row * _PANEL))
    return sheet


def view_through(study: PreparedStudy, region: Region) -> tuple[int, slice, slice]:
    """The region's widest slice, cut to a square around it and the gland as far as the grid allows."""
    _, *sides = bounding_box(np.logical_or(study.gland, region.full(study.grid.shape)))
    steps = study.grid.voxel_mm[1:]
    widest_mm = max((side.stop - side.start) * step for side, step in zip(sides, steps, strict=True))
    window = []
    for side, step in zip(sides, steps, strict=True):
        middle, half = (side.start + side.stop) // 2, round((widest_mm / 2 + _MARGIN_MM) / step)
        window.append(slice(max(middle - half, 0), middle + half))
    return widest_slice(region), window[0], window[1]


def grey_levels(sequence: str, plane: np.ndarray) -> np.ndarray:
    """uint8, in the ADC's fixed window or the plane's own."""
    low, high = ADC_WINDOW if sequence == "adc" else np.percentile(plane, [0.5, 99.8])
    return np.interp(plane, (low, high), (0, 255)).astype(np.uint8)


def _panel(grey: np.ndarray, outlined: np.ndarray | None, study: PreparedStudy, title: str) -> Image.Image:
    extent_mm = np.multiply(grey.shape, study.grid.voxel_mm[1:])
    height, width = (extent_mm * _PANEL / extent_mm.max()).round().astype(int).tolist()
    pixels = np.array(Image.fromarray(grey).resize((width, height), Image.Resampling.BICUBIC).convert("RGB"))
    if outlined is not None:
        mask = np.array(Image.fromarray(outlined).resize((width, height), Image.Resampling.NEAREST))
        pixels[ndimage.binary_dilation(mask, iterations=2) & ~mask] = _OUTLINE
    panel = Image.fromarray(pixels)
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(14)
    # Columns of a prepared study run to the patient's left, however the scan was stored.
    labels = {title: ((6, 4), "la"), "R": ((6, height // 2), "lm"), "L": ((width - 6, height // 2), "rm")}
    for text, (place, anchor) in labels.items():
        draw.text(place, text, "white", font, anchor, stroke_width=2, stroke_fill="black")
    return panel
