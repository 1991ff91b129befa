"""Adding evidence to a run folder, and to MONAI Label's reply."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from analysis.decision import OUTLINE_THRESHOLD
from analysis.evidence_metrics import NUMBER_COLUMNS, TEXT_COLUMNS
from analysis.files import write_table
from analysis.prepared import PreparedStudy
from analysis.region_table import case_seed, lesion_voxels, named_regions
from cspca.data.manifest import Case
from cspca.evidence.findings import explain_findings, explain_study, predict
from cspca.evidence.pooling import KeepFeatures
from cspca.evidence.regions import measure, scanned, true_class
from cspca.networks.evidence import EvidenceNetwork
from cspca.weights import Weights
from cspca.workflows.inferer import FieldInferer
from cspca.workflows.outputs import RunFolder
from cspca.workflows.selection import study_log_odds
from cspca.workflows.transforms import Item

_PREFIXES = {
    "measured_contrast": "measured",
    "predicted_contrast": "predicted",
    "class_probability": "probability",
}


class EvidenceRunFolder(RunFolder):
    """Findings gain their evidence, and an evaluation gains `evidence.csv`. `inferer` is the evaluator's."""

    def __init__(self, network: EvidenceNetwork, inferer: KeepFeatures, **run_folder: Any) -> None:
        super().__init__(**run_folder)
        self.head = network.head
        self.inferer = inferer
        self.regions: list[dict[str, Any]] = []

    def start(self) -> None:
        super().start()
        self.writer.header["variant"] = self.head.variant

    def add(self, engine: Any, explain: Any = None) -> None:
        prepared, study = engine.state.batch["prepared"], engine.state.batch["study"]
        super().add(engine, explain or partial(explain_findings, self.head, study, self.inferer.features))
        lesions_known = study.lesion is not None or prepared.label == 0
        if self.kind == "evaluation" and lesions_known and prepared.case.case_id not in self.writer.failures:
            self.regions += self._rows(prepared.case, study, study_log_odds(engine)[0])

    def finish(self) -> None:
        if self.kind == "evaluation":
            table = pd.DataFrame(self.regions, columns=[*TEXT_COLUMNS, *NUMBER_COLUMNS])
            write_table(self.output_dir / "evidence.csv", table)
        super().finish()

    def _rows(self, case: Case, study: PreparedStudy, logits: np.ndarray) -> list[dict[str, Any]]:
        """The regions are those of `regions.csv`, under the same numbers."""
        outline = {"model": min(OUTLINE_THRESHOLD, self.threshold)}, self.writer.min_volume_mm3
        named = scanned(named_regions(study, {"model": logits}, *outline, case_seed(case.case_id)), study)
        measured = measure(
            [each.region for each in named], study, self.inferer.features, lesion_voxels(study)
        )
        return [
            {
                "case_id": case.case_id,
                "patient_id": case.patient_id,
                "region": each.kind,
                "number": each.number,
                "shape_of": each.shape_of,
                "truth": true_class(each, study, case.grade),
                **{
                    f"{prefix}_{name}": value
                    for group, prefix in _PREFIXES.items()
                    for name, value in said[group].items()
                },
                "evidence": said["evidence"],
            }
            for each, said in zip(named, predict(self.head, measured), strict=True)
        ]


class ExplainReply:
    """The findings for `Replyd`. Label hands its transforms no network or features, so this runs its own."""

    def __init__(self, weights: Weights, network: EvidenceNetwork, inferer: FieldInferer) -> None:
        self.weights = weights
        self.network = network
        self.inferer = inferer

    def __call__(self, item: Item) -> list[dict[str, Any]]:
        self.weights.load_into(self.network)
        image, provenance = item["image"][None].to(self.network.provenance.device), self.weights.provenance
        rule = provenance.threshold, provenance.min_volume_mm3, self.weights.preparation.findings_within_mm
        return explain_study(self.network, item["study"], image, self.inferer, *rule)[1]
