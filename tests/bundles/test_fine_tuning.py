import shutil

import pytest
import torch

from cspca.cli import main
from cspca.simulator.cohort import write_phantoms
from cspca.weights import Weights
from cspca.workflows.best_ranking import BestRanking
from tests.bundles.site import QUICK, refused, table


@pytest.fixture(scope="module")
def other_site(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("other"), 10, seed=7, site="b").parent


def test_a_received_head_is_fine_tuned_with_no_backbone_bundle(site, other_site, monkeypatch):
    shutil.rmtree(site.folder / "bundles/backbone_a2")
    shutil.rmtree(site.model("p2a_refine").parent / "records")
    monkeypatch.setattr(BestRanking, "is_better", lambda *_: True)
    before = site.state("p2a_refine")
    settings = {"fine_tune": True, "false_positive_above": 0.02, "learning_rate": 1e-5, "seed": 1}
    site.run("p2a_refine", "train", dataset_dir=other_site, **settings, **QUICK)
    after = site.state("p2a_refine")
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], before[name]) for name in before if name.startswith("backbone."))
    assert 0 < (after["head.output.weight"] - before["head.output.weight"]).abs().max() < 1e-3
    assert (after["head.fuse.weight"] - before["head.fuse.weight"]).abs().max() < 1e-3


def test_a_fine_tuned_backbone_keeps_its_field_its_finder_and_whom_it_has_seen(site, cohort, other_site):
    before = Weights(site.folder / "bundles/backbone_a2")
    kept = before.preparation, before.gaps.gland_finder.digest
    site.run("backbone_a2", "train", dataset_dir=other_site, fine_tune=True, epochs=1, seed=1)
    after = Weights(before.bundle_root)
    assert (after.preparation, after.gaps.gland_finder.digest) == kept
    assert 0 < (after.state["output.weight"] - before.state["output.weight"]).abs().max() < 1e-3
    with refused("trained or tuned on"):
        site.run("backbone_a2", "evaluate", dataset_dir=cohort)


def test_a_head_is_tuned_on_the_backbones_own_tune_set(trained):
    backbone, head = (
        table(trained.folder / f"runs/{name}/train/splits.csv") for name in ("backbone_a2", "p2a_refine")
    )
    assert backbone["split"].equals(head["split"])


def test_there_must_be_weights_to_fine_tune(fresh, cohort):
    with refused("there are no weights yet"):
        fresh.run("backbone_a2", "train", dataset_dir=cohort, fine_tune=True)


def test_a_grown_cohort_keeps_its_test_patients(site, trained, tmp_path):
    before = table(trained.folder / "runs/backbone_a2/train/splits.csv")["split"] == "test"
    grown = write_phantoms(tmp_path / "grown", 19, seed=1).parent
    after = (
        table(site.run("p2a_refine", "train", dataset_dir=grown, **QUICK) / "splits.csv")["split"] == "test"
    )
    assert after[before.index].equals(before)
    evaluated = table(site.run("p2a_refine", "evaluate", dataset_dir=grown) / "cases.csv")
    assert evaluated.index.tolist() == after.index[after].tolist()


@pytest.mark.parametrize("changed", [False, True])
def test_calibration_lasts_until_the_weights_change(site, other_site, monkeypatch, capsys, changed):
    bundle = site.folder / "bundles/p2a_refine"
    run = site.run("p2a_refine", "evaluate", dataset_dir=other_site)
    assert (
        main(["calibrate", str(run), "--bundle", str(bundle), "--sensitivity", "0.3", "--confidence", "0.6"])
        == 0
    )
    calibrated = Weights(bundle).provenance.threshold
    site.run("p2a_refine", "evaluate", dataset_dir=other_site)
    assert "calibrated on 10 of these studies" in capsys.readouterr().out
    monkeypatch.setattr(BestRanking, "is_better", lambda *_: changed)
    site.run(
        "p2a_refine", "train", dataset_dir=other_site, fine_tune=True, false_positive_above=0.02, **QUICK
    )
    assert ("calibration" in Weights(bundle).provenance.extras) != changed
    assert changed or Weights(bundle).provenance.threshold == calibrated
    assert ("calibration is dropped" in capsys.readouterr().out) == changed


def test_a_site_with_no_backbone_attaches_both_from_one_export(trained, fresh, tmp_path):
    export = str(tmp_path / "whole.zip")
    assert main(["export", str(trained.folder / "bundles/p2a_refine"), "--out", export]) == 0
    for name in ("backbone_a2", "p2a_refine"):
        assert main(["attach", export, "--bundle", str(fresh.folder / "bundles" / name)]) == 0
        received, sent = (Weights(each.folder / "bundles" / name) for each in (fresh, trained))
        assert received.provenance == sent.provenance
