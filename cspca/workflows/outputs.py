"""Writing an evaluator's output as a run folder."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ignite.engine import Engine, Events
from tqdm import tqdm

from analysis import shift
from analysis.errors import InputError
from analysis.files import write_table
from analysis.optional import require_extra
from analysis.prepared import PreparedStudy
from analysis.run_folder import CALIBRATED, TRAINED, TUNED, case_folder
from analysis.run_header import EVALUATION, IDEAL, RunHeader, library_versions
from analysis.run_writer import CaseInfo, RunWriter
from analysis.summary import format_summary, summarise_run
from analysis.verdict import Explain, Verdict
from cspca.data.case_info import case_info
from cspca.data.cohort import PreparedCase
from cspca.data.manifest import Case
from cspca.glands.zones import with_zones
from cspca.results.dicom import write_dicom
from cspca.runner.config import RunningConfig
from cspca.runner.described import described_config
from cspca.weights import TrainedModel, Weights
from cspca.workflows.cohorts import RunCohort, raise_if_failed
from cspca.workflows.inferer import lesion_maps, precision_in_effect
from cspca.workflows.settings import flag, number_between
from cspca.workflows.transforms import Scenariod

logger = logging.getLogger(__name__)


def run_threshold(weights: TrainedModel, threshold: Any) -> float:
    """`--threshold`, or else the model's own."""
    given = None if threshold is None else number_between("threshold", threshold, 0, 1)
    return weights.decision(given).threshold


