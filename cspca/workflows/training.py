"""The start and the end of a training run: its folder, and the weights that it leaves in the bundle."""

import json
import logging
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from analysis import shift
from analysis.errors import InputError
from analysis.files import write_json, write_table
from analysis.prepared import SEQUENCES, PreparedStudy
from analysis.run_folder import next_earlier_folder
from cspca.data.digests import text_digest
from cspca.glands.finder import GlandFinder
from cspca.networks.base import GLAND_FINDER
from cspca.provenance import Provenance, weights_digest
from cspca.training_record import TrainingRecord, identities
from cspca.weights import Weights
from cspca.workflows import ranks
from cspca.workflows.cohorts import TrainingCohort, raise_if_failed
from cspca.workflows.launch import running_config
from cspca.workflows.selection import Selection

logger = logging.getLogger(__name__)

_LOG_FILES = ("metrics.csv", "splits.csv", "training.json")
_NO_EFFECT_ON_RESULT = {
    *("_meta_", "bundle_root", "dataset_dir", "output_dir", "cache_dir", "device", "num_workers"),
    *("backbone_bundle", "backbone_file", "feature_cache_gb"),
}


class Training:
    """`bundle` and `architecture` name what is trained. A head also gives its `backbone`'s weights.

    `start_from` is the weights being fine-tuned, if any.
    """

    def __init__(
        self,
        bundle: str,
        architecture: str,
        output_dir: Path,
        destination: Weights,
        cohort: TrainingCohort,
        selection: Selection,
        settings: SimpleNamespace,
        seed: int,
        threshold: float,
        min_volume_mm3: float,
        modality_dropout: float,
        backbone: Weights | None = None,
        start_from: Weights | None = None,
    ) -> None:
        self.bundle = bundle
        self.architecture = architecture
        self.output_dir = output_dir
        self.destination = destination
        self.cohort = cohort
        self.selection = selection
        self.settings = settings
        self.seed = seed
        self.threshold = threshold
        self.min_volume_mm3 = min_volume_mm3
        self.modality_dropout = modality_dropout
        self.backbone = backbone
        self.base = start_from or backbone
        self.demo = cohort.phantom or (self.base is not None and self.base.provenance.demo)
        self.processes = ranks.count()
        self.checkpoint = output_dir / f"checkpoint-{self._fingerprint()}.pth"

    @ranks.once
    def start(self) -> None:
        self.destination.refuse_demo_over_real(self.demo)
        for other in set(self.output_dir.glob("checkpoint-*.pth")) - {self.checkpoint}:
            logger.warning("%s is from other settings or data. It is kept, and not resumed.", other)
        self._set_earlier_logs_aside()
        write_json(self.output_dir / "training.json", {"complete": False, "checkpoint": self.checkpoint.name})
        write_table(self.output_dir / "splits.csv", self.cohort.table())
        self._announce()

    @ranks.once
    def finish(self, gland_finder: GlandFinder | None = None) -> None:
        """Without a new `gland_finder`, that of the weights built on is carried over."""
        state = self.selection.evaluator.network.state_dict() | self.selection.parameters
        if gland_finder is not None:
            state |= gland_finder.network.state_dict(prefix=GLAND_FINDER)
        elif self.backbone is not None:
            state |= {f"backbone.{name}": each for name, each in self.backbone.carried().items()}
        elif self.base is not None:
            state |= self.base.carried()
        provenance = self._with_calibration(self._provenance(state))
        self.destination.save(state, provenance, self._record())
        verdict = self.selection.verdict()
        summary = {"complete": True, "verdict": verdict, "provenance": asdict(provenance)}
        write_json(self.output_dir / "training.json", summary)
        self.checkpoint.unlink(missing_ok=True)
        logger.info("%s%s", "On phantoms: " if self.cohort.phantom else "", verdict)
        logger.info("Wrote %s. The logs are in %s.", self.destination.path, self.output_dir)
        raise_if_failed(
            sum(each.path is None for each in self.cohort.studies), self.output_dir / "splits.csv"
        )

    def _announce(self) -> None:
        recipe, device = self.settings.recipe, torch.device(self.selection.evaluator.state.device or "cpu")
        logger.info("Training with --recipe %s --epochs %d on %s.", recipe, self.settings.epochs, device)
        if recipe == "paper" and device.type == "cpu" and self.base is None:
            logger.warning(
                "This recipe is meant for a GPU, and can take weeks on a CPU; the bar will show the time "
                "left. For a quick trial on a coarse grid, add --recipe demo to each training command."
            )

    def _fingerprint(self) -> str:
        """Only the same config, studies, backbone and number of processes may resume a checkpoint."""
        config = {key: value for key, value in running_config().items() if key not in _NO_EFFECT_ON_RESULT}
        cohort = self.cohort
        studies = [
            [(each.path and each.path.name, each.label) for each in part]
            for part in (cohort.train, cohort.tune)
        ]
        described: list[Any] = [config, studies, self.base and self.base.provenance.sha256]
        described += [self.processes] if self.processes > 1 else []
        return text_digest(json.dumps(described, sort_keys=True, default=str))[:12]

    def _set_earlier_logs_aside(self) -> None:
        taken = [self.output_dir / name for name in _LOG_FILES if (self.output_dir / name).exists()]
        if not taken:
            return
        if taken[-1].name != "training.json":
            raise InputError(f"{taken[0]} would be overwritten; choose another --output_dir")
        if self.checkpoint.name not in taken[-1].read_text(encoding="utf-8"):
            aside = next_earlier_folder(self.output_dir)
            aside.mkdir(parents=True)
            for path in taken:
                path.rename(aside / path.name)

    def _provenance(self, state: dict[str, Tensor]) -> Provenance:
        sha256 = weights_digest(state)
        base = None if self.backbone is None else self.backbone.provenance
        return Provenance(
            bundle=self.bundle,
            backbone=self.architecture,
            channels=list(SEQUENCES),
            preparation=asdict(self.cohort.preparation),
            threshold=self.threshold,
            min_volume_mm3=self.min_volume_mm3,
            demo=self.demo,
            modality_dropout=self.modality_dropout,
            seed=self.seed,
            fold=self.cohort.fold,
            training={
                "studies": len(self.cohort.train),
                "cancers": sum(bool(study.label) for study in self.cohort.train),
                "tune_studies": len(self.cohort.tune),
                "kept_epoch": self.selection.epoch,
                "processes": self.processes,
                "settings": vars(self.settings),
            },
            versions={name: version(name) for name in ("cspca", "monai", "torch")},
            sha256=sha256,
            backbone_sha256=base.sha256 if base else sha256,
            extras={"shift": self._shift_reference()},
        )

    def _shift_reference(self) -> dict[str, Any]:
        paths = [study.path for study in self.cohort.train + self.cohort.tune if study.path]
        statistics = [shift.study_statistics(PreparedStudy.load(path)) for path in paths]
        return shift.reference(statistics, self.selection.scores.get("score", []))

    def _record(self) -> TrainingRecord:
        trained, tuned = identities(self.cohort.train), identities(self.cohort.tune)
        cohort = self.cohort
        held_out = identities(each for each in cohort.studies if cohort.splits[each.case.case_id] == "test")
        calibrated = []
        if self.base is not None and (inherited := self.base.record):
            trained.update(inherited.trained)
            tuned.update(inherited.tuned)
            held_out.update(inherited.held_out)
            calibrated = inherited.calibrated
        return TrainingRecord(
            cohort.digest, sorted(trained), sorted(tuned), self.selection.scores, sorted(held_out), calibrated
        )

    def _with_calibration(self, provenance: Provenance) -> Provenance:
        """A site's calibration holds as long as fine-tuning has changed nothing."""
        earlier = self.base and self.base.provenance
        if not earlier or earlier.bundle != provenance.bundle or "calibration" not in earlier.extras:
            return provenance
        if earlier.sha256 != provenance.sha256:
            logger.warning(
                "The weights have changed, so their calibration is dropped. Run `cspca calibrate` again."
            )
            return provenance
        extras = provenance.extras | {"calibration": earlier.extras["calibration"]}
        return replace(provenance, threshold=earlier.threshold, extras=extras)
