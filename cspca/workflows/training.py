"""The start and the end of a training run: its folder, and the weights that it leaves in the bundle."""

import json
import logging
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from analysis import shift
from analysis.errors import InputError
from analysis.files import write_json, write_table
from analysis.folders import claim, keep_aside, release
from analysis.prepared import SEQUENCES, PreparedStudy
from analysis.verdict import EVEN_ODDS
from cspca.data.digests import text_digest
from cspca.glands.finder import GlandFinder
from cspca.networks.base import GLAND_FINDER, weights_digest
from cspca.networks.design import AdoptedName
from cspca.runner.config import RunningConfig
from cspca.runner.described import NO_EFFECT_ON_RESULT, described_config, network_settings, trainer_settings
from cspca.runner.overrides import refuse_idle_recipes
from cspca.weights import Weights
from cspca.weights.fingerprints import Fingerprints
from cspca.weights.provenance import Provenance, extras_for
from cspca.weights.record import TrainingRecord, identities
from cspca.workflows import ranks
from cspca.workflows.cohorts import TrainingCohort, raise_if_failed
from cspca.workflows.inferer import precision_in_effect, scale_loss_in_float16
from cspca.workflows.selection import Selection
from cspca.workflows.settings import number_from
from cspca.workflows.transforms import RandModalityDropoutd

logger = logging.getLogger(__name__)

_LOG_FILES = ("metrics.csv", "curves.png", "samples.png", "splits.csv", "training.json")


