"""The evidence head's objective."""

import torch
from torch import Tensor, nn

from cspca.networks.evidence import split_outputs


def contrast_errors(outputs: Tensor, labels: Tensor) -> Tensor:
    """Predicted less measured, for the contrasts that are defined."""
    (predicted, _), (measured, _) = split_outputs(outputs), split_outputs(labels)
    defined = measured.isfinite()
    return predicted[defined] - measured[defined]


class EvidenceLoss(nn.Module):
    """Mean squared error plus cross-entropy, in which the classes that a region may be count as one."""

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        errors = contrast_errors(outputs, labels)
        (_, logits), (_, allowed) = split_outputs(outputs), split_outputs(labels)
        likelihood = logits.log_softmax(1).masked_fill(allowed == 0, -torch.inf).logsumexp(1)
        return errors.square().sum() / max(len(errors), 1) - likelihood.mean()
