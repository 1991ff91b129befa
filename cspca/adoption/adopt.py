"""From a source to a bundle's weights."""

import logging
import os
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from torch import Tensor

from analysis.decision import MIN_VOLUME_MM3
from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from analysis.verdict import EVEN_ODDS
from cspca.adoption.checkpoints import load_network
from cspca.adoption.features import decoder_layers, fit_translations, probe
from cspca.adoption.monai_config import read_monai
from cspca.adoption.nnunet import read_nnunet
from cspca.adoption.patients import known_patients
from cspca.adoption.picai import read_picai
from cspca.adoption.source import FINDER, Choices, SourceModel
from cspca.data.intake import Intake
from cspca.data.preparation import Preparation
from cspca.networks.adopted import AdoptedBackbone
from cspca.networks.base import GLAND_FINDER, weights_digest
from cspca.networks.design import DESIGN, count_numbers
from cspca.runner.bundles import bundle_name
from cspca.weights import BackboneWithin, Weights
from cspca.weights.file import BACKBONE
from cspca.weights.provenance import Provenance, extras_for

logger = logging.getLogger(__name__)

_BACKBONE_BUNDLE = "backbone_a2"
_FIELD_MM = (60, 72, 72)
_MARGIN_MM = 8
_FINDINGS_WITHIN_MM = 5.0
_LIKE_A_PATH = re.compile(r"(?i)(?!https?:)([/~.].*|\S*(licen[cs]e|\.txt|\.md))")


def read_source(path: Path, choices: Choices) -> SourceModel:
    """Recognise the source, and read all but its weights."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    for read in (read_picai, read_monai, read_nnunet):
        try:
            source = read(path, choices)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path}: its description lacks something, or is malformed ({error!r})"
            ) from error
        if source:
            return _with_licence(source, choices.licence)
    raise InputError(
        f"{path}: is not an nnU-Net v2 results folder (plans.json, dataset.json and fold_N), the PI-CAI "
        "baseline's weights (unet_F0.pt), or a MONAI bundle or config. Unpack an archive first. For a bare "
        "weights file, name the network's config, and the file with --weights"
    )


def _with_licence(source: SourceModel, licence: str | None) -> SourceModel:
    if licence is None:
        return source
    if os.path.isfile(licence):  # noqa: PTH113 (a whole licence is too long a name for a Path)
        licence = Path(licence).read_text(encoding="utf-8", errors="replace")
    elif _LIKE_A_PATH.fullmatch(licence):
        raise InputError(f"{licence}: no such file")
    return replace(source, design=replace(source.design, licence=licence))


def adopt(source: SourceModel, bundle: Path, choices: Choices) -> Weights:
    """Install `source` in its role. What the bundle held goes to `models/earlier`."""
    weights = Weights(bundle)
    weights.refuse_if_unwritable()
    (_adopt_finder if source.role == FINDER else _adopt_backbone)(source, weights, choices)
    return weights


def _built(source: SourceModel, choices: Choices) -> AdoptedBackbone:
    design = source.design
    networks = [load_network(design, file, source.entry) for file in source.files]
    design = replace(design, numbers=count_numbers(networks[0].state_dict()))
    shapes = probe(networks[0], design)
    if source.role != FINDER:
        names = choices.decoder_layers or source.decoder_layers
        design = replace(design, layers=decoder_layers(shapes, design, names))
    backbone = AdoptedBackbone(design, networks)
    fit_translations(backbone)
    return backbone


def _adopt_backbone(source: SourceModel, weights: Weights, choices: Choices) -> None:
    if (name := bundle_name(weights.bundle_root)) != _BACKBONE_BUNDLE:
        raise InputError(
            f"{weights.bundle_root} is {name}, a head. Adopt into {_BACKBONE_BUNDLE}, and then train it"
        )
    record, scans = known_patients(source, choices.dataset)
    cases = set(source.images).union(*source.trained_on)
    demo = bool(choices.demo or (cases and all(case.startswith("phantom-") for case in cases)))
    weights.refuse_demo_over_real(demo)
    state, folds = _built(source, choices).state_dict(), source.design.folds
    with weights.held() as stored:
        if stored and GLAND_FINDER + DESIGN in stored.state:
            state |= stored.gland_finder_tensors()
        sha256 = weights_digest(state)
        provenance = Provenance(
            bundle=_BACKBONE_BUNDLE,
            backbone=source.design.name,
            channels=list(SEQUENCES),
            preparation=_preparation(source.design.intake).stored(),
            threshold=EVEN_ODDS,
            min_volume_mm3=MIN_VOLUME_MM3,
            demo=demo,
            modality_dropout=0,
            seed=None,
            fold=folds[0] if len(folds) == 1 else None,
            training={"settings": {"recipe": None}, "adopted_folds": folds},
            versions={name: version(name) for name in ("cspca", "monai", "torch")},
            sha256=sha256,
            backbone_sha256=sha256,
            extras={"scans": scans.stored(), **extras_for(state)},
        )
        weights.save(state, provenance, record)


def _preparation(intake: Intake) -> Preparation:
    """The spacing only tells a head's loss what is usual, since a field has its scan's own voxels."""
    spacing_mm = sorted(intake.spacing_mm, reverse=True)
    field = tuple(np.ceil(np.divide(_FIELD_MM, spacing_mm)).tolist())
    return Preparation(
        tuple(spacing_mm), field, _MARGIN_MM, findings_within_mm=_FINDINGS_WITHIN_MM, intake=intake
    )


def _adopt_finder(source: SourceModel, weights: Weights, choices: Choices) -> None:
    if idle := [name for name in ("splits", "dataset", "demo", "decoder_layers") if getattr(choices, name)]:
        raise InputError(f"--{idle[0]} would have no effect on a gland finder")
    if not weights.path.is_file():
        raise InputError(
            f"{weights.path}: a gland finder travels inside a detector's weights, and there are none here. "
            "Adopt or train the detector first"
        )
    finder = _built(source, choices).state_dict(prefix=GLAND_FINDER)
    del finder[f"{GLAND_FINDER}provenance"]
    with weights.held():
        has_head, record = weights.provenance.has_head, weights.record
        backbone = BackboneWithin(weights) if has_head else weights
        state = {name: tensor for name, tensor in backbone.state.items() if GLAND_FINDER not in name} | finder
        provenance = _describing(state, backbone.provenance, weights_digest(state))
        if has_head:
            inner = state | {"provenance": provenance.to_tensor()}
            state = {name: tensor for name, tensor in weights.state.items() if not name.startswith(BACKBONE)}
            state |= {BACKBONE + name: tensor for name, tensor in inner.items()}
            provenance = _describing(state, weights.provenance, provenance.sha256)
        if "calibration" in weights.provenance.extras:
            logger.warning(
                "The threshold was calibrated with another gland finder. Run `cspca calibrate` again."
            )
        weights.save(state, provenance, record)


def _describing(state: dict[str, Tensor], earlier: Provenance, backbone_sha256: str) -> Provenance:
    extras = {name: value for name, value in earlier.extras.items() if name not in ("calibration", "needs")}
    return replace(
        earlier,
        sha256=weights_digest(state),
        backbone_sha256=backbone_sha256,
        extras=extras | extras_for(state),
    )
