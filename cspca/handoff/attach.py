"""Installing the weights of an export. Nothing in it is run, and nothing changes until all is checked."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from analysis.errors import InputError
from cspca.handoff.archive import PROVENANCE, TENSORS, read_archive, weights_member
from cspca.handoff.bundle import BACKBONE, bundle_name, bundle_network, head_tensors, is_head, own_network
from cspca.provenance import Provenance
from cspca.training_record import TrainingRecord
from cspca.weights import Weights


def attach(path: Path, folder: Path, backbone: Weights, network_config: Path | None = None) -> Provenance:
    """Put a head on the local `backbone`, or an exported backbone in place, as the weights of `folder`."""
    provenance, state = _received(path, name := bundle_name(folder))
    if provenance.bundle != name:
        raise InputError(f"{path}: holds weights for {provenance.bundle!r}, but {folder} is {name}")
    if is_head(provenance):
        _check_backbone(path, provenance, backbone)
        state = head_tensors(state) | {BACKBONE + name: tensor for name, tensor in backbone.state.items()}
    # The checks that a bundle's own file gets, with errors that name the zip.
    weights = Weights(folder, path)
    weights.state = state | {"provenance": provenance.to_tensor()}
    network = own_network(backbone if is_head(provenance) else None, folder, provenance, network_config)
    weights.load_into(bundle_network(folder, provenance.backbone, network))
    inherits = is_head(provenance) and weights.record is None
    Weights(folder).save(state, provenance, _inherited_record(backbone) if inherits else None)
    return provenance


def _received(path: Path, bundle: str) -> tuple[Provenance, dict[str, Tensor]]:
    """The weights meant for `bundle`: the whole export of a head holds its backbone's too."""
    members = read_archive(path)
    try:
        provenance = Provenance.from_tensor(Provenance(**json.loads(members[PROVENANCE])).to_tensor())
        whole = members.get(weights_member(bundle))
        stored = whole and torch.load(io.BytesIO(whole), map_location="cpu", weights_only=True)
        if stored and provenance.bundle != bundle:
            provenance = Provenance.from_tensor(stored["provenance"])
        if not (0 <= provenance.threshold < 1 and provenance.min_volume_mm3 >= 0):
            raise ValueError("its threshold or its least volume is out of range")
        if stored:
            return provenance, {name: tensor.detach() for name, tensor in stored.items()}
        if weights_member(provenance.bundle) in members:
            return provenance, {}  # Another bundle's, which the caller refuses.
        return provenance, {
            name.removeprefix(TENSORS).removesuffix(".npy"): torch.from_numpy(np.load(io.BytesIO(content)))
            for name, content in members.items()
            if name != PROVENANCE
        }
    except Exception as error:  # Foreign bytes can make a reader raise almost anything.
        raise InputError(f"{path}: does not hold weights that this release can read ({error})") from error


def _check_backbone(path: Path, head: Provenance, backbone: Weights) -> None:
    if not backbone.path.is_file():
        raise InputError(
            f"{path}: holds a head, and there is no backbone at {backbone.path} to put it on. Attach a "
            "whole export to the backbone's bundle first, or name that bundle with --backbone_bundle"
        )
    local = backbone.provenance
    if head.backbone_sha256 != local.sha256:
        raise InputError(
            f"{path}: this head was trained on another backbone ({head.backbone_sha256!s:.12}) than "
            f"{backbone.path} ({local.sha256:.12})"
        )
    shared = ("backbone", "channels", "preparation")
    if any(getattr(head, name) != getattr(local, name) for name in shared) or (local.demo and not head.demo):
        raise InputError(f"{path}: its provenance contradicts that of its backbone, {backbone.path}")


def _inherited_record(backbone: Weights) -> TrainingRecord | None:
    """The head contains the backbone, so it has seen the same patients. Its own are not known here."""
    record = backbone.record
    return record and replace(record, tune_scores={"label": [], "score": [], "bare_score": []}, partial=True)
