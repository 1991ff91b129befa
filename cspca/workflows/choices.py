"""The choices that a training run makes from its settings and the bundle's weights."""

from typing import Any

from cspca.networks.design import AdoptedName
from cspca.runner.config import RunningConfig
from cspca.weights import Weights, architecture
from cspca.workflows.settings import flag
from cspca.workflows.starting_point import weights_to_fine_tune


class Start:
    """`fine_tuned` is the weights that training goes on from, if any, and `recipe` is the one to use."""

    def __init__(self, weights: Weights, dataset_dir: Any, recipe: str | None, fine_tune: Any) -> None:
        self.weights = weights
        self.fine_tuned = weights_to_fine_tune(weights, fine_tune)
        # With no settings, a config may be serving `monai.bundle.load`, which needs the stored network.
        self._is_new = (dataset_dir is not None or recipe is not None) and not flag("fine_tune", fine_tune)
        self.recipe = (
            recipe if recipe is not None else "demo" if dataset_dir is None else self._recipe_for_a_cohort()
        )

    def _recipe_for_a_cohort(self) -> str:
        """A network that was trained by the paper's recipe, or elsewhere, is fine-tuned by that recipe."""
        stored = self.fine_tuned.provenance.training.get("settings", {}) if self.fine_tuned else {}
        follows_the_paper = stored.get("recipe") == "paper" or RunningConfig.find().starts_from_a_file
        return "paper" if follows_the_paper else "robust"

    def backbone(self, name: str | None, default: str, recipes: dict[str, Any]) -> str:
        """The one named, else that of the bundle's weights, unless that was adopted or a recipe's choice."""
        stored = architecture(None, [self.weights], default)
        is_default_of_a_recipe = any(stored == recipe["backbone"] for recipe in recipes.values())
        is_replaced = self._is_new and (is_default_of_a_recipe or isinstance(stored, AdoptedName))
        return name or (default if is_replaced else stored)

    def backbone_under_head(self, name: str | None, frozen: Weights) -> str:
        """The one named, else that of the weights which are going to be loaded."""
        return architecture(
            name, [frozen, self.weights] if self._is_new else [self.weights, frozen], "compact"
        )