@dataclass(eq=False)
class RunFolder:
    """`kind` is "inference" or "evaluation". A null `threshold` means the one stored with the weights."""

    kind: str
    output_dir: Path
    weights: TrainedModel
    cohort: RunCohort
    threshold: float | None
    settings: dict[str, Any]
    scenario: str = "ideal"
    dicom_output: Any = False
    viewer: Any = True

    def __post_init__(self) -> None:
        self.config = RunningConfig.find()
        self.viewer = flag("viewer", self.viewer)
        self.dicom_output = flag("dicom_output", self.dicom_output)
        if self.dicom_output:
            require_extra("dicom", "DICOM output", "highdicom")
        self.variant: str | None = None
        self.without_dicom: list[str] = []
        self.statistics: dict[str, dict[str, float]] = {}
        self.decision = self.weights.decision(run_threshold(self.weights, self.threshold))
        self.bare_threshold = self.weights.provenance.bare_threshold if self.threshold is None else None

    def start(self) -> None:
        if self.weights.is_average:
            members = sorted(map(str, self.weights.members))
            logger.info("Running %s:\n  %s", self.weights, "\n  ".join(members))
        self.writer = RunWriter(self.output_dir, self.cohort.prepared_dir, self._header(), self.viewer)
        for study in self.cohort.studies:
            if study.path is None:
                self.writer.add_failure(self._case_info(study), study.reason)
        self.bar = tqdm(total=len(self.cohort.items()), desc="Detecting", unit="study")

    def add(self, engine: Any) -> None:
        """Record the study that the evaluator has just seen, while it goes on to the next."""
        prepared, study = engine.state.batch["prepared"], engine.state.batch["study"]
        record = self._recorder(prepared, study, lesion_maps(engine.state.output["pred"]))
        self.writer.in_background(prepared.case.case_id, record)
        self.bar.update()

    def _recorder(
        self, prepared: PreparedCase, study: PreparedStudy, log_odds: np.ndarray
    ) -> Callable[[], Any]:
        """The job for another thread. It must hold whatever the next study will replace."""
        return partial(self._record, prepared, study, log_odds)

    def _record(
        self,
        prepared: PreparedCase,
        study: PreparedStudy,
        log_odds: np.ndarray,
        explain: Explain | None = None,
    ) -> Verdict | None:
        assert prepared.path is not None
        case, explain = self._case_info(prepared), with_zones(study, explain)
        if verdict := self.writer.add(case, study, prepared.path.name, *log_odds, explain=explain):
            self.statistics[case.case_id] = shift.study_statistics(study)
            if self.dicom_output:
                self._write_dicom(prepared.case, verdict)
        return verdict

    def finish(self) -> None:
        self.bar.close()
        if self.kind == EVALUATION and (record := self.weights.record) and record.tune_scores:
            write_table(self.output_dir / "tune.csv", pd.DataFrame(record.tune_scores))
        self.writer.finish(shift=self._shift_check(), then=self._measure if self.kind == EVALUATION else None)
        self._log_marks()
        logger.info("%s Wrote %s.", self._tally(), self.output_dir)
        raise_if_failed(len(self.writer.failures), self.output_dir / "cases.csv")
        if self.without_dicom:
            raise InputError("no DICOM could be written for:\n  " + "\n  ".join(sorted(self.without_dicom)))

    def _header(self) -> RunHeader:
        provenance, device = self.weights.provenance, self.settings.get("device")
        return RunHeader(
            kind=self.kind,
            model=provenance.title,
            threshold=self.decision.threshold,
            bare_threshold=self.bare_threshold,
            min_volume_mm3=self.decision.min_volume_mm3,
            findings_within_mm=self.decision.within_mm,
            demo_weights=provenance.demo,
            backbone=provenance.backbone,
            variant=self.variant,
            seed=provenance.seed,
            fold=self.cohort.fold,
            scenario=self._scenario_in_effect(),
            flip=self.weights.flip,
            members=[self._member(member) for member in self.weights.members if self.weights.is_average],
            weights={"model": provenance.sha256, "backbone": provenance.backbone_sha256},
            versions=library_versions("monai", "torch"),
            settings=self.settings | precision_in_effect(self.config, device),
            config=described_config(self.config),
            provenance=asdict(provenance),
        )

    def _member(self, member: Weights) -> dict[str, Any]:
        file = Path(os.path.relpath(member.path.resolve(), self.output_dir.resolve())).as_posix()
        facts = ("sha256", "backbone_sha256", "seed", "fold", "demo")
        return {"file": file} | {name: getattr(member.provenance, name) for name in facts}

    def _scenario_in_effect(self) -> str:
        if self.config.built("dataset") is None:
            return self.scenario
        spoilers = (step for step in self.config.transforms("dataset", Scenariod) if step.fault != IDEAL)
        return "+".join(f"{step.fault}_{step.sequence}" for step in spoilers) or IDEAL

    def _measure(self) -> None:
        logger.info("%s", format_summary(summarise_run(self.output_dir)))

    def _case_info(self, study: PreparedCase) -> CaseInfo:
        return case_info(study.case, study.label, self.cohort.seen[study.case.case_id])

    def _tally(self) -> str:
        flags = [row["flagged"] for row in self.writer.rows if row["status"] == "ok"]
        note = " by demo weights, which is no clinical result" if self.weights.provenance.demo else ""
        tally = f"{sum(flags)} of {len(flags)} studies flagged{note}." if flags else "No study has a result."
        failed = len(self.writer.failures)
        return tally + (f" Failed, and neither flagged nor cleared: {failed}." if failed else "")

    def _log_marks(self) -> None:
        rows = [row for row in self.writer.rows if row["status"] == "ok"]
        seen = Counter(row["seen"] for row in rows)
        if seen[CALIBRATED]:
            logger.warning(
                "Results are optimistic: the threshold was calibrated on %d of these studies.",
                seen[CALIBRATED],
            )
        if learned := seen[TRAINED] + seen[TUNED]:
            logger.warning("The weights were trained or tuned on %d of these; metrics omit them.", learned)
        if incomplete := sum(bool(row["missing_sequences"]) for row in rows):
            logger.warning("Studies scored without HBV or ADC, and marked so: %d.", incomplete)

    def _shift_check(self) -> dict[str, Any] | None:
        if not (references := self.weights.shift_references):
            return None
        scores = {row["case_id"]: row["score"] for row in self.writer.rows if row["status"] == "ok"}
        statistics = [self.statistics[case_id] for case_id in scores]
        results = (shift.compare(reference, statistics, list(scores.values())) for reference in references)
        result = max(results, key=lambda comparison: (len(comparison["moved"]), len(comparison["signal"])))
        logger.log(logging.WARNING if result["moved"] else logging.INFO, "%s", result["summary"])
        return result

    def _write_dicom(self, case: Case, verdict: Verdict) -> None:
        try:
            write_dicom(case, verdict, self.weights.provenance, case_folder(self.output_dir, case.case_id))
        except InputError as error:
            self.without_dicom.append(f"{case.case_id}: {error}")


class WriteEachCase:
    """An evaluator's handler that hands every study to the run folder."""

    def __init__(self, run_folder: RunFolder) -> None:
        self.run_folder = run_folder

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.run_folder.add)
