"""What a training run starts from: nothing, a frozen backbone, or the bundle's own weights."""

from collections.abc import Sequence
from typing import Any

from cspca.data.preparation import Preparation
from cspca.networks import Network, RefinedNetwork
from cspca.weights import Weights
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.settings import flag


def weights_to_fine_tune(weights: Weights, fine_tune: Any) -> Weights | None:
    return weights if flag("fine_tune", fine_tune) and weights.provenance else None


def preparation(
    start_from: Weights | None, spacing_mm: Sequence[float], field: Sequence[int], margin_mm: float
) -> Preparation:
    """Trained weights keep the field that they know."""
    return start_from.preparation if start_from else Preparation(tuple(spacing_mm), tuple(field), margin_mm)


def load(network: Network, start_from: Weights | None) -> Network:
    return start_from.load_into(network) if start_from else network


def attach_backbone(network: RefinedNetwork, weights: Weights, cache: FeatureCache | None) -> RefinedNetwork:
    weights.load_into(network.backbone)
    network.feature_cache = cache
    return network
