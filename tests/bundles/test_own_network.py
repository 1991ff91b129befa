"""The overlay configs in docs/networks.md, run as they are printed."""

import json
import re
from contextlib import chdir
from pathlib import Path

import monai.bundle
import pytest
import torch

from cspca.weights import Weights
from tests.bundles.site import QUICK, refused, table

MANUAL = (Path(__file__).parents[2] / "docs" / "networks.md").read_text(encoding="utf-8")
OWN, ADOPT = re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture
def run(fresh, cohort):
    (fresh.folder / "own.json").write_text(OWN)
    (fresh.folder / "adopt.json").write_text(ADOPT)

    def run(bundle, name, overlays=("own.json",), **overrides):
        with chdir(fresh.folder):
            configs = [fresh.config(bundle, name), *overlays]
            monai.bundle.run(config_file=configs, dataset_dir=cohort, **overrides)
        return fresh.folder / "runs" / bundle / name

    return run


def test_both_heads_train_and_run_on_a_dynunet(fresh, run):
    run("backbone_a2", "train", **QUICK)
    run("p2a_refine", "train", false_positive_above=0.02, **QUICK)
    run("p2b_evidence", "train", **QUICK)
    bare, refined = (table(run(each, "evaluate") / "cases.csv") for each in ("backbone_a2", "p2a_refine"))
    assert set(refined["status"]) == {"ok"}
    assert list(refined["bare_score"]) == pytest.approx(list(bare["score"]), abs=1e-4)
    assert set(table(run("p2b_evidence", "evaluate") / "cases.csv")["status"]) == {"ok"}
    assert Weights(fresh.folder / "bundles" / "p2a_refine").provenance.backbone == "my_dynunet"
    assert fresh.state("p2a_refine")["head.project_dec3.weight"].shape[:2] == (32, 32)

    with refused("second --config_file"):
        run("p2a_refine", "evaluate", overlays=())
    with refused("other decoder_layers or channels"):
        run("p2a_refine", "evaluate", **{"backbone_def#channels": ["t2w", "hbv", "adc"]})


def test_trained_weights_are_adopted_unchanged(fresh, run):
    mine = monai.bundle.ConfigParser(json.loads(OWN)).get_parsed_content("backbone_def#network").state_dict()
    torch.save(mine, fresh.folder / "my_weights.pt")
    run("backbone_a2", "train", overlays=("own.json", "adopt.json"), **QUICK)
    (fresh.folder / "my_weights.pt").unlink()
    run("p2a_refine", "train", false_positive_above=0.02, **QUICK)
    stored = fresh.state("p2a_refine")
    assert all(torch.equal(stored[f"backbone.network.{name}"], each) for name, each in mine.items())
