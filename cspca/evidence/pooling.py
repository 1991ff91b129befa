"""Averaging a backbone's features over regions, whatever their stride and however many fields there are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch import Tensor

from analysis.masks import Box, Region
from cspca.networks.frame import is_framed
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.inferer import FieldInferer, field_slices


class FeatureMaps:
    """A study's features: for each field, an array (channels, *cells) that is stretched over its box."""

    def __init__(self, shape: Sequence[int], boxes: Sequence[Box], maps: Sequence[np.ndarray]) -> None:
        self.fields = list(zip(boxes, maps, strict=True))
        self.channels = len(maps[0])
        self.coverage = np.zeros(shape, dtype=np.float32)
        for box in boxes:
            self.coverage[box] += 1

    def pool(self, region: Region) -> np.ndarray:
        """The mean over the voxels, each averaged over the fields that hold it; NaN if there are none."""
        if not region.size:
            return np.full(self.channels, np.nan)
        weights = region.mask / self.coverage[region.box] / region.size
        total = np.zeros(self.channels)
        for box, features in self.fields:
            shares = map(_shares, region.box, box, features.shape[1:])
            cells = np.einsum("zyx,az,by,cx->abc", weights, *shares, optimize=True)
            total += features[:, cells > 0] @ cells[cells > 0]
        return total


def _shares(voxels: slice, field: slice, cells: int) -> np.ndarray:
    """Along one axis, how much of each voxel lies in each of the field's cells, shaped (cells, voxels)."""
    edges = np.linspace(field.start, field.stop, cells + 1)[:, None]
    starts = np.arange(voxels.start, voxels.stop)
    return (np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts)).clip(min=0)


class KeepFeatures(Inferer):
    """Gives the logits that `inferer` gives, and keeps that study's dec2 in `features`."""

    features: FeatureMaps

    def __init__(self, inferer: FieldInferer, cache: FeatureCache | None = None) -> None:
        self.inferer = inferer
        self.cache = cache

    @torch.no_grad()
    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        maps = []

        def predict(field: Tensor) -> Tensor:
            features = self.cache(network.backbone, field) if self.cache else network.backbone.features(field)
            maps.append(features.dec2[0].float().cpu().numpy())
            return features.logits

        logits = self.inferer(inputs, predict)
        shape = logits.shape[2:]
        fields = field_slices(shape, shape if is_framed(inputs) else self.inferer.field)
        self.features = FeatureMaps(shape, fields, maps)
        return logits
