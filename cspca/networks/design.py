"""All that is needed to build and run an adopted model. It is data, stored among the model's tensors."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from cspca.data.intake import Intake

DESIGN = "adopted_design"
"""The name of the tensor that holds one, as JSON."""


@dataclass(frozen=True, kw_only=True)
class Design:
    name: str
    """What outputs call the backbone."""
    network: str
    arguments: dict[str, Any]
    """A class that `cspca.networks.foreign` lists, and the arguments for it."""
    intake: Intake
    folds: list[int | None]
    """One for each network. `None` is a network that belongs to no fold."""
    outputs: int
    positive: list[int]
    """The outputs that mean lesion, or gland."""
    activation: str = "softmax"
    averages_probabilities: bool = False
    """Otherwise logits are averaged and resampled, and the activation comes last."""
    overlap: float = 0.5
    gaussian: bool = True
    mirrors: list[int]
    smoothing: float = 0
    """A Gaussian's standard deviation, in the model's voxels."""
    order_back: int = 1
    layers: list[tuple[str, int, list[float]]] = field(default_factory=list)
    """The name, width and stride of each decoder layer that the heads read, finest first."""
    licence: str = ""

    def to_tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(json.dumps(asdict(self)).encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        fields = json.loads(tensor.cpu().numpy().tobytes())
        return cls(**fields | {"intake": Intake(**fields["intake"])})


def designs_in(state: Mapping[str, Tensor]) -> dict[str, Design]:
    """By what the names of each adopted model's tensors start with."""
    stored = {name.removesuffix(DESIGN): tensor for name, tensor in state.items() if name.endswith(DESIGN)}
    return {prefix: Design.from_tensor(tensor) for prefix, tensor in stored.items()}


class AdoptedName(str):
    """A backbone's name that brings its design along, since configs pass on nothing but the name."""

    design: Design

    @classmethod
    def of(cls, design: Design) -> Self:
        name = cls(design.name)
        name.design = design
        return name
