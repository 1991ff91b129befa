"""The built-in phantom cohort, and the demo backbone that a head needs first."""

import logging
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigWorkflow

from cspca.simulator.cohort import PHANTOM_VERSION, write_phantoms
from cspca.weights import BackboneWithin, Weights
from cspca.workflows import ranks
from cspca.workflows.settings import path

logger = logging.getLogger(__name__)

DEMO_STUDIES = 300
DEMO_SEED = 2606


@ranks.once
def dataset_or_demo(dataset_dir: Any, cache_dir: Path) -> Path:
    """`dataset_dir`, or else the phantom cohort, which is written into the cache once."""
    if dataset_dir is not None:
        return path("dataset_dir", dataset_dir)
    logger.info(
        "No --dataset_dir was given, so this uses the built-in phantom cohort. Nothing here is clinical."
    )
    folder = cache_dir / f"phantoms-v{PHANTOM_VERSION}-{DEMO_STUDIES}-{DEMO_SEED}"
    if not (folder / "manifest.csv").exists():
        write_phantoms(folder, DEMO_STUDIES, DEMO_SEED)
    return folder


def backbone_for_head(
    weights: Weights,
    dataset_dir: Any,
    output_dir: Path,
    start_from: Weights | None = None,
    **demo_settings: Any,
) -> Weights:
    """`weights`, or the backbone inside the head that is fine-tuned. Only the demo trains a missing one."""
    if start_from is not None:
        return BackboneWithin(start_from)
    if dataset_dir is None and weights.path.parent == weights.models_dir:
        _train_if_missing(weights, output_dir, demo_settings)
    return weights


@ranks.once
def _train_if_missing(weights: Weights, output_dir: Path, demo_settings: dict[str, Any]) -> None:
    if not weights.path.exists():
        logger.info("There is no backbone yet, so a demo backbone is trained first.")
        workflow = ConfigWorkflow(
            str(weights.bundle_root / "configs" / "train.json"),
            output_dir=output_dir / "demo_backbone",
            **{name: value for name, value in demo_settings.items() if value is not None},
        )
        # The head then starts from the same random state as when the backbone is already there.
        with torch.random.fork_rng():
            workflow.initialize()
            workflow.run()
            workflow.finalize()
