"""The Python API: a trained bundle as an object that scores one study at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import SimpleITK as sitk
import torch
from monai.bundle import ConfigParser

from analysis.endings import causes
from analysis.errors import InputError
from analysis.prepared import PreparedStudy
from cspca.data.dataset import load_dataset
from cspca.data.manifest import Case
from cspca.data.preparation import prepare_study
from cspca.data.sources import Source
from cspca.evidence.findings import explain_findings
from cspca.evidence.pooling import KeepFeatures
from cspca.glands.zones import with_zones
from cspca.networks.devices import check_device
from cspca.results.result import Result
from cspca.runner.bundles import find_bundle
from cspca.weights import TrainedModel
from cspca.workflows.inferer import lesion_maps
from cspca.workflows.outputs import run_threshold
from cspca.workflows.settings import flag

__all__ = ["Model", "Result", "load"]

Image: TypeAlias = str | PathLike[str] | sitk.Image


def load(
    bundle: str | PathLike[str],
    allow_demo_weights: bool = False,
    device: str | torch.device | None = None,
    *,
    threshold: float | None = None,
    precision: str | None = None,
    weights_file: Any = None,
    flip: bool | None = None,
    allow_missing_sequences: bool | None = None,
) -> "Model":
    """The trained model of a bundle's folder. Each setting is the one of that name in its `inference.json`.

    Raises `InputError` for anything that the caller can mend.
    """
    with _plain_errors():
        folder = find_bundle(Path(bundle).expanduser())
        if device is not None:
            check_device(device)
        settings = {
            "bundle_root": folder,
            "allow_demo_weights": allow_demo_weights,
            "device": device,
            "threshold": threshold,
            "precision": precision,
            # A config would read `#` and `@` in text, but leaves a path alone.
            "weights_file": Path(weights_file) if isinstance(weights_file, str) else weights_file,
            "flip": flip,
            "allow_missing_sequences": allow_missing_sequences,
        }
        config = ConfigParser(ConfigParser.load_config_file(folder / "configs/inference.json"))
        config.update({name: value for name, value in settings.items() if value is not None})
        return Model(config)


class Model:
    """What `load` returns. It runs the parts that the bundle's own `inference.json` builds."""

    def __init__(self, config: ConfigParser) -> None:
        part = config.get_parsed_content
        self.weights: TrainedModel = part("weights")
        self.decision = self.weights.decision(run_threshold(self.weights, part("threshold")))
        self.device = torch.device(part("device"))
        self.network = part("network").eval()
        self._preprocessing, self._inferer = part("preprocessing"), part("evaluator::inferer")
        self._allow_demo_weights = flag("allow_demo_weights", part("allow_demo_weights"))
        consent = flag("allow_missing_sequences", part("allow_missing_sequences", default=False))
        self._gaps = self.weights.gaps.with_consent(consent)

    def __repr__(self) -> str:
        demo = ", demo weights" if self.weights.provenance.demo else ""
        return f"<cspca model {self.weights.provenance.title} on {self.device}{demo}>"

    def predict(
        self,
        study: str | PathLike[str] | None = None,
        *,
        t2w: Image | None = None,
        hbv: Image | None = None,
        adc: Image | None = None,
        gland: Image | None = None,
    ) -> Result:
        """Score a folder or zip with one DICOM `study`, or else the named images. Nothing is written.

        An image is a path, as in a manifest's cell, or a SimpleITK image. Beside a `study`, it takes the
        place of that study's own. Raises `InputError` for a study that the command line would mark as failed.
        """
        given = {"t2w": t2w, "hbv": hbv, "adc": adc, "gland": gland}
        with _plain_errors():
            case = Case("study") if study is None else _only_case(Path(study).expanduser())
            sources: Any = {name: _source(name, image) for name, image in given.items() if image is not None}
        return self.predict_case(replace(case, **sources))

    def predict_case(self, case: Case) -> Result:
        """Score one of the cases that `cspca.data.dataset.load_dataset` gives."""
        with _plain_errors():
            unlabelled = replace(case, lesion=None, label=None)
            study = prepare_study(unlabelled, self.weights.preparation, gaps=self._gaps)
            self.weights.refuse_real_scans([] if study.phantom else [str(case.t2w)], self._allow_demo_weights)
            return self._result(study)

    @torch.no_grad()
    def _result(self, study: PreparedStudy) -> Result:
        item = self._preprocessing({"study": study, "preparation": self.weights.preparation})
        logits = self._inferer(item["image"][None].to(self.device), self.network)
        explain = None
        if isinstance(self._inferer, KeepFeatures):
            explain = partial(explain_findings, self.network.head, study, self._inferer.features)
        verdict = self.decision(lesion_maps(logits)[0], study, with_zones(study, explain))
        return Result(verdict, self.weights.provenance)


def _only_case(path: Path) -> Case:
    cases = load_dataset(path)
    if len(cases) != 1:
        raise InputError(f"{path}: holds {len(cases)} studies, and predict takes one")
    return cases[0]


def _source(name: str, image: Image) -> Source:
    if isinstance(image, sitk.Image):
        return Source(Path(f"the {name} image"), image=image)
    if not isinstance(image, str | PathLike):
        raise InputError(f"{name} must be a path or a SimpleITK image, not {type(image).__name__}")
    return Source.from_cell(str(Path(image).expanduser()), Path())


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise our own error without MONAI's around it, and name settings as Python does."""
    try:
        yield
    except (InputError, RuntimeError) as error:
        if (own := next((cause for cause in causes(error) if isinstance(cause, InputError)), None)) is None:
            raise
        own.args = (re.sub(r"--(allow_\w+) true", r"\1=True in cspca.load", str(own)),)
        raise own from own.__cause__
