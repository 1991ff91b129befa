import json
import subprocess
import time

import pandas as pd
import pytest
import torch

from cspca.networks.base import weights_digest
from cspca.networks.nnunet import Compact
from cspca.weights import Weights
from tests.bundles.site import QUICK, Site, edited_copy, refused, table

HEAD = {"recipe": "demo", "false_positive_above": 0.02}


def test_training_the_head_leaves_the_backbone_bit_identical(site, cohort):
    before = site.model("backbone_a2").read_bytes()
    site.run("p2a_refine", "train", dataset_dir=cohort, epochs=2, **HEAD)
    refined = site.state("p2a_refine")
    assert refined["head.output.weight"].any()
    assert all(
        torch.equal(each, refined[f"backbone.{name}"]) for name, each in site.state("backbone_a2").items()
    )
    assert site.model("backbone_a2").read_bytes() == before


def test_backbone_runs_once_per_field_however_many_epochs(site, cohort, monkeypatch):
    calls, features = [], Compact.features
    monkeypatch.setattr(Compact, "features", lambda *args: calls.append(1) or features(*args))
    site.run("p2a_refine", "train", dataset_dir=cohort, epochs=1, **HEAD)
    site.run("p2a_refine", "train", dataset_dir=cohort, epochs=3, **HEAD)
    assert len(calls) == len(list((site.folder / "runs/cache/features").iterdir())) >= 12


def test_with_nothing_to_learn_the_untrained_head_is_kept_and_said_to_be(site, cohort, capsys):
    site.run("p2a_refine", "train", dataset_dir=cohort, false_positive_above=0.999999, recipe="paper")
    assert "The untrained head is kept" in capsys.readouterr().out
    cases = table(site.run("p2a_refine", "evaluate", dataset_dir=cohort) / "cases.csv")
    bare = table(site.run("backbone_a2", "evaluate", dataset_dir=cohort) / "cases.csv")
    assert cases["score"].tolist() == cases["bare_score"].tolist() == bare["score"].tolist()


def test_metrics_log_has_a_row_for_each_epoch(trained):
    log = pd.read_csv(trained.folder / "runs/p2a_refine/train/metrics.csv")
    assert log["epoch"].tolist() == [0, 1, 2]
    assert log["loss"][1:].gt(0).all()
    assert log["tune_specificity"].dropna().between(0, 1).all()


def test_weights_carry_their_provenance_and_no_id_or_path(trained, cohort):
    backbone, head = (Weights(trained.folder / "bundles" / name) for name in ("backbone_a2", "p2a_refine"))
    assert head.provenance.backbone_sha256 == backbone.provenance.sha256
    assert head.provenance.channels == ["t2w", "hbv", "adc"]
    assert head.preparation == backbone.preparation
    for weights in (backbone, head):
        assert list(weights.models_dir.rglob("*.pt")) == [weights.path]
        for path in filter(lambda path: path.is_file(), weights.models_dir.rglob("*")):
            assert b"phantom-a1" not in path.read_bytes()
            assert str(cohort.parent).encode() not in path.read_bytes()


def test_a_killed_run_resumes_to_the_same_weights(fresh, cohort, tmp_path):
    settings = {"dataset_dir": str(cohort), "recipe": "demo", "epochs": 3, "recipes#demo#cancer_repeats": 1}
    output = fresh.folder / "runs/backbone_a2/train"
    with subprocess.Popen(fresh.command("backbone_a2", "train", **settings), cwd=fresh.folder) as process:
        while process.poll() is None and not list(output.glob("checkpoint-*")):
            time.sleep(0.02)
        process.kill()
    assert not fresh.model("backbone_a2").exists()
    assert "Resuming after epoch" in fresh.shell("backbone_a2", "train", **settings).stdout

    unbroken = Site(tmp_path / "unbroken")
    log = unbroken.run("backbone_a2", "train", **settings) / "metrics.csv"
    assert (output / "metrics.csv").read_text() == log.read_text()
    assert weights_digest(fresh.state("backbone_a2")) == weights_digest(unbroken.state("backbone_a2"))
    assert not list(output.glob("checkpoint-*"))


