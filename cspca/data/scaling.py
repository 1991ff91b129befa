"""The intensity steps that models from elsewhere were trained with."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage


class Step(NamedTuple):
    """A `rule` with its `numbers`, for `channels` that share their statistics."""

    rule: str
    channels: tuple[int, ...]
    numbers: tuple[float, ...] = ()


def scaled(image: np.ndarray, steps: Iterable[Step]) -> np.ndarray:
    """A float32 copy of `image`, which has its channels first, after each step in turn."""
    result, body = image.astype(np.float32), None
    for rule, channels, numbers in steps:
        values = result[list(channels)]
        if rule == "z_score_in_body":
            body = ndimage.binary_fill_holes(image.any(axis=0)) if body is None else body
            values[:, body] = _z_score(values[:, body])
        else:
            values = _RULES[rule](values, *numbers)
        result[list(channels)] = values
    return result


def _linear(values: np.ndarray, zero: float, unit: float) -> np.ndarray:
    return (values - np.float32(zero)) / np.float32(unit or 1)


def _z_score(values: np.ndarray) -> np.ndarray:
    return _linear(values, values.mean(dtype=float), values.std(dtype=float)) if values.size else values


def _z_score_non_zero(values: np.ndarray) -> np.ndarray:
    values[values != 0] = _z_score(values[values != 0])
    return values


def _stretch(values: np.ndarray, low: float, high: float, new_low: float, new_high: float) -> np.ndarray:
    return _linear(values, low, high - low) * (new_high - new_low) + new_low


def _stretch_percentiles(values: np.ndarray, low: float, high: float, *new_range: float) -> np.ndarray:
    return _stretch(values, *np.percentile(values, (low, high)), *new_range)


_RULES: dict[str, Callable[..., np.ndarray]] = {
    "z_score": _z_score,
    "z_score_non_zero": _z_score_non_zero,
    "linear": _linear,
    "stretch": _stretch,
    "stretch_percentiles": _stretch_percentiles,
    "clip": np.clip,
    "clip_percentiles": lambda values, *ends: values.clip(*np.percentile(values, ends)),
}
RULES = (*_RULES, "z_score_in_body")
"""The names that a `Step` may have."""
