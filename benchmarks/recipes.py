"""Race the backbone's recipes against the real nnU-Net v2, on the same phantoms, grid and cores.

make nnunet-env
python -m benchmarks.recipes WORK [--minutes 20] [--only nnunet robust paper] [--real MANIFEST]

Ours get half of nnU-Net's training time. What WORK already holds is not done again.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.bundle import ConfigWorkflow
from scipy import special
from tqdm import tqdm

from analysis import picai
from analysis.files import write_json
from analysis.prepared import SEQUENCES, PreparedStudy
from benchmarks.nnunet_peer import DATASET
from cspca.data.cohort import prepare_cohort
from cspca.data.dataset import load_dataset
from cspca.data.preparation import Preparation
from cspca.networks import build_backbone
from cspca.networks.allocator import reuse_freed_memory
from cspca.runner.bundles import BUNDLES
from cspca.simulator.cohort import write_phantoms
from cspca.weights import Weights
from cspca.workflows.cohorts import TrainingCohort
from cspca.workflows.inferer import FieldInferer, lesion_maps
from cspca.workflows.transforms import NormaliseSequencesd

# The protocol. Training uses fold 0 of the built-in cohort, which is of site a.
GRID = Preparation(spacing_mm=(3.0, 1.5, 1.5), field=(24, 48, 48))
TEST = {"a": (150, 9201), "b": (80, 9202), "c": (80, 9203)}
"""The number of phantoms and their seed, by site."""
NNUNET_PYTHON = Path(".venv-nnunet/bin/python")
_TIMED_STEPS = 12

Studies = dict[str, dict[str, Path]]
Detector = Callable[[str, PreparedStudy], np.ndarray]


def prepared_tests(work: Path, real: Path | None) -> Studies:
    datasets = {site: work / f"phantoms-{site}" for site in TEST}
    for site, folder in datasets.items():
        if not (folder / "manifest.csv").exists():
            write_phantoms(folder, *TEST[site], site)
    cohorts = {
        name: prepare_cohort(load_dataset(dataset), GRID, work / "cache", log_warnings=False)
        for name, dataset in (datasets | ({"real": real} if real else {})).items()
    }
    return {
        name: {each.case.case_id: each.path for each in studies if each.path}
        for name, studies in cohorts.items()
    }


def image_of(study: PreparedStudy) -> np.ndarray:
    return np.stack([study.signal[name] for name in SEQUENCES])


def nnunet(work: Path, seconds: float, tests: Studies) -> tuple[Detector, dict[str, Any]]:
    """It gets our prepared fields, so it too is spared the search for the gland."""
    folder, cohort = work / "nnunet", TrainingCohort(None, work / "cache", GRID, 0, 0.15)
    raw = folder / "raw" / DATASET
    for each in cohort.train + cohort.tune:
        study, name = PreparedStudy.load(each.path), each.case.case_id
        for channel, signal in enumerate(image_of(study)):
            study.grid.write_nifti(raw / "imagesTr" / f"{name}_{channel:04}.nii.gz", signal)
        study.grid.write_nifti(raw / "labelsTr" / f"{name}.nii.gz", (study.lesion > 0).astype(np.uint8))
    description = {
        # The name CT gives the ADC one scale for the whole cohort, as in PI-CAI's own nnU-Net.
        "channel_names": {"0": "T2W", "1": "HBV", "2": "CT"},
        "labels": {"background": 0, "lesion": 1},
        "numTraining": len(cohort.train + cohort.tune),
        "file_ending": ".nii.gz",
    }
    write_json(raw / "dataset.json", description)
    parts = {"train": cohort.train, "val": cohort.tune}
    split = {name: [each.case.case_id for each in part] for name, part in parts.items()}
    (folder / "splits_final.json").write_text(json.dumps([split]))
    (inputs := folder / "inputs").mkdir(exist_ok=True)
    for studies in tests.values():
        for name, path in studies.items():
            np.savez(
                inputs / f"{name}.npz", image=image_of(PreparedStudy.load(path)), spacing=GRID.spacing_mm
            )
    peer = Path(__file__).with_name("nnunet_peer.py")
    subprocess.run([NNUNET_PYTHON, "-P", peer, folder, str(seconds)], check=True)
    training = json.loads((folder / "training.json").read_text())
    return lambda name, study: np.load(inputs / f"{name}.npy") * study.inside, training


def ours(work: Path, recipe: str, seconds: float) -> tuple[Detector, dict[str, Any]]:
    """The shipped recipe on the race's grid, for as many epochs as fit."""
    root = work / recipe
    if not (root / "training.json").exists():
        shutil.copytree(
            BUNDLES / "backbone_a2", root, ignore=shutil.ignore_patterns("models"), dirs_exist_ok=True
        )
        config = root / "configs" / "train.json"
        settings = {"recipe": recipe, "cache_dir": str(work / "cache"), "output_dir": str(root / "run")}
        settings |= {
            f"recipes#{recipe}#{name}": list(getattr(GRID, name)) for name in ("spacing_mm", "field")
        }
        step_seconds, steps = _time_a_step(config, settings)
        epochs = max(1, round(0.93 * seconds / step_seconds / steps))  # The rest is for the tune set.
        stored = json.loads(config.read_text())["recipes"][recipe]
        warmup = max(stored["warmup_epochs"] * epochs / stored["epochs"], 20 / steps)
        settings |= {"epochs": epochs, f"recipes#{recipe}#warmup_epochs": warmup}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        start = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "monai.bundle", "run", f"--config_file={config}", *flags], check=True
        )
        write_json(root / "training.json", {"seconds": time.monotonic() - start, "steps": epochs * steps})
    weights = Weights(root)
    network = weights.load_into(build_backbone(weights.provenance.backbone)).eval()

    @torch.no_grad()
    def detect(_name: str, study: PreparedStudy) -> np.ndarray:
        item = NormaliseSequencesd()({"study": study, "preparation": weights.preparation})
        values = lesion_maps(FieldInferer(GRID.field)(item["image"][None], network))[0]
        return special.expit(weights.decision()(values, study).log_odds)

    return detect, json.loads((root / "training.json").read_text())


