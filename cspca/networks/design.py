"""All that is needed to build and run an adopted model. It is data, stored among the model's tensors."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from analysis.errors import InputError
from cspca.data.intake import Intake

DESIGN = "adopted_design"
"""The name of the tensor that holds one, as JSON."""
MOST_FOLDS = 20
_LARGEST_SETTING = 9999
"""Of a layer's width, and of the whole numbers among a network's arguments."""


@dataclass(frozen=True, kw_only=True)
class Design:
    """It may come from another site, so everything that sets a size or a time is limited."""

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
    numbers: int = 0
    """In the tensors of one fold."""
    licence: str = ""

    def __post_init__(self) -> None:
        is_sound = {
            f"number of folds (at most {MOST_FOLDS})": 1 <= len(self.folds) <= MOST_FOLDS,
            "network's arguments": all(abs(size) <= _LARGEST_SETTING for size in _integers(self.arguments)),
            "outputs": self.positive and all(0 <= output < self.outputs for output in self.positive),
            "activation": self.activation in ("softmax", "sigmoid"),
            "overlap (at most 0.9)": 0 <= self.overlap <= 0.9,
            "mirrored axes": len({0, 1, 2}.intersection(self.mirrors)) == len(self.mirrors),
            "smoothing": 0 <= self.smoothing <= 10,
            "order of interpolation": self.order_back in range(6),
            "layers": len(self.layers) in (0, 3)
            and all(0 < width <= _LARGEST_SETTING and min(stride) >= 1 for _, width, stride in self.layers),
        }
        for part, sound in is_sound.items():
            if not sound:
                raise InputError(f"the adopted model has a setting out of range: its {part}")

    def to_tensor(self) -> Tensor:
        """Its JSON, as bytes."""
        return torch.frombuffer(bytearray(json.dumps(asdict(self)).encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        """The reverse of `to_tensor`."""
        fields = json.loads(tensor.cpu().numpy().tobytes())
        return cls(**fields | {"intake": Intake(**fields["intake"])})


def _integers(value: Any) -> list[int]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [number for part in parts for number in _integers(part)]
    return [value] if isinstance(value, int) else []


def count_numbers(state: Mapping[str, Tensor], prefix: str = "") -> int:
    """In the tensors whose names start with `prefix`."""
    return sum(tensor.numel() for name, tensor in state.items() if name.startswith(prefix))


def designs_in(state: Mapping[str, Tensor]) -> dict[str, Design]:
    """By what the names of each adopted model's tensors start with. None describes more than is there."""
    designs = {}
    for prefix in (name.removesuffix(DESIGN) for name in state if name.endswith(DESIGN)):
        try:
            designs[prefix] = design = Design.from_tensor(state[prefix + DESIGN])
            folds = len(design.folds)
            translations = sum(width**2 for _, width, _ in design.layers) if folds > 1 else 0
            is_there = folds * (design.numbers + translations) <= count_numbers(state, prefix)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the adopted model's design cannot be read ({error!r})") from error
        if not is_there:
            raise InputError("the adopted model's design describes more weights than there are")
    return designs


class AdoptedName(str):
    """A backbone's name that brings its design along, since configs pass on nothing but the name."""

    design: Design

    @classmethod
    def of(cls, design: Design) -> Self:
        """The design's own name."""
        name = cls(design.name)
        name.design = design
        return name
