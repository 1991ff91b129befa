"""What MONAI Label needs: a study from one file, a mask and findings in reply, and training on its labels."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.transforms import Transform
from scipy import special

from analysis.decision import critical_threshold, detections, min_voxels
from analysis.errors import InputError
from analysis.files import write_table
from analysis.findings import describe_findings, detection_map
from analysis.prepared import SEQUENCES, PreparedStudy
from analysis.sequences import sequence_marks
from cspca.data.manifest import Case, manifest_table, read_manifest
from cspca.data.preparation import prepare_study
from cspca.data.sources import Source, image_stem
from cspca.data.stacks import stacked_sequences
from cspca.ensemble import Ensemble
from cspca.weights import Weights
from cspca.workflows.inferer import lesion_maps
from cspca.workflows.settings import flag
from cspca.workflows.transforms import Item


def stack_cases(paths: list[Path]) -> list[Case]:
    """Each stack with what the manifest beside it knows, such as its patient and gland, but no truth."""
    listed: dict[Path, Case] = {}
    for manifest in {path.parent / "manifest.csv" for path in paths}:
        if manifest.exists():
            listed |= {case.t2w.path.resolve(): case for case in read_manifest(manifest)[0] if case.t2w}
    cases = (listed.get(path.resolve()) or _lone_stack(path) for path in paths)
    return [replace(case, lesion=None, label=None, grade=None) for case in cases]


def _lone_stack(path: Path) -> Case:
    image: Any = nib.load(path)
    names = stacked_sequences(image.header["descrip"].item().decode(errors="replace"))
    if not names:
        raise InputError(
            f"{path}: was not written by `cspca stack`, so the order of its sequences is unknown"
        )
    t2w, hbv, adc = (Source(path) if name in names else None for name in SEQUENCES)
    return Case(str(image_stem(path)), t2w, hbv, adc)


class PrepareStackd(Transform):
    """Prepare the file that MONAI Label names in `image`. A study prepared already passes through."""

    def __init__(
        self, weights: Weights, allow_demo_weights: Any, allow_missing_sequences: Any = False
    ) -> None:
        self.weights = weights
        self.allow_demo_weights = allow_demo_weights
        self.allow_missing_sequences = allow_missing_sequences
        self.preparation = weights.preparation

    def __call__(self, item: Item) -> Item:
        if "prepared" in item:
            return item
        if isinstance(self.weights, Ensemble):
            raise InputError(
                "MONAI Label runs models/model.pt alone; take weights_file and flip out of the config"
            )
        # The server outlives a training run, and reloads the network itself.
        self.weights.reload_if_changed()
        if self.weights.preparation != self.preparation:
            raise InputError(f"{self.weights.path}: was retrained on another field; restart the server")
        (case,) = stack_cases([Path(item["image"])])
        consent = item.get("allow_missing_sequences", self.allow_missing_sequences)
        gaps = self.weights.gaps.with_consent(flag("allow_missing_sequences", consent))
        study = prepare_study(case, self.preparation, gaps=gaps)
        allowed = flag("allow_demo_weights", item.get("allow_demo_weights", self.allow_demo_weights))
        self.weights.refuse_real_scans([] if study.phantom else [item["image"]], allowed)
        return {**item, "study": study, "preparation": self.preparation}


class Replyd(Transform):
    """Turn `pred` into a mask on the stack's own grid, and put the findings in `result`."""

    def __init__(
        self, weights: Weights, explain: Callable[[Item], list[dict[str, Any]]] | None = None
    ) -> None:
        self.weights = weights
        self.explain = explain

    def __call__(self, item: Item) -> Item:
        study: PreparedStudy = item["study"]
        provenance = self.weights.provenance
        logits = lesion_maps(
            torch.as_tensor(item["pred"])[None], study, self.weights.preparation.findings_within_mm
        )[0]
        min_size = min_voxels(study.grid.voxel_mm3, provenance.min_volume_mm3)
        regions = detections(logits, special.logit(provenance.threshold), min_size)
        mask = detection_map(regions, logits, study.grid, study.scan_grid) > 0
        result = {
            "flagged": bool(regions),
            "score": critical_threshold(logits, min_size),
            "threshold": provenance.threshold,
            "demo_weights": provenance.demo,
            **sequence_marks(study),
            "notes": list(study.notes),
            "findings": self.explain(item)
            if self.explain
            else describe_findings(regions, logits, study.grid),
        }
        # Label resizes to this shape and stamps this affine, so the mask must be on that grid already.
        geometry = {
            "spatial_shape": np.array(study.scan_grid.size),
            "original_affine": study.scan_grid.ras_affine,
        }
        return {**item, "pred": mask.T[None].astype(np.uint8), "image_meta_dict": geometry, "result": result}


def adopt_training_request(workflow: ConfigWorkflow) -> None:
    """Restate MONAI Label's overrides as fine-tuning on a dataset.

    Label splits its records by file, which can put one patient on both sides, and knows nothing of folds or
    gland masks. As a manifest they get the same splits and checks as any other cohort.
    """
    parser, lists = workflow.parser, ("train::dataset::data", "validate::dataset::data")
    given = [parser.get(name) for name in lists]
    records = [record for each in given if isinstance(each, list) for record in each]
    if not isinstance(given[0], list):
        return
    if not records:
        raise InputError("there are no saved labels to train on")
    cases = stack_cases([Path(record["image"]) for record in records])
    cases = [
        replace(case, lesion=Source(Path(each["label"]))) for case, each in zip(cases, records, strict=True)
    ]
    folder = Path(parser.get_parsed_content("cache_path"), "label")
    folder.mkdir(parents=True, exist_ok=True)
    manifest = Path(tempfile.mkdtemp(dir=folder), "manifest.csv")
    write_table(manifest, manifest_table(cases, manifest.parent))

    stored = ConfigParser(ConfigParser.load_config_file(workflow.config_root_path / "train.json"))
    parser.update({name: stored[name] for name in (*lists, "train::handlers")})
    if isinstance(epochs := parser["train::trainer::max_epochs"], int):
        parser.update({"epochs": epochs, "train::trainer::max_epochs": stored["train::trainer::max_epochs"]})
    parser.update({"dataset_dir": str(manifest), "fine_tune": True})
    parser.parse(reset=True)