def test_a_failed_study_is_named_and_training_goes_on(fresh, cohort, tmp_path):
    damaged = edited_copy(cohort, tmp_path / "damaged", lambda manifest: manifest)
    (damaged / "phantom-a1-0002" / "adc.nii.gz").write_bytes(b"")
    with refused("1 of the studies failed"):
        fresh.run("backbone_a2", "train", dataset_dir=damaged, **QUICK)
    splits = table(fresh.folder / "runs/backbone_a2/train/splits.csv")
    assert splits.index[splits["status"] == "failed"].tolist() == ["phantom-a1-0002"]
    assert fresh.model("backbone_a2").exists()


def test_a_cancer_without_a_mask_is_never_taught_as_negative(fresh, cohort, tmp_path):
    def drop_masks(manifest):
        return manifest.assign(lesion=manifest["lesion"].where(manifest.index < 8))

    run = fresh.run(
        "backbone_a2", "train", dataset_dir=edited_copy(cohort, tmp_path / "c", drop_masks), **QUICK
    )
    training = table(run / "splits.csv").query("split == 'train'")
    unmasked = (training["label"] == 1) & (training.index >= "phantom-a1-0008")
    assert unmasked.any()
    assert (training["status"] == "unused").tolist() == unmasked.tolist()
    recorded = json.loads((run / "training.json").read_text())["provenance"]["training"]
    assert recorded["studies"] == (~unmasked).sum()


def test_the_paper_recipe_on_a_cpu_points_to_a_quick_trial(fresh, cohort, capsys):
    coarse = {"recipes::paper::spacing_mm": [6.0, 2.5, 2.5], "recipes::paper::field": [8, 24, 24]}
    fresh.run(
        "backbone_a2",
        "train",
        dataset_dir=cohort,
        device="cpu",
        recipe="paper",
        run=["$@training.start()"],
        **coarse,
    )
    printed = capsys.readouterr().out
    assert "Training with --recipe paper --epochs 300 on cpu" in printed
    assert "add --recipe demo" in printed


def test_a_diverging_run_stops_and_saves_nothing(fresh, cohort):
    with refused("lower --learning_rate"):
        fresh.run("backbone_a2", "train", dataset_dir=cohort, learning_rate=1e30, **QUICK)
    assert not fresh.model("backbone_a2").exists()


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("epochs", 0),
        ("epochs", "ten"),
        ("fold", -1),
        ("seed", 0.5),
        ("recipe", "fast"),
        ("device", "gpu"),
        ("dataset_dir", ""),
    ],
)
def test_a_bad_setting_is_named(fresh, cohort, setting, value):
    with refused(f"--{setting}"):
        fresh.run("backbone_a2", "train", **({"dataset_dir": cohort, **QUICK} | {setting: value}))


def test_float16_scales_the_loss_and_clips_the_true_gradients(fresh, cohort, monkeypatch):
    norms = []

    def note_first_layer(parameters, *_, **__):
        norms.append(next(parameters).grad.norm())

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", note_first_layer)
    # Unscaled, the gradients of so small a loss are all zero in float16.
    tiny = "$lambda logits, label: 1e-4 * logits[0][:, 1].square().mean()"
    small = {"recipes#demo#field": [8, 16, 16], "recipes#demo#spacing_mm": [8, 5, 5], "gland_finder": None}
    first = {}
    for precision in ("float32", "float16"):
        norms.clear()
        loss = {"train#trainer#loss_function": tiny, "train#trainer#accumulation_steps": 2}
        fresh.run("backbone_a2", "train", dataset_dir=cohort, precision=precision, **QUICK | small | loss)
        first[precision] = norms[0].item()
    assert first["float16"] == pytest.approx(first["float32"], rel=0.05)
    settings = Weights(fresh.folder / "bundles/backbone_a2").provenance.training["settings"]
    assert settings["precision"] == "float16"
