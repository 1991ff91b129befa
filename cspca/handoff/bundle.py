"""A bundle's network, as the hand-off commands see it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import Tensor

from analysis.errors import InputError
from cspca.networks import BACKBONES, Network, build_backbone
from cspca.networks.design import AdoptedName
from cspca.runner.described import network_settings
from cspca.weights import Weights
from cspca.weights.file import BACKBONE
from cspca.weights.provenance import Provenance


def own_network(
    trained_here: Weights | None, folder: Path, provenance: Provenance, config: Path | None
) -> dict[str, Any]:
    """The settings of a network of the user's own; nothing for one of ours.

    They are code, so they come from this machine alone, and never from a provenance.
    """
    if "intake" in provenance.preparation:  # An adopted model's design is data, and travels with it.
        return {}
    if config is not None and not config.is_file():
        raise InputError(f"{config}: no such file")
    record = None if config or trained_here is None else trained_here.record
    stored = ConfigParser.load_config_files(config or folder / "configs/inference.json")
    network = record.network if record and record.network else network_settings(stored)
    if not network and provenance.backbone not in BACKBONES:
        raise InputError(
            f"these weights are on a network of your own ({provenance.backbone}), which {folder} cannot "
            "build without its config. Name that with --network FILE"
        )
    return network


def bundle_network(folder: Path, architecture: str, overrides: dict[str, Any]) -> Network:
    """The network as the local bundle builds it, whatever kind of head that has."""
    parser = ConfigParser()
    parser.read_config(folder / "configs/inference.json")
    built = {"backbone_def": build_backbone(architecture)} if isinstance(architecture, AdoptedName) else {}
    parser.update({"backbone": str(architecture), **built, **overrides})
    return parser.get_parsed_content("network_def")


def head_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `state` that are neither the backbone's nor the provenance."""
    return {
        name: tensor
        for name, tensor in state.items()
        if not name.startswith(BACKBONE) and name != "provenance"
    }
