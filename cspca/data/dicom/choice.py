"""Which series gives the T2W, the HBV or the ADC. Where two could, the user chooses."""

from collections.abc import Sequence

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.dicom import names
from cspca.data.dicom.frames import Frame
from cspca.data.dicom.kinds import FAT_SUPPRESSED, T2_MAP, b_values, kind_of
from cspca.data.dicom.series import Series
from cspca.data.diffusion import COMPUTED_B, can_fit
from cspca.data.sources import EITHER, SERIES_MARK, Source

_NEVER_UNASKED = (*SEQUENCES, names.OTHER_DIFFUSION_MAP, names.OTHER_MAP, FAT_SUPPRESSED, T2_MAP)


def candidates(found: Sequence[Series], sequence: str) -> list[Series]:
    """The best series for a sequence: the scanner's own image, or else those that it can be computed from."""
    fitting = [series for series in found if kind_of(series) == sequence]
    if sequence == "t2w" or (sequence == "adc" and fitting):
        return fitting
    fitting = fitting or [series for series in found if is_fittable(series)]
    best = max((_merit(series, sequence) for series in fitting), default=None)
    return [series for series in fitting if _merit(series, sequence) == best]


def is_fittable(series: Series) -> bool:
    """Whether it is diffusion with b-values far enough apart to give an ADC."""
    kind = kind_of(series)
    return (kind == "hbv" or kind.startswith("diffusion")) and can_fit(series.b_values)


def _merit(series: Series, sequence: str) -> tuple[bool, ...]:
    has_trace = _has_trace(series.highest_shell)
    if sequence == "adc":
        return (has_trace,)
    is_high_enough = max(b_values(series), default=COMPUTED_B) >= 0.95 * COMPUTED_B
    return is_high_enough, has_trace, len(series.b_values) <= 1


def _has_trace(frames: Sequence[Frame]) -> bool:
    if any(frame.direction for frame in frames):
        return not all(frame.direction for frame in frames)
    return len(frames) < 3 * len({frame.position for frame in frames})  # Else directions that are not stated.


def selector(series: Series, found: Sequence[Series]) -> str:
    """The series' number where that identifies it among `found`, else its UID."""
    namesakes = {other.uid for other in found if other.number == series.number}
    return series.number if series.number and len(namesakes) == 1 else series.uid


def inventory(found: Sequence[Series]) -> str:
    """Each series and what it is taken for, as messages list them."""
    return ", ".join(f"{series}: {kind_of(series)}" for series in found)


def options(found: Sequence[Series], source: Source, sequence: str) -> list[Series]:
    """The series that `source` names, or else those that could be `sequence`."""
    if not found:
        raise InputError(f"{source.path}: is not NIfTI, MHA or NRRD, and holds no DICOM MR images")
    return _named(found, source, sequence) if source.series else _unnamed(found, source, sequence)


def choose(found: Sequence[Series], source: Source, sequence: str) -> Series:
    """The only series that fits `sequence`. Of several, the error says how to name one."""
    fitting = options(found, source, sequence)
    if len(fitting) > 1:
        listed = EITHER.join(
            f"{SERIES_MARK}{selector(series, found)} for {series} {series.details}" for series in fitting
        )
        raise InputError(
            f"{source.path}: {len(fitting)} series could be the {sequence or 'image'};"
            f" choose one in the manifest, by ending the path with {listed}"
        )
    _check_use(fitting[0], source, sequence)
    return fitting[0]


def _named(found: Sequence[Series], source: Source, sequence: str) -> list[Series]:
    stated = source.series.split(EITHER)
    named = [series for series in found if series.number in stated or series.uid in stated]
    if not named:
        raise InputError(f"{source.path}: has no series {source.series}; it holds {inventory(found)}")
    parts: dict[str, list[Series]] = {}  # An image and its maps may share one series.
    for series in named:
        parts.setdefault(series.uid, []).append(series)
    return [series for same_uid in parts.values() for series in _part(same_uid, sequence)]


def _part(parts: list[Series], sequence: str) -> list[Series]:
    images = [series for series in parts if not names.map_in(series.frames[0].image_type)]
    return (candidates(parts, sequence) if sequence in SEQUENCES else []) or images or parts


def _unnamed(found: Sequence[Series], source: Source, sequence: str) -> list[Series]:
    if len(found) == 1 or sequence not in SEQUENCES:
        return list(found)
    usable = [series for series in found if kind_of(series) in SEQUENCES or is_fittable(series)]
    if len({series.identity.study_uid for series in usable}) > 1:
        raise InputError(f"{source.path}: holds several studies; `cspca index` writes a row for each")
    if not (fitting := candidates(found, sequence)):
        raise InputError(
            f"{source.path}: found no {sequence} among {inventory(found)};"
            f" to use one of them, end the path in the manifest with {SERIES_MARK}NUMBER"
        )
    return fitting


def _check_use(series: Series, source: Source, sequence: str) -> None:
    kind = kind_of(series)
    if sequence in ("t2w", "hbv") and names.map_in(series.frames[0].image_type) == names.ADC:
        raise InputError(
            f"{source.path}: {series} is an ADC map, but is given as {sequence}; are they swapped?"
        )
    if source.series or sequence not in SEQUENCES or (sequence == "adc" and is_fittable(series)):
        return
    if kind in _NEVER_UNASKED and kind != sequence:
        raise InputError(
            f"{source.path}: {series} looks like {kind}, but is given as {sequence}; if it is the right"
            f" one, end the path in the manifest with {SERIES_MARK}{series.number or series.uid}"
        )