def _time_a_step(config: Path, settings: dict[str, Any]) -> tuple[float, int]:
    parser = ConfigWorkflow(str(config), **settings).parser
    parser.parse()
    loader, network, inferer, loss, optimizer = map(
        parser.get_parsed_content, ("train#dataloader", "network", "train#inferer", "loss", "optimizer")
    )
    times = []
    for _, batch in zip(range(_TIMED_STEPS), cycle(loader)):
        loss(inferer(batch["image"], network), batch["label"]).backward()
        optimizer.step()
        times.append(time.monotonic())
    return float(np.mean(np.diff(times)[2:])), len(loader)


def measured(detect: Detector, studies: dict[str, Path]) -> dict[str, float]:
    matches, on_the_cancer = [], []
    for name, path in tqdm(studies.items(), desc="Measuring", unit="study"):
        study = PreparedStudy.load(path)
        probability, lesion = study.scan_grid.take(detect(name, study), study.grid), study.scan_lesion()
        matches.append(picai.match_lesions(probability, lesion))
        on_the_cancer += [lesion.flat[probability.argmax()]] * bool(lesion.any())
    return {
        "studies": len(studies),
        "picai_score": picai.picai_score(matches),
        "auroc": picai.picai_auroc(matches),
        "ap": picai.average_precision(matches),
        "peak_on_cancer": float(np.mean(on_the_cancer)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK", help="for phantoms, weights and results")
    parser.add_argument("--minutes", type=float, default=20, help="nnU-Net's training time")
    parser.add_argument("--only", nargs="*", default=("nnunet", "robust", "paper"))
    parser.add_argument("--real", type=Path, metavar="MANIFEST", help="real studies with lesion masks")
    arguments = parser.parse_args()
    work, seconds = arguments.work.resolve(), 60 * arguments.minutes
    reuse_freed_memory()
    tests = prepared_tests(work, arguments.real)
    for name in arguments.only:
        detect, training = nnunet(work, seconds, tests) if name == "nnunet" else ours(work, name, seconds / 2)
        rows = [
            {"site": site, "model": name, **training, **measured(detect, each)}
            for site, each in tests.items()
        ]
        write_json(work / f"results-{name}.json", {"rows": rows})
    if rows := [row for path in work.glob("results-*.json") for row in json.loads(path.read_text())["rows"]]:
        print("Trained on synthetic phantoms: not a clinical result.\n")
        print(pd.DataFrame(rows).set_index(["site", "model"]).sort_index().round(3).to_string())


if __name__ == "__main__":
    main()
