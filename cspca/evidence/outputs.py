"""Adding evidence to a run folder, and to MONAI Label's reply."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from analysis.decision import OUTLINE_THRESHOLD
from analysis.evidence_metrics import NUMBER_COLUMNS, TEXT_COLUMNS
from analysis.files import write_table
from analysis.prepared import PreparedStudy
from analysis.region_table import case_seed, lesion_voxels, named_regions
from analysis.run_header import EVALUATION
from analysis.verdict import Explain, Verdict
from cspca.data.cohort import PreparedCase
from cspca.data.manifest import Case
from cspca.evidence.findings import explain_findings, predict
from cspca.evidence.pooling import FeatureMaps, KeepFeatures
from cspca.evidence.regions import measure, scanned, true_class
from cspca.networks.evidence import EvidenceNetwork
from cspca.weights import Weights
from cspca.workflows.inferer import FieldInferer
from cspca.workflows.outputs import RunFolder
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
        self.variant = network.head.variant
        self.inferer = inferer
        self.regions: dict[str, list[dict[str, Any]]] = {}

    def _recorder(
        self, prepared: PreparedCase, study: PreparedStudy, log_odds: np.ndarray
    ) -> Callable[[], Any]:
        features = self.inferer.features

        def record() -> None:
            verdict = self._record(
                prepared, study, log_odds, partial(explain_findings, self.head, study, features)
            )
            if verdict and self.kind == EVALUATION and (study.lesion is not None or prepared.label == 0):
                self.regions[prepared.case.case_id] = self._rows(prepared.case, verdict, features)

        return record

    def finish(self) -> None:
        if self.kind == EVALUATION:
            rows = [region for case in self.writer.rows for region in self.regions.get(case["case_id"], ())]
            table = pd.DataFrame(rows, columns=[*TEXT_COLUMNS, *NUMBER_COLUMNS])
            write_table(self.output_dir / "evidence.csv", table)
        super().finish()

    def _rows(self, case: Case, verdict: Verdict, features: FeatureMaps) -> list[dict[str, Any]]:
        """The regions are those of `regions.csv`, under the same numbers."""
        study, logits = verdict.study, verdict.log_odds
        outline = {"model": min(OUTLINE_THRESHOLD, self.decision.threshold)}, self.decision.min_volume_mm3
        named = scanned(named_regions(study, {"model": logits}, *outline, case_seed(case.case_id)), study)
        measured = measure([candidate.region for candidate in named], study, features, lesion_voxels(study))
        return [
            {
                "case_id": case.case_id,
                "patient_id": case.patient_id,
                "region": candidate.kind,
                "number": candidate.number,
                "shape_of": candidate.shape_of,
                "truth": true_class(candidate, study, case.grade),
                **{
                    f"{prefix}_{name}": value
                    for group, prefix in _PREFIXES.items()
                    for name, value in prediction[group].items()
                },
                "evidence": prediction["evidence"],
            }
            for candidate, prediction in zip(named, predict(self.head, measured), strict=True)
        ]


class ExplainReply:
    """The evidence for `Replyd`. Label hands its transforms no network or features, so this runs its own."""

    def __init__(self, weights: Weights, network: EvidenceNetwork, inferer: FieldInferer) -> None:
        self.weights = weights
        self.network = network
        self.inferer = inferer

    def __call__(self, item: Item) -> Explain:
        self.weights.load_into(self.network)
        keeper = KeepFeatures(self.inferer)
        keeper(item["image"][None].to(self.network.provenance.device), self.network)
        return partial(explain_findings, self.network.head, item["study"], keeper.features)
