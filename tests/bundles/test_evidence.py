import json
from contextlib import chdir
from dataclasses import replace

import monai.bundle
import pandas as pd
import pytest
import torch

from analysis.evidence import TARGETS
from analysis.region_table import run_regions
from analysis.run import Run
from cspca.networks import BACKBONES
from cspca.networks.nnunet import Compact
from cspca.simulator.cohort import write_phantoms
from cspca.weights import Weights
from tests.bundles.site import QUICK, edited_copy, refused, table

LOW = 0.03
"""A threshold at which a briefly trained backbone has findings."""


def findings(run):
    return {
        path.parent.name: json.loads(path.read_text())["findings"] for path in run.glob("*/findings.json")
    }


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Two cancers and two negatives to train and tune on, and one of each to test."""
    folder = tmp_path_factory.mktemp("tiny")
    manifest = pd.read_csv(write_phantoms(folder, 7, seed=3)).drop(index=5)
    manifest.assign(fold=[0, 0, 1, 1, 1, 1]).to_csv(folder / "manifest.csv", index=False)
    return folder


@pytest.mark.parametrize("name", BACKBONES)
def test_each_backbone_goes_through_both_heads(name, fresh, tiny):
    settings = {"dataset_dir": tiny, "backbone": name, **QUICK}
    fresh.run("backbone_a2", "train", **settings, **{"recipes#demo#cancer_repeats": 1})
    fresh.run("p2a_refine", "train", false_positive_above=0.001, **settings)
    fresh.run("p2b_evidence", "train", **settings)
    refined, explained = (
        fresh.run(bundle, "evaluate", dataset_dir=tiny) for bundle in ("p2a_refine", "p2b_evidence")
    )
    assert pd.read_csv(fresh.folder / "runs/p2a_refine/train/metrics.csv")["loss"].iloc[-1] > 0
    scores = table(explained / "cases.csv")["score"]
    assert scores.tolist() == pytest.approx(table(refined / "cases.csv")["bare_score"].tolist(), abs=1e-4)
    assert json.loads((explained / "run.json").read_text())["backbone"] == name
    assert json.loads((explained / "metrics.json").read_text())["evidence"]["mae"] > 0


def test_training_pools_once_leaves_the_backbone_and_keeps_the_best_tune_epoch(site, cohort, monkeypatch):
    calls, features = [], Compact.features
    monkeypatch.setattr(Compact, "features", lambda *args: calls.append(1) or features(*args))
    run = site.run("p2b_evidence", "train", dataset_dir=cohort, epochs=12, learning_rate=0.003)
    assert len(calls) == len(list((site.folder / "runs/cache/features").iterdir())) >= 4
    log, weights = pd.read_csv(run / "metrics.csv"), Weights(site.folder / "bundles/p2b_evidence")
    assert log["loss"].iloc[-1] < log["loss"].iloc[0] / 2
    assert weights.provenance.training["kept_epoch"] == log["epoch"][log["tune_loss"].idxmin()]
    for name, each in site.state("backbone_a2").items():
        assert torch.equal(each, weights.state[f"backbone.{name}"])
    lesion, benign = weights.state["head.quantiles"]
    assert lesion.median() > benign.median()
    assert b"phantom-a1" not in weights.path.read_bytes()


def test_the_variant_comes_from_the_weights(site, cohort, unseen):
    site.run("p2b_evidence", "train", dataset_dir=cohort, variant="mask_only", **QUICK)
    with chdir(site.folder):
        assert monai.bundle.load("p2b_evidence", bundle_dir="bundles", device="cpu").head.width == 11
    assert Run.load(site.run("p2b_evidence", "inference", dataset_dir=unseen)).header.variant == "mask_only"
    with refused("holds the mask_only variant"):
        site.run("p2b_evidence", "inference", dataset_dir=unseen, variant="image_aware")
    with refused("--variant must be one of"):
        site.run("p2b_evidence", "train", dataset_dir=cohort, variant="context", **QUICK)


def test_fine_tuning_keeps_the_scaling_and_counts_the_stored_head_as_a_candidate(site, tiny):
    before = site.state("p2b_evidence")
    run = site.run("p2b_evidence", "train", dataset_dir=tiny, fine_tune=True, **QUICK)
    assert pd.read_csv(run / "metrics.csv")["epoch"].tolist() == [0, 1]
    assert torch.equal(site.state("p2b_evidence")["head.mean"], before["head.mean"])


def test_findings_are_the_same_without_any_truth(site, unseen, tmp_path):
    blind = edited_copy(
        unseen, tmp_path / "blind", lambda rows: rows.drop(columns=["lesion", "label", "grade"])
    )
    inference = site.run("p2b_evidence", "inference", dataset_dir=blind, threshold=LOW)
    evaluation = site.run("p2b_evidence", "evaluate", dataset_dir=unseen, threshold=LOW)
    assert findings(inference) == findings(evaluation)
    assert not (inference / "evidence.csv").exists()
    first = next(each for case in findings(inference).values() for each in case)
    assert tuple(first["measured_contrast"]) == tuple(first["predicted_contrast"]) == TARGETS
    assert first["evidence_percentile"].keys() == {"lesion", "benign"}


def test_the_reply_to_monai_label_holds_the_run_folders_findings(site, unseen):
    weights = Weights(site.folder / "bundles/p2b_evidence")
    weights.save(weights.state, replace(weights.provenance, threshold=LOW), weights.record)
    written = findings(site.run("p2b_evidence", "inference", dataset_dir=unseen))
    with chdir(site.folder):
        config = site.config("p2b_evidence", "inference")
        flow = monai.bundle.create_workflow(
            config_file=config, workflow_type="infer", dataset_dir=str(unseen)
        )
        for item in flow.dataset:
            with torch.no_grad():
                (pred,) = flow.inferer(item["image"][None], flow.parser.get_parsed_content("network"))
            reply = flow.postprocessing({**item, "pred": pred})["result"]["findings"]
            assert json.loads(json.dumps(reply)) == written[item["prepared"].case.case_id]
    assert any(written.values())


def test_evaluation_marks_the_regions_that_analysis_finds(site, unseen, capsys):
    run = Run.load(site.run("p2b_evidence", "evaluate", dataset_dir=unseen, threshold=LOW))
    rows, regions = run.evidence(), run_regions(run)
    names = ["case_id", "region", "number", "shape_of"]
    assert rows[names].to_numpy().tolist() == regions[names].to_numpy().tolist()
    assert rows["measured_adc_ring"].tolist() == pytest.approx(regions["adc"].tolist(), nan_ok=True)
    assert set(rows["truth"][rows["region"] == "lesion"]) <= {"isup_2", "isup_3_or_higher"}
    assert "Lesion above benign" in capsys.readouterr().out


def test_a_study_without_adc_gets_evidence_and_no_adc_contrast(site, unseen, tmp_path):
    lacking = edited_copy(unseen, tmp_path / "lacking", lambda rows: rows.assign(adc=""))
    run = site.run(
        "p2b_evidence", "evaluate", dataset_dir=lacking, threshold=LOW, allow_missing_sequences=True
    )
    rows = Run.load(run).evidence()
    assert rows.filter(like="_adc_").isna().all(axis=None)
    assert rows["evidence"].between(0, 1).all()
    metrics = json.loads((run / "metrics.json").read_text())["evidence"]
    assert metrics["mae_adc_ring"] is None
    assert metrics["mae_t2w_ring"] > 0


def test_with_no_flags_a_demo_backbone_is_trained_first(fresh, monkeypatch):
    monkeypatch.setattr("cspca.workflows.demo.DEMO_STUDIES", 8)
    fresh.run("p2b_evidence", "train")
    head, backbone = (Weights(fresh.folder / "bundles" / name) for name in ("p2b_evidence", "backbone_a2"))
    assert head.provenance.backbone_sha256 == backbone.provenance.sha256
    assert head.provenance.training["settings"]["variant"] == "context_aware"
