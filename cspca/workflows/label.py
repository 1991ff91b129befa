"""What MONAI Label needs: a study from one file, and a mask and findings in reply."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from analysis.errors import InputError
from analysis.prepared import PreparedStudy
from analysis.verdict import Explain
from cspca.data.layouts.stacks import stack_cases
from cspca.data.preparation import prepare_study
from cspca.glands.zones import with_zones
from cspca.weights import TrainedModel
from cspca.workflows.inferer import lesion_maps
from cspca.workflows.settings import flag
from cspca.workflows.transforms import Item


class PrepareStackd(Transform):
    """Prepare the file that MONAI Label names in `image`. A study prepared already passes through."""

    def __init__(
        self, weights: TrainedModel, allow_demo_weights: Any, allow_missing_sequences: Any = False
    ) -> None:
        self.weights = weights
        self.allow_demo_weights = allow_demo_weights
        self.allow_missing_sequences = allow_missing_sequences
        self.preparation = weights.preparation

    def __call__(self, item: Item) -> Item:
        if "image" not in item:
            return item
        if self.weights.is_average:
            raise InputError(
                "MONAI Label runs models/model.pt alone; take weights_file and flip out of the config"
            )
        # The server outlives a training run, and reloads the network itself.
        self.weights.members[0].reload_if_changed()
        if self.weights.preparation != self.preparation:
            raise InputError(f"{self.weights}: was retrained on another field; restart the server")
        (case,) = stack_cases([Path(item["image"])])
        consent = item.get("allow_missing_sequences", self.allow_missing_sequences)
        gaps = self.weights.gaps.with_consent(flag("allow_missing_sequences", consent))
        study = prepare_study(case, self.preparation, gaps=gaps)
        allowed = flag("allow_demo_weights", item.get("allow_demo_weights", self.allow_demo_weights))
        self.weights.refuse_real_scans([] if study.phantom else [item["image"]], allowed)
        return {**item, "study": study, "preparation": self.preparation}


class Replyd(Transform):
    """Turn `pred` into a mask on the stack's own grid, and put the findings in `result`."""

    def __init__(self, weights: TrainedModel, explain: Callable[[Item], Explain] | None = None) -> None:
        self.weights = weights
        self.explain = explain

    def __call__(self, item: Item) -> Item:
        study: PreparedStudy = item["study"]
        values = lesion_maps(torch.as_tensor(item["pred"])[None])[0]
        verdict = self.weights.decision()(
            values, study, with_zones(study, self.explain(item) if self.explain else None)
        )
        result = {
            "score": verdict.score,
            "threshold": verdict.decision.threshold,
            "demo_weights": self.weights.provenance.demo,
            **verdict.described(),
        }
        # Label resizes to this shape and stamps this affine, so the mask must be on that grid already.
        geometry = {
            "spatial_shape": np.array(study.scan_grid.size),
            "original_affine": study.scan_grid.ras_affine,
        }
        mask = (verdict.numbers > 0).T[None].astype(np.uint8)
        return {**item, "pred": mask, "image_meta_dict": geometry, "result": result}
