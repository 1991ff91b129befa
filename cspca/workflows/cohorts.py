"""Which studies a workflow uses, and the checks that keep its results honest."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError
from analysis.run_folder import CALIBRATED, TRAINED, UNKNOWN
from cspca.data.cohort import PreparedCase, prepare_cohort, repeated_scans
from cspca.data.dataset import load_dataset
from cspca.data.gaps import Gaps
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation
from cspca.data.splits import FOLDS, assign_splits, held_out_patients, states_folds
from cspca.glands.shipped import ShippedFinder
from cspca.weights import TrainedModel, Weights
from cspca.weights.record import cohort_digest, known_cases
from cspca.workflows import ranks
from cspca.workflows.demo import dataset_or_demo
from cspca.workflows.settings import flag, number_between, whole_number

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
            raise self._untestable(backbone)
        gaps = backbone.gaps if backbone else Gaps(modality_dropout > 0, ShippedFinder())
        self.studies = ranks.once(prepare_cohort)(cases, preparation, cache_dir, gaps=gaps)
        if backbone:
            _refuse_demo_weights(backbone, self.studies, allow_demo_weights)
        seen = backbone.seen(self.studies) if backbone else {}
        roles = {case.patient_id: seen[case.case_id] for case in cases if case.case_id in seen}
        deal = partial(
            assign_splits,
            cases,
            _labels(self.studies),
            tune_share=number_between("tune_share", tune_share, 0, 1),
            trained_on={patient for patient, role in roles.items() if role == TRAINED},
        )
        if backbone and own_fold not in (None, self.fold):
            tested = {case_id for case_id, split in deal(self.fold).items() if split == "test"}
            if tested & seen.keys() or self._looks_like_the_cohort_of(backbone, deal):
                raise self._untestable(backbone)
        self.splits = deal(
            self.fold, earlier_roles=_earlier_roles(backbone, cases, self.fold) | dict.fromkeys(roles, False)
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
            _report_folds(backbone, self.train, self.folds_left_out)
        if not any(study.label for study in self.train) or not self.tune:
            raise InputError(
                f"{dataset}: too few usable studies outside fold {self.fold}. Training needs a cancer with a "
                "lesion mask, and two patients of one class, so that an unseen one can be used for tuning"
            )

    def items(self, split: str, cancer_repeats: int = 1) -> list[dict[str, Any]]:
        studies = {"train": self.train, "tune": self.tune}[split]
        return [
            _item(study, self.preparation, self.folds_left_out)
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

    def _untestable(self, backbone: Weights) -> InputError:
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
        used = [(splits[each.case.case_id], each) for each in self.studies]
        used = [(split, each) for split, each in used if not _why_unused(each, split)]
        train = [each.label for split, each in used if split == "train"]
        counts = len(train), train.count(1), sum(split == "tune" for split, _ in used)
        stated = backbone.provenance.training
        return counts == (stated.get("studies"), stated.get("cancers"), stated.get("tune_studies"))

    def _lacking(self, split: str) -> str:
        """The class of which a split has no study, in words; else nothing."""
        studies = (each for each in self.studies if self.splits[each.case.case_id] == split)
        labels = {each.label for each in studies if not self._why_unused(each)}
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
        studies = sorted(self.studies, key=lambda study: study.case.case_id)
        return [
            each for each in studies if self.splits[each.case.case_id] == split and not self._why_unused(each)
        ]

    def _why_unused(self, study: PreparedCase) -> str:
        return _why_unused(study, self.splits[study.case.case_id])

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
        for split, consequence in _WITH_ONE_CLASS.items():
            if lacking := self._lacking(split):
                logger.warning("The %s set of fold %d has %s, so %s.", split, self.fold, lacking, consequence)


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
            each.provenance.fold
            for each in weights.members
            if (seen := each.record) and seen.cohort == digest
        }
        if fold is None and len(held_out) == 1 and (unseen_only or dataset_dir is None):
            (fold,) = held_out
            logger.info("These weights were trained on this dataset, so its held-out fold %d is used.", fold)
        self.fold = None if fold is None else whole_number("fold", fold)
        gaps = weights.gaps.with_consent(flag("allow_missing_sequences", allow_missing_sequences))
        prepare = partial(prepare_cohort, preparation=weights.preparation, cache_dir=cache_dir, gaps=gaps)
        if self.fold is not None:
            # Folds that the manifest does not state are stratified, which takes every study's label.
            earlier_roles = _earlier_roles(weights, cases, self.fold)
            is_known = states_folds(cases) or all(case.patient_id in earlier_roles for case in cases)
            patients = held_out_patients(
                cases,
                {} if is_known else _labels(prepare(cases, gaps=weights.gaps)),
                self.fold,
                earlier_roles,
            )
            cases = [case for case in cases if case.patient_id in patients]
            if not cases:
                raise InputError(f"{dataset}: fold {self.fold} has no studies")
        self.studies = prepare(cases)
        _log_failures(self.studies)
        _refuse_demo_weights(weights, self.studies, allow_demo_weights)
        if unseen_only:
            self._refuse_seen(dataset, weights)
        self.seen = self._acquaintances(weights)
        self.folds_left_out = weights.folds_left_out(self.studies)
        _report_folds(weights, (), self.folds_left_out)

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
                    f"{dataset}: {member} was trained or tuned on the patient or scan of {_some(seen)}, "
                    f"so results would be inflated. Evaluate {own_fold}other patients; if another cohort "
                    "merely reuses the ids, give it its own patient_id values"
                )

    def _acquaintances(self, weights: TrainedModel) -> dict[str, str]:
        is_known = all(member.knows_its_patients for member in weights.members)
        seen = {study.case.case_id: "" if is_known else UNKNOWN for study in self.studies}
        if "calibration" in weights.provenance.extras and (record := weights.record):
            seen |= dict.fromkeys(known_cases(self.studies, record.calibrated), CALIBRATED)
        return seen | weights.seen(self.studies)

    def items(self) -> list[dict[str, Any]]:
        return [
            _item(study, self.preparation, self.folds_left_out)
            for study in self.studies
            if study.path is not None
        ]


def raise_if_failed(failed: int, table: Path) -> None:
    """The last step of a workflow, so that a batch goes on past a bad study and still ends non-zero."""
    if failed:
        raise InputError(f"{failed} of the studies failed and were left out; {table} gives the reasons")


def _item(study: PreparedCase, preparation: Preparation, left_out: dict[str, set[int]]) -> dict[str, Any]:
    folds = {"folds_left_out": left_out[study.case.case_id]} if study.case.case_id in left_out else {}
    return {"prepared": study, "preparation": preparation, **folds}


def _report_folds(
    weights: TrainedModel, train: Sequence[PreparedCase], left_out: dict[str, set[int]]
) -> None:
    if left_out:
        logger.info("%d studies are scored only by the folds that have not seen the patient.", len(left_out))
    if train and (known := len(weights.seen(train))):
        logger.warning(
            "%d of the training studies have no fold that left them out. A backbone makes few mistakes on "
            "its own training data, so a head learns less from them.",
            known,
        )


def _why_unused(study: PreparedCase, split: str) -> str:
    if study.path is None:
        return study.reason
    if study.label is None:
        return "neither a label nor a lesion mask"
    if study.label and not study.has_lesion_mask and split == "train":
        return "a cancer without a lesion mask"
    return ""


def _earlier_roles(weights: TrainedModel | None, cases: Sequence[Case], fold: int) -> dict[str, bool]:
    """A patient is held out only if no member of that fold has seen them."""
    earlier_roles: dict[str, bool] = {}
    for member in weights.members if weights else ():
        if member.provenance.fold == fold and (record := member.record):
            earlier_roles |= {
                key: out and earlier_roles.get(key, True) for key, out in record.earlier_roles(cases).items()
            }
    return earlier_roles


def _labels(studies: Sequence[PreparedCase]) -> dict[str, int | None]:
    return {study.case.case_id: study.label for study in studies}


def _log_failures(studies: Sequence[PreparedCase]) -> None:
    for study in studies:
        if study.path is None:
            logger.warning("%s failed: %s", study.case.case_id, study.reason)


def _refuse_demo_weights(weights: TrainedModel, studies: Sequence[PreparedCase], allowed: Any) -> None:
    real = [study.case.case_id for study in studies if study.path is not None and not study.phantom]
    weights.refuse_real_scans(real, flag("allow_demo_weights", allowed))


def _some(case_ids: Sequence[str]) -> str:
    return ", ".join(case_ids[:3]) + (f" and {len(case_ids) - 3} more" if len(case_ids) > 3 else "")
