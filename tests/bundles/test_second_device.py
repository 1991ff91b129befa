"""Every workflow on a simulated second device, which refuses a tensor that was left on the CPU."""

import os
import subprocess
import sys

import pytest

from analysis.run import Run
from tests.bundles.installed import REPOSITORY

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
    common = {"device": "other", "num_workers": 0, "precision": "float32"}
    monai.bundle.run(config_file=config, **common | settings)

training = {"dataset_dir": "cohort", "recipe": "demo", "epochs": 1}
run("backbone_a2", "train", **training)
run("p2a_refine", "train", **training, objective="voxel", false_positive_above=0.02)
run("p2a_refine", "train", **training, loss={"_target_": "DiceCELoss", "softmax": True})
run("p2a_refine", "train", **training, **{"recipes#demo#views": 1})
run("p2b_evidence", "train", **training)
for device in ("other", "cpu"):
    for bundle in BUNDLES:
        places = {"dataset_dir": "unseen", "output_dir": f"{device}/{bundle}"}
        run(bundle, "evaluate", device=device, flip=bundle == "p2a_refine", **places)
model = cspca.load("bundles/p2b_evidence", device="other", threshold=0.01)
assert next(model.network.parameters()).device.type == "other"
images = {name: f"unseen/phantom-a2-0001/{name}.nii.gz" for name in ("t2w", "hbv", "adc")}
assert model.predict(**images).findings
for name in BACKBONES:
    build_backbone(name).to("other")(torch.ones(1, 3, 8, 32, 32, device="other")).sum().backward()
"""


def test_every_workflow_keeps_its_tensors_on_the_device_and_gives_the_cpus_scores(fresh, cohort, unseen):
    for name, folder in {"cohort": cohort, "unseen": unseen}.items():
        (fresh.folder / name).symlink_to(folder)
    done = subprocess.run(
        [sys.executable, "-m", "tests.second_device"],
        input=f"{STRICTNESS}\n{BUNDLES = }\n{WORKFLOWS}",
        cwd=fresh.folder,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    for bundle in BUNDLES:
        there, here = (Run.load(fresh.folder / device / bundle) for device in ("other", "cpu"))
        assert there.header.settings["device"] == "other"
        assert dict(there.cases["score"]) == pytest.approx(dict(here.cases["score"]), abs=0.01)
