"""From the scanner's signal to the network's input. Weights name their rule in their preparation."""

import numpy as np

from analysis.prepared import SEQUENCES, PreparedStudy

ADC_CEILING = 3000
_HOT_PERCENTILE, _HOT_FACTOR = 99.5, 5
_SPREADS = (-4, 6)
_LEAST_SPREAD = 0.05
_WHOLE_WITHIN_MM, _FADED_AT_MM = 4, 10


def normalised(study: PreparedStudy, rule: str) -> np.ndarray:
    """The three channels. Padding and a missing sequence are 0."""
    image = np.zeros((len(SEQUENCES), *study.inside.shape), dtype=np.float32)
    scale = {"field": _by_field, "gland": _by_gland}[rule]
    for channel, name in zip(image, SEQUENCES, strict=True):
        if name in study.signal:
            channel[study.inside] = scale(name, study.signal[name][study.inside], study.gland[study.inside])
    if rule == "gland":
        # Fat artefacts, bowel and nodes can outshine any cancer, and differ widely between sites.
        image *= np.clip((_FADED_AT_MM - study.gland_distance_mm) / (_FADED_AT_MM - _WHOLE_WITHIN_MM), 0, 1)
    return image


def _by_field(name: str, signal: np.ndarray, _gland: np.ndarray) -> np.ndarray:
    """The paper's z-score, after cutting back a hot voxel, which would flatten everything else."""
    if name == "adc":
        return signal.clip(0, ADC_CEILING) / ADC_CEILING
    if (bright := np.percentile(signal, _HOT_PERCENTILE)) > 0:
        signal = np.minimum(signal, _HOT_FACTOR * bright)
    return (signal - signal.mean()) / (signal.std() or 1)


def _by_gland(name: str, signal: np.ndarray, gland: np.ndarray) -> np.ndarray:
    """Interquartile ranges from the gland's median, which no gain, artefact or hot voxel moves."""
    low, median, high = np.percentile(signal[gland], (25, 50, 75))
    spread = max(high - low, _LEAST_SPREAD * abs(median)) or 1
    return ((signal - median) / spread).clip(*_SPREADS)
