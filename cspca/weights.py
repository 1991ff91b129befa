"""A bundle's weights on disk: checked when read, and never lost when replaced."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from analysis.errors import InputError
from analysis.files import writing, written_whole
from analysis.folders import LOCK
from analysis.run_folder import TRAINED, TUNED
from cspca.data.cohort import PreparedCase
from cspca.data.gaps import Gaps
from cspca.data.preparation import Preparation
from cspca.fingerprints import Fingerprints, fingerprint
from cspca.glands.finder import GlandFinder
from cspca.glands.shipped import ShippedFinder
from cspca.networks import DEFAULT_BACKBONE, Network
from cspca.networks.base import GLAND_FINDER
from cspca.provenance import Provenance, weights_digest
from cspca.training_record import TrainingRecord, among

logger = logging.getLogger(__name__)


class Weights:
    """`models/model.pt` of a bundle, or another `file` that it trained. Nothing is read until needed."""

    def __init__(self, bundle_root: str | Path, file: str | Path | None = None) -> None:
        self.bundle_root = Path(str(bundle_root))
        self.models_dir = self.bundle_root / "models"
        self.path = self.models_dir / "model.pt" if file is None else Path(str(file))
        self._read_at: int | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def members(self) -> list["Weights"]:
        """The files behind the model: several, for an ensemble."""
        return [self]

    @cached_property
    def state(self) -> dict[str, Tensor]:
        if not self.path.is_file():
            raise InputError(
                f"{self.path}: there are no weights yet. Train them with\n  python -m monai.bundle run "
                f"--config_file {self.bundle_root / 'configs' / 'train.json'} --dataset_dir DATASET"
            )
        self._read_at = self.path.stat().st_mtime_ns
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise InputError(f"{self.path}: this is damaged, or holds more than tensors") from error
        if not isinstance(state, dict) or not all(isinstance(each, Tensor) for each in state.values()):
            raise InputError(f"{self.path}: this is not a plain state dict of tensors")
        return state

    @cached_property
    def provenance(self) -> Provenance:
        """The stored provenance, once the tensors have been shown to be the ones that it describes."""
        stored = self.state.get("provenance")
        if stored is None or not stored.any():
            raise InputError(
                f"{self.path}: these weights are untrained or partial (they carry no provenance)"
            )
        try:
            provenance = Provenance.from_tensor(stored)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.path}: cannot read the provenance of these weights: {error}") from error
        has_head = provenance.backbone_sha256 != provenance.sha256
        if has_head and weights_digest(self.state, "backbone.") != provenance.backbone_sha256:
            raise InputError(f"{self.path}: the backbone in it is not the one that the head was trained on")
        if weights_digest(self.state) != provenance.sha256:
            raise InputError(f"{self.path}: these weights are partial or were changed after training")
        return provenance

    @property
    def preparation(self) -> Preparation:
        return Preparation(**self.provenance.preparation)

    @property
    def gaps(self) -> Gaps:
        """What a study may lack for these weights."""
        state = {name.partition(GLAND_FINDER)[2]: each for name, each in self.carried().items()}
        return Gaps(self.provenance.modality_dropout > 0, GlandFinder(state) if state else ShippedFinder())

    @property
    def shift_references(self) -> list[dict[str, Any]]:
        return [self.provenance.extras["shift"]] if "shift" in self.provenance.extras else []

    def threshold_or(self, given: float | None) -> float:
        return self.provenance.threshold if given is None else given

    @property
    def bare_threshold(self) -> float | None:
        """The backbone's own, if a head has one of its own too. Otherwise the two share one."""
        return self.provenance.extras.get("bare_threshold")

    def carried(self) -> dict[str, Tensor]:
        """The gland finder's tensors, which are no part of the bundle's network."""
        return {name: tensor for name, tensor in self.state.items() if GLAND_FINDER in name}

    def reload_if_changed(self) -> None:
        if self._read_at != self.path.stat().st_mtime_ns:
            self._forget()

    def _forget(self) -> None:
        for stale in ("state", "provenance"):
            vars(self).pop(stale, None)

    def refuse_real_scans(self, real: Sequence[str], allowed: bool) -> None:
        if (demo := [each for each in self.members if each.provenance.demo]) and real and not allowed:
            raise InputError(
                f"{demo[0]} was trained on phantoms and says nothing of a real scan like {real[0]}. "
                "Train on a cohort, or try it with --allow_demo_weights true, which marks every output"
            )

    @property
    def record(self) -> TrainingRecord | None:
        """`None` for weights that were trained elsewhere."""
        own = self._record_path(self.provenance)
        # A file from another bundle, or from its `earlier` folder, has its record there.
        beside = (folder / "records" / own.name for folder in self.path.resolve().parents[:2])
        return next((TrainingRecord.load(path) for path in (own, *beside) if path.exists()), None)

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints.from_stored(self.provenance.extras.get("scans"))

    @property
    def has_whole_record(self) -> bool:
        return (record := self.record) is not None and bool(record.trained) and not record.partial

    @property
    def knows_its_patients(self) -> bool:
        return self.has_whole_record or self.fingerprints.complete

    def seen(self, studies: Sequence[PreparedCase]) -> dict[str, str]:
        """By case id, "trained" or "tuned" for each study of a patient that any member has met."""
        patients: dict[str, str] = {}
        for role in (TUNED, TRAINED):
            for member in self.members:
                recorded = set(among(studies, getattr(member.record, role, ())))
                scans = getattr(member.fingerprints, role)
                met = (
                    each for each in studies if each.case.case_id in recorded or fingerprint(each) in scans
                )
                patients |= {each.case.patient_id: role for each in met}
        cases = (each.case for each in studies)
        return {case.case_id: patients[case.patient_id] for case in cases if case.patient_id in patients}

    def load_into(self, network: Network) -> Network:
        provenance = self.provenance
        try:
            network.load_state_dict(self.state)
        except RuntimeError as error:
            raise InputError(
                f"{self.path}: these are {provenance.bundle} weights on a {provenance.backbone} backbone, "
                f"which is not the network that this config builds. Try --backbone {provenance.backbone}"
            ) from error
        return network

    def refuse_if_unsound(self) -> None:
        """`monai.bundle.load` initialises the train config, then skips missing tensors in silence."""
        if self.path.exists():
            try:
                _ = self.provenance
            except InputError as error:
                raise InputError(f"{error}. To train anew, move the file away") from error

    def refuse_demo_over_real(self, demo: bool) -> None:
        if not demo or not self.path.exists():
            return
        if not Weights(self.bundle_root, self.path).provenance.demo:
            raise InputError(
                f"{self.path} was trained on real scans, and the demo never replaces it. Run the demo in a "
                "copy of the bundles (`cspca init DIR`), or move the file away"
            )

    def refuse_if_unwritable(self) -> None:
        with writing(self.path):
            self.models_dir.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.models_dir) as trial:
                trial.write(b"0")

    @contextmanager
    def held(self) -> Iterator["Weights | None"]:
        """Wait until no other command is changing the file, and yield it as it is now, if it exists."""
        self.refuse_if_unwritable()
        with FileLock(self.models_dir.resolve() / LOCK, is_singleton=True):
            yield Weights(self.bundle_root, self.path) if self.path.exists() else None

    def save(
        self, state: Mapping[str, Tensor], provenance: Provenance, record: TrainingRecord | None
    ) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
        tensors["provenance"] = provenance.to_tensor()
        self.refuse_demo_over_real(provenance.demo)
        with self.held() as stored:
            self.refuse_demo_over_real(provenance.demo)  # Real weights may have come during the wait.
            if record is not None:
                record.save(self._record_path(provenance))
            if stored:
                logger.info("The earlier weights are kept as %s", self._keep_a_copy())
            with written_whole(self.path) as scratch, scratch.open("wb") as file:
                # Given a path, torch.save would store the scratch file's name inside the archive.
                torch.save(tensors, file)
        self._forget()

    @property
    def calibration_path(self) -> Path:
        return self.path

    def save_calibration(self, calibration: dict[str, Any], calibrated: list[str]) -> None:
        """`calibrated` identifies the patients and scans that set the threshold."""
        extras = self.provenance.extras | {"calibration": calibration}
        provenance = replace(self.provenance, threshold=calibration["threshold"], extras=extras)
        with self.held() as stored:
            if stored is None or stored.provenance.sha256 != provenance.sha256:
                raise InputError(f"{self.path}: was replaced meanwhile; evaluate the new weights first")
            record = replace(self.record or TrainingRecord("", [], [], {}), calibrated=calibrated)
            self.save(self.state, provenance, record)

    def _keep_a_copy(self) -> Path:
        written = datetime.fromtimestamp(self.path.stat().st_mtime)
        content = hashlib.sha256(self.path.read_bytes()).hexdigest()[:12]
        # Not .pt: MONAI Label would offer every such file as a model.
        copy = self.models_dir / "earlier" / f"{written:%Y%m%d-%H%M%S}-{content}.pth"
        with written_whole(copy) as scratch:
            shutil.copyfile(self.path, scratch)
        return copy

    def _record_path(self, provenance: Provenance) -> Path:
        return self.models_dir / "records" / f"{provenance.sha256}.json"


class BackboneWithin(Weights):
    """The backbone that a head's file holds, as if it were a file of its own."""

    def __init__(self, head: Weights) -> None:
        super().__init__(head.bundle_root, head.path)
        self.head = head

    @cached_property
    def state(self) -> dict[str, Tensor]:
        state = self.head.state
        return {name.removeprefix("backbone."): state[name] for name in state if name.startswith("backbone.")}

    @property
    def record(self) -> TrainingRecord | None:
        return self.head.record


def architecture(name: str | None, candidates: Sequence[Weights], default: str = DEFAULT_BACKBONE) -> str:
    """The backbone that was named; else that of the first weights that exist; else the default."""
    if name is not None:
        return name
    for weights in candidates:
        with suppress(InputError):  # Whatever needs these weights will say what is wrong with them.
            return weights.provenance.backbone
    return default
