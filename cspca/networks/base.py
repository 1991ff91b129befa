"""What every network shares, and the small interface between a backbone and its heads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PROVENANCE_BYTES = 32768
GLAND_FINDER = "gland_finder."
"""Names the tensors of a separate small network that travels in the same file."""


class Network(nn.Module):
    """A network whose state dict carries its own provenance and never loads in part."""

    provenance: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Zero-padded JSON. The size is fixed because monai.bundle.load skips tensors of another shape.
        self.register_buffer("provenance", torch.zeros(PROVENANCE_BYTES, dtype=torch.uint8))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        own = {name: tensor for name, tensor in state_dict.items() if GLAND_FINDER not in name}
        # MONAI Label asks for strict=False, and would then run with random layers.
        return super().load_state_dict(own, strict=True, assign=assign)


class Features(NamedTuple):
    """Two-class float32 logits, and the decoder's features from finest to coarsest."""

    logits: Tensor
    dec1: Tensor
    dec2: Tensor
    dec3: Tensor


class Backbone(Network):
    """Takes (batch, 3, slices, rows, columns) in the order T2W, HBV, ADC."""

    feature_channels: tuple[int, int, int]
    trains_with_modality_dropout = False

    def features(self, image: Tensor) -> Features:
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        return self.features(image).logits
