"""No metric includes a patient that the weights have seen, wherever the weights have been."""

from dataclasses import replace

import pytest

from analysis.report import write_report
from analysis.run import Run
from analysis.summary import format_summary, summarise_run
from cspca.cli import main
from cspca.weights import Weights
from cspca.weights.fingerprints import Fingerprints
from tests.bundles.site import QUICK, WITHOUT_EPOCHS, edited_copy, refused, table


@pytest.fixture
def receiver(trained, fresh, tmp_path):
    export = str(tmp_path / "backbone.zip")
    assert main(["export", str(trained.folder / "bundles/backbone_a2"), "--out", export]) == 0
    assert main(["attach", export, "--bundle", str(fresh.folder / "bundles/backbone_a2")]) == 0
    return fresh


def test_an_attached_backbone_knows_its_scans_under_any_id(receiver, cohort, tmp_path):
    renamed = edited_copy(cohort, tmp_path / "c", lambda each: each.assign(case_id=each.index, patient_id=""))
    for dataset in (cohort, renamed):
        with refused("trained on the patients of fold 1, which could then not be tested"):
            receiver.run("p2a_refine", "train", dataset_dir=dataset, fold=1, **QUICK)
    receiver.run("p2a_refine", "train", dataset_dir=cohort, run=WITHOUT_EPOCHS)
    with refused("trained or tuned on"):
        receiver.run("p2a_refine", "evaluate", dataset_dir=cohort, fold=1)
    assert set(Run.load(receiver.run("p2a_refine", "evaluate", dataset_dir=cohort)).cases["seen"]) == {""}


def test_a_backbone_without_fingerprints_is_known_by_its_counts_or_marked(receiver, cohort):
    backbone = Weights(receiver.folder / "bundles/backbone_a2")
    extras = {name: each for name, each in backbone.provenance.extras.items() if name != "scans"}
    backbone.save(backbone.state, replace(backbone.provenance, extras=extras), None)
    with refused("could then not be tested"):
        receiver.run("p2a_refine", "train", dataset_dir=cohort, fold=1, **QUICK)
    receiver.run("p2a_refine", "train", dataset_dir=cohort, run=WITHOUT_EPOCHS)
    summary = summarise_run(receiver.run("p2a_refine", "evaluate", dataset_dir=cohort))
    assert summary["counts"]["unchecked"] == summary["counts"]["cases"]
    assert "could not be checked against the patients that trained" in format_summary(summary)


def test_inference_on_the_training_cohort_is_measured_on_its_test_fold_alone(site, trained, cohort):
    splits = table(trained.folder / "runs/backbone_a2/train/splits.csv")["split"]
    run = Run.load(site.run("p2a_refine", "inference", dataset_dir=cohort))
    assert dict(run.cases["seen"]) == dict(splits.map({"train": "trained", "tune": "tuned", "test": ""}))
    held_out = summarise_run(site.run("p2a_refine", "evaluate", dataset_dir=cohort))
    assert summarise_run(run.folder)["models"] == held_out["models"]
    html = write_report([run.folder], site.folder / "report").read_text()
    assert f"trained or tuned these weights, left out of every metric: {(splits != 'test').sum()}." in html


def test_the_report_says_who_calibrated_the_threshold(site, unseen):
    run, bundle = site.run("backbone_a2", "evaluate", dataset_dir=unseen), site.folder / "bundles/backbone_a2"
    assert main(["calibrate", str(run), f"--bundle={bundle}", "--sensitivity=0.3", "--confidence=0.5"]) == 0
    site.run("backbone_a2", "inference", dataset_dir=unseen, output_dir="again")
    html = write_report([site.folder / "again"], site.folder / "report").read_text()
    assert "calibrated the threshold, which makes sensitivity optimistic: 4." in html


def test_the_fingerprints_of_a_huge_cohort_still_fit_in_the_weights(trained):
    provenance = Weights(trained.folder / "bundles/backbone_a2").provenance
    stored = Fingerprints(frozenset(f"{n:06}" for n in range(50_000)), complete=True).stored()
    assert replace(provenance, extras=provenance.extras | {"scans": stored}).to_tensor().any()
    assert not Fingerprints.from_stored(stored).complete
