"""Which studies a workflow uses, and the checks that keep its results honest."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError
from cspca.data.cohort import PreparedCase, prepare_cohort
from cspca.data.dataset import load_dataset
from cspca.data.gaps import Gaps
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation
from cspca.data.splits import assign_splits, held_out_patients, states_folds
from cspca.training_record import among, cohort_digest
from cspca.weights import Weights
from cspca.workflows import ranks
from cspca.workflows.demo import dataset_or_demo
from cspca.workflows.settings import flag, number_between, whole_number

logger = logging.getLogger(__name__)


class TrainingCohort:
    """A dataset's train and tune studies.

    `backbone` is the weights that training builds on, if any; their fold is then the default.
    """

    def __init__(
        self,
        dataset_dir: Any,
        cache_dir: Path,
        preparation: Preparation,
        fold: int | None,
        tune_share: float,
        backbone: Weights | None = None,
        allow_demo_weights: Any = False,
        modality_dropout: float = 0,
    ) -> None:
        self.preparation = preparation
        self.fold = whole_number(
            "fold", (backbone.provenance.fold if backbone else 0) if fold is None else fold
        )
        dataset = dataset_or_demo(dataset_dir, cache_dir)
        cases = load_dataset(dataset)
        self.digest = cohort_digest(cases)
        record = backbone and backbone.record
        if backbone and record and record.cohort == self.digest and self.fold != backbone.provenance.fold:
            raise InputError(
                f"{backbone.path} was trained on the patients of fold {self.fold}, which could then not be "
                f"tested. Use --fold {backbone.provenance.fold}, or train a backbone for fold {self.fold}"
            )
        gaps = backbone.gaps if backbone else Gaps(diffusion=modality_dropout > 0)
        self.studies = ranks.once(prepare_cohort)(cases, preparation, cache_dir, gaps=gaps)
        if backbone:
            _refuse_demo_weights(backbone, self.studies, allow_demo_weights)
        seen = set(among(self.studies, record.trained if record else ()))
        trained_on = {case.patient_id for case in cases if case.case_id in seen}
        share = number_between("tune_share", tune_share, 0, 1)
        self.splits = assign_splits(
            cases, _labels(self.studies), self.fold, share, trained_on, _settled(backbone, cases, self.fold)
        )
        self._refuse_one_scan_in_two_sets(dataset)
        self.train, self.tune = self._usable("train"), self._usable("tune")
        self.phantom = any(study.phantom for study in self.train + self.tune)
        self._report()
        if not any(study.label for study in self.train) or not self.tune:
            raise InputError(
                f"{dataset}: too few usable studies outside fold {self.fold}. Training needs a cancer with a "
                "lesion mask, and two patients of one class, so that an unseen one can be used for tuning"
            )

    def items(self, split: str, cancer_repeats: int = 1) -> list[dict[str, PreparedCase]]:
        studies = {"train": self.train, "tune": self.tune}[split]
        return [{"prepared": study} for study in studies for _ in range(cancer_repeats if study.label else 1)]

    def table(self) -> pd.DataFrame:
        rows = [
            {
                "case_id": study.case.case_id,
                "patient_id": study.case.patient_id,
                "label": study.label,
                "split": self.splits[study.case.case_id],
                "status": "failed" if study.path is None else "unused" if self._why_unused(study) else "ok",
                "reason": self._why_unused(study),
            }
            for study in self.studies
        ]
        return pd.DataFrame(rows, dtype=object)

    def _refuse_one_scan_in_two_sets(self, dataset: Path) -> None:
        first_with_scan: dict[str, str] = {}
        for study in self.studies:
            this = study.case.case_id
            first = first_with_scan.setdefault(study.scan_digest, this)
            if study.scan_digest and self.splits[first] != self.splits[this]:
                raise InputError(
                    f"{dataset}: {first} ({self.splits[first]}) and {this} ({self.splits[this]}) are the "
                    "same scan. Remove one, or give both the same patient_id"
                )

    def _usable(self, split: str) -> list[PreparedCase]:
        studies = sorted(self.studies, key=lambda study: study.case.case_id)
        return [
            each for each in studies if self.splits[each.case.case_id] == split and not self._why_unused(each)
        ]

    def _why_unused(self, study: PreparedCase) -> str:
        if study.path is None:
            return study.reason
        if study.label is None:
            return "neither a label nor a lesion mask"
        if study.label and not study.has_lesion_mask and self.splits[study.case.case_id] == "train":
            return "a cancer without a lesion mask"
        return ""

    def _report(self) -> None:
        _log_failures(self.studies)
        unused = Counter(self._why_unused(study) for study in self.studies if study.path is not None)
        for reason, count in unused.items():
            if reason:
                logger.warning("%d studies are not used, having %s.", count, reason)
        tested = sum(split == "test" for split in self.splits.values())
        logger.info(
            "Fold %d: %d studies to train on, %d to tune on, %d held out for testing.",
            *(self.fold, len(self.train), len(self.tune), tested),
        )


class RunCohort:
    """The studies that trained `weights` are run on: one `fold`, or by default the whole dataset.

    With `unseen_only`, as in evaluation, a patient that the weights have seen is an error, and the default
    on their own training dataset is the fold that was held out.
    """

    caveat = ""

    def __init__(
        self,
        dataset_dir: Any,
        cache_dir: Path,
        weights: Weights,
        fold: int | None,
        allow_demo_weights: Any,
        unseen_only: bool,
    ) -> None:
        if dataset_dir is None and not weights.provenance.demo:
            raise InputError("name the studies with --dataset_dir; only demo weights default to the phantoms")
        self.prepared_dir = cache_dir / "prepared"
        dataset = dataset_or_demo(dataset_dir, cache_dir)
        cases = load_dataset(dataset)
        digest = cohort_digest(cases)
        held_out = {
            each.provenance.fold
            for each in weights.members
            if (seen := each.record) and seen.cohort == digest
        }
        if fold is None and len(held_out) == 1 and (unseen_only or dataset_dir is None):
            (fold,) = held_out
            logger.info("These weights were trained on this dataset, so its held-out fold %d is used.", fold)
        self.fold = None if fold is None else whole_number("fold", fold)
        prepare = partial(
            prepare_cohort, preparation=weights.preparation, cache_dir=cache_dir, gaps=weights.gaps
        )
        if self.fold is not None:
            # Folds that the manifest does not state are stratified, which takes every study's label.
            settled = _settled(weights, cases, self.fold)
            is_known = states_folds(cases) or all(case.patient_id in settled for case in cases)
            patients = held_out_patients(
                cases, {} if is_known else _labels(prepare(cases)), self.fold, settled
            )
            cases = [case for case in cases if case.patient_id in patients]
            if not cases:
                raise InputError(f"{dataset}: fold {self.fold} has no studies")
        self.studies = prepare(cases)
        _log_failures(self.studies)
        _refuse_demo_weights(weights, self.studies, allow_demo_weights)
        if unseen_only:
            self._check_unseen(dataset, weights)

    def _check_unseen(self, dataset: Path, weights: Weights) -> None:
        fold = weights.provenance.fold
        own_fold = "" if fold is None else f"its own fold (--fold {fold}) or "
        for member in weights.members:
            record = member.record
            if record is None or not record.trained:
                logger.warning(
                    "%s was trained elsewhere, so its patients cannot be checked against these.", member
                )
            elif seen := among(self.studies, record.trained + record.tuned):
                raise InputError(
                    f"{dataset}: {member} was trained or tuned on the patient or scan of {_some(seen)}, "
                    f"so results would be inflated. Evaluate {own_fold}other patients; if another cohort "
                    "merely reuses the ids, give it its own patient_id values"
                )
        record, is_calibrated = weights.record, "calibration" in weights.provenance.extras
        if is_calibrated and record and (seen := among(self.studies, record.calibrated)):
            self.caveat = (
                f"Results are optimistic: the threshold was calibrated on {len(seen)} of these studies."
            )

    def items(self) -> list[dict[str, PreparedCase]]:
        return [{"prepared": study} for study in self.studies if study.path is not None]


def raise_if_failed(failed: int, table: Path) -> None:
    """The last step of a workflow, so that a batch goes on past a bad study and still ends non-zero."""
    if failed:
        raise InputError(f"{failed} of the studies failed and were left out; {table} gives the reasons")


def _settled(weights: Weights | None, cases: Sequence[Case], fold: int) -> dict[str, bool]:
    """A patient is held out only if no member of that fold has seen them."""
    settled: dict[str, bool] = {}
    for member in weights.members if weights else ():
        if member.provenance.fold == fold and (record := member.record):
            settled |= {key: out and settled.get(key, True) for key, out in record.settled(cases).items()}
    return settled


def _labels(studies: Sequence[PreparedCase]) -> dict[str, int | None]:
    return {study.case.case_id: study.label for study in studies}


def _log_failures(studies: Sequence[PreparedCase]) -> None:
    for study in studies:
        if study.path is None:
            logger.warning("%s failed: %s", study.case.case_id, study.reason)


def _refuse_demo_weights(weights: Weights, studies: Sequence[PreparedCase], allowed: Any) -> None:
    real = [study.case.case_id for study in studies if study.path is not None and not study.phantom]
    weights.refuse_real_scans(real, flag("allow_demo_weights", allowed))


def _some(case_ids: Sequence[str]) -> str:
    return ", ".join(case_ids[:3]) + (f" and {len(case_ids) - 3} more" if len(case_ids) > 3 else "")
