"""Running an ensemble, and averaging over left-right flips."""

import math
from pathlib import Path
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from analysis.errors import InputError
from cspca.networks.frame import mirrored
from cspca.weights import TrainedModel, open_model
from cspca.workflows.settings import flag


def choose_weights(bundle_root: str | Path, file: Any, flip: Any) -> TrainedModel:
    """The model that `--weights_file` and `--flip` name."""
    return open_model(bundle_root, file, flag("flip", flip))


def one_model(bundle_root: str | Path, file: Any, flip: Any) -> TrainedModel:
    """As `choose_weights`, for the evidence head, which takes neither an ensemble nor flips."""
    weights = choose_weights(bundle_root, file, flip)
    if weights.is_average:
        raise InputError(
            "evidence explains one backbone's findings from that backbone's features, so it takes one "
            "--weights_file and no --flip. Ensembles and flips are for backbone_a2 and p2a_refine"
        )
    return weights


class Averaging(Inferer):
    """The mean probability over an ensemble's members and flips, each run on the whole study by `inferer`."""

    def __init__(self, inferer: Inferer, weights: TrainedModel) -> None:
        self.inferer = inferer
        self.weights = weights

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not self.weights.is_average:
            return self.inferer(inputs, network, *args, **kwargs)
        flips: list[Any] = [torch.as_tensor, mirrored] if self.weights.flip else [torch.as_tensor]
        # Summed as logarithms: probabilities near 1 would round to ties, and scores to infinity.
        total = torch.tensor(-math.inf, device=inputs.device)
        for member in network:
            for flip in flips:
                logits = flip(self.inferer(flip(inputs), member, *args, **kwargs))
                total = torch.logaddexp(total, logits.unflatten(1, (-1, 2)).log_softmax(2).flatten(1, 2))
        return total - math.log(len(network) * len(flips))
