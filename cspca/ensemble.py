"""Several weights files, or one with flips, standing in for one model."""

import copy
import glob
import json
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from analysis.errors import InputError
from analysis.files import write_json
from cspca.data.digests import text_digest
from cspca.data.gaps import Gaps
from cspca.provenance import Provenance
from cspca.training_record import TrainingRecord
from cspca.weights import Weights

_MUST_AGREE = ("bundle", "backbone", "channels", "preparation", "min_volume_mm3")
_UNCALIBRATED = 0.5


class Ensemble(Weights):
    """It has a hash and a calibration of its own, since its scores are those of none of its members."""

    def __init__(self, bundle_root: str | Path, files: Sequence[Path], flip: bool) -> None:
        super().__init__(bundle_root)
        self.flip = flip
        self._members = [Weights(bundle_root, file) for file in files]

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
        each = [member.provenance for member in self.members]
        extras: dict[str, Any] = {"ensemble": {"size": len(each), "flip": self.flip}}
        if all("bare_threshold" in one.extras for one in each):
            extras["bare_threshold"] = _middle([one.extras["bare_threshold"] for one in each])
        if self._stored:
            extras["calibration"] = self._stored["calibration"]
        return replace(
            each[0],
            threshold=_UNCALIBRATED if self._threshold is None else self._threshold,
            demo=any(one.demo for one in each),
            modality_dropout=min(one.modality_dropout for one in each),
            seed=_common([one.seed for one in each]),
            fold=_common([one.fold for one in each]),
            training={},
            versions={},
            sha256=self._digest("sha256"),
            backbone_sha256=self._digest("backbone_sha256"),
            extras=extras,
        )

    @property
    def gaps(self) -> Gaps:
        """A study is prepared once, so one member finds the gland for all."""
        return Gaps(self.provenance.modality_dropout > 0, self.members[0].gaps.gland_finder)

    @property
    def record(self) -> TrainingRecord:
        """Whoever any member has seen. No tune set was scored by the whole."""
        records = [record for member in self.members if (record := member.record)]
        return TrainingRecord(
            cohort="",
            trained=sorted({key for record in records for key in record.trained}),
            tuned=sorted({key for record in records for key in record.tuned}),
            tune_scores={},
            calibrated=self._stored.get("calibrated", []),
        )

    @property
    def shift_references(self) -> list[dict[str, Any]]:
        return [each | {"scores": None} for member in self.members for each in member.shift_references]

    def threshold_or(self, given: float | None) -> float:
        if given is None and self._threshold is None:
            member = next(each for each in self.members if "calibration" in each.provenance.extras)
            raise InputError(
                f"the threshold of {member} ({member.provenance.threshold:.6g}) was set for that model "
                f"alone, and does not hold for {self}. Give --threshold {_UNCALIBRATED}; `cspca calibrate` "
                "on such a run of labelled studies then stores a threshold for later ones"
            )
        return super().threshold_or(given)

    @property
    def calibration_path(self) -> Path:
        return self.models_dir / "records" / f"ensemble-{self._digest('sha256')}.json"

    def save_calibration(self, calibration: dict[str, Any], calibrated: list[str]) -> None:
        write_json(self.calibration_path, {"calibration": calibration, "calibrated": calibrated})
        for stale in ("_stored", "provenance"):
            vars(self).pop(stale, None)

    def load_into(self, network: Any) -> Any:
        return nn.ModuleList(member.load_into(copy.deepcopy(network)) for member in self.members)

    def described(self, run: Path) -> dict[str, Any]:
        """For the `run.json` in `run`."""
        facts = ("sha256", "backbone_sha256", "seed", "fold", "demo")
        members = [
            {"file": Path(os.path.relpath(member.path.resolve(), run.resolve())).as_posix()}
            | {name: getattr(member.provenance, name) for name in facts}
            for member in self.members
        ]
        return {"flip": self.flip, "members": members}

    def _digest(self, name: str) -> str:
        return text_digest(json.dumps([sorted(getattr(m.provenance, name) for m in self.members), self.flip]))

    @cached_property
    def _stored(self) -> Mapping[str, Any]:
        path = self.calibration_path
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise InputError(f"{path}: this calibration is damaged; move it away ({error})") from error

    @property
    def _threshold(self) -> float | None:
        """Its own calibration's, else the mean of its members', if none of them is calibrated."""
        if self._stored:
            return self._stored["calibration"]["threshold"]
        each = [member.provenance for member in self.members]
        return (
            None
            if any("calibration" in one.extras for one in each)
            else _middle([one.threshold for one in each])
        )


def weights_files(given: Any) -> list[Path]:
    """From a file, a folder, a glob, or several of those in a list or between commas."""
    if isinstance(given, list | tuple) and given:
        return [file for each in given for file in weights_files(each)]
    if isinstance(given, bool) or not isinstance(given, str | int | Path) or given == "":
        raise InputError(f"--weights_file needs files, a folder or a glob, not {given!r}")
    path = Path(str(given)).expanduser()
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**/*.pt" if path.is_dir() else str(path)
    # Not Path.glob, which takes no absolute pattern and would find the hidden scratch file of a killed run.
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if found:
        return [file for each in found for file in (weights_files(each) if each.is_dir() else [each])]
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


def _middle(thresholds: Sequence[float]) -> float:
    """Probabilities are averaged, so thresholds are too."""
    return statistics.mean(thresholds)


def _common(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None
