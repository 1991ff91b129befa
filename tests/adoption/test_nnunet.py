"""Against the real nnU-Net v2."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import cspca
from cspca.cli import main
from cspca.data.dataset import load_dataset
from cspca.weights import Weights
from tests.adoption.sources import adopt, assert_matches, on_grid, write_channels
from tests.bundles.installed import REPOSITORY
from tests.bundles.site import Site, edited_copy, refused, table

DATASET = "Dataset001_Phantoms"
TRAINED = f"nnUNet_results/{DATASET}/nnUNetTrainer_1epoch__nnUNetPlans__tiny"
SCANS = {"ProstateX-0000": "LPS", "ProstateX-0002": "RAS"}
CASES = [f"phantom-a3-{number:04}" for number in range(8)]
SPLITS = [{"train": CASES[3:], "val": CASES[:3]}, {"train": CASES[:3] + CASES[6:], "val": CASES[3:6]}]


def channels(work, scan):
    return [work / "inputs" / scan / f"{channel}.nii.gz" for channel in range(3)]


@pytest.fixture(scope="module")
def work(tmp_path_factory, phantoms, real_data):
    python = Path(os.environ.get("CSPCA_NNUNET_ENV", REPOSITORY / ".venv-nnunet"), "bin", "python")
    if not python.exists():
        stop = pytest.fail if os.environ.get("CSPCA_REQUIRE_ALL_TESTS") else pytest.skip
        stop("nnU-Net is not installed; run `make nnunet-env`")
    work = tmp_path_factory.mktemp("nnunet")
    raw, preprocessed = work / "nnUNet_raw" / DATASET, work / "nnUNet_preprocessed" / DATASET
    for folder in (raw / "labelsTr", preprocessed):
        folder.mkdir(parents=True)
    for case in CASES:
        t2w = write_channels(phantoms / case, [raw / f"imagesTr/{case}_000{n}.nii.gz" for n in range(3)])
        sitk.WriteImage(on_grid(phantoms / case / "lesion.nii.gz", t2w), raw / f"labelsTr/{case}.nii.gz")
    description = {
        "channel_names": {"0": "T2W", "1": "CT", "2": "HBV"},
        "labels": {"background": 0, "lesion": 1},
        "numTraining": len(CASES),
        "file_ending": ".nii.gz",
        "licence": "CC BY-NC 4.0",
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    (preprocessed / "splits_final.json").write_text(json.dumps(SPLITS))
    for scan, orientation in SCANS.items():
        write_channels(real_data / "real_studies" / scan, channels(work, scan), orientation)
    for file in channels(work, "ProstateX-0000"):  # A border of zeros, which nnU-Net cuts off, and a corner.
        image = sitk.ReadImage(file)
        image[:31, :, :], image[:90, :70, :] = 0, 0
        sitk.WriteImage(image, file, True, 1)
    script = Path(__file__).with_name("real_nnunet.py")
    ended = subprocess.run([python, script, work], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    return work


@pytest.fixture(scope="module")
def adopted(work, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("adopted"))
    assert adopt(site, work / "nnUNet_results") == 0
    return site


@pytest.fixture
def site(adopted, tmp_path):
    return Site(tmp_path / "site", copy_of=adopted)


@pytest.fixture
def source(work, tmp_path):
    """A copy of the results, away from the raw data and the splits."""
    return shutil.copytree(work / TRAINED, tmp_path / "downloaded")


@pytest.fixture(scope="module")
def left_out(phantoms, tmp_path_factory):
    """The phantoms but for the two that both folds learned from."""
    folder = tmp_path_factory.mktemp("left_out") / "cohort"
    return edited_copy(phantoms, folder, lambda rows: rows[~rows["case_id"].isin(CASES[6:])])


@pytest.mark.parametrize("scan", SCANS)
def test_a_trained_ensemble_gives_nnunets_probabilities(adopted, work, real_data, scan):
    expected = np.load(work / "expected/trained" / f"{scan}.npy")[1]
    gland = real_data / "real_studies" / scan / "gland.nii.gz"
    assert_matches(adopted, expected, channels(work, scan), gland, within=0.002, precision="float32")
    assert_matches(adopted, expected, channels(work, scan), gland, within=0.01, precision="bfloat16")


@pytest.mark.parametrize(
    ("kind", "options", "lesion"),
    [
        ("residual", [], lambda outputs: outputs[1]),
        ("older", ["--labels", "ISUP 2", "3"], lambda outputs: outputs[2] + outputs[3]),
        ("reoriented", [], lambda outputs: outputs[1, :, ::-1, ::-1]),
    ],
)
def test_other_kinds_of_plan_give_nnunets_probabilities(fresh, work, real_data, kind, options, lesion):
    assert adopt(fresh, work / kind, *options) == 0
    expected = lesion(np.load(work / "expected" / kind / "ProstateX-0000.npy"))
    gland = real_data / "real_studies/ProstateX-0000/gland.nii.gz"
    assert_matches(fresh, expected, channels(work, "ProstateX-0000"), gland, 0.005, precision="float32")


def test_a_patient_is_judged_by_the_fold_that_left_him_out(site, fresh, work, phantoms, left_out, tmp_path):
    renamed = edited_copy(
        left_out, tmp_path / "renamed", lambda rows: rows.assign(case_id="x" + rows.case_id)
    )
    scores = table(site.run("backbone_a2", "evaluate", dataset_dir=renamed, viewer=False) / "cases.csv")
    assert scores["seen"].isna().all()
    assert adopt(fresh, work / TRAINED, "--folds", 1) == 0
    cases = {case.case_id: case for case in load_dataset(phantoms)}
    alone, both = (cspca.load(each.folder / "bundles/backbone_a2") for each in (fresh, site))
    for model, case in ((alone, CASES[3]), (both, "phantom-a3-0009")):
        assert scores["score"]["x" + case] == pytest.approx(model.predict_case(cases[case]).verdict.score)
    with refused(f"trained or tuned on the patient or scan of {CASES[6]}"):
        site.run("backbone_a2", "evaluate", dataset_dir=phantoms)


def test_metrics_say_when_the_training_patients_are_unknown(fresh, source, phantoms, tmp_path, capsys):
    assert adopt(fresh, source) == 0
    assert "Training patients: unknown" in capsys.readouterr().out
    few = edited_copy(phantoms, tmp_path / "few", lambda rows: rows[:2])
    run = fresh.run(
        "backbone_a2", "evaluate", dataset_dir=few, viewer=False, scenario="artifact_adc", flip=True
    )
    assert set(table(run / "cases.csv")["seen"]) == {"unknown"}


def test_both_heads_learn_on_it_and_work_at_another_site(site, fresh, left_out, phantoms, tmp_path):
    quick = {"dataset_dir": left_out, "recipe": "demo", "epochs": 1}
    site.run("p2a_refine", "train_case_level", **quick, **{"recipes#demo#views": 3})
    site.run("p2b_evidence", "train", **quick)
    assert site.state("p2a_refine")["head.output.weight"].any()
    assert (
        len(table(site.run("p2a_refine", "evaluate", dataset_dir=left_out, viewer=False) / "cases.csv")) < 10
    )
    case = load_dataset(phantoms)[1]
    for bundle in ("p2a_refine", "p2b_evidence"):
        here, there, packed = (
            site.folder / "bundles" / bundle,
            fresh.folder / "bundles",
            tmp_path / f"{bundle}.zip",
        )
        assert main(["export", str(here), "--out", str(packed)]) == 0
        assert zipfile.ZipFile(packed).read("licences/backbone.txt") == b"CC BY-NC 4.0"
        for name in ("backbone_a2", bundle):
            assert main(["attach", str(packed), "--bundle", str(there / name)]) == 0
        assert Weights(there / bundle).provenance.extras["needs"] == ["nnunet"]
        sent, received = (
            cspca.load(each, threshold=0.01).predict_case(case) for each in (here, there / bundle)
        )
        assert received.findings == sent.findings != []
    assert "evidence" in received.findings[0]
    with refused("trained or tuned on"):  # The splits stay behind, so no fold can be chosen there.
        fresh.run("backbone_a2", "evaluate", dataset_dir=left_out)


def test_it_stays_frozen_and_gives_way_to_a_new_training(site, left_out):
    with refused("stays frozen"):
        site.run("backbone_a2", "train", dataset_dir=left_out, fine_tune=True)
    run = ["$@training.start()", "$@selection.consider(0)", "$@training.finish()"]
    site.run("backbone_a2", "train", dataset_dir=left_out, recipe="demo", run=run)
    assert Weights(site.folder / "bundles/backbone_a2").provenance.backbone == "compact"


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tiny: tiny.update(patch_size=[64, 64]), "2D model.*import-maps"),
        (lambda tiny: tiny.update(previous_stage="3d_lowres"), "cascade.*import-maps"),
        (lambda tiny: tiny.update(preprocessor_name="Mine"), "preprocessor_name is 'Mine'"),
        (lambda tiny: tiny.update(normalization_schemes=["Mine"] * 3), "normalisation 'Mine'"),
        (lambda tiny: tiny["architecture"].update(network_class_name="mine.PlainConvUNet"), "mine.Plain"),
        (lambda tiny: tiny["architecture"]["arch_kwargs"].update(nonlin="mine.ReLU"), "nonlin 'mine.ReLU'"),
        (lambda tiny: tiny["architecture"]["arch_kwargs"].update(n_conv_per_stage=2), "not the weights of"),
        (lambda tiny: tiny.pop("inherits_from"), "lacks something"),
    ],
)
def test_plans_that_cannot_be_followed_are_refused_by_name(fresh, source, capsys, change, message):
    edit_json(source / "plans.json", lambda plans: change(plans["configurations"]["tiny"]))
    assert adopt(fresh, source) != 0
    assert re.search(message, capsys.readouterr().err)
    assert not fresh.model("backbone_a2").exists()


def test_unclear_channels_and_labels_are_asked_for(fresh, source, work, capsys):
    edit_json(source / "dataset.json", lambda dataset: dataset["channel_names"].update({"1": "noNorm"}))
    assert adopt(fresh, source) != 0
    assert "--channels" in capsys.readouterr().err
    assert adopt(fresh, work / "older") != 0
    assert "--labels" in capsys.readouterr().err


def test_version_1_and_checkpoints_with_objects_are_refused(fresh, source, capsys):
    torch.save({"network_weights": Path()}, source / "fold_0/checkpoint_final.pth")
    assert adopt(fresh, source) != 0
    assert "holds Python objects" in capsys.readouterr().err
    (source / "plans.json").rename(source / "plans.pkl")
    assert adopt(fresh, source) != 0
    assert "nnU-Net v1" in capsys.readouterr().err
