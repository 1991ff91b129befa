import json
import socket
from pathlib import Path

import monai.bundle
import nibabel as nib
import pandas as pd
import pytest
import torch

from analysis.run import Run
from cspca.networks import RefinedNetwork, build_backbone
from cspca.networks.base import weights_digest
from tests.bundles.site import QUICK, edited_copy, passed_off_as_real, refused, table


@pytest.fixture(scope="module")
def real(unseen, tmp_path_factory):
    return passed_off_as_real(unseen, tmp_path_factory.mktemp("real") / "cohort")


def test_with_a_dataset_a_missing_backbone_gives_the_command_and_no_traceback(fresh, cohort):
    result = fresh.shell("p2a_refine", "train", dataset_dir=cohort)
    assert result.returncode == 1
    assert f"--config_file {fresh.config('backbone_a2', 'train')} --dataset_dir" in result.stderr
    assert "Traceback" not in result.stderr
    assert not fresh.model("backbone_a2").exists()


@pytest.mark.parametrize("name", ["train", "inference", "evaluate"])
@pytest.mark.parametrize("allowed", [False, "false"])
def test_demo_weights_refuse_real_scans(site, real, name, allowed):
    with refused("trained on phantoms.*--allow_demo_weights true"):
        site.run("p2a_refine", name, dataset_dir=real, allow_demo_weights=allowed)
    assert not (site.folder / "runs" / "p2a_refine").exists()


def test_allowed_demo_weights_mark_every_output(site, real):
    run = site.run("p2a_refine", "evaluate", dataset_dir=real, allow_demo_weights="true")
    assert table(run / "cases.csv")["demo_weights"].all()
    assert [json.loads(path.read_text())["demo_weights"] for path in run.rglob("*.json")] == [True] * 7
    assert [b"DEMO" in nib.load(path).header["descrip"].item() for path in run.rglob("*.nii.gz")] == [
        True
    ] * 12


def untrained(_):
    return RefinedNetwork(build_backbone()).state_dict()


def head_only(state):
    return {name: each for name, each in state.items() if not name.startswith("backbone.")}


def one_layer_short(state):
    return {name: each for name, each in state.items() if name != "head.fuse.weight"}


def another_backbone(state):
    return state | {f"backbone.{name}": each for name, each in build_backbone().state_dict().items()}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (untrained, "untrained"),
        (head_only, "backbone in it is not the one"),
        (one_layer_short, "partial"),
        (another_backbone, "not the one that the head was trained on"),
        (lambda state: {"model": state}, "not a plain state dict"),
        (lambda state: state | {"note": Path("anything")}, "more than tensors"),
    ],
)
def test_bad_weights_are_refused(site, unseen, spoil, message):
    torch.save(spoil(site.state("p2a_refine")), site.model("p2a_refine"))
    with refused(f"model.pt: .*{message}"):
        site.run("p2a_refine", "inference", dataset_dir=unseen, allow_demo_weights=True)


@pytest.mark.parametrize("spoil", [untrained, head_only, one_layer_short])
def test_monai_does_not_load_bad_weights_either(site, spoil):
    torch.save(spoil(site.state("p2a_refine")), site.model("p2a_refine"))
    with refused("move the file away"):
        monai.bundle.load("p2a_refine", bundle_dir=site.folder / "bundles")


def test_another_bundles_weights_are_refused(site, unseen):
    with refused("these are backbone_a2 weights"):
        site.run("p2a_refine", "inference", dataset_dir=unseen, weights_file=site.model("backbone_a2"))


def test_retraining_keeps_the_earlier_weights_usable(site, cohort):
    before = site.model("backbone_a2").read_bytes()
    digest = weights_digest(site.state("backbone_a2"))
    site.run("backbone_a2", "train", dataset_dir=cohort, fold=1, **QUICK)
    (earlier,) = (site.model("backbone_a2").parent / "earlier").iterdir()
    assert earlier.read_bytes() == before != site.model("backbone_a2").read_bytes()
    header = Run.load(site.run("backbone_a2", "evaluate", dataset_dir=cohort, weights_file=earlier)).header
    assert (header.fold, header.weights["model"]) == (0, digest)


def test_the_demo_never_replaces_real_weights(fresh, real, cohort):
    fresh.run("backbone_a2", "train", dataset_dir=real, **QUICK)
    before = fresh.model("backbone_a2").read_bytes()
    with refused("the demo never replaces it"):
        fresh.run("backbone_a2", "train", dataset_dir=cohort, **QUICK)
    assert fresh.model("backbone_a2").read_bytes() == before
    with refused("name the studies with --dataset_dir"):
        fresh.run("backbone_a2", "inference")


