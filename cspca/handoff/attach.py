"""Installing the weights of an export. Nothing in it is run, and nothing changes until all is checked."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from analysis.errors import InputError
from cspca.handoff.archive import PROVENANCE, TENSORS, models_member, read_archive
from cspca.handoff.bundle import bundle_network, head_tensors, own_network
from cspca.runner.bundles import bundle_name
from cspca.weights import Ensemble, TrainedModel, Weights
from cspca.weights.file import BACKBONE
from cspca.weights.model import ENSEMBLE_LIST
from cspca.weights.provenance import Provenance
from cspca.weights.record import TrainingRecord


def attach(path: Path, folder: Path, backbone: Weights, network_config: Path | None = None) -> TrainedModel:
    """Install an exported backbone or ensemble, or a head on the local `backbone`, into `folder`."""
    members, name = read_archive(path), bundle_name(folder)
    with _readable(path):
        stated = Provenance.from_tensor(Provenance(**json.loads(members[PROVENANCE])).to_tensor())
        model = _ensemble(path, folder, members, stated) or _one_model(path, folder, members, stated)
    on_local_backbone = stated.has_head and not model.is_average and stated.bundle == name
    if on_local_backbone:
        _check_backbone(path, stated, backbone)
        received = model.members[0]
        received.state = head_tensors(received.state) | {"provenance": stated.to_tensor()}
        received.state |= {BACKBONE + key: tensor for key, tensor in backbone.state.items()}
    provenance = model.provenance
    if provenance.bundle != name:
        raise InputError(f"{path}: holds weights for {provenance.bundle!r}, but {folder} is {name}")
    if not (0 <= provenance.threshold < 1 and provenance.min_volume_mm3 >= 0):
        raise InputError(f"{path}: its threshold or its least volume is out of range")
    network = own_network(backbone if on_local_backbone else None, folder, provenance, network_config)
    model.load_into(bundle_network(folder, model.members[0].architecture, network))
    model.install(_inherited_record(backbone) if on_local_backbone and model.record is None else None)
    return model


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Foreign bytes can make a reader raise almost anything.
        raise InputError(f"{path}: does not hold weights that this release can read ({error})") from error


def _ensemble(path: Path, folder: Path, members: dict[str, bytes], stated: Provenance) -> Ensemble | None:
    name = bundle_name(folder)
    if not (listed := members.get(models_member(name, ENSEMBLE_LIST))):
        return None
    listing = json.loads(listed)
    states = (_tensors(members[models_member(name, file)]) for file in listing["members"])
    ensemble = Ensemble(folder, [_received(path, folder, state) for state in states], bool(listing["flip"]))
    if stated.calibration:
        ensemble.stored = {"calibration": stated.calibration}
    return ensemble


def _one_model(path: Path, folder: Path, members: dict[str, bytes], stated: Provenance) -> Weights:
    """The weights meant for `folder`: the whole export of a head holds its backbone's too."""
    name = bundle_name(folder)
    if whole := members.get(models_member(name)):
        state = _tensors(whole)
    elif stated.bundle == name:
        state = {
            key.removeprefix(TENSORS).removesuffix(".npy"): torch.from_numpy(np.load(io.BytesIO(content)))
            for key, content in members.items()
            if key != PROVENANCE
        }
    else:
        raise InputError(f"{path}: holds weights for {stated.bundle!r}, but {folder} is {name}")
    return _received(
        path, folder, state | ({"provenance": stated.to_tensor()} if stated.bundle == name else {})
    )


def _tensors(content: bytes) -> dict[str, Tensor]:
    stored = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    return {name: tensor.detach() for name, tensor in stored.items()}


def _received(path: Path, folder: Path, state: dict[str, Tensor]) -> Weights:
    """Weights that get the checks of a bundle's own file, with errors that name the zip."""
    weights = Weights(folder, path)
    weights.state = state
    return weights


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
    if (record := backbone.record) is None:
        return None
    # A study that one adopted fold left out may be among those that the head learned from.
    trained = sorted(set(record.trained).union(*record.folds))
    scores: dict[str, list[float]] = {"label": [], "score": [], "bare_score": []}
    return replace(record, trained=trained, folds=[], tune_scores=scores, partial=True)
