"""Stacking the slices of a series into a volume, by their positions."""

import io
from collections.abc import Sequence

import nibabel as nib
import numpy as np

from analysis.errors import InputError
from cspca.data.dicom.choice import b_values, kind_of
from cspca.data.dicom.containers import opened
from cspca.data.dicom.frames import Frame
from cspca.data.dicom.pixels import stored_values
from cspca.data.dicom.series import Series
from cspca.data.limits import check_voxels
from cspca.data.volume import Volume, checked_volume

_POSITION_TOLERANCE_MM = 0.15  # Some scanners round positions to a tenth.
_PLANE_TOLERANCE = 1e-3


def read_series(series: Series) -> Volume:
    """Of several b-values, the highest is read."""
    name = f"{series.container}, {series}"
    if series.damage:
        raise InputError(series.damage[0])
    check_voxels((len(series.frames), *series.frames[0].shape), name)
    frames, note = series.frames, f"{series}, UID {series.uid}"
    if len(series.b_values) > 1:
        frames = [frame for frame in frames if frame.b_value == series.b_values[-1]]
        note += f", b={series.b_values[-1]:g} taken from {', '.join(f'{b:g}' for b in series.b_values)}"
    elif kind_of(series) != "adc" and any(stated := b_values(series)):
        note += f", b={stated[-1]:g}"
    frames, affine = _in_order(frames, name)
    return checked_volume(_voxels(series, frames), affine, name, notes=(note,))


def _in_order(frames: Sequence[Frame], name: str) -> tuple[list[Frame], np.ndarray]:
    """The frames along their normal, and the affine of the stack."""
    first = frames[0]
    if len(frames) < 2 or "MOSAIC" in first.image_type:
        raise InputError(
            f"{name}: is a single slice or a mosaic, not a stack; name the folder of a whole series"
        )
    planes = np.array([(*frame.shape, *frame.orientation, *frame.pixel_mm) for frame in frames])
    if np.ptp(planes, axis=0).max() > _PLANE_TOLERANCE:
        raise InputError(f"{name}: its slices differ in size, pixel spacing or orientation")
    along_row, down_column = np.reshape(first.orientation, (2, 3))
    normal = np.cross(along_row, down_column)
    frames = sorted(frames, key=lambda frame: normal @ frame.position)
    positions = np.array([frame.position for frame in frames])
    _check_gaps(frames, np.diff(positions @ normal), name)
    if (
        np.abs(positions - np.linspace(positions[0], positions[-1], len(frames))).max()
        > _POSITION_TOLERANCE_MM
    ):
        raise InputError(f"{name}: its slices are not evenly spaced along one line")
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    axes = np.column_stack([along_row * first.pixel_mm[1], down_column * first.pixel_mm[0], step])
    return frames, nib.affines.from_matvec(axes, positions[0])


def _check_gaps(frames: Sequence[Frame], gaps: np.ndarray, name: str) -> None:
    def pair(place: np.intp) -> str:
        before, after = frames[int(place) : int(place) + 2]
        if before.file == after.file:
            return f"frames {before.index + 1} and {after.index + 1}"
        return f"{before.file} and {after.file}"

    if gaps.min() < _POSITION_TOLERANCE_MM:
        raise InputError(f"{name}: a slice is repeated: {pair(gaps.argmin())} have the same position")
    if gaps.max() > 1.5 * gaps.min():
        raise InputError(
            f"{name}: a slice is missing: {pair(gaps.argmax())} lie {gaps.max():.1f} mm apart,"
            f" and others {gaps.min():.1f} mm"
        )


def _voxels(series: Series, frames: Sequence[Frame]) -> np.ndarray:
    places: dict[str, list[int]] = {}
    for place, frame in enumerate(frames):
        places.setdefault(frame.file, []).append(place)
    voxels = np.empty((len(frames), *frames[0].shape), dtype=np.float32)
    with opened(series.container) as container:
        for file, in_file in places.items():
            try:
                with container.open(file) as stream:
                    stored = stored_values(
                        io.BytesIO(stream.read())
                    )  # To its end, where a zip tests its CRC.
            except Exception as error:  # Each decoder has errors of its own.
                cause = "".join(str(error).strip().splitlines()[-1:])
                raise InputError(f"{series.container / file}: is truncated or damaged ({cause})") from error
            for place in in_file:
                voxels[place] = stored[frames[place].index] * frames[place].slope + frames[place].intercept
    return voxels