def test_a_bad_study_fails_alone_and_is_never_negative(site, unseen, tmp_path):
    damaged = edited_copy(unseen, tmp_path / "damaged", lambda manifest: manifest)
    (damaged / "phantom-a2-0001" / "hbv.nii.gz").unlink()
    assert site.shell("p2a_refine", "evaluate", dataset_dir=damaged, output_dir="out").returncode == 1
    cases = table(site.folder / "out/cases.csv")
    failed = cases.loc["phantom-a2-0001"]
    assert failed["status"] == "failed"
    assert "hbv.nii.gz" in failed["reason"]
    assert failed[["score", "flagged"]].isna().all()
    assert (cases["status"] == "ok").sum() == 3
    assert json.loads((site.folder / "out/metrics.json").read_text())["counts"]["failed"] == 1


@pytest.mark.parametrize("name", ["train", "inference", "evaluate"])
def test_an_empty_dataset_is_an_error(site, tmp_path, name):
    (tmp_path / "manifest.csv").write_text("case_id,t2w,hbv,adc,gland\n")
    with refused("manifest.csv"):
        site.run("backbone_a2", name, dataset_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("train", "epoch", "epochs"),
        ("evaluate", "dataset-dir", "dataset_dir"),
        ("train", "train#datset", "train::dataset"),
        ("train", "recipes#paper#epoch", "recipes::paper::epochs"),
    ],
)
def test_a_misspelt_override_is_an_error(site, name, typed, meant):
    with refused(f"not a setting of this config. Did you mean --{meant}"):
        site.run("p2a_refine", name, **{typed: 1})


def test_evaluation_defaults_to_the_held_out_fold(site, trained, cohort):
    splits = table(trained.folder / "runs/backbone_a2/train/splits.csv")
    cases = table(site.run("p2a_refine", "evaluate", dataset_dir=cohort) / "cases.csv")
    assert cases.index.tolist() == splits.index[splits["split"] == "test"].tolist()


@pytest.mark.parametrize("bundle", ["backbone_a2", "p2a_refine"])
def test_evaluating_on_seen_patients_is_an_error(site, cohort, tmp_path, bundle):
    with refused("trained or tuned on"):
        site.run(bundle, "evaluate", dataset_dir=cohort, fold=1)
    renamed = edited_copy(cohort, tmp_path / "renamed", lambda each: each.assign(case_id=each.index))
    with refused("trained or tuned on"):
        site.run(bundle, "evaluate", dataset_dir=renamed)


def test_a_new_scan_of_a_seen_patient_is_an_error(site, trained, unseen, tmp_path):
    seen = table(trained.folder / "runs/backbone_a2/train/splits.csv").query("split == 'tune'").index[0]
    later = edited_copy(
        unseen, tmp_path / "later", lambda each: each.assign(patient_id=[seen, "b", "c", "d"])
    )
    with refused("patient or scan of phantom-a2-0000, so"):
        site.run("p2a_refine", "evaluate", dataset_dir=later)


def test_a_head_is_not_tuned_on_the_backbones_training_patients(site, cohort):
    with refused("could then not be tested"):
        site.run("p2a_refine", "train", dataset_dir=cohort, fold=4, **QUICK)


def test_a_second_run_keeps_the_first(site, cohort, unseen):
    first = pd.read_csv(site.run("backbone_a2", "inference", dataset_dir=unseen) / "cases.csv")
    run = site.run("backbone_a2", "inference", dataset_dir=cohort)
    pd.testing.assert_frame_equal(pd.read_csv(run / "_earlier/1/cases.csv"), first)
    assert len(list(run.glob("*/findings.json"))) == 15


def test_nothing_reaches_the_network(site, cohort, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    for name, settings in (("train", QUICK), ("evaluate", {})):
        site.run("p2a_refine", name, dataset_dir=cohort, **settings)
    assert attempts == []


def test_weights_named_from_another_bundle_still_know_their_patients(fresh, trained, cohort):
    with refused("trained or tuned on"):
        fresh.run(
            "backbone_a2", "evaluate", dataset_dir=cohort, fold=1, weights_file=trained.model("backbone_a2")
        )


def test_one_scan_is_never_in_two_sets(fresh, cohort, tmp_path):
    twice = edited_copy(
        cohort, tmp_path / "twice", lambda each: pd.concat([each, each.assign(case_id=each.index)])
    )
    with refused("are the same scan"):
        fresh.run("backbone_a2", "train", dataset_dir=twice, **QUICK)


def test_any_real_id_can_be_overridden(site, cohort):
    overrides = {
        "train#trainer#max_epochs": 1,
        "optimizer#lr": 0.25,
        "recipe": "paper",
        "false_positive_above": 0.02,
    }
    log = pd.read_csv(site.run("p2a_refine", "train", dataset_dir=cohort, **overrides) / "metrics.csv")
    assert log["learning_rate"].dropna().tolist() == [0.25]
