"""Stacking the slices of a series into a volume, by their positions."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace

import nibabel as nib
import numpy as np

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.dicom.containers import named_if_damaged, opened
from cspca.data.dicom.frames import Frame
from cspca.data.dicom.kinds import b_values, kind_of
from cspca.data.dicom.pixels import stored_values
from cspca.data.dicom.series import Series
from cspca.data.diffusion import Shells, trace
from cspca.data.limits import check_voxels
from cspca.data.volume import Volume, checked_volume

_POSITION_TOLERANCE_MM = 0.15  # Some scanners round positions to a tenth.
_PLANE_TOLERANCE = 1e-3


def read_series(series: Series, frames: Sequence[Frame] | None = None) -> Volume:
    """One volume from the given frames of a series; by default, from those of its highest b-value."""
    name = f"{series.container}, {series}"
    if series.damage:
        raise InputError(series.damage[0])
    check_voxels((len(series.frames), *series.frames[0].shape), name)
    slices, affine = _in_order(frames or series.highest_shell, name)
    voxels = _voxels(series, [frame for in_slice in slices for frame in in_slice])
    note = f"{series}, UID {series.uid}"
    if len(voxels) > len(slices):
        voxels, count = _merged(series, slices, voxels, name)
        note += f", the trace of {count} images a slice" if count > 1 else ", repeated files left out"
    return replace(checked_volume(voxels, affine, name, notes=(note,)), identity=series.identity)


def shells_of(series: Series) -> Shells | None:
    """`None` for an ADC map, and if neither the headers nor the description state a b-value."""
    stated, kind = b_values(series), kind_of(series)
    if not stated or kind == "adc" or (kind == "hbv" and not any(stated)):
        return None
    shells = series.shells if any(series.shells) else {stated[-1]: series.frames}
    return Shells(f"{series.container}, {series}", list(shells), lambda b: read_series(series, shells[b]))


def _merged(
    series: Series, slices: list[list[Frame]], voxels: np.ndarray, name: str
) -> tuple[np.ndarray, int]:
    """One image from each slice's several, and how many different ones each slice has."""
    images = iter(voxels)
    distinct = []
    for in_slice in slices:
        pairs = [(frame, next(images)) for frame in in_slice]
        distinct.append(
            list({(frame.direction, image.tobytes()): (frame, image) for frame, image in pairs}.values())
        )
    most_repeated = max(distinct, key=len)
    if len(most_repeated) == 1:
        return np.stack([image for ((_, image),) in distinct]), 1
    # Blank slices are equal without being copies, so they count as whole.
    is_even = all(
        len(at_position) == len(most_repeated) or not at_position[0][1].any() for at_position in distinct
    )
    repeat = f"{_pair(most_repeated[0][0], most_repeated[1][0])} have the same position but other pixels"
    if len({frame.echo_ms for frame, _ in most_repeated}) > 1 and not series.shells:
        raise InputError(f"{name}: holds several echoes, not one volume")
    if not any(series.shells) or kind_of(series) == "adc":
        if is_even:
            raise InputError(
                f"{name}: holds {len(most_repeated)} volumes, and no b-values that tell them apart"
            )
        raise InputError(f"{name}: a slice is repeated: {repeat}")
    if not is_even:
        short = min(distinct, key=len)
        raise InputError(
            f"{name}: an image is missing or repeated: the slice of {short[0][0].file} has {len(short)}"
            f" at this b-value, and that of {most_repeated[0][0].file} has {len(most_repeated)}"
        )
    traces = [
        trace([image for _, image in at_position], [frame.direction for frame, _ in at_position], name)
        for at_position in distinct
    ]
    return np.stack(traces), len(most_repeated)


def series_grid(series: Series) -> Grid:
    """From the headers alone."""
    slices, affine = _in_order(series.frames, str(series))
    empty = np.broadcast_to(np.uint8(0), (len(slices), *series.frames[0].shape))
    return checked_volume(empty, affine, str(series)).grid


def _in_order(frames: Sequence[Frame], name: str) -> tuple[list[list[Frame]], np.ndarray]:
    """The frames at each position along their normal, and the affine of the stack."""
    first = frames[0]
    planes = np.array([(*frame.shape, *frame.orientation, *frame.pixel_mm) for frame in frames])
    if np.ptp(planes, axis=0).max() > _PLANE_TOLERANCE:
        raise InputError(f"{name}: its slices differ in size, pixel spacing or orientation")
    along_row, down_column = np.reshape(first.orientation, (2, 3))
    normal = first.normal
    slices: list[list[Frame]] = []
    for frame in sorted(frames, key=lambda frame: normal @ frame.position):
        if not slices or math.dist(frame.position, slices[-1][0].position) > _POSITION_TOLERANCE_MM:
            slices.append([frame])
        else:
            slices[-1].append(frame)
    if len(slices) < 2 or first.image_type & {"MOSAIC", "VFRAME"}:
        raise InputError(
            f"{name}: is a single slice or a mosaic, not a stack; name the folder of a whole series"
        )
    frames = [in_slice[0] for in_slice in slices]
    positions = np.array([frame.position for frame in frames])
    _check_gaps(frames, np.diff(positions @ normal), name)
    if (
        np.abs(positions - np.linspace(positions[0], positions[-1], len(frames))).max()
        > _POSITION_TOLERANCE_MM
    ):
        raise InputError(f"{name}: its slices are not evenly spaced along one line")
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    axes = np.column_stack([along_row * first.pixel_mm[1], down_column * first.pixel_mm[0], step])
    return slices, nib.affines.from_matvec(axes, positions[0])


def _check_gaps(frames: Sequence[Frame], gaps: np.ndarray, name: str) -> None:
    if gaps.max() > 1.5 * gaps.min() > _POSITION_TOLERANCE_MM:
        place = int(gaps.argmax())
        raise InputError(
            f"{name}: a slice is missing: {_pair(*frames[place : place + 2])} lie {gaps.max():.1f} mm apart,"
            f" and others {gaps.min():.1f} mm"
        )


def _pair(before: Frame, after: Frame) -> str:
    if before.file == after.file:
        return f"frames {before.index + 1} and {after.index + 1}"
    return f"{before.file} and {after.file}"


def _voxels(series: Series, frames: Sequence[Frame]) -> np.ndarray:
    places: dict[str, list[int]] = {}
    for place, frame in enumerate(frames):
        places.setdefault(frame.file, []).append(place)
    voxels = np.empty((len(frames), *frames[0].shape), dtype=np.float32)
    with opened(series.container) as container:
        for file, in_file in places.items():
            with named_if_damaged(series.container / file), container.open(file) as stream:
                stored = stored_values(io.BytesIO(stream.read()))  # To its end, where a zip tests its CRC.
            for place in in_file:
                voxels[place] = stored[frames[place].index] * frames[place].slope + frames[place].intercept
    return voxels
