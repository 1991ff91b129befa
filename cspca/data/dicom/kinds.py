"""What kind of image a series is."""

import numpy as np

from cspca.data.dicom import names
from cspca.data.dicom.series import Series
from cspca.data.diffusion import HIGH_B

FAT_SUPPRESSED, T2_MAP = "fat-suppressed", "a T2 map"


def kind_of(series: Series) -> str:
    """One of `SEQUENCES`, or in plain words why it is none of them."""
    words, frame = names.words_of(series.description), series.frames[0]
    if "LOCALIZER" in frame.image_type or names.LOCALISER.search(words):
        return "a localiser"
    if np.abs(frame.normal).argmax() != 2:
        return "not axial"
    return _map_kind(series, words) or _diffusion_kind(series, words) or _anatomical_kind(series, words)


def b_values(series: Series) -> list[float]:
    """From the slices' headers, or else from a description such as "DWI b1400"."""
    # Philips and GE state b=0 in every image that has no other b-value, so that alone says nothing.
    if any(series.b_values) or series.t2_weighted:
        return series.b_values
    return names.named_b_values(names.words_of(series.description)) or series.b_values


def _map_kind(series: Series, words: str) -> str:
    declared = names.map_in(series.frames[0].image_type)
    # A description often names the whole protocol, such as "DWI with ADC", so the header comes first.
    is_weighted = "TRACEW" in series.frames[0].image_type or len(series.b_values) > 1
    if names.OTHER_DIFFUSION_NAME.search(words) and not is_weighted:
        return names.OTHER_DIFFUSION_MAP
    return declared or (names.ADC if names.ADC_NAME.search(words) and not is_weighted else "")


def _diffusion_kind(series: Series, words: str) -> str:
    if highest_b := max(b_values(series), default=0):
        return "hbv" if highest_b >= HIGH_B else f"diffusion up to b={highest_b:g} only"
    if names.HIGH_B.search(words) or "CALC_BVALUE" in series.frames[0].image_type:
        return "hbv"
    if "DIFFUSION" in series.frames[0].image_type or names.DIFFUSION.search(words):
        return "diffusion with no high b-value stated"
    return ""


def _anatomical_kind(series: Series, words: str) -> str:
    if not (series.t2_weighted or names.T2W.search(words)):
        return "another sequence"
    if names.T2_MAP.search(words) or len({round(frame.echo_ms, -1) for frame in series.frames}) > 2:
        return T2_MAP
    return FAT_SUPPRESSED if series.fat_suppressed or names.FAT_SUPPRESSED.search(words) else "t2w"
