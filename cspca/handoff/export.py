"""Packing a bundle. Only files of known names go in, so nothing of a site's own can slip out with them."""

import io
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from analysis.errors import InputError
from cspca.handoff.archive import PROVENANCE, TENSORS, models_member, write_archive
from cspca.handoff.bundle import bundle_network, head_tensors, own_network
from cspca.handoff.runtime import runtime_files
from cspca.networks.base import GLAND_FINDER
from cspca.networks.design import designs_in
from cspca.runner.bundles import BUNDLES, bundle_name
from cspca.weights import BackboneWithin, TrainedModel, Weights

_CONFIGS = ("train", "train_case_level", "inference", "evaluate", "metadata", "multi_gpu_train")
_BUNDLE_FILES = (
    "LICENSE",
    "docs/README.md",
    "configs/logging.conf",
    *(f"configs/{n}.json" for n in _CONFIGS),
)
_LOCAL_PATH = re.compile(
    r""" "(dataset_dir|\w+_file)" \s*:\s* "[^@$%][^"]*"        # A setting that ships as null.
    | ["'] (~?/\w | [A-Za-z]:[\\/] | \\{4}\w) [^"'\n]*     # A quoted absolute path.
    """,
    re.VERBOSE,
)


def export(
    model: TrainedModel, out: Path, head_only: bool = False, network_config: Path | None = None
) -> None:
    """`network_config` defines a network of the user's own, where the training record does not."""
    if out.exists():
        raise InputError(f"{out} exists already; choose another name")
    if (trained_by := model.provenance.bundle) != (name := bundle_name(model.bundle_root)):
        raise InputError(f"{model}: was trained by {trained_by}, but {model.bundle_root} is {name}")
    described = {PROVENANCE: json.dumps(asdict(model.provenance), indent=2).encode()}
    content = (
        _head(model)
        if head_only
        else _bundles(model, network_config)
        | _models(model)
        | _licences(model)
        | runtime_files(model.provenance)
    )
    write_archive(out, described | content)


def _head(model: TrainedModel) -> dict[str, bytes]:
    if model.is_average:
        raise InputError(f"{model} is an average of whole networks; export it without --head_only")
    (weights,) = model.members
    if not weights.provenance.has_head:
        raise InputError(f"{weights.path}: is a backbone and has no head; export it without --head_only")
    members = {}
    for name, tensor in head_tensors(weights.state).items():
        np.save(stream := io.BytesIO(), tensor.numpy(), allow_pickle=False)
        members[f"{TENSORS}{name}.npy"] = stream.getvalue()
    return members


def _bundles(weights: TrainedModel, network_config: Path | None) -> dict[str, bytes]:
    """The other bundles go too, untrained, so that the receiving site can train or attach any head."""
    provenance = weights.provenance
    folders = {folder.name: folder for folder in BUNDLES.iterdir()} | {provenance.bundle: weights.bundle_root}
    network = _own_network(weights.members[0], network_config)
    return {
        f"bundles/{bundle}/{name}": _portable(folder / name, network)
        for bundle, folder in folders.items()
        for name in _BUNDLE_FILES
        if (folder / name).is_file()
    }


def _own_network(weights: Weights, config: Path | None) -> dict[str, Any]:
    """What every config needs in order to build these weights' network. It is tried before it is sent."""
    network = own_network(weights, weights.bundle_root, weights.provenance, config)
    if network:
        _without_local_paths(json.dumps(network).encode(), config or weights.path)
        weights.load_into(bundle_network(weights.bundle_root, weights.provenance.backbone, network))
    return network


def _portable(path: Path, network: dict[str, Any]) -> bytes:
    content = path.read_bytes()
    if network and path.suffix == ".json" and "backbone_def" in (config := json.loads(content)):
        content = json.dumps(config | network, indent=2).encode()
    return _without_local_paths(content, path)


def _without_local_paths(content: bytes, path: Path) -> bytes:
    if found := _LOCAL_PATH.search(content.decode(errors="replace")):
        raise InputError(
            f"{path}: holds a path of this machine ({found[0]}), and an export never does. "
            "Take it out, and give it on the command line instead"
        )
    return content


def _licences(model: TrainedModel) -> dict[str, bytes]:
    """Those of adopted models. They are inside the weights too, but nobody would look there."""
    return {
        f"licences/{'gland_finder' if GLAND_FINDER in prefix else 'backbone'}.txt": design.licence.encode()
        for prefix, design in designs_in(model.members[0].state).items()
        if design.licence
    }


def _models(model: TrainedModel) -> dict[str, bytes]:
    """A lone head's backbone is also given by itself, which is where training a further head starts."""
    members = {
        models_member(model.provenance.bundle, name): content for name, content in model.packed().items()
    }
    if model.provenance.has_head and not model.is_average:
        backbone = BackboneWithin(model.members[0])
        members[models_member(backbone.provenance.bundle)] = backbone.packed()["model.pt"]
    return members
