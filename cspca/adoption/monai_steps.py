"""Intensity steps, from MONAI's transforms or from `--normalisation`."""

from collections.abc import Sequence
from typing import Any

from analysis.errors import InputError
from cspca.data.scaling import Step

NORMALISATIONS = "z_score, z_score_non_zero, min_max, percentiles:LOW:HIGH, range:LOW:HIGH, none"


def named_steps(names: Sequence[str], count: int) -> list[Step]:
    """One name for every channel, or one for each."""
    if len(names) not in (1, count):
        raise InputError(f"--normalisation needs one name, or one for each of the {count} channels")
    return [
        Step(rule, (channel,), tuple(numbers))
        for channel in range(count)
        for rule, *numbers in _named(names[channel % len(names)])
    ]


def _named(text: str) -> list[tuple[Any, ...]]:
    name, *parts = text.split(":")
    plain: dict[str, list[tuple[Any, ...]]] = {
        "z_score": [("z_score",)],
        "z_score_non_zero": [("z_score_non_zero",)],
        "min_max": [("stretch_percentiles", 0, 100, 0, 1)],
        "none": [],
    }
    if text in plain:
        return plain[text]
    try:
        low, high = map(float, parts)
    except ValueError:
        low = high = 0
    if name == "range" and low < high:
        return [("stretch", low, high, 0, 1), ("clip", 0, 1)]
    if name == "percentiles" and 0 <= low < high <= 100:
        return [("clip_percentiles", low, high), ("z_score",)]
    raise InputError(f"--normalisation {text} is none of {NORMALISATIONS}")


def transform_steps(name: str, settings: dict[str, Any], count: int) -> list[Step] | None:
    """`None` for a transform, or a setting of one, that is not followed here."""
    get = settings.get
    rules: list[tuple[Any, ...]]
    if name == "NormalizeIntensity" and get("subtrahend") is None and get("divisor") is None:
        rules = [("z_score_non_zero" if get("nonzero") else "z_score",)]
    elif name == "ScaleIntensity" and get("factor") is None:
        rules = [("stretch_percentiles", 0, 100, get("minv", 0), get("maxv", 1))]
    elif name == "ScaleIntensityRange" and None not in (ends := (get("b_min"), get("b_max"))):
        rules = [("stretch", get("a_min"), get("a_max"), *ends), *[("clip", *ends)] * bool(get("clip"))]
    elif name == "ScaleIntensityRangePercentiles" and None not in (ends := (get("b_min"), get("b_max"))):
        if get("relative"):
            return None
        rules = [
            ("stretch_percentiles", get("lower"), get("upper"), *ends),
            *[("clip", *ends)] * bool(get("clip")),
        ]
    else:
        return None
    groups = [(channel,) for channel in range(count)] if get("channel_wise") else [tuple(range(count))]
    return [Step(rule, group, tuple(map(float, numbers))) for group in groups for rule, *numbers in rules]
