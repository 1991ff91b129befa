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
from monai.networks.nets import SegResNet

import cspca
from analysis.run import Run
from cspca.cli import main
from cspca.data.cohort import PreparedCase
from cspca.data.dataset import load_dataset
from cspca.data.manifest import Case
from cspca.weights import Weights
from tests.adoption.sources import adopt, assert_matches, on_grid, write_anatomy_bundle, write_channels
from tests.bundles.installed import REPOSITORY
from tests.bundles.manual import follow
from tests.bundles.site import Site, edited_copy, refused, table
from tests.needs import require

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
    require(python.exists(), "nnU-Net; run `make nnunet-env`")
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
        ("residual", ["--orientation", "LPS"], lambda outputs: outputs[1]),
        (
            "older",
            ["--labels", "ISUP 2", "3", "--orientation", "LPS"],
            lambda outputs: outputs[2] + outputs[3],
        ),
        ("reoriented", [], lambda outputs: outputs[1, :, ::-1, ::-1]),
        ("batch_norm", [], lambda outputs: outputs[1]),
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
    alone, both = (cspca.load(place.folder / "bundles/backbone_a2") for place in (fresh, site))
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
            cspca.load(folder, threshold=0.01).predict_case(case) for folder in (here, there / bundle)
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


def who_has_seen(site):
    """For phantoms 0, 3 and 6, the folds that must not answer, or "trained"."""
    weights = Weights(site.folder / "bundles/backbone_a2")
    studies = [PreparedCase(Case(case, patient_id=case), None) for case in CASES[::3]]
    found = weights.folds_left_out(studies) | weights.seen(studies)
    return [found.get(case) for case in CASES[::3]]


def test_validation_outputs_stand_in_for_absent_or_rewritten_splits(fresh, source, capsys):
    for fold in ("fold_0", "fold_1", "fold_2"):
        (source / fold / "validation").mkdir(parents=True)
    for case in CASES[:3]:
        (source / f"fold_0/validation/{case}.nii.gz").touch()
    for fold, cases in (("fold_1", CASES[3:6]), ("fold_2", CASES[6:])):
        scored = [{"prediction_file": f"D:\\results\\{case}.nii.gz"} for case in cases]
        (source / fold / "validation/summary.json").write_text(json.dumps({"metric_per_case": scored}))
    (source / "splits_final.json").write_text(json.dumps(SPLITS[::-1]))
    assert adopt(fresh, source) == 0
    assert who_has_seen(fresh) == [{1}, {0}, "trained"]
    assert adopt(fresh, source, "--splits", source / "splits_final.json") != 0
    assert "is of another training" in capsys.readouterr().err


def test_a_renamed_fold_keeps_its_own_patients(fresh, source):
    (source / "splits_final.json").write_text(json.dumps(SPLITS))
    shutil.rmtree(source / "fold_0")
    (source / "fold_1").rename(source / "fold_0")
    assert adopt(fresh, source) == 0
    assert who_has_seen(fresh) == ["trained", None, "trained"]


def test_part_of_the_training_set_leaves_the_rest_unchecked(fresh, source, phantoms, tmp_path):
    assert (
        adopt(fresh, source, "--dataset", edited_copy(phantoms, tmp_path / "few", lambda rows: rows[:2])) == 0
    )
    assert not Weights(fresh.folder / "bundles/backbone_a2").knows_its_patients


def test_an_unmirrored_model_is_turned_like_its_training_files(fresh, work, source, monkeypatch, capsys):
    for file in source.glob("fold_*/checkpoint_final.pth"):
        torch.save(torch.load(file, weights_only=False) | {"inference_allowed_mirroring_axes": None}, file)
    assert adopt(fresh, source) != 0
    assert "--orientation LPS" in capsys.readouterr().err
    monkeypatch.setenv("nnUNet_raw", str(work / "nnUNet_raw"))
    assert adopt(fresh, source) == 0
    assert "oriented LPS" in capsys.readouterr().out


@pytest.mark.parametrize(("low", "high"), [(-2.1, 3.4), (0.05, 0.9)])
def test_training_files_that_were_scaled_beforehand_are_refused(fresh, source, capsys, low, high):
    signal = {"percentile_00_5": low, "percentile_99_5": high, "max": high}
    edit_json(
        source / "plans.json",
        lambda plans: plans["foreground_intensity_properties_per_channel"]["1"].update(signal),
    )
    assert adopt(fresh, source) != 0
    assert "scaled before nnU-Net read them" in capsys.readouterr().err


def test_the_how_to(fresh, work, left_out, phantoms, tmp_path):
    folder = fresh.folder
    results = folder / "nnUNet_results/Dataset101_Prostate/nnUNetTrainer__nnUNetPlans__3d_fullres"
    shutil.copytree(work / TRAINED, results)
    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        (folder / name).symlink_to(work / name)
    (folder / "DATASET").symlink_to(left_out)
    edited_copy(phantoms, folder / "STUDIES", lambda rows: rows[-1:])
    edit_json(
        folder / "bundles/p2a_refine/configs/train.json",
        lambda config: config["recipes"]["robust"].update(epochs=1, views=1),
    )
    write_anatomy_bundle(folder / "prostate_mri_anatomy")
    torch.save(SegResNet(in_channels=3, init_filters=16).state_dict(), folder / "best.pt")
    printed = follow("how-to/adopt.md", folder)
    assert re.findall(r"Adopted (\w+)", printed) == ["nnunet_v2", "prostate_mri_anatomy", "monai_segresnet"]
    assert "known by their ids and scans" in printed
    assert list(Run.load(folder / "results").cases["status"]) == ["ok"]
    assert zipfile.is_zipfile(folder / "refined.zip")


def test_unclear_channels_and_labels_are_asked_for(fresh, source, work, capsys):
    edit_json(source / "dataset.json", lambda dataset: dataset["channel_names"].update({"1": "noNorm"}))
    assert adopt(fresh, source) != 0
    assert "--channels" in capsys.readouterr().err
    assert adopt(fresh, work / "older") != 0
    assert "--labels" in capsys.readouterr().err


def test_version_1_and_checkpoints_with_objects_are_refused(fresh, source, tmp_path, capsys):
    torch.save({"network_weights": Path()}, source / "fold_0/checkpoint_final.pth")
    assert adopt(fresh, source) != 0
    assert "holds Python objects" in capsys.readouterr().err
    (source / "plans.json").rename(source / "plans.pkl")
    (task := tmp_path / "checkout/results/nnUNet/3d_fullres/Task2203").mkdir(parents=True)
    source.rename(task / "trainer")
    assert adopt(fresh, tmp_path / "checkout") != 0
    assert "nnU-Net v1" in capsys.readouterr().err
