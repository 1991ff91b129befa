"""A bundle's folder, as the hand-off commands see it."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from analysis.errors import InputError
from cspca.provenance import Provenance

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


def is_head(provenance: Provenance) -> bool:
    return provenance.sha256 != provenance.backbone_sha256


def head_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: each for name, each in state.items() if not name.startswith(BACKBONE) and name != "provenance"
    }
