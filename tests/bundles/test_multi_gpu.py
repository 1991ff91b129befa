"""Real two-process torchrun on the CPU, on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import chdir

import pandas as pd
import pytest
import torch
from monai.bundle import ConfigWorkflow
from sklearn.metrics import roc_auc_score

from cspca.weights import Weights
from cspca.workflows import demo, ranks
from cspca.workflows.multi_gpu import ShareOfEpoch
from tests.bundles.installed import REPOSITORY
from tests.bundles.site import Site, refused, table

WATCH = {
    "_target_": "tests.bundles.probe.watch",
    "trainer": "@train#trainer",
    "evaluator": "@validate#evaluator",
}


def torchrun(site, configs, environment=None, **overrides):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    flags = [str(word) for key, value in overrides.items() for word in (f"--{key}", value)]
    run = ["-m", "monai.bundle", "run", "--config_file", str(configs), *flags]
    own = {"PYTHONPATH": str(REPOSITORY), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, *run],
        cwd=site.folder,
        env=os.environ | own | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )


def watched(site, bundle, name="train", **probed):
    """The config, the overlay, and the probe before the trainer starts."""
    with chdir(site.folder):
        steps = ConfigWorkflow(site.config(bundle, name)).parser["run"]
    probe = site.folder / "bundles" / bundle / "configs" / "probe.json"
    shrink = {"_target_": "tests.bundles.probe.shrink_demo"}
    probe.write_text(json.dumps({"+initialize": [shrink], "run": [steps[0], WATCH | probed, *steps[1:]]}))
    return [site.config(bundle, each) for each in (name, "multi_gpu_train", "probe")]


def probes(site):
    return [torch.load(site.folder / f"rank{rank}.pth") for rank in (0, 1)]


def tune_ids(site, bundle):
    return sorted(table(site.folder / "runs" / bundle / "train/splits.csv").query("split == 'tune'").index)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory, cohort):
    """Trained by two processes, of which the second fails in epoch 2, and then resumed."""
    site = Site(tmp_path_factory.mktemp("two"))
    configs = watched(site, "backbone_a2")
    settings = {
        "dataset_dir": cohort,
        "recipe": "demo",
        "epochs": 2,
        "tune_share": 0.45,
        "precision": "float32",
    }
    settings["recipes#demo#cancer_repeats"] = 1
    site.failed = torchrun(site, configs, {"FAIL_IN": "rank 1, epoch 2"}, **settings)
    site.saved_by_failure = site.model("backbone_a2").exists()
    site.resumed = torchrun(site, configs, **settings)
    assert site.resumed.returncode == 0, site.resumed.stdout
    return site


def test_a_failure_in_one_rank_ends_all_with_its_plain_error(backbone):
    assert backbone.failed.returncode == 1
    assert backbone.failed.stdout.count("error: scan.nii.gz: the disk has gone") == 1
    assert "cspca/workflows" not in backbone.failed.stdout
    assert not backbone.saved_by_failure


def test_no_thread_of_the_group_is_left_to_abort_the_exit(backbone):
    for rank in (0, 1):
        threads = (backbone.folder / f"threads{rank}.txt").read_text()
        assert "python" in threads
        assert "gloo" not in threads


def test_it_resumes_and_only_one_rank_speaks_or_writes(backbone):
    for line in ("Resuming after epoch 1", "studies to train on", "It flags a study", "Wrote "):
        assert backbone.resumed.stdout.count(line) == 1
    assert sorted(path.name for path in (backbone.folder / "runs/backbone_a2/train").iterdir()) == [
        *("curves.png", "metrics.csv", "samples.png", "splits.csv", "training.json")
    ]
    assert not (backbone.model("backbone_a2").parent / "earlier").exists()


def test_ranks_augment_differently_and_end_with_the_same_weights(backbone):
    first, second = probes(backbone)
    assert first["weights"] == second["weights"]
    assert first["statistic"] == second["statistic"] == 5
    assert first["draws"]
    assert not set(first["draws"]) & set(second["draws"])
    assert not any(name.startswith("module.") for name in backbone.state("backbone_a2"))
    assert Weights(backbone.folder / "bundles/backbone_a2").provenance.training["processes"] == 2


def test_uneven_shares_score_each_tune_study_once(backbone):
    first, second = ([case for _, case in each["tuned"]] for each in probes(backbone))
    assert len(first) == len(second) + 1
    assert sorted(first + second) == tune_ids(backbone, "backbone_a2")


def test_tune_metrics_equal_one_processs_evaluation_of_the_same_weights(backbone, cohort):
    weights = Weights(backbone.folder / "bundles/backbone_a2")
    log = pd.read_csv(backbone.folder / "runs/backbone_a2/train/metrics.csv", index_col="epoch")
    gathered = log.loc[weights.provenance.training["kept_epoch"]]
    settings = {"dataset_dir": str(cohort), "precision": "float32"}

    with chdir(backbone.folder):
        alone = ConfigWorkflow(
            backbone.config("backbone_a2", "train"),
            recipe="demo",
            fine_tune=True,
            tune_share=0.45,
            **settings,
        )
        alone.initialize()
        (evaluator := alone.parser.get_parsed_content("validate#evaluator")).run()
    for name, value in evaluator.state.metrics.items():
        assert gathered[f"tune_{name}"] == pytest.approx(value, abs=1e-6, nan_ok=True)

    cases = table(backbone.run("backbone_a2", "inference", **settings) / "cases.csv")
    tune = cases.loc[tune_ids(backbone, "backbone_a2")]
    assert weights.record.tune_scores["score"] == pytest.approx(tune["score"].tolist(), abs=1e-4)
    assert gathered["tune_auroc"] == pytest.approx(roc_auc_score(tune["label"], tune["score"]))


def test_the_heads_demo_with_fewer_tune_studies_than_ranks(fresh, monkeypatch):
    configs = watched(fresh, "p2a_refine", hard_cases="@hard_cases")
    settings = {"epochs": 2, "val_interval": 1, "tune_share": 0.01, "false_positive_above": 0.1}
    done = torchrun(fresh, configs, **settings, **{"validate#dataset#data": "$@cohort.items('tune')[:1]"})
    assert done.returncode == 0, done.stdout
    for line in ("a demo backbone is trained first", "are hard cases"):
        assert done.stdout.count(line) == 1
    first, second = probes(fresh)
    assert [epoch for epoch, _ in first["tuned"]] == [0, 1, 2]
    assert second["tuned"] == []
    assert first["weights"] == second["weights"]
    assert pd.read_csv(fresh.folder / "runs/p2a_refine/train/metrics.csv")["loss"][1:].gt(0).all()
    assert Weights(fresh.folder / "bundles/p2a_refine").provenance.demo

    monkeypatch.setattr(demo, "DEMO_STUDIES", 10)
    with chdir(fresh.folder):
        alone = ConfigWorkflow(configs[0], **settings)
        alone.initialize()
        assert first["hard_cases"] == second["hard_cases"] == alone.parser.get_parsed_content("hard_cases")
    assert {index % 2 for index in first["hard_cases"]} == {0, 1}


def test_torchrun_without_the_overlay_is_refused(fresh, cohort, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    done = fresh.shell("backbone_a2", "train", dataset_dir=cohort)
    assert done.returncode == 1
    assert "error: torchrun started 2 processes" in done.stderr
    assert not (fresh.folder / "runs").exists()


@pytest.mark.parametrize("bundle", ["backbone_a2", "p2a_refine"])
def test_the_overlay_without_torchrun_is_refused(fresh, bundle):
    with refused("needs `torchrun"):
        ConfigWorkflow([fresh.config(bundle, name) for name in ("train", "multi_gpu_train")]).initialize()


@pytest.mark.parametrize(
    ("order", "shares"),
    [([], [[], [], []]), ([7], [[7], [7], [7]]), ([4, 9, 2, 5], [[4, 5], [9, 4], [2, 9]])],
)
def test_every_rank_takes_as_many_steps_and_none_of_the_epoch_is_dropped(order, shares, monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: 3)
    monkeypatch.setattr(ranks, "once", lambda function: function)
    for rank, expected in enumerate(shares):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        assert (list(ShareOfEpoch(order)), len(ShareOfEpoch(order))) == (expected, len(expected))
