"""The overlay configs in docs/reference/networks.md, run as they are printed."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import monai.bundle
import pytest
import torch

from cspca.cli import main
from cspca.weights import Weights
from tests.bundles.site import QUICK, WITHOUT_EPOCHS, Site, refused, table

MANUAL = (Path(__file__).parents[2] / "docs/reference/networks.md").read_text(encoding="utf-8")
(OWN,) = re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL)
ADOPT = json.dumps({"backbone_def#weights": "my_weights.pt", "run": WITHOUT_EPOCHS})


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
    assert set(table(run("p2a_refine", "evaluate") / "cases.csv")["seen"]) == {"unknown"}
    stored = fresh.state("p2a_refine")
    assert all(torch.equal(stored[f"backbone.network.{name}"], each) for name, each in mine.items())


def test_a_whole_export_runs_without_the_overlay(fresh, run, cohort, tmp_path, capsys):
    run("backbone_a2", "train", run=WITHOUT_EPOCHS, **QUICK)
    scores = table(run("backbone_a2", "evaluate") / "cases.csv")["score"]
    export = ["export", str(fresh.folder / "bundles/backbone_a2"), "--out"]
    assert main([*export, str(tmp_path / "recorded.zip")]) == 0
    shutil.rmtree(fresh.model("backbone_a2").parent / "records")
    assert main([*export, str(tmp_path / "named.zip")]) == 1
    assert "Name that with --network FILE" in capsys.readouterr().err
    assert main([*export, str(tmp_path / "named.zip"), "--network", str(fresh.folder / "own.json")]) == 0
    for name in ("recorded", "named"):
        shutil.unpack_archive(tmp_path / f"{name}.zip", tmp_path / name)
        there = Site(tmp_path / name).run("backbone_a2", "evaluate", dataset_dir=cohort, fold=0)
        assert table(there / "cases.csv")["score"].equals(scores)
    attach = ["attach", str(tmp_path / "named.zip"), "--bundle", export[1]]
    assert main([*attach, "--network", str(fresh.folder / "own.json")]) == 0
