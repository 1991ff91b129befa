"""What the evidence bundle's training adds to that of the other bundles."""

import logging
import math
from contextlib import suppress
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator
from monai.inferers import Inferer
from torch import Tensor, nn

from analysis.errors import InputError
from cspca.evidence.examples import PooledRegions
from cspca.evidence.losses import contrast_errors
from cspca.networks.evidence import DEFAULT_VARIANT, REFERENCE_KINDS, EvidenceNetwork
from cspca.weights import Weights
from cspca.workflows.selection import Selection

logger = logging.getLogger(__name__)


def choose_variant(name: str | None, weights: Weights, must_match: object = False) -> str:
    """The variant that was named; else that of `weights`, if they exist; else the default.

    `must_match` is true where `weights` are going to be loaded.
    """
    stored = None
    with suppress(InputError):  # Whatever needs these weights will say what is wrong with them.
        stored = weights.provenance.training["settings"].get("variant")
    if name is None:
        return stored or DEFAULT_VARIANT
    if must_match and stored not in (None, name):
        raise InputError(f"{weights.path} holds the {stored} variant; train with --variant {name} first")
    return name


def start_head(
    network: EvidenceNetwork, examples: PooledRegions, selection: Selection, start_from: Weights | None
) -> None:
    """A new head takes its scaling from `examples`. One that is fine-tuned keeps its own, and is epoch 0."""
    lesions, benign = (len(examples.inputs_of(kind)) for kind in REFERENCE_KINDS)
    if not (lesions and benign):
        raise InputError(
            f"the training studies have {lesions} outlined lesions and {benign} benign regions, and the head "
            "needs both. A benign region is a lesion's mirror image, which a lesion on the midline lacks"
        )
    logger.info(
        "Training the %s head on %d lesions and %d benign regions.", network.head.variant, lesions, benign
    )
    if start_from is None:
        network.head.fit_scaling(examples.inputs)
    else:
        selection.consider(0)


def finish_head(network: EvidenceNetwork, examples: PooledRegions, selection: Selection) -> None:
    """Go back to the epoch that was kept, and store the evidence that it gives the training regions."""
    network.load_state_dict(network.state_dict() | selection.parameters)
    for kind in REFERENCE_KINDS:
        network.head.fit_reference(kind, examples.inputs_of(kind))


class HeadInferer(Inferer):
    """Runs the head alone, on pooled rows."""

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        return network.head(inputs)


class ScoreTuneRegions:
    """An evaluator's handler, for a tune set in one batch. Its metrics are NaN if that has no lesion."""

    def __init__(self, loss: nn.Module, backbone: Weights) -> None:
        self.loss = loss
        # The head changes no case's score, so the backbone's scores on its tune set still hold.
        self.case_scores = record.tune_scores if (record := backbone.record) else {"label": [], "score": []}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        pair = engine.state.output["pred"], engine.state.output["label"]
        engine.state.metrics = {
            "loss": self.loss(*pair).item(),
            "mae": contrast_errors(*pair).abs().mean().item(),
        }
        engine.state.metric_details["scores"] = self.case_scores


class LowestTune(Selection):
    """Keeps the epoch with the lowest `metric`, "loss" or "mae", on the tune set's regions."""

    def __init__(self, evaluator: SupervisedEvaluator, metric: str) -> None:
        super().__init__(evaluator)
        self.metric = metric

    def is_better(self, candidate: dict[str, float], best: dict[str, float]) -> bool:
        return not candidate[self.metric] > best[self.metric]

    def verdict(self) -> str:
        kept = self.history[self.epoch]
        if math.isnan(kept[self.metric]):
            return (
                f"The tune set has no outlined lesion to choose by, so the last epoch ({self.epoch}) is kept."
            )
        shown = ", ".join(f"{name} {value:.3f}" for name, value in kept.items())
        return f"Kept epoch {self.epoch}. On the tune set, which chose it: {shown}."
