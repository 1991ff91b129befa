"""What every network shares, and the small interface between a backbone and its heads."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from analysis.errors import InputError
from cspca.networks.allocator import reserve_memory
from cspca.networks.layers import is_exporting

_BYTES_FOR_A_NUMBER = 800
"""What the widest backbone's feature maps take at once in inference, for each number of its input."""
PROVENANCE_BYTES = 32768
GLAND_FINDER = "gland_finder."
"""Names the tensors of a separate small network that travels in the same file."""


class Network(nn.Module):
    """A network whose state dict carries its own provenance and never loads in part."""

    provenance: Tensor
    holds_trained_weights = False

    def __init__(self) -> None:
        super().__init__()
        # Zero-padded JSON. The size is fixed because monai.bundle.load skips tensors of another shape.
        self.register_buffer("provenance", torch.zeros(PROVENANCE_BYTES, dtype=torch.uint8))
        self.register_forward_pre_hook(_without_metadata)
        self.register_forward_pre_hook(_refuse_untrained_export)
        self.register_forward_pre_hook(_reserve_for_feature_maps)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        own = {name: tensor for name, tensor in state_dict.items() if GLAND_FINDER not in name}
        # MONAI Label asks for strict=False, and would then run with random layers.
        loaded = super().load_state_dict(own, strict=True, assign=assign)
        # Noted now, because an exporter hides the values of tensors.
        self.holds_trained_weights = bool(self.provenance.any())
        return loaded


def plain(tensor: Tensor) -> Tensor:
    """A `MetaTensor`'s values. MONAI would take the first axis of every intermediate result for a batch."""
    return tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor


def _without_metadata(_network: Network, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(plain, inputs))


def _refuse_untrained_export(network: Network, _inputs: Any) -> None:
    if is_exporting() and not network.holds_trained_weights:
        raise InputError("these weights are untrained (they carry no provenance), so they are not exported")


def _reserve_for_feature_maps(network: Network, inputs: tuple[Any, ...]) -> None:
    if inputs and isinstance(image := inputs[0], Tensor) and image.is_cpu and not is_exporting():
        reserve_memory(network, image.numel() * _BYTES_FOR_A_NUMBER * (3 if torch.is_grad_enabled() else 1))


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

    def coarse_logits(self, features: Features) -> list[Tensor]:
        """Further outputs for deep supervision, from fine to coarse, if the backbone has any."""
        return []

    def forward(self, image: Tensor, with_coarse: bool = False) -> Tensor | list[Tensor]:
        features = self.features(image)
        coarse = self.coarse_logits(features) if with_coarse else []
        return [features.logits, *coarse] if coarse else features.logits


class OnFrozenBackbone(Network):
    """What a head's network builds on: a backbone that neither learns nor leaves evaluation mode."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self


def weights_digest(state: Mapping[str, Tensor], prefix: str = "") -> str:
    """SHA-256 of the learned tensors under `prefix`. Provenance is left out, so a threshold can change."""
    digest = hashlib.sha256()
    for name in sorted(state):
        if name.startswith(prefix) and not name.endswith("provenance"):
            digest.update(name.removeprefix(prefix).encode())
            digest.update(state[name].cpu().contiguous().numpy().data)
    return digest.hexdigest()
