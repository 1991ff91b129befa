"""Every workflow on a second device, against the CPU.

CSPCA_TEST_DEVICE names a real one, as `make gpu-check` does. Otherwise it is simulated, and refuses a
tensor that was left on the CPU.
"""

import os
import subprocess
import sys

import pytest

from analysis.run import Run
from tests.bundles.installed import REPOSITORY

REAL_DEVICE = os.environ.get("CSPCA_TEST_DEVICE")
DEVICE = REAL_DEVICE or "other"
BUNDLES = ("backbone_a2", "p2a_refine", "p2b_evidence")
STRICTNESS = """
import pytest, torch
there = torch.ones(2, device="other")
for slip in (lambda: there + torch.ones(2), lambda: there.numpy(), lambda: torch.ones(2)[there > 0]):
    with pytest.raises((RuntimeError, TypeError)):
        slip()
"""
WORKFLOWS = """
import cspca, monai.bundle, torch
from cspca.networks import BACKBONES, build_backbone

def run(bundle, name, **settings):
    config = f"bundles/{bundle}/configs/{name}.json"
    monai.bundle.run(config_file=config, **{"device": DEVICE} | COMMON | settings)

training = {"dataset_dir": "cohort", "recipe": "demo", "epochs": 1}
run("backbone_a2", "train", **training)
run("p2a_refine", "train", **training, objective="voxel", false_positive_above=0.02)
run("p2a_refine", "train", **training, loss={"_target_": "DiceCELoss", "softmax": True})
run("p2a_refine", "train", **training, **{"recipes#demo#views": 1})
run("p2b_evidence", "train", **training)
ways = {"cpu": {"device": "cpu", "precision": "float32"}, "exact": {"precision": "float32"}, "default": {}}
for way, settings in ways.items():
    for bundle in BUNDLES:
        places = {"dataset_dir": "unseen", "output_dir": f"{way}/{bundle}"}
        run(bundle, "evaluate", flip=bundle == "p2a_refine", **places, **settings)
model = cspca.load("bundles/p2b_evidence", device=DEVICE, threshold=0.01)
assert next(model.network.parameters()).device.type == torch.device(DEVICE).type
images = {name: f"unseen/phantom-a2-0001/{name}.nii.gz" for name in ("t2w", "hbv", "adc")}
assert model.predict(**images).findings
for name in BACKBONES:
    build_backbone(name).to(DEVICE)(torch.ones(1, 3, 8, 32, 32, device=DEVICE)).sum().backward()
"""


def test_every_workflow_keeps_its_tensors_on_the_device_and_gives_the_cpus_scores(fresh, cohort, unseen):
    for name, folder in {"cohort": cohort, "unseen": unseen}.items():
        (fresh.folder / name).symlink_to(folder)
    if REAL_DEVICE:
        words, start = ["-c", "import sys; exec(sys.stdin.read())"], "COMMON = {}"
    else:
        words, start = ["-m", "tests.second_device"], f"{STRICTNESS}COMMON = {{'num_workers': 0}}"
    done = subprocess.run(
        [sys.executable, *words],
        input=f"{start}\n{DEVICE = }\n{BUNDLES = }\n{WORKFLOWS}",
        cwd=fresh.folder,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    for bundle in BUNDLES:
        here = Run.load(fresh.folder / "cpu" / bundle)
        for way, log_odds in {"exact": 0.01, "default": 0.3}.items():
            there = Run.load(fresh.folder / way / bundle)
            assert there.header.settings["device"] == DEVICE
            assert dict(there.cases["score"]) == pytest.approx(dict(here.cases["score"]), abs=log_odds)
