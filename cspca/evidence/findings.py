"""Explaining a study's findings, without its ground truth."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from analysis.evidence import CLASSES, TARGETS
from analysis.masks import Region, numbered
from analysis.prepared import PreparedStudy
from analysis.verdict import Decision
from cspca.evidence.pooling import FeatureMaps, KeepFeatures
from cspca.evidence.regions import Measured, measure
from cspca.glands.zones import with_zones
from cspca.networks.evidence import REFERENCE_KINDS, EvidenceHead, EvidenceNetwork, split_outputs
from cspca.weights.provenance import Provenance
from cspca.workflows.inferer import FieldInferer, lesion_maps


def explain_study(
    network: EvidenceNetwork,
    study: PreparedStudy,
    image: Tensor,
    inferer: FieldInferer,
    threshold: float,
    min_volume_mm3: float | None = None,
) -> tuple[Tensor, list[dict[str, Any]]]:
    """The two-channel logits for `image`, a batch of one, and its findings as `findings.json` holds them."""
    keeper = KeepFeatures(inferer)
    logits = keeper(image, network)
    explain = partial(explain_findings, network.head, study, keeper.features)
    stored = Provenance.from_tensor(network.provenance).decision if network.provenance.any() else Decision()
    least = stored.min_volume_mm3 if min_volume_mm3 is None else min_volume_mm3
    decision = replace(stored, threshold=threshold, min_volume_mm3=least)
    return logits, decision(lesion_maps(logits)[0], study, with_zones(study, explain)).findings


def explain_findings(
    head: EvidenceHead, study: PreparedStudy, features: FeatureMaps, findings: list[Region]
) -> list[dict[str, Any]]:
    """The evidence for each finding. No finding's ring takes in another finding."""
    return predict(head, measure(findings, study, features, numbered(findings, study.grid.shape) > 0))


@torch.no_grad()
def predict(head: EvidenceHead, measured: Measured) -> list[dict[str, Any]]:
    """What the head says of each region. A contrast that cannot be measured is not predicted either."""
    outputs = head(measured.inputs.to(head.mean.device))
    contrasts, logits = (part.cpu().double() for part in split_outputs(outputs))
    rows = contrasts.tolist(), logits.softmax(1).tolist(), head.percentiles(outputs).tolist()
    return [
        {
            "measured_contrast": known,
            "predicted_contrast": {
                name: None if known[name] is None else ratio
                for name, ratio in zip(TARGETS, ratios, strict=True)
            },
            "class_probability": dict(zip(CLASSES, probabilities, strict=True)),
            "evidence": 1 - probabilities[0],
            "evidence_percentile": dict(zip(REFERENCE_KINDS, places, strict=True)),
        }
        for known, ratios, probabilities, places in zip(measured.contrasts, *rows, strict=True)
    ]
