"""The studies that trained weights are run on, and which of them the weights have seen."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from analysis.run_folder import CALIBRATED, UNKNOWN
from cspca.data.cohort import prepare_cohort
from cspca.data.dataset import load_dataset
from cspca.data.splits import held_out_patients, states_folds
from cspca.weights import TrainedModel
from cspca.weights.record import cohort_digest, known_cases
from cspca.workflows.cohorts.common import (
    dataset_item,
    held_out_earlier,
    labels_by_case,
    log_failures,
    log_folds_left_out,
    refuse_demo_weights,
)
from cspca.workflows.demo import dataset_or_demo
from cspca.workflows.settings import flag, whole_number

logger = logging.getLogger(__name__)


class RunCohort:
    """The studies that trained `weights` are run on: one `fold`, or by default the whole dataset.

    With `unseen_only`, as in evaluation, a patient that the weights have seen is an error, and the default
    on their own training dataset is the fold that was held out. `seen` fills the run's column of that name.
    """

    def __init__(
        self,
        dataset_dir: Any,
        cache_dir: Path,
        weights: TrainedModel,
        fold: int | None,
        allow_demo_weights: Any,
        unseen_only: bool,
        allow_missing_sequences: Any = False,
    ) -> None:
        if dataset_dir is None and not weights.provenance.demo:
            raise InputError("name the studies with --dataset_dir; only demo weights default to the phantoms")
        self.prepared_dir, self.preparation = cache_dir / "prepared", weights.preparation
        dataset = dataset_or_demo(dataset_dir, cache_dir)
        cases = load_dataset(dataset)
        digest = cohort_digest(cases)
        held_out = {
            member.provenance.fold
            for member in weights.members
            if (record := member.record) and record.cohort == digest
        }
        if fold is None and len(held_out) == 1 and (unseen_only or dataset_dir is None):
            (fold,) = held_out
            logger.info("These weights were trained on this dataset, so its held-out fold %d is used.", fold)
        self.fold = None if fold is None else whole_number("fold", fold)
        gaps = weights.gaps.with_consent(flag("allow_missing_sequences", allow_missing_sequences))
        prepare = partial(prepare_cohort, preparation=weights.preparation, cache_dir=cache_dir, gaps=gaps)
        if self.fold is not None:
            # Folds that the manifest does not state are stratified, which takes every study's label.
            earlier_roles = held_out_earlier(weights, cases, self.fold)
            is_known = states_folds(cases) or all(case.patient_id in earlier_roles for case in cases)
            patients = held_out_patients(
                cases,
                {} if is_known else labels_by_case(prepare(cases, gaps=weights.gaps)),
                self.fold,
                earlier_roles,
            )
            cases = [case for case in cases if case.patient_id in patients]
            if not cases:
                raise InputError(f"{dataset}: fold {self.fold} has no studies")
        self.studies = prepare(cases)
        log_failures(self.studies)
        refuse_demo_weights(weights, self.studies, allow_demo_weights)
        if unseen_only:
            self._refuse_seen(dataset, weights)
        self.seen = self._seen_column(weights)
        self.folds_left_out = weights.folds_left_out(self.studies)
        log_folds_left_out(self.folds_left_out)

    def _refuse_seen(self, dataset: Path, weights: TrainedModel) -> None:
        fold = weights.provenance.fold
        own_fold = "" if fold is None else f"its own fold (--fold {fold}) or "
        for member in weights.members:
            if not member.knows_its_patients:
                logger.warning(
                    "%s was trained elsewhere, so its patients cannot be checked against these.", member
                )
            if seen := list(member.seen(self.studies)):
                raise InputError(
                    f"{dataset}: {member} was trained or tuned on the patient or scan of {_first_few(seen)}, "
                    f"so results would be inflated. Evaluate {own_fold}other patients; if another cohort "
                    "merely reuses the ids, give it its own patient_id values"
                )

    def _seen_column(self, weights: TrainedModel) -> dict[str, str]:
        is_known = all(member.knows_its_patients for member in weights.members)
        seen = {study.case.case_id: "" if is_known else UNKNOWN for study in self.studies}
        if weights.provenance.calibration and (record := weights.record):
            seen |= dict.fromkeys(known_cases(self.studies, record.calibrated), CALIBRATED)
        return seen | weights.seen(self.studies)

    def items(self) -> list[dict[str, Any]]:
        return [
            dataset_item(study, self.preparation, self.folds_left_out)
            for study in self.studies
            if study.path is not None
        ]


def _first_few(case_ids: Sequence[str]) -> str:
    return ", ".join(case_ids[:3]) + (f" and {len(case_ids) - 3} more" if len(case_ids) > 3 else "")
