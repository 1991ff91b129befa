import logging
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import SimpleITK as sitk
import torch

from cspca.data.cohort import PreparedCase
from cspca.data.dataset import load_dataset
from cspca.glands.shipped import SHIPPED_WEIGHTS, shipped_finder
from cspca.simulator.cohort import write_phantoms
from cspca.workflows.gland_training import train_gland_finder

SETTINGS = {
    "epochs": 100,
    "max_steps": 25,
    "crop": (24, 64, 64),
    "learning_rate": 3e-4,
    "seed": 0,
    "device": "cpu",
}


def test_a_cohorts_own_way_of_outlining_is_learned_from_the_shipped_finder(tmp_path, caplog):
    cases = load_dataset(write_phantoms(tmp_path, 7, seed=22))
    for case in cases:  # This site draws some 4 mm wider.
        gland = sitk.ReadImage(case.gland.path) > 0
        radius = [round(4 / mm) for mm in gland.GetSpacing()]
        sitk.WriteImage(sitk.BinaryDilate(gland, radius), case.gland.path)
    studies = [PreparedCase(case, None) for case in cases]
    shipped = shipped_finder().digest
    with caplog.at_level(logging.INFO, "cspca"):
        finder = train_gland_finder(SimpleNamespace(train=studies[:4], tune=studies[4:]), **SETTINGS)
    before, after = map(float, re.findall(r"\d\.\d{3}", caplog.text))
    assert after > before + 0.03
    assert finder.digest != shipped == shipped_finder().digest

    phantoms = [replace(each, phantom=True) for each in studies]
    assert (
        train_gland_finder(SimpleNamespace(train=phantoms[:4], tune=phantoms[4:]), **SETTINGS).digest
        == shipped
    )


def test_the_documented_command_rebuilds_weights_of_the_shipped_form(tmp_path):
    command = [sys.executable, "-m", "cspca.glands.rebuild", "--steps", "2", "--out", tmp_path / "finder.pt"]
    subprocess.run(command, check=True)
    rebuilt, shipped = (torch.load(path, weights_only=True) for path in (command[-1], SHIPPED_WEIGHTS))
    assert {name: (each.shape, each.dtype) for name, each in rebuilt.items()} == {
        name: (each.shape, each.dtype) for name, each in shipped.items()
    }
