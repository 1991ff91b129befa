"""Which series is the T2W, the HBV or the ADC. Where two could be, the user chooses."""

import re
from collections.abc import Sequence

import numpy as np

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.dicom.series import Series
from cspca.data.sources import SERIES_MARK, Source

HIGH_B = 1000
"""The least b-value, in s/mm2, that is taken unasked."""
LEAST_NAMED_B = 800
"""The least that is accepted from a series which the manifest names."""
EITHER = " or "
"""Joins the candidates in a cell where the choice is still to be made."""

_OTHER_MAP = "another diffusion map"
_LOCALISER = re.compile(r"\b(loc|locali[sz]er|scout|survey)\b")
_OTHER_DIFFUSION_MAP = re.compile(r"\b(eadc|exp|exponential|fa)\b")
_ADC = re.compile(r"adc\b|apparent diff")
_DIFFUSION = re.compile(r"diff|dwi|trace")
_COMPUTED = re.compile(r"calc ?bval")
_HIGH_B = re.compile(rf"{_COMPUTED.pattern}|hbv|high ?b")
_STATED_B = re.compile(r"\bb ?(\d{2,4})\b")
_T2W = re.compile(r"t2(?! ?(map|star|\*))")
_FAT_SUPPRESSED = re.compile(r"\b(fs|fat ?sat|spair|spir|stir|tirm)\b")


def kind_of(series: Series) -> str:
    """One of `SEQUENCES`, or in plain words why it is none of them."""
    words, frame = _words(series), series.frames[0]
    normal = np.cross(frame.orientation[:3], frame.orientation[3:])
    highest_b = max(b_values(series), default=None)
    if "LOCALIZER" in frame.image_type or _LOCALISER.search(words):
        return "a localiser"
    if np.abs(normal).argmax() != 2:
        return "not axial"
    if frame.image_type & {"EADC", "EXP", "FA"} or _OTHER_DIFFUSION_MAP.search(words):
        return _OTHER_MAP
    # A description often names the whole protocol, such as "DWI with ADC", so the header comes first.
    is_weighted = "TRACEW" in frame.image_type or len(series.b_values) > 1
    if "ADC" in frame.image_type or (_ADC.search(words) and not is_weighted):
        return "adc"
    if highest_b:
        return "hbv" if highest_b >= HIGH_B else f"diffusion up to b={highest_b:g} only"
    if _HIGH_B.search(words):
        return "hbv"
    if "DIFFUSION" in frame.image_type or _DIFFUSION.search(words):
        return "diffusion with no high b-value stated"
    if series.t2_weighted or _T2W.search(words):
        return "fat-suppressed" if _FAT_SUPPRESSED.search(words) else "t2w"
    return "another sequence"


def b_values(series: Series) -> list[float]:
    """From the slices' headers, or else from a description such as "DWI b1400"."""
    words = _words(series)
    # A computed image is named after the lower b-values that it was computed from.
    stated = [] if _COMPUTED.search(words) else _STATED_B.findall(words)
    return series.b_values or sorted(map(float, stated))


def _words(series: Series) -> str:
    return re.sub(r"[^a-z0-9*]+", " ", series.description.lower())


def candidates(found: Sequence[Series], sequence: str) -> list[Series]:
    fitting = [series for series in found if kind_of(series) == sequence]
    if sequence == "hbv":
        return [series for series in fitting if len(series.b_values) <= 1] or fitting
    return fitting


def selector(series: Series, found: Sequence[Series]) -> str:
    """The series' number where that identifies it among `found`, else its UID."""
    namesakes = {other.uid for other in found if other.number == series.number}
    return series.number if series.number and len(namesakes) == 1 else series.uid


def inventory(found: Sequence[Series]) -> str:
    return ", ".join(f"{series}: {kind_of(series)}" for series in found)


def choose(found: Sequence[Series], source: Source, sequence: str) -> Series:
    """The series that `source` names, or the only one that is `sequence`."""
    if not found:
        raise InputError(f"{source.path}: is not NIfTI, MHA or NRRD, and holds no DICOM MR images")
    fitting = _named(found, source, sequence) if source.series else _unnamed(found, source, sequence)
    if len(fitting) > 1:
        options = EITHER.join(f"{SERIES_MARK}{selector(series, found)} for {series}" for series in fitting)
        raise InputError(
            f"{source.path}: {len(fitting)} series could be the {sequence or 'image'};"
            f" choose one in the manifest, by ending the path with {options}"
        )
    _check_use(fitting[0], source, sequence)
    return fitting[0]


def _named(found: Sequence[Series], source: Source, sequence: str) -> list[Series]:
    names = source.series.split(EITHER)
    named = [series for series in found if series.number in names or series.uid in names]
    if not named:
        raise InputError(f"{source.path}: has no series {source.series}; it holds {inventory(found)}")
    if len({series.uid for series in named}) == 1:  # Diffusion and its ADC map may share one series.
        return [series for series in named if (kind_of(series) == "adc") == (sequence == "adc")] or named
    return named


def _unnamed(found: Sequence[Series], source: Source, sequence: str) -> list[Series]:
    if len(found) == 1 or sequence not in SEQUENCES:
        return list(found)
    if len({series.study_uid for series in found if kind_of(series) in SEQUENCES}) > 1:
        raise InputError(f"{source.path}: holds several studies; `cspca index` writes a row for each")
    if not (fitting := candidates(found, sequence)):
        raise InputError(
            f"{source.path}: found no {sequence} among {inventory(found)};"
            f" to use one of them, end the path in the manifest with {SERIES_MARK}NUMBER"
        )
    return fitting


def _check_use(series: Series, source: Source, sequence: str) -> None:
    kind = kind_of(series)
    if sequence in ("t2w", "hbv") and "ADC" in series.frames[0].image_type:
        raise InputError(
            f"{source.path}: {series} is an ADC map, but is given as {sequence}; are they swapped?"
        )
    if not source.series and sequence in SEQUENCES and kind in (*SEQUENCES, _OTHER_MAP) and kind != sequence:
        raise InputError(
            f"{source.path}: {series} looks like {kind}, but is given as {sequence}; are they swapped?"
        )
    highest_b = max(b_values(series), default=HIGH_B)
    if sequence == "hbv" and kind != "hbv" and highest_b < (LEAST_NAMED_B if source.series else HIGH_B):
        raise InputError(
            f"{source.path}: {series} reaches only b={highest_b:g}; a high b-value is {HIGH_B} or more,"
            f" or from {LEAST_NAMED_B} if the path in the manifest ends with"
            f" {SERIES_MARK}{series.number or series.uid}"
        )
