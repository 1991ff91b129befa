"""Writing an evaluator's output as a run folder."""

import logging
from collections import Counter
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from ignite.engine import Engine, Events
from tqdm import tqdm

from analysis import shift
from analysis.errors import InputError
from analysis.files import write_table
from analysis.run_folder import CALIBRATED, TRAINED, TUNED, case_folder
from analysis.run_writer import CaseInfo, RunWriter
from analysis.summary import format_summary, summarise_run
from cspca.data.case_info import case_info
from cspca.data.cohort import PreparedCase
from cspca.dicom_output import require_highdicom, write_dicom
from cspca.ensemble import Ensemble
from cspca.weights import Weights
from cspca.workflows import as_run
from cspca.workflows.cohorts import RunCohort, raise_if_failed
from cspca.workflows.selection import study_log_odds
from cspca.workflows.settings import flag, number_between

logger = logging.getLogger(__name__)


def run_threshold(weights: Weights, threshold: Any) -> float:
    return weights.threshold_or(None if threshold is None else number_between("threshold", threshold, 0, 1))


class RunFolder:
    """`kind` is "inference" or "evaluation". A null `threshold` means the one stored with the weights."""

    writer: RunWriter

    def __init__(
        self,
        kind: str,
        output_dir: Path,
        weights: Weights,
        cohort: RunCohort,
        threshold: float | None,
        settings: dict[str, Any],
        scenario: str = "ideal",
        dicom_output: Any = False,
    ) -> None:
        self.kind = kind
        self.output_dir = output_dir
        self.weights = weights
        self.cohort = cohort
        self.settings = settings
        self.scenario = scenario
        self.dicom_output = flag("dicom_output", dicom_output)
        if self.dicom_output:
            require_highdicom()
        self.without_dicom: list[str] = []
        self.statistics: list[dict[str, float]] = []
        self.threshold = run_threshold(weights, threshold)
        self.bare_threshold = weights.bare_threshold if threshold is None else None

    def start(self) -> None:
        provenance = self.weights.provenance
        if isinstance(self.weights, Ensemble):
            logger.info(
                "Running %s:\n  %s", self.weights, "\n  ".join(sorted(map(str, self.weights.members)))
            )
        self.writer = RunWriter(
            self.output_dir,
            self.cohort.prepared_dir,
            threshold=self.threshold,
            bare_threshold=self.bare_threshold,
            min_volume_mm3=provenance.min_volume_mm3,
            demo_weights=provenance.demo,
            description={
                "kind": self.kind,
                "model": provenance.title,
                "backbone": provenance.backbone,
                "seed": provenance.seed,
                "fold": self.cohort.fold,
                "scenario": as_run.scenario(self.scenario),
                "settings": self.settings | as_run.precision(self.settings.get("device")),
                "config": as_run.config(),
                "weights": {"model": provenance.sha256, "backbone": provenance.backbone_sha256},
                "provenance": asdict(provenance),
                "versions": {name: version(name) for name in ("monai", "torch")},
                **(self.weights.described(self.output_dir) if isinstance(self.weights, Ensemble) else {}),
            },
        )
        for study in self.cohort.studies:
            if study.path is None:
                self.writer.add_failure(self._case_info(study), study.reason)
        self.bar = tqdm(total=len(self.cohort.items()), desc="Detecting", unit="study")

    def add(self, engine: Any, explain: Any = None) -> None:
        prepared, study = engine.state.batch["prepared"], engine.state.batch["study"]
        self.writer.add(
            self._case_info(prepared), study, prepared.path.name, *study_log_odds(engine), explain=explain
        )
        if prepared.case.case_id not in self.writer.failures:
            self.statistics.append(shift.study_statistics(study))
        self.bar.update()

    def finish(self) -> None:
        self.bar.close()
        if self.kind == "evaluation" and (record := self.weights.record) and record.tune_scores:
            write_table(self.output_dir / "tune.csv", pd.DataFrame(record.tune_scores))
        if self.dicom_output:
            self._write_dicom()
        self.writer.finish(self._shift_check(), self._measure if self.kind == "evaluation" else None)
        self._log_marks()
        logger.info("%s Wrote %s.", self._tally(), self.output_dir)
        raise_if_failed(len(self.writer.failures), self.output_dir / "cases.csv")
        if self.without_dicom:
            raise InputError("no DICOM could be written for:\n  " + "\n  ".join(self.without_dicom))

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

    def _shift_check(self) -> dict[str, Any]:
        if not (references := self.weights.shift_references):
            return {}
        scores = [row["score"] for row in self.writer.rows if row["status"] == "ok"]
        results = (shift.compare(each, self.statistics, scores) for each in references)
        result = max(results, key=lambda each: (len(each["moved"]), len(each["signal"])))
        logger.log(logging.WARNING if result["moved"] else logging.INFO, "%s", result["summary"])
        return {"shift": result}

    def _write_dicom(self) -> None:
        for case in (study.case for study in self.cohort.studies):
            if case.case_id in self.writer.failures:
                continue
            try:
                if not write_dicom(case, case_folder(self.output_dir, case.case_id), self.weights.provenance):
                    self.without_dicom.append(f"{case.case_id}: its T2W, {case.t2w}, is not DICOM")
            except InputError as error:
                self.without_dicom.append(f"{case.case_id}: {error}")


class WriteEachCase:
    def __init__(self, run_folder: RunFolder) -> None:
        self.run_folder = run_folder

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.run_folder.add)
