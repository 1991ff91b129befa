"""A bundle's folder, as the hand-off commands see it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from torch import Tensor

from analysis.errors import InputError
from cspca.networks import BACKBONES, Network
from cspca.provenance import Provenance
from cspca.training_record import network_settings
from cspca.weights import Weights

BACKBONE = "backbone."
"""What the backbone's tensors start with in a head's weights."""


def find_bundle(given: Path) -> Path:
    """The folder itself, or the one of that name in `bundles`."""
    for folder in (given, "bundles" / given):
        if (folder / "configs/metadata.json").is_file():
            return folder
    raise InputError(f"{given}: not a bundle, as it holds no configs/metadata.json")


def bundle_name(folder: Path) -> str:
    """Its own name, which stays when the folder is renamed."""
    path = folder / "configs/metadata.json"
    try:
        return json.loads(path.read_bytes())["name"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: does not give the bundle's name ({error})") from error


def own_network(
    trained_here: Weights | None, folder: Path, provenance: Provenance, config: Path | None
) -> dict[str, Any]:
    """The settings of a network of the user's own; nothing for one of ours.

    They are code, so they come from this machine alone, and never from a provenance.
    """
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
    parser.update({"backbone": architecture, **overrides})
    return parser.get_parsed_content("network_def")


def is_head(provenance: Provenance) -> bool:
    return provenance.sha256 != provenance.backbone_sha256


def head_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: each for name, each in state.items() if not name.startswith(BACKBONE) and name != "provenance"
    }
