"""Several weights files, or one with flips, standing in for one model."""

import copy
import glob
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import nn

from analysis.errors import InputError
from analysis.files import write_json, written_whole
from analysis.verdict import EVEN_ODDS, Decision
from cspca.data.digests import text_digest
from cspca.data.layouts.common import read_json
from cspca.weights.file import Weights, keep_a_copy
from cspca.weights.model import ENSEMBLE_LIST, TrainedModel
from cspca.weights.provenance import Provenance
from cspca.weights.record import TrainingRecord

_MUST_AGREE = ("bundle", "backbone", "channels", "preparation", "min_volume_mm3")


class Ensemble(TrainedModel):
    """It has a hash and a calibration of its own, since its scores are those of none of its members."""

    is_average = True

    def __init__(self, bundle_root: str | Path, members: Sequence[Weights], flip: bool) -> None:
        super().__init__(bundle_root)
        self.flip = flip
        self._members = members

    def __str__(self) -> str:
        return self.provenance.title

    @cached_property
    def members(self) -> list[Weights]:
        """In the order of their hashes, so that neither names nor their order change a result."""
        by_hash: dict[str, Weights] = {}
        for member in self._members:
            _refuse_disagreement(self._members[0], member)
            if (first := by_hash.setdefault(member.provenance.sha256, member)) is not member:
                raise InputError(f"{first} and {member} are the same weights, which would count twice")
        return [by_hash[sha256] for sha256 in sorted(by_hash)]

    @cached_property
    def provenance(self) -> Provenance:
        parts = [member.provenance for member in self.members]
        extras: dict[str, Any] = {"ensemble": {"size": len(parts), "flip": self.flip}}
        bare = [part.bare_threshold for part in parts if part.bare_threshold is not None]
        if len(bare) == len(parts):
            extras["bare_threshold"] = statistics.mean(bare)
        if needs := {need for part in parts for need in part.needs}:
            extras["needs"] = sorted(needs)
        whole = replace(
            parts[0],
            threshold=EVEN_ODDS
            if self._calibrated_alone
            else statistics.mean([part.threshold for part in parts]),
            demo=any(part.demo for part in parts),
            modality_dropout=min(part.modality_dropout for part in parts),
            seed=_common([part.seed for part in parts]),
            fold=_common([part.fold for part in parts]),
            training={},
            versions={},
            sha256=self._digest("sha256"),
            backbone_sha256=self._digest("backbone_sha256"),
            extras=extras,
        )
        return whole.calibrated(self.stored["calibration"]) if self.stored else whole

    @property
    def record(self) -> TrainingRecord:
        """The patients of all members. It has no tune scores, since the average never met a tune set."""
        records = [record for member in self.members if (record := member.record)]
        return TrainingRecord(
            cohort="",
            trained=sorted({key for record in records for key in record.trained}),
            tuned=sorted({key for record in records for key in record.tuned}),
            tune_scores={},
            calibrated=self._calibrated_on,
            folds=[
                sorted(set().union(*fold))
                for fold in zip_longest(*(record.folds for record in records), fillvalue=[])
            ],
        )

    def decision(self, threshold: float | None = None) -> Decision:
        if threshold is None and (member := self._calibrated_alone):
            raise InputError(
                f"the threshold of {member} ({member.provenance.threshold:.6g}) was set for that model "
                f"alone, and does not hold for {self}. Give --threshold {EVEN_ODDS}; `cspca calibrate` "
                "on such a run of labelled studies then stores a threshold for later ones"
            )
        return super().decision(threshold)

    @property
    def calibration_path(self) -> Path:
        return self.models_dir / "records" / f"ensemble-{self._digest('sha256')}.json"

    def save_calibration(self, calibration: dict[str, Any], calibrated: list[str]) -> None:
        write_json(self._patients_path(calibration), calibrated)
        write_json(self.calibration_path, {"calibration": calibration})
        for stale in ("stored", "provenance"):
            vars(self).pop(stale, None)

    def load_into(self, network: Any) -> Any:
        return nn.ModuleList(member.load_into(copy.deepcopy(network)) for member in self.members)

    def packed(self) -> dict[str, bytes]:
        files = {
            f"members/{member.provenance.sha256}.pth": member.packed()["model.pt"] for member in self.members
        }
        listing = {"members": list(files), "flip": self.flip, "demo": self.provenance.demo}
        if self.stored:
            name = self.calibration_path.relative_to(self.models_dir).as_posix()
            files[name] = json.dumps({"calibration": self.stored["calibration"]}).encode()
        return files | {ENSEMBLE_LIST: json.dumps(listing, indent=2).encode()}

    def install(self, record: TrainingRecord | None = None) -> None:
        own = Weights(self.bundle_root)
        with own.held():
            own.refuse_demo_over_real(self.provenance.demo)
            for name, content in self.packed().items():  # The list comes last, so it names no absent file.
                if (path := self.models_dir / name).exists() and path.read_bytes() != content:
                    keep_a_copy(path, self.models_dir)
                with written_whole(path) as scratch:
                    scratch.write_bytes(content)
            if own.path.exists():
                keep_a_copy(own.path, self.models_dir)
                own.path.unlink()

    def _digest(self, name: str) -> str:
        return text_digest(json.dumps([sorted(getattr(m.provenance, name) for m in self.members), self.flip]))

    @cached_property
    def stored(self) -> Mapping[str, Any]:
        """What its `calibration_path` holds, if anything."""
        return read_json(self.calibration_path) if self.calibration_path.exists() else {}

    def _patients_path(self, calibration: dict[str, Any]) -> Path:
        """Who set a calibration is kept apart from it, since a container takes in the calibration's file."""
        return self.models_dir / "records" / f"calibrated-{text_digest(json.dumps(calibration))}.json"

    @property
    def _calibrated_on(self) -> list[str]:
        path = self._patients_path(self.stored.get("calibration", {}))
        return read_json(path) if path.exists() else self.stored.get("calibrated", [])  # As releases had it.

    @property
    def _calibrated_alone(self) -> Weights | None:
        """A member whose threshold does not hold for the whole, unless that has a calibration too."""
        calibrated = (member for member in self.members if member.provenance.calibration)
        return None if self.stored else next(calibrated, None)


