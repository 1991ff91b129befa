"""What travels inside a weights file. It never holds a case id or a path."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from analysis.verdict import Decision
from cspca.networks.base import PROVENANCE_BYTES
from cspca.networks.design import designs_in
from cspca.networks.foreign import NNUNET_NETWORKS

FORMAT_VERSION = 2
"""From 2, `preparation` holds the normalisation and the reach of findings. Version 1 has the paper's."""
_PAPER_RULES = {"normalisation": "field", "findings_within_mm": None}


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How a model was trained, how its studies are prepared, and how it decides."""

    format_version: int = FORMAT_VERSION
    bundle: str
    backbone: str
    channels: list[str]
    preparation: dict[str, Any]
    threshold: float
    min_volume_mm3: float
    demo: bool
    """Whether any layer was trained on phantoms."""
    modality_dropout: float
    seed: int | None
    fold: int | None
    """Both are `None` only for an ensemble whose members differ in them."""
    training: dict[str, Any]
    versions: dict[str, str]
    sha256: str
    backbone_sha256: str
    extras: dict[str, Any] = field(default_factory=dict)
    """What one feature stores under its own key, such as "shift" or "calibration"."""

    def __post_init__(self) -> None:
        if self.format_version == 1:
            object.__setattr__(self, "preparation", _PAPER_RULES | self.preparation)
            object.__setattr__(self, "format_version", FORMAT_VERSION)

    @property
    def decision(self) -> Decision:
        return Decision(self.threshold, self.min_volume_mm3, self.preparation["findings_within_mm"])

    @property
    def has_head(self) -> bool:
        return self.sha256 != self.backbone_sha256

    @property
    def calibration(self) -> dict[str, Any] | None:
        """How a site set the threshold, if one has."""
        return self.extras.get("calibration")

    def calibrated(self, calibration: dict[str, Any]) -> Self:
        return replace(
            self, threshold=calibration["threshold"], extras=self.extras | {"calibration": calibration}
        )

    @property
    def bare_threshold(self) -> float | None:
        """The backbone's own, if a head has one of its own too. Otherwise the two share one."""
        return self.extras.get("bare_threshold")

    @property
    def needs(self) -> list[str]:
        """The extras of cspca without which these weights cannot run."""
        return self.extras.get("needs", [])

    @property
    def title(self) -> str:
        """What outputs call the model."""
        if (ensemble := self.extras.get("ensemble")) is None:
            return self.bundle
        size = f" ensemble of {ensemble['size']}" if ensemble["size"] > 1 else ""
        return self.bundle + size + (" with flips" if ensemble["flip"] else "")

    def to_tensor(self) -> Tensor:
        text = json.dumps(asdict(self), allow_nan=False).encode().ljust(PROVENANCE_BYTES, b"\0")
        if len(text) > PROVENANCE_BYTES:
            raise ValueError(f"provenance of {len(text)} bytes does not fit in {PROVENANCE_BYTES}")
        return torch.frombuffer(bytearray(text), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        fields = json.loads(tensor.cpu().numpy().tobytes().rstrip(b"\0"))
        if fields["format_version"] > FORMAT_VERSION:
            raise ValueError("they were written by a newer release of cspca; upgrade to read them")
        return cls(**fields)


def extras_for(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """What a provenance says of the adopted models in `state`: the extras of cspca that they need to run."""
    is_nnunet = any(design.network in NNUNET_NETWORKS for design in designs_in(state).values())
    return {"needs": ["nnunet"]} if is_nnunet else {}
