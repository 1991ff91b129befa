"""Run by a released commit's code in an empty folder: what a user of that release has on disk."""

import json
from importlib.util import find_spec
from pathlib import Path

import monai.bundle

from cspca.cli import main

EXACT = {"precision": "float32", "device": "cpu"}
TRAINING = {"recipe": "demo", "epochs": 1, **EXACT}


def cspca(*words):
    assert main(words) == 0


def run(bundle, name, **overrides):
    monai.bundle.run(config_file=f"bundles/{bundle}/configs/{name}.json", **overrides)


if __name__ == "__main__":
    cspca("init", ".")
    cspca("phantom", "cohort", "--n", "15", "--seed", "1")
    cspca("phantom", "unseen", "--n", "4", "--seed", "2")
    run("backbone_a2", "train", dataset_dir="cohort", **TRAINING, **{"recipes#demo#cancer_repeats": 1})
    run("p2a_refine", "train", dataset_dir="cohort", false_positive_above=0.02, **TRAINING)
    run("p2b_evidence", "train", dataset_dir="cohort", **TRAINING)
    for bundle in ("backbone_a2", "p2a_refine", "p2b_evidence"):
        run(bundle, "evaluate", dataset_dir="unseen", **EXACT)
    cspca(
        "calibrate", "runs/p2a_refine/evaluate", "--bundle=p2a_refine", "--sensitivity=.3", "--confidence=.5"
    )
    cspca("export", "p2a_refine", "--out", "whole.zip")
    cspca("export", "p2b_evidence", "--out", "head.zip", "--head_only")
    if Path(find_spec("cspca").origin).with_name("study").is_dir():
        settings = {"backbone": TRAINING | {"recipes::demo::cancer_repeats": 1}, "refinement": TRAINING}
        plan = {"dataset": "cohort", "settings": settings, "analyses": {"main": {"refinement": ["paper"]}}}
        Path("plan.json").write_text(json.dumps(plan))
        cspca("study", "plan.json", "--out", "study", "--bundles", "bundles", "--workers", "1")
