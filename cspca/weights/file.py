"""A bundle's weights on disk: checked when read, and never lost when replaced."""

import io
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
from cspca.data.digests import content_digest
from cspca.data.layouts.common import read_json
from cspca.networks import BACKBONES, DEFAULT_BACKBONE, Network
from cspca.networks.base import GLAND_FINDER, weights_digest
from cspca.networks.design import AdoptedName, designs_in
from cspca.weights.fingerprints import Fingerprints
from cspca.weights.model import ENSEMBLE_LIST, TrainedModel
from cspca.weights.provenance import Provenance
from cspca.weights.record import TrainingRecord

BACKBONE = "backbone."
"""What the backbone's tensors start with in a head's weights."""

logger = logging.getLogger(__name__)


class Weights(TrainedModel):
    """`models/model.pt` of a bundle, or another `file` that it trained."""

    def __init__(self, bundle_root: str | Path, file: str | Path | None = None) -> None:
        super().__init__(bundle_root)
        self.path = self.models_dir / "model.pt" if file is None else Path(str(file))
        self._read_at: int | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def members(self) -> list["Weights"]:
        return [self]

    @property
    def stored_ensemble(self) -> dict[str, Any] | None:
        """The bundle's `ensemble.json`, if it stands in for this file."""
        listed = self.models_dir / ENSEMBLE_LIST
        if self.path != self.models_dir / "model.pt" or self.path.exists() or not listed.exists():
            return None
        listing = read_json(listed)
        if not (isinstance(listing, dict) and listing.keys() >= {"members", "flip", "demo"}):
            raise InputError(f"{listed}: was not written by cspca; move it away")
        return listing

    @cached_property
    def state(self) -> dict[str, Tensor]:
        if self.stored_ensemble:
            raise InputError(
                f"{self.bundle_root}: holds an ensemble, and this needs one model. Name one of the files in "
                f"{self.models_dir / 'members'}, as with --backbone_file or --weights_file"
            )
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
        if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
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
        if provenance.has_head and weights_digest(self.state, BACKBONE) != provenance.backbone_sha256:
            raise InputError(f"{self.path}: the backbone in it is not the one that the head was trained on")
        if weights_digest(self.state) != provenance.sha256:
            raise InputError(f"{self.path}: these weights are partial or were changed after training")
        return provenance

    def gland_finder_tensors(self) -> dict[str, Tensor]:
        """The gland finder's tensors, which are no part of the bundle's network."""
        return {name: tensor for name, tensor in self.state.items() if GLAND_FINDER in name}

    def reload_if_changed(self) -> None:
        if self._read_at != self.path.stat().st_mtime_ns:
            self._forget()

    def _forget(self) -> None:
        for stale in ("state", "provenance"):
            vars(self).pop(stale, None)

    @property
    def record(self) -> TrainingRecord | None:
        own = self._record_path(self.provenance)
        # A file from another bundle, or from its `earlier` folder, has its record there.
        beside = (folder / "records" / own.name for folder in self.path.resolve().parents[:2])
        return next((TrainingRecord.load(path) for path in (own, *beside) if path.exists()), None)

    @property
    def architecture(self) -> str:
        """The backbone's name, from which `build_backbone` builds it."""
        designs = designs_in(self.state)
        design = designs.get(BACKBONE if self.provenance.has_head else "")
        return AdoptedName.of(design) if design else self.provenance.backbone

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints.from_stored(self.provenance.extras.get("scans"))

    @property
    def has_whole_record(self) -> bool:
        record = self.record
        return record is not None and bool(record.trained or record.folds) and not record.partial

    @property
    def knows_its_patients(self) -> bool:
        return self.has_whole_record or self.fingerprints.complete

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
        if not demo:
            return
        if listing := self.stored_ensemble:
            stored, is_real = self.models_dir / ENSEMBLE_LIST, not listing["demo"]
        else:
            stored = self.path
            is_real = stored.exists() and not Weights(self.bundle_root, stored).provenance.demo
        if is_real:
            raise InputError(
                f"{stored} was trained on real scans, and the demo never replaces it. Run the demo in a "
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
                keep_a_copy(self.path, self.models_dir)
            with written_whole(self.path) as scratch, scratch.open("wb") as file:
                # Given a path, torch.save would store the scratch file's name inside the archive.
                torch.save(tensors, file)
        self._forget()

    def packed(self) -> dict[str, bytes]:
        torch.save(dict(self.state), stream := io.BytesIO())
        return {"model.pt": stream.getvalue()}

    def install(self, record: TrainingRecord | None = None) -> None:
        Weights(self.bundle_root).save(self.state, self.provenance, record)

    @property
    def calibration_path(self) -> Path:
        return self.path

    def save_calibration(self, calibration: dict[str, Any], calibrated: list[str]) -> None:
        provenance = self.provenance.calibrated(calibration)
        with self.held() as stored:
            if stored is None or stored.provenance.sha256 != provenance.sha256:
                raise InputError(f"{self.path}: was replaced meanwhile; evaluate the new weights first")
            record = replace(self.record or TrainingRecord("", [], [], {}), calibrated=calibrated)
            self.save(self.state, provenance, record)

    def _record_path(self, provenance: Provenance) -> Path:
        return self.models_dir / "records" / f"{provenance.sha256}.json"


def keep_a_copy(path: Path, models_dir: Path) -> None:
    """Put a file that is about to be replaced into `earlier`."""
    written = datetime.fromtimestamp(path.stat().st_mtime)
    content = content_digest(path)[:12]
    # Not .pt: MONAI Label would offer every such file as a model.
    suffix = ".pth" if path.suffix == ".pt" else path.suffix
    copy = models_dir / "earlier" / f"{written:%Y%m%d-%H%M%S}-{content}{suffix}"
    with written_whole(copy) as scratch:
        shutil.copyfile(path, scratch)
    logger.info("The earlier weights are kept as %s", copy)


class BackboneWithin(Weights):
    """The backbone that a head's file holds, as if it were a file of its own."""

    def __init__(self, head: Weights) -> None:
        super().__init__(head.bundle_root, head.path)
        self.head = head

    @cached_property
    def state(self) -> dict[str, Tensor]:
        state = self.head.state
        return {name.removeprefix(BACKBONE): state[name] for name in state if name.startswith(BACKBONE)}

    @property
    def record(self) -> TrainingRecord | None:
        return self.head.record


def architecture(
    name: str | None, candidates: Sequence[TrainedModel], default: str = DEFAULT_BACKBONE
) -> str:
    """The backbone that was named; else that of the first weights that exist; else the default."""
    if name in BACKBONES or isinstance(name, AdoptedName):
        return name
    for weights in candidates:
        with suppress(InputError):  # Whatever needs these weights will say what is wrong with them.
            if name in (None, weights.provenance.backbone):
                return weights.members[0].architecture
    return name or default
