"""What a training run starts from: nothing, a frozen backbone, or the bundle's own weights."""

from typing import Any

from analysis.errors import InputError
from cspca.data.preparation import Preparation
from cspca.networks import Network, RefinedNetwork
from cspca.networks.design import AdoptedName
from cspca.runner.config import RunningConfig
from cspca.weights import Weights, architecture
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.settings import flag


def weights_to_fine_tune(weights: Weights, fine_tune: Any) -> Weights | None:
    if not flag("fine_tune", fine_tune):
        return None
    if weights.preparation.intake and not weights.provenance.has_head:
        raise InputError(
            f"{weights}: an adopted model stays frozen. Train a head on it, or fine-tune it with the "
            "framework that made it and adopt it again"
        )
    return weights


def recipe_to_use(recipe: str | None, dataset_dir: Any, start_from: Weights | None) -> str | None:
    """The one named. Otherwise a trained network keeps the input and the pace that it knows."""
    if recipe is not None or dataset_dir is None:
        return recipe
    if RunningConfig.find().starts_from_a_file:
        return "paper"
    return "paper" if start_from and start_from.provenance.training["settings"]["recipe"] == "paper" else None


def backbone_to_train(
    name: str | None, weights: Weights, recipes: dict[str, Any], default: str, is_new_model: bool
) -> str:
    """The one named, else that of the bundle's weights, unless that was adopted or a recipe's choice."""
    stored = architecture(None, [weights], default)
    is_a_recipes = any(stored == each["backbone"] for each in recipes.values())
    gives_way = is_new_model and (is_a_recipes or isinstance(stored, AdoptedName))
    return name or (default if gives_way else stored)


def backbone_under_head(
    name: str | None, weights: Weights, backbone: Weights, default: str, is_new_model: bool
) -> str:
    return architecture(name, [backbone, weights] if is_new_model else [weights, backbone], default)


def is_new_model(dataset_dir: Any, recipe: str | None, fine_tune: Any) -> bool:
    """With no settings, a config may be serving `monai.bundle.load`, which needs the stored network."""
    return (dataset_dir is not None or recipe is not None) and not flag("fine_tune", fine_tune)


def preparation(start_from: Weights | None, **settings: Any) -> Preparation:
    """Trained weights keep the field that they know."""
    return start_from.preparation if start_from else Preparation(**settings)


def load(network: Network, start_from: Weights | None) -> Network:
    return start_from.load_into(network) if start_from else network


def attach_backbone(network: RefinedNetwork, weights: Weights, cache: FeatureCache | None) -> RefinedNetwork:
    weights.load_into(network.backbone)
    network.feature_cache = cache
    return network
