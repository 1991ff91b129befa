"""Compare the refinement head's two recipes with moving the threshold, on the same frozen backbones.

python -m benchmarks.refinement WORK [--development] [--seeds 1 2]

Everything is measured on synthetic phantoms. What WORK already holds is not done again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from tqdm import tqdm

from analysis import metrics, picai
from analysis.comparison import compare_models
from analysis.decision import critical_threshold, min_voxels, regions_above, threshold_for_sensitivity
from analysis.files import write_json
from analysis.masks import dice
from analysis.prepared import PreparedStudy
from analysis.regions import lesions
from analysis.scan_map import probability_on_scan
from cspca.data.digests import text_digest
from cspca.networks import RefinedNetwork, build_backbone
from cspca.networks.allocator import reuse_freed_memory
from cspca.runner.bundles import BUNDLES
from cspca.simulator.cohort import write_phantoms
from cspca.weights import BackboneWithin, Weights
from cspca.workflows.cohorts import RunCohort
from cspca.workflows.inferer import FieldInferer, lesion_maps
from cspca.workflows.transforms import LoadStudyd, NormaliseSequencesd

# The protocol, fixed before any recipe was tuned. Training uses the built-in cohort and the demo settings.
SEEDS = (1, 2, 3, 4, 5)
"""Each trains a backbone, and then every head on it."""
SENSITIVITY = 0.94
"""Specificity and lesion sensitivity are read where each model flags this share of the cancers."""
DEVELOPMENT = {"a": (300, 7001), "b": (150, 7002)}
"""The number of phantoms and their seed, by site. These choose between ideas, and never train a head."""
TEST = {"a": (300, 9101), "b": (300, 9102)}
"""Measured once, when the recipe is final."""

SWEEP = "sweep"
HEADS = {"paper": ("--recipe=paper", "--epochs=6", "--learning_rate=0.0005"), "case_level": ()}
"""The overrides of each. Without any, it is the main command."""


def train(work: Path, seed: int, name: str, bundle: str, overrides: tuple[str, ...] = ()) -> Weights:
    """Run a config in a copy of its bundle, and note the CPU time beside it."""
    root = work / f"seed-{seed}" / name
    if not (weights := Weights(root)).path.exists():
        shutil.copytree(BUNDLES / bundle, root, ignore=shutil.ignore_patterns("models"), dirs_exist_ok=True)
        shutil.rmtree(work / "cache" / "features", ignore_errors=True)  # Each head pays for its own.
        settings = [f"--seed={seed}", f"--cache_dir={work / 'cache'}", f"--output_dir={root / 'run'}"]
        command = [
            sys.executable,
            "-m",
            "monai.bundle",
            "run",
            f"--config_file={root / 'configs/train.json'}",
        ]
        before = children_cpu_seconds()
        subprocess.run([*command, *settings, *overrides], check=True)
        (root / "cpu_seconds.txt").write_text(f"{children_cpu_seconds() - before:.1f}")
    return weights


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


@dataclass
class Results:
    """One model on one cohort, scored as an evaluation run is, without writing its maps."""

    min_volume_mm3: float
    threshold: float
    cases: list[tuple[PreparedStudy, np.ndarray, int]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    matches: list[picai.CaseMatches] = field(default_factory=list)
    dice: list[float] = field(default_factory=list)

    def add(self, study: PreparedStudy, logits: np.ndarray) -> None:
        min_size = min_voxels(study.grid.voxel_mm3, self.min_volume_mm3)
        self.cases.append((study, logits, min_size))
        self.scores.append(critical_threshold(logits, min_size))
        grids, lesion = (study.grid, study.scan_grid), study.scan_lesion()
        probability = probability_on_scan(logits, self.scores[-1], *grids, self.min_volume_mm3)
        self.matches.append(picai.match_lesions(probability, lesion))
        if lesion.any():
            found = probability > min(0.5, self.threshold)
            self.dice.append(float(dice(*map(np.count_nonzero, (found[lesion], found, lesion)))))

    def lesion_sensitivity(self, threshold: float) -> float:
        """The share of lesions that a detection touches."""
        touched = 0
        for study, logits, min_size in self.cases:
            found, _ = regions_above(logits, threshold, min_size)
            touched += sum(each.values(found).any() for each in lesions(study.lesion))
        return touched / sum(case.lesions for case in self.matches)

    def summary(self, labels: list[int]) -> dict[str, float]:
        matched = metrics.matched_point(metrics.operating_curve(self.scores, labels), SENSITIVITY)
        flagged = np.array(self.scores) > special.logit(self.threshold)
        return {
            "sensitivity": matched["sensitivity"],
            "specificity": matched["specificity"],
            "lesion_sensitivity": self.lesion_sensitivity(
                threshold_for_sensitivity(self.scores, labels, SENSITIVITY)
            ),
            "ap": picai.average_precision(self.matches),
            "dice": float(np.mean(self.dice)),
            "auroc": metrics.auroc(self.scores, labels),
            "sensitivity_as_stored": metrics.sensitivity(flagged, labels),
            "specificity_as_stored": metrics.specificity(flagged, labels),
        }


@torch.no_grad()
def measure(heads: dict[str, Weights], cohort: RunCohort) -> dict[str, Results]:
    """The bare backbone and each of its heads, from one pass of the backbone."""
    first = next(iter(heads.values()))
    networks = [
        each.load_into(RefinedNetwork(build_backbone(first.provenance.backbone))).eval()
        for each in heads.values()
    ]

    def predict(image: torch.Tensor) -> torch.Tensor:
        features = networks[0].backbone.features(image)
        return torch.cat([features.logits, *(features.logits + each.head(features) for each in networks)], 1)

    inferer = FieldInferer(first.preparation.field)
    models = {SWEEP: BackboneWithin(first)} | heads
    results = {
        name: Results(first.provenance.min_volume_mm3, each.provenance.threshold)
        for name, each in models.items()
    }
    for case in tqdm(cohort.items(), desc="Measuring", unit="study"):
        item = NormaliseSequencesd()(LoadStudyd()(case))
        maps = lesion_maps(inferer(item["image"][None], predict))
        for result, values in zip(results.values(), maps, strict=True):
            result.add(item["study"], first.decision()(values, item["study"]).log_odds)
    return results


def measured(work: Path, site: str, size: int, seed: int, heads: dict[str, Weights]) -> dict[str, Any]:
    """Each model's metrics and case scores on unseen phantoms, kept under the weights that gave them."""
    weights = heads["paper"]
    digest = text_digest("".join(each.provenance.sha256 for each in heads.values()))[:12]
    path = work / "results" / f"{site}{seed}-{size}-{digest}.json"
    if not path.exists():
        folder = work / f"phantoms-{site}{seed}"
        if not (folder / "manifest.csv").exists():
            write_phantoms(folder, size, seed, site)
        cohort = RunCohort(folder, work / "cache", weights, None, allow_demo_weights=False, unseen_only=True)
        labels, results = [study.label for study in cohort.studies], measure(heads, cohort)
        content = {
            "labels": labels,
            "patients": [study.case.patient_id for study in cohort.studies],
            "scores": {name: each.scores for name, each in results.items()},
            "metrics": {name: each.summary(labels) for name, each in results.items()},
        }
        write_json(path, content)
    return json.loads(path.read_text())