def open_model(bundle_root: str | Path, files: Any = None, flip: bool = False) -> TrainedModel:
    """The bundle's own model, or that of `files` as `weights_files` reads them."""
    own = Weights(bundle_root)
    if files is None and (listing := own.stored_ensemble):
        paths, flip = [own.models_dir / name for name in listing["members"]], flip or listing["flip"]
        if absent := [path for path in paths if not path.is_file()]:
            raise InputError(f"{absent[0]}: this member of the ensemble is gone; attach its export again")
    else:
        paths = [own.path] if files is None else weights_files(files)
    members = [Weights(bundle_root, path) for path in paths]
    return Ensemble(bundle_root, members, flip) if flip or len(members) > 1 else members[0]


def weights_files(given: Any) -> list[Path]:
    """From a file, a folder, a glob, or several of those in a list or between commas."""
    if isinstance(given, list | tuple) and given:
        return [file for item in given for file in weights_files(item)]
    if isinstance(given, bool) or not isinstance(given, str | int | Path) or given == "":
        raise InputError(f"--weights_file needs files, a folder or a glob, not {given!r}")
    path = Path(str(given)).expanduser()
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**/*.pt" if path.is_dir() else str(path)
    # Not Path.glob, which takes no absolute pattern and would find the hidden scratch file of a killed run.
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if found:
        return [file for match in found for file in (weights_files(match) if match.is_dir() else [match])]
    if "," in str(given) and not path.is_dir():
        return weights_files(str(given).split(","))
    raise InputError(f"{path}: there are no weights here, though --weights_file names it")


def _refuse_disagreement(first: Weights, other: Weights) -> None:
    for name in _MUST_AGREE:
        ours, theirs = getattr(first.provenance, name), getattr(other.provenance, name)
        if ours != theirs:
            raise InputError(
                f"{first} and {other} cannot be averaged, as their {name} differs ({ours} and {theirs}). "
                "Narrow --weights_file to folds or seeds of one model"
            )
    if first.preparation.intake and first.provenance.backbone_sha256 != other.provenance.backbone_sha256:
        raise InputError(
            f"{first} and {other} are on different adopted models, and cannot be averaged. "
            "To average a source's folds, adopt them together"
        )


def _common(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None
