"""From a study's regions to the head's inputs and targets."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from analysis.evidence import CLASSES, Setting, lesion_class
from analysis.masks import Region
from analysis.prepared import PreparedStudy
from analysis.region_table import NamedRegion
from cspca.evidence.geometry import Geometry
from cspca.evidence.pooling import FeatureMaps
from cspca.networks.evidence import GEOMETRY_WIDTH


class Measured(NamedTuple):
    """The head's inputs for some regions, and the contrasts measured in them."""

    inputs: Tensor
    """A row for each region: its geometry, then the features of the region, its ring and its mirror."""
    contrasts: list[dict[str, float | None]]


def input_width(feature_channels: int) -> int:
    """The length of a row of `Measured.inputs`."""
    return GEOMETRY_WIDTH + 3 * feature_channels


def measure(
    regions: Sequence[Region], study: PreparedStudy, features: FeatureMaps, suspect: np.ndarray
) -> Measured:
    """`suspect` is the mask that rings avoid."""
    geometry, settings = Geometry(study), [Setting.of(region, study, suspect) for region in regions]
    inputs = np.empty((len(regions), input_width(features.channels)), dtype=np.float32)
    for row, region, setting in zip(inputs, regions, settings, strict=True):
        pooled = map(features.pool, (setting.region, setting.ring, setting.mirror))
        row[:] = np.concatenate([geometry(region), *pooled])
    return Measured(torch.from_numpy(inputs), [setting.targets(study) for setting in settings])


def scanned(named: Iterable[NamedRegion], study: PreparedStudy) -> list[NamedRegion]:
    """Those that the backbone saw some part of."""
    return [candidate for candidate in named if candidate.region.values(study.inside).any()]


def true_class(named: NamedRegion, study: PreparedStudy, case_grade: int | None) -> str:
    """Blank for a false positive or a control, which the head is neither taught nor marked on."""
    if named.kind == "lesion" and study.lesion is not None:
        return lesion_class(named.region, study.lesion, case_grade)
    return CLASSES[0] if named.kind == "benign" else ""