def gains(runs: dict[int, dict[str, Any]]) -> pd.DataFrame:
    """Paired gains in matched specificity: over all seeds with an interval, and for each seed."""
    first, rows = next(iter(runs.values())), []
    for pair in [*((SWEEP, name) for name in HEADS), tuple(HEADS)]:
        scores = ([run["scores"][name] for run in runs.values()] for name in pair)
        gain = compare_models(*scores, first["labels"], first["patients"], SENSITIVITY).gain
        row = {"model": pair[1], "over": pair[0], "gain": gain.value, "low": gain.low, "high": gain.high}
        for seed, run in runs.items():
            before, after = (run["metrics"][name]["specificity"] for name in pair)
            row[f"seed {seed}"] = after - before
        rows.append(row)
    return pd.DataFrame(rows)


def training_row(seed: int, name: str, weights: Weights) -> dict[str, Any]:
    seconds = float((weights.bundle_root / "cpu_seconds.txt").read_text())
    kept = weights.provenance.training["kept_epoch"]
    return {"seed": seed, "model": name, "cpu_seconds": seconds, "kept_epoch": kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK", help="for phantoms, weights and results")
    parser.add_argument("--development", action="store_true", help="leave the test phantoms unseen")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="default: the protocol's five")
    arguments = parser.parse_args()
    work, cohorts = arguments.work, DEVELOPMENT if arguments.development else TEST
    reuse_freed_memory()

    trainings, runs = [], defaultdict(dict)
    for seed in arguments.seeds:
        train(work, seed, "backbone_a2", "backbone_a2")
        heads = {name: train(work, seed, name, "p2a_refine", flags) for name, flags in HEADS.items()}
        trainings += [training_row(seed, *each) for each in heads.items()]
        for site, phantoms in cohorts.items():
            runs[site][seed] = measured(work, site, *phantoms, heads)

    print("Measured on synthetic phantoms: not a clinical result.\n")
    print(pd.DataFrame(trainings).pivot(index="model", columns="seed").to_string())
    for site, by_seed in runs.items():
        means = sum(pd.DataFrame(run["metrics"]) for run in by_seed.values()) / len(by_seed)
        print(f"\nSite {site}, {cohorts[site][0]} phantoms, mean of {len(by_seed)} seeds")
        print(means.round(3).to_string(), gains(by_seed).round(3).to_string(index=False), sep="\n\n")


if __name__ == "__main__":
    main()
