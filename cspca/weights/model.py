"""What one weights file and an ensemble have in common, which is all that running either needs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.errors import InputError
from analysis.run_folder import TRAINED, TUNED
from analysis.verdict import Decision
from cspca.data.cohort import PreparedCase
from cspca.data.gaps import Gaps
from cspca.data.preparation import Preparation
from cspca.glands.adopted import AdoptedFinder
from cspca.glands.finder import GlandFinder
from cspca.glands.shipped import ShippedFinder
from cspca.networks.base import GLAND_FINDER
from cspca.networks.design import DESIGN
from cspca.weights.fingerprints import fingerprint
from cspca.weights.provenance import Provenance
from cspca.weights.record import TrainingRecord, known_cases

if TYPE_CHECKING:
    from cspca.weights.file import Weights

ENSEMBLE_LIST = "ensemble.json"
"""In `models`, it names the ensemble that stands in for an absent `model.pt`."""


class TrainedModel(ABC):
    """A bundle's trained model. Nothing is read until it is needed."""

    is_average = False
    """Whether several outputs are averaged: those of several members, or of flips."""
    flip = False
    """Whether each study's mirror image is averaged in."""

    def __init__(self, bundle_root: str | Path) -> None:
        self.bundle_root = Path(str(bundle_root))
        self.models_dir = self.bundle_root / "models"

    @property
    @abstractmethod
    def members(self) -> list["Weights"]:
        """The files behind the model."""

    @property
    @abstractmethod
    def provenance(self) -> Provenance:
        """How the model was made, and how it decides."""

    @property
    @abstractmethod
    def record(self) -> TrainingRecord | None:
        """Whom it has seen. `None` for weights that were trained elsewhere."""

    @property
    @abstractmethod
    def calibration_path(self) -> Path:
        """Where `save_calibration` writes."""

    @abstractmethod
    def save_calibration(self, calibration: dict[str, Any], calibrated: list[str]) -> None:
        """Store a site's threshold. `calibrated` identifies the patients and scans that set it."""

    @abstractmethod
    def load_into(self, network: Any) -> Any:
        """`network` with the weights in it; for an average, a list with a copy for each member."""

    @abstractmethod
    def packed(self) -> dict[str, bytes]:
        """The files that make it a bundle's own model, by their names in `models`. None names a patient."""

    @abstractmethod
    def install(self, record: TrainingRecord | None = None) -> None:
        """Make it the bundle's own model. What was there goes to `earlier`."""

    @property
    def preparation(self) -> Preparation:
        return Preparation(**self.provenance.preparation)

    @property
    def gaps(self) -> Gaps:
        """What a study may lack. It is prepared once, so the first member finds the gland for all."""
        stored = self.members[0].gland_finder_tensors()
        state = {name.partition(GLAND_FINDER)[2]: tensor for name, tensor in stored.items()}
        finder = AdoptedFinder(state) if DESIGN in state else GlandFinder(state) if state else ShippedFinder()
        return Gaps(self.provenance.modality_dropout > 0, finder)

    def decision(self, threshold: float | None = None) -> Decision:
        """The stored rule, at another `threshold` if one is given."""
        stored = self.provenance.decision
        return stored if threshold is None else replace(stored, threshold=threshold)

    @property
    def shift_references(self) -> list[dict[str, Any]]:
        """What each member's training scans were like. Its tune scores say nothing of an average's."""
        stored = filter(None, (member.provenance.extras.get("shift") for member in self.members))
        return [reference | {"scores": None} if self.is_average else reference for reference in stored]

    def refuse_real_scans(self, real: Sequence[str], allowed: bool) -> None:
        if (demo := [member for member in self.members if member.provenance.demo]) and real and not allowed:
            raise InputError(
                f"{demo[0]} was trained on phantoms and says nothing of a real scan like {real[0]}. "
                "Train on a cohort, or try it with --allow_demo_weights true, which marks every output"
            )

    def seen(self, studies: Sequence[PreparedCase]) -> dict[str, str]:
        """By case id, "trained" or "tuned" for each study of a patient that any member has met.

        Of an adopted model's folds, one that has not met him is enough: see `folds_left_out`.
        """
        patients: dict[str, str] = {}
        folds, count = self._folds_that_know(studies)
        for role in (TUNED, TRAINED):
            for member in self.members:
                recorded = set(known_cases(studies, getattr(member.record, role, ())))
                scans = getattr(member.fingerprints, role)
                patients |= {
                    study.case.patient_id: role
                    for study in studies
                    if study.case.case_id in recorded
                    or (fingerprint(study) in scans and study.case.patient_id not in folds)
                }
        patients |= {patient: TRAINED for patient, places in folds.items() if len(places) == count}
        cases = (study.case for study in studies)
        return {case.case_id: patients[case.patient_id] for case in cases if case.patient_id in patients}

    def folds_left_out(self, studies: Sequence[PreparedCase]) -> dict[str, set[int]]:
        """By case id, the adopted folds that learned from a patient whom other folds can still judge."""
        folds, count = self._folds_that_know(studies)
        places = {study.case.case_id: folds.get(study.case.patient_id, set()) for study in studies}
        return {case_id: known for case_id, known in places.items() if 0 < len(known) < count}

    def _folds_that_know(self, studies: Sequence[PreparedCase]) -> tuple[dict[str, set[int]], int]:
        """By patient, the adopted folds that learned from him; and the number of folds."""
        return (record.folds_that_know(studies), len(record.folds)) if (record := self.record) else ({}, 0)
