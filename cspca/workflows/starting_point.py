"""What a training run starts from: nothing, a frozen backbone, or the bundle's own weights."""

from typing import Any

from analysis.errors import InputError
from cspca.data.preparation import Preparation
from cspca.networks import Network, RefinedNetwork
from cspca.weights import Weights
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.settings import flag


def weights_to_fine_tune(weights: Weights, fine_tune: Any) -> Weights | None:
    """`weights` under `--fine_tune`, and otherwise `None`. An adopted backbone is refused."""
    if not flag("fine_tune", fine_tune):
        return None
    if weights.preparation.intake and not weights.provenance.has_head:
        raise InputError(
            f"{weights}: an adopted model stays frozen. Train a head on it, or fine-tune it with the "
            "framework that made it and adopt it again"
        )
    return weights


def preparation(start_from: Weights | None, **settings: Any) -> Preparation:
    """That of the weights being fine-tuned, or else the one that `settings` describe."""
    return start_from.preparation if start_from else Preparation(**settings)


def load(network: Network, start_from: Weights | None) -> Network:
    """`network`, with the weights of `start_from` in it if there are any."""
    return start_from.load_into(network) if start_from else network


def attach_backbone(network: RefinedNetwork, weights: Weights, cache: FeatureCache | None) -> RefinedNetwork:
    """Load the frozen backbone's weights, and take its features through `cache`."""
    weights.load_into(network.backbone)
    network.feature_cache = cache
    return network
