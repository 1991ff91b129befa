"""Segments that are values in an image file: named in a Slicer header, or known by their numbers alone."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cspca.data.geometry import trimmed
from cspca.data.masks import as_mask
from cspca.data.segments.choice import Segment
from cspca.data.volume import Volume

_NAME = re.compile(r"Segment(\d+)_Name")
_TYPE = re.compile(r"TerminologyEntry:[^~|]*~[^~|]*~([^~|]*)")


def slicer_numbers(header: Mapping[str, str]) -> list[int]:
    """The N of each segment that Slicer's header describes under `SegmentN`."""
    return sorted(int(match[1]) for key in header if (match := _NAME.fullmatch(key)))


def slicer_segments(header: Mapping[str, str], layers: Sequence[Volume]) -> list[Segment]:
    """Before Slicer 4.11, each segment had a layer of its own, and neither layer nor value was stated."""
    segments = []
    for number in slicer_numbers(header):
        key = f"Segment{number}_"
        layer = int(header.get(key + "Layer", number if len(layers) > 1 else 0))
        if not 0 <= layer < len(layers):
            raise ValueError(f"it has no layer {layer} for the segment {header[key + 'Name']!r}")
        value = int(header[key + "LabelValue"]) if key + "LabelValue" in header else None
        segments.append(_described(header, number, partial(_voxels_of, layers[layer], value)))
    return segments


def slicer_roles(header: Mapping[str, str]) -> set[str]:
    """What its segments are taken for, from the header alone."""
    return {_described(header, number, lambda: None).role for number in slicer_numbers(header)}


def _described(header: Mapping[str, str], number: int, mask: Callable[[], Volume | None]) -> Segment:
    code = _TYPE.search(header.get(f"Segment{number}_Tags", ""))
    return Segment(number + 1, header[f"Segment{number}_Name"], code[1] if code else "", mask)


def numbered_segments(volume: Volume, wanted: Sequence[str]) -> list[Segment]:
    """A value that the mask lacks is an empty segment, as the lesion's is in a healthy man."""
    labels = as_mask(volume) or volume
    values = sorted(
        {int(name) for name in wanted if name.strip().isdecimal()} | {*np.unique(labels.array).tolist()}
    )
    return [Segment(int(value), "", "", partial(_voxels_of, labels, value)) for value in values if value]


def _voxels_of(labels: Volume, value: int | None) -> Volume | None:
    return trimmed(replace(labels, array=labels.array > 0 if value is None else labels.array == value))