@dataclass(eq=False)
class Training:
    """`bundle` and `architecture` name what is trained. A head also gives its `backbone`'s weights.

    `start_from` is the weights being fine-tuned, if any. A null `threshold` is set on the tune set.
    """

    bundle: str
    architecture: str
    output_dir: Path
    destination: Weights
    cohort: TrainingCohort
    selection: Selection
    settings: SimpleNamespace
    seed: int
    threshold: float | None
    min_volume_mm3: float
    modality_dropout: float
    backbone: Weights | None = None
    start_from: Weights | None = None

    def __post_init__(self) -> None:
        self.config = RunningConfig.find()
        refuse_idle_recipes(self.config, self.settings.recipe)
        self.min_volume_mm3 = number_from("min_volume_mm3", self.min_volume_mm3, 0)
        self.base = self.start_from or self.backbone
        self.demo = self.cohort.phantom or (self.base is not None and self.base.provenance.demo)
        self.processes = ranks.count()
        self.device = torch.device(self.selection.evaluator.state.device or "cpu")
        self.checkpoint = self.output_dir / f"checkpoint-{self._checkpoint_digest()}.pth"

    def start(self) -> None:
        self._open_folder()
        scale_loss_in_float16(self.config, self.device)

    @ranks.once
    def _open_folder(self) -> None:
        if self.cohort.preparation.intake and self.bundle == "p2a_refine" and self.settings.batch_size > 1:
            raise InputError("an adopted model reads whole scans, which differ in size; use --batch_size 1")
        self.destination.refuse_demo_over_real(self.demo)
        if isinstance(self.architecture, AdoptedName) and self.backbone is None:
            raise InputError(f"{self.destination} is an adopted model; to replace it, name a --recipe")
        self.destination.refuse_if_unwritable()
        self.lock = claim(self.output_dir)
        for other in set(self.output_dir.glob("checkpoint-*.pth")) - {self.checkpoint}:
            logger.warning("%s is from other settings or data. It is kept, and not resumed.", other)
        self._set_earlier_logs_aside()
        write_json(self.output_dir / "training.json", {"complete": False, "checkpoint": self.checkpoint.name})
        write_table(self.output_dir / "splits.csv", self.cohort.table())
        self._announce()

    @ranks.once
    def finish(self, gland_finder: GlandFinder | None = None) -> None:
        """Without a new `gland_finder`, that of the weights built on is kept."""
        state = self.selection.evaluator.network.state_dict() | self.selection.parameters
        if gland_finder is not None:
            state |= gland_finder.network.state_dict(prefix=GLAND_FINDER)
        elif self.backbone is not None:
            state |= {
                f"backbone.{name}": tensor for name, tensor in self.backbone.gland_finder_tensors().items()
            }
        elif self.base is not None:
            state |= self.base.gland_finder_tensors()
        provenance, record = self._provenance(state), self._record()
        with self.destination.held() as stored:
            provenance, record = self._with_calibration(provenance, record, stored)
            self.destination.save(state, provenance, record)
        verdict = self.selection.verdict()
        summary = {"complete": True, "verdict": verdict, "provenance": asdict(provenance)}
        write_json(self.output_dir / "training.json", summary)
        self.checkpoint.unlink(missing_ok=True)
        release(self.lock)
        logger.info("%s%s", "On phantoms: " if self.cohort.phantom else "", verdict)
        logger.info("It flags a study above a probability of %.3g.", provenance.threshold)
        logger.info("Wrote %s. The logs are in %s.", self.destination.path, self.output_dir)
        raise_if_failed(
            sum(study.path is None for study in self.cohort.studies), self.output_dir / "splits.csv"
        )

    def _announce(self) -> None:
        recipe, device = self.settings.recipe, self.device
        epochs = self.config.parser.get_parsed_content(
            "train::trainer::max_epochs", default=self.settings.epochs
        )
        logger.info("Training with --recipe %s --epochs %d on %s.", recipe, epochs, device)
        if recipe != "demo" and device.type == "cpu" and self.base is None:
            logger.warning(
                "This recipe is meant for a GPU, and can take days on a CPU; the bar will show the time "
                "left. For a quick trial on a coarse grid, add --recipe demo to each training command."
            )

    def _checkpoint_digest(self) -> str:
        """Only the same config, studies, backbone and number of processes may resume a checkpoint."""
        config = {key: value for key, value in self.config.content.items() if key not in NO_EFFECT_ON_RESULT}
        cohort = self.cohort
        studies = [
            [(study.path and study.path.name, study.label) for study in part]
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
            keep_aside(self.output_dir, taken)
            for path in taken:
                path.unlink()

    def _provenance(self, state: dict[str, Tensor]) -> Provenance:
        sha256 = weights_digest(state)
        base = None if self.backbone is None else self.backbone.provenance
        dropout = self._modality_dropout_in_effect()
        settings = vars(self.settings) | trainer_settings(self.config)
        settings |= precision_in_effect(self.config, self.device)
        settings |= {"modality_dropout": dropout} if "modality_dropout" in settings else {}
        scans = Fingerprints.of(self.cohort.train, self.cohort.tune)
        scans = scans | self.base.fingerprints if self.base else scans
        scans = replace(scans, complete=False) if self.config.starts_from_a_file else scans
        inherited_threshold = self.base.provenance.threshold if self.base else EVEN_ODDS
        own_thresholds = {"bare_threshold": base.threshold} if base and self.threshold is None else {}
        return Provenance(
            bundle=self.bundle,
            backbone=self.architecture,
            channels=list(SEQUENCES),
            preparation=self.cohort.preparation.stored(),
            threshold=self.threshold or self.selection.threshold or inherited_threshold,
            min_volume_mm3=self.min_volume_mm3,
            demo=self.demo,
            modality_dropout=dropout,
            seed=self.seed,
            fold=self.cohort.fold,
            training={
                "studies": len(self.cohort.train),
                "cancers": sum(bool(study.label) for study in self.cohort.train),
                "tune_studies": len(self.cohort.tune),
                "kept_epoch": self.selection.epoch,
                "processes": self.processes,
                "settings": settings,
                "config": described_config(self.config),
            },
            versions={name: version(name) for name in ("cspca", "monai", "torch")},
            sha256=sha256,
            backbone_sha256=base.sha256 if base else sha256,
            extras={
                "shift": self._shift_reference(),
                "scans": scans.stored(),
                **own_thresholds,
                **extras_for(state),
            },
        )

    def _modality_dropout_in_effect(self) -> float:
        if self.backbone is not None or self.config.built("train::dataset") is None:
            return self.modality_dropout
        steps = self.config.transforms("train::dataset", RandModalityDropoutd)
        return max((step.prob for step in steps), default=0.0)

    def _shift_reference(self) -> dict[str, Any]:
        paths = [study.path for study in self.cohort.train + self.cohort.tune if study.path]
        statistics = [shift.study_statistics(PreparedStudy.load(path)) for path in paths]
        return shift.reference(statistics, self.selection.scores.get("score", []))

    def _record(self) -> TrainingRecord:
        trained, tuned = identities(self.cohort.train), identities(self.cohort.tune)
        cohort = self.cohort
        held_out = identities(
            study for study in cohort.studies if cohort.splits[study.case.case_id] == "test"
        )
        calibrated, folds = [], []
        if self.base is not None and (inherited := self.base.record):
            trained.update(inherited.trained)
            tuned.update(inherited.tuned)
            held_out.update(inherited.held_out)
            calibrated, folds = inherited.calibrated, inherited.folds
        return TrainingRecord(
            cohort=cohort.digest,
            trained=sorted(trained),
            tuned=sorted(tuned),
            tune_scores=self.selection.scores,
            held_out=sorted(held_out),
            calibrated=calibrated,
            partial=self.config.starts_from_a_file or not (self.base is None or self.base.has_whole_record),
            network=network_settings(self.config.content),
            folds=folds,
        )

    def _with_calibration(
        self, provenance: Provenance, record: TrainingRecord, stored: Weights | None
    ) -> tuple[Provenance, TrainingRecord]:
        """A site's calibration holds as long as the weights are unchanged. It may be newer than this run."""
        is_dropped = False
        for earlier in filter(None, (stored, self.base)):
            if earlier.provenance.bundle == self.bundle and (calibration := earlier.provenance.calibration):
                if earlier.provenance.sha256 == provenance.sha256:
                    patients = earlier.record.calibrated if earlier.record else []
                    return provenance.calibrated(calibration), replace(record, calibrated=patients)
                is_dropped = True
        if is_dropped:
            logger.warning(
                "The weights have changed, so their calibration is dropped; it stays with the earlier "
                "weights. Run `cspca calibrate` again."
            )
        return provenance, record
