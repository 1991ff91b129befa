"""What a run says of itself is what it did, and a setting that it would ignore is refused."""

import json
import shutil
from pathlib import Path

import pytest

from analysis.run import Run
from cspca.cli import main
from cspca.runner.typed_paths import misread_paths
from cspca.weights import Weights
from tests.bundles.site import QUICK, edited_copy, refused, table


def test_paths_on_the_command_line_are_taken_as_typed(site, unseen):
    edited_copy(unseen, site.folder / "batch", lambda manifest: manifest[:1])
    edited_copy(unseen, site.folder / "batch#2", lambda manifest: manifest[1:3])
    shutil.copyfile(site.model("backbone_a2"), site.folder / "1e3")
    paths = {"dataset_dir": "batch#2", "output_dir": "2024_01_15", "cache_dir": "1.10", "weights_file": "1e3"}
    assert site.shell("backbone_a2", "inference", **paths).returncode == 0
    run = Run.load(site.folder / "2024_01_15")
    assert list(run.cases.index) == list(table(unseen / "manifest.csv").index[1:3])
    assert run.header.prepared_dir == "../1.10/prepared"


def test_a_hash_in_a_path_from_python_is_no_id(site, unseen):
    shutil.copyfile(site.model("backbone_a2"), site.folder / "fold#0.pt")
    site.run("backbone_a2", "inference", dataset_dir=unseen, output_dir="a#b", weights_file=["fold#0.pt"])
    assert len(Run.load(site.folder / "a#b").scored) == 4


@pytest.mark.parametrize(
    ("words", "held", "restored"),
    [
        (["--output-dir=(old)"], "old", "(old)"),
        (["--output_dir", "a,b"], ("a", "b"), "a,b"),
        (["--output_dir", "[2024]"], [2024], "[2024]"),
        (["--output_dir", "/a#b"], "/a::b", "/a#b"),
        (["--output_dir", "@a#b"], "@a::b", None),
        (["--output_dir", "None"], None, None),
        (["--output_dir", "'a#b'"], "a#b", None),
        (["--output_dir", "['a','b']"], ["a", "b"], None),
        (["--output_dir", "--seed", "1"], True, None),
        (["--output_dir", "1_0"], "1_0/demo_backbone", None),
    ],
)
def test_only_what_was_not_meant_as_python_is_restored(words, held, restored):
    assert misread_paths(words, {"output_dir": held, "seed": 1}).get("output_dir") == (
        restored and Path(restored)
    )


def test_the_provenance_holds_what_ran(site, cohort, tmp_path):
    stock = json.loads((site.folder / site.config("p2a_refine", "train")).read_text())
    loss = {"_target_": "cspca.workflows.losses.RefinementLoss"}
    added = {"_target_": "RandGaussianNoised", "keys": "image", "std": 0.25}
    overrides = {
        "optimizer#lr": 0.125,
        "train#trainer#max_epochs": 1,
        "loss": loss | {"gamma": 1.5, "lesion_weight": 0.9, "residual_weight": 0.001},
        "train#preprocessing#transforms": [*stock["train"]["preprocessing"]["transforms"], added],
        "train#dataset#data": f"$[each for each in @cohort.items('train')[:2] if each != '{tmp_path}']",
    }
    site.run("p2a_refine", "train", dataset_dir=cohort, recipe="demo", epochs=7, **overrides)
    training = Weights(site.folder / "bundles/p2a_refine").provenance.training
    settings, config = training["settings"], training["config"]
    assert (settings["learning_rate"], settings["epochs"]) == (0.125, 1)
    assert settings["precision"] in ("float32", "bfloat16")
    assert config["loss"]["gamma"] == 1.5
    assert config["train"]["preprocessing"]["transforms"][-1] == added
    assert config["train"]["dataloader"]["batch_size"] == settings["batch_size"]
    assert "/" not in json.dumps(config)


def test_a_scenario_set_through_its_transform_is_recorded_and_never_calibrates(site, unseen, capsys):
    stock = json.loads((site.folder / site.config("backbone_a2", "inference")).read_text())
    spoiler = {"_target_": "cspca.workflows.transforms.Scenariod", "name": "missing_adc", "noise_sd": 0.5}
    overrides = {"preprocessing#transforms": [*stock["preprocessing"]["transforms"], spoiler]}
    run = site.run("backbone_a2", "inference", dataset_dir=unseen, **overrides)
    header = Run.load(run).header
    assert header.scenario == "missing_adc"
    assert header.settings["precision"] in ("float32", "bfloat16")
    assert main(["calibrate", str(run), "--bundle", str(site.folder / "bundles/backbone_a2")]) == 1
    assert "spoilt on purpose (missing_adc)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("inference", {"postprocessing": {"_target_": "Compose"}}, "--postprocessing would have no effect"),
        ("inference", {"postprocessing#transforms": []}, "--postprocessing would have no effect"),
        ("train", {"postprocessing": {"_target_": "Compose"}}, "--postprocessing would have no effect"),
        ("train", {"fine_tune": True, "backbone_file": "other.pt"}, "--backbone_file would have no effect"),
        ("train", {"fine_tune": "true", "backbone_bundle": "other"}, "--backbone_bundle would have no"),
        ("train", {"min_volume_mm3": -1, **QUICK}, "--min_volume_mm3 must be a number of at least 0"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(site, cohort, name, overrides, cause):
    with refused(cause):
        site.run("p2a_refine", name, dataset_dir=cohort, **overrides)


def test_sets_of_one_class_are_told_before_training(site, cohort, tmp_path, capsys):
    def one_cancer(manifest):
        return manifest.drop(manifest.index[manifest["label"] == 1][1:]).drop(columns="fold", errors="ignore")

    few = edited_copy(cohort, tmp_path / "few", one_cancer)
    site.run("backbone_a2", "train", dataset_dir=few, run=["$@cohort"], **QUICK)
    printed = capsys.readouterr().out
    assert "states no folds, so its patients are dealt into 5" in printed
    assert "The tune set of fold 0 has no cancer" in printed
    assert "The test set of fold 0 has no cancer" in printed
