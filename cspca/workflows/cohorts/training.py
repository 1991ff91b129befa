"""The studies to train and tune on, kept apart from those that will test the result."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError
from analysis.run_folder import TRAINED
from cspca.data.cohort import PreparedCase, prepare_cohort, repeated_scans
from cspca.data.dataset import load_dataset
from cspca.data.gaps import Gaps
from cspca.data.preparation import Preparation
from cspca.data.splits import FOLDS, assign_splits, states_folds
from cspca.glands.shipped import ShippedFinder
from cspca.weights import Weights
from cspca.weights.record import cohort_digest
from cspca.workflows import ranks
from cspca.workflows.cohorts.common import (
    dataset_item,
    held_out_earlier,
    labels_by_case,
    log_failures,
    log_folds_left_out,
    refuse_demo_weights,
)
from cspca.workflows.demo import dataset_or_demo
from cspca.workflows.settings import number_between, whole_number

logger = logging.getLogger(__name__)

_WITH_ONE_CLASS = {
    "train": "nothing teaches the difference between the two",
    "tune": "it cannot show that an epoch or a threshold tells the two apart",
    "test": "its evaluation will have no AUROC, and no sensitivity or no specificity",
}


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
        own_fold = backbone.provenance.fold if backbone else None
        self.fold = whole_number("fold", (own_fold or 0) if fold is None else fold)
        dataset = dataset_or_demo(dataset_dir, cache_dir)
        cases = load_dataset(dataset)
        self.digest = cohort_digest(cases)
        record = backbone and backbone.record
        if backbone and record and record.cohort == self.digest and self.fold != backbone.provenance.fold:
            raise self._fold_was_seen(backbone)
        gaps = backbone.gaps if backbone else Gaps(modality_dropout > 0, ShippedFinder())
        self.studies = ranks.once(prepare_cohort)(cases, preparation, cache_dir, gaps=gaps)
        if backbone:
            refuse_demo_weights(backbone, self.studies, allow_demo_weights)
        seen = backbone.seen(self.studies) if backbone else {}
        roles = {case.patient_id: seen[case.case_id] for case in cases if case.case_id in seen}
        deal = partial(
            assign_splits,
            cases,
            labels_by_case(self.studies),
            tune_share=number_between("tune_share", tune_share, 0, 1),
            trained_on={patient for patient, role in roles.items() if role == TRAINED},
        )
        if backbone and own_fold not in (None, self.fold):
            tested = {case_id for case_id, split in deal(self.fold).items() if split == "test"}
            if tested & seen.keys() or self._looks_like_the_cohort_of(backbone, deal):
                raise self._fold_was_seen(backbone)
        self.splits = deal(
            self.fold,
            earlier_roles=held_out_earlier(backbone, cases, self.fold) | dict.fromkeys(roles, False),
        )
        if backbone and own_fold is None and any(self.splits[case_id] == "test" for case_id in seen):
            raise InputError(
                f"{backbone.path} was trained on patients of fold {self.fold}, with no fold of its own that "
                "left them out, so a head could not be tested. Take them out of that fold"
            )
        self.folds_left_out = backbone.folds_left_out(self.studies) if backbone else {}
        if not states_folds(cases):
            logger.info("%s states no folds, so its patients are dealt into %d.", dataset, FOLDS)
        self._refuse_one_scan_in_two_sets(dataset)
        self.train, self.tune = self._usable("train"), self._usable("tune")
        self.phantom = any(study.phantom for study in self.train + self.tune)
        self._report()
        if backbone and preparation.intake:
            log_folds_left_out(self.folds_left_out)
            if known := len(backbone.seen(self.train)):
                logger.warning(
                    "%d of the training studies have no fold that left them out. A backbone makes few "
                    "mistakes on its own training data, so a head learns less from them.",
                    known,
                )
        if not any(study.label for study in self.train) or not self.tune:
            raise InputError(
                f"{dataset}: too few usable studies outside fold {self.fold}. Training needs a cancer with a "
                "lesion mask, and two patients of one class, so that an unseen one can be used for tuning"
            )

    def items(self, split: str, cancer_repeats: int = 1) -> list[dict[str, Any]]:
        studies = {"train": self.train, "tune": self.tune}[split]
        return [
            dataset_item(study, self.preparation, self.folds_left_out)
            for study in studies
            for _ in range(cancer_repeats if study.label else 1)
        ]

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

    def _fold_was_seen(self, backbone: Weights) -> InputError:
        return InputError(
            f"{backbone.path} was trained on the patients of fold {self.fold}, which could then not be "
            f"tested. Use --fold {backbone.provenance.fold}, or train a backbone for fold {self.fold}"
        )

    def _looks_like_the_cohort_of(self, backbone: Weights, deal: Callable[[int], dict[str, str]]) -> bool:
        """Weights that came without fingerprints still say how many studies of each kind they saw."""
        if backbone.knows_its_patients or backbone.provenance.fold is None:
            return False
        try:
            splits = deal(backbone.provenance.fold)
        except InputError:  # The dataset has no such fold.
            return False
        used = [(splits[study.case.case_id], study) for study in self.studies]
        used = [(split, study) for split, study in used if not _why_unused(study, split)]
        train = [study.label for split, study in used if split == "train"]
        counts = len(train), train.count(1), sum(split == "tune" for split, _ in used)
        stated = backbone.provenance.training
        return counts == (stated.get("studies"), stated.get("cancers"), stated.get("tune_studies"))

    def _missing_class(self, split: str) -> str:
        """The class of which a split has no study, in words; else nothing."""
        labels = {study.label for study in self._usable(split)}
        return "no cancer" if 1 not in labels else "" if 0 in labels else "no study without cancer"

    def _refuse_one_scan_in_two_sets(self, dataset: Path) -> None:
        for original, repeat in repeated_scans(self.studies):
            first, this = original.case.case_id, repeat.case.case_id
            if self.splits[first] != self.splits[this]:
                raise InputError(
                    f"{dataset}: {first} ({self.splits[first]}) and {this} ({self.splits[this]}) are the "
                    "same scan. Remove one, or give both the same patient_id"
                )

    def _usable(self, split: str) -> list[PreparedCase]:
        studies = (study for study in self.studies if self.splits[study.case.case_id] == split)
        usable = (study for study in studies if not self._why_unused(study))
        return sorted(usable, key=lambda study: study.case.case_id)

    def _why_unused(self, study: PreparedCase) -> str:
        return _why_unused(study, self.splits[study.case.case_id])

    def _report(self) -> None:
        log_failures(self.studies)
        unused = Counter(self._why_unused(study) for study in self.studies if study.path is not None)
        for reason, count in unused.items():
            if reason:
                logger.warning("%d studies are not used, having %s.", count, reason)
        tested = sum(split == "test" for split in self.splits.values())
        logger.info(
            "Fold %d: %d studies to train on, %d to tune on, %d held out for testing.",
            *(self.fold, len(self.train), len(self.tune), tested),
        )
        for split, consequence in _WITH_ONE_CLASS.items():
            if lacking := self._missing_class(split):
                logger.warning("The %s set of fold %d has %s, so %s.", split, self.fold, lacking, consequence)


def _why_unused(study: PreparedCase, split: str) -> str:
    if study.path is None:
        return study.reason
    if study.label is None:
        return "neither a label nor a lesion mask"
    if study.label and not study.has_lesion_mask and split == "train":
        return "a cancer without a lesion mask"
    return ""
