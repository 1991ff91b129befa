"""P2b: a small head that predicts a region's contrasts and class from a frozen backbone's features."""

import torch
from torch import Tensor, nn

from analysis.errors import InputError
from analysis.evidence import CLASSES, TARGETS, VARIANTS
from cspca.networks.base import Backbone, OnFrozenBackbone

DEFAULT_VARIANT = "context_aware"
GEOMETRY_WIDTH = 11
REFERENCE_KINDS = ("lesion", "benign")
_QUANTILES = 100
_LARGEST_DEVIATION = 5.0
"""In standard deviations. A finding far outside the gland would otherwise swamp every other input."""


class EvidenceHead(nn.Module):
    """Takes rows of geometry, then features of the region, ring and mirror, and reads what its variant may.

    NaN marks an empty ring or a dropped mirror, and stands for the training mean. It gives the six
    contrasts, followed by the three class logits.
    """

    mean: Tensor
    deviation: Tensor
    quantiles: Tensor

    def __init__(self, feature_channels: int, variant: str = DEFAULT_VARIANT) -> None:
        super().__init__()
        if variant not in VARIANTS:
            raise InputError(f"--variant must be one of {', '.join(VARIANTS)}, not {variant!r}")
        pools, hidden = {"mask_only": (0, 128), "image_aware": (1, 256), "context_aware": (3, 256)}[variant]
        self.variant = variant
        self.width = GEOMETRY_WIDTH + pools * feature_channels
        self.layers = nn.Sequential(
            nn.Linear(self.width, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Linear(hidden, len(TARGETS) + len(CLASSES)),
        )
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("deviation", torch.ones(self.width))
        self.register_buffer("quantiles", torch.zeros(len(REFERENCE_KINDS), _QUANTILES))

    def forward(self, rows: Tensor) -> Tensor:
        scaled = (rows[:, : self.width] - self.mean) / self.deviation
        return self.layers(scaled.nan_to_num().clamp(-_LARGEST_DEVIATION, _LARGEST_DEVIATION))

    def fit_scaling(self, rows: Tensor) -> None:
        rows = rows[:, : self.width]
        mean = rows.nanmean(0)
        deviation = (rows - mean).square().nanmean(0).sqrt()
        self.mean.copy_(mean.nan_to_num())
        self.deviation.copy_(deviation.where(deviation > 1e-6, 1))

    @torch.no_grad()
    def fit_reference(self, kind: str, rows: Tensor) -> None:
        """Store the distribution of evidence over the training regions of one kind."""
        ranked = _evidence_log_odds(self(rows.to(self.mean.device))).sort().values
        places = (torch.arange(_QUANTILES) + 0.5) * len(ranked) / _QUANTILES
        self.quantiles[REFERENCE_KINDS.index(kind)] = ranked[places.long()]

    def percentiles(self, outputs: Tensor) -> Tensor:
        """Per row and reference kind, the percentage of training regions with less evidence."""
        return (self.quantiles < _evidence_log_odds(outputs)[:, None, None]).sum(-1) * 100 // _QUANTILES


def split_outputs(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The contrasts and the classes, of the head's outputs or of its labels."""
    return outputs[:, : len(TARGETS)], outputs[:, len(TARGETS) :]


def _evidence_log_odds(outputs: Tensor) -> Tensor:
    """Orders regions as 1 - P(benign) does, and does not saturate."""
    _, logits = split_outputs(outputs)
    return logits[:, 1:].logsumexp(1) - logits[:, 0]


class EvidenceNetwork(OnFrozenBackbone):
    """Called on an image, it is the backbone. The head works on regions: see `cspca.evidence`."""

    def __init__(self, backbone: Backbone, variant: str = DEFAULT_VARIANT) -> None:
        super().__init__(backbone)
        self.head = EvidenceHead(backbone.feature_channels[1], variant)

    def forward(self, image: Tensor) -> Tensor:
        return self.backbone(image)
