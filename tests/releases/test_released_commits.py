"""What each release wrote, made by its own code, opens today with the same scores."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from analysis.__main__ import main as analysis
from analysis.run import Run
from analysis.summary import summarise_run
from cspca.cli import main as cspca
from cspca.runner.bundles import BUNDLES as SHIPPED
from cspca.weights import Weights
from tests.bundles.site import Site, refused
from tests.releases.earlier_code import unpack
from tests.releases.make_with_release import EXACT, TRAINING

RELEASES = ("c37d352", "84dfec1")
BUNDLES = ("backbone_a2", "p2a_refine", "p2b_evidence")


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory):
    code, folder = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("user")
    unpack(request.param, code)
    script = Path(__file__).with_name("make_with_release.py")
    environment = os.environ | {"PYTHONPATH": str(code)}
    made = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert made.returncode == 0, made.stdout + made.stderr
    assert "seen" not in pd.read_csv(folder / "runs/backbone_a2/evaluate/cases.csv"), "today's code was run"
    return Site(folder)


def assert_same_scores(site, old, bundle):
    """From the images, and not from the release's cache."""
    settings = {
        "dataset_dir": old.folder / "unseen",
        "cache_dir": "new_cache",
        "output_dir": "today",
        **EXACT,
    }
    today = Run.load(site.run(bundle, "evaluate", **settings))
    then = Run.load(old.folder / "runs" / bundle / "evaluate")
    for prefix in then.models.values():
        assert dict(today.cases[f"{prefix}score"]) == pytest.approx(
            dict(then.cases[f"{prefix}score"]), abs=1e-3
        )
    assert today.threshold == Weights(old.folder / "bundles" / bundle).provenance.threshold


@pytest.mark.parametrize("bundle", BUNDLES)
def test_copied_bundles_give_the_same_scores(old, bundle):
    assert_same_scores(old, old, bundle)


def test_copied_bundles_still_train_and_know_their_patients(old, tmp_path):
    site, cohort = Site(tmp_path, copy_of=old), old.folder / "cohort"
    with refused("trained or tuned on"):
        site.run("p2a_refine", "evaluate", dataset_dir=cohort, fold=1)
    for bundle in BUNDLES:
        site.run(bundle, "train", dataset_dir=cohort, fine_tune=True, **TRAINING)
    assert set(Run.load(site.run("p2a_refine", "inference", dataset_dir=cohort, fold=0)).cases["seen"]) == {
        ""
    }


def test_updating_copied_bundles_gives_todays_and_keeps_weights_and_settings(old, tmp_path):
    site = Site(tmp_path, copy_of=old)
    edited = Path(site.config("p2a_refine", "evaluate"))
    edited.write_text(edited.read_text().replace('"seed": 42', '"seed": 7'))
    assert cspca(["init", str(tmp_path), "--update"]) == 0
    for shipped in SHIPPED.glob("*/configs/*.json"):
        copy = tmp_path / "bundles" / shipped.relative_to(SHIPPED)
        assert json.loads(copy.read_text()) == json.loads(shipped.read_text()) | (
            {"seed": 7} if copy == edited else {}
        )
    assert_same_scores(site, old, "p2a_refine")


def test_weights_and_exports_give_the_same_scores_in_todays_bundles(old, tmp_path):
    site = Site(tmp_path)
    shutil.copytree(old.model("backbone_a2").parent, site.model("backbone_a2").parent)
    for bundle, export in {"p2a_refine": "whole.zip", "p2b_evidence": "head.zip"}.items():
        assert (
            cspca(["attach", str(old.folder / export), "--bundle", str(tmp_path / "bundles" / bundle)]) == 0
        )
    for bundle in BUNDLES:
        assert_same_scores(site, old, bundle)


def test_runs_give_the_same_metrics_and_a_report(old, tmp_path):
    runs = [old.folder / "runs" / bundle / "evaluate" for bundle in BUNDLES]
    for run in runs:
        stored = json.loads((run / "metrics.json").read_text())
        today = summarise_run(run)
        assert today["models"] == stored["models"]
        assert today["counts"].items() >= stored["counts"].items()
    assert analysis(["report", *map(str, runs[1:]), "--out", str(tmp_path)]) == 0


@pytest.mark.parametrize("old", RELEASES[1:], indirect=True)
def test_a_study_folder_gives_the_same_tables_and_keeps_its_trainings(old, tmp_path, capsys):
    study, bundles = old.folder / "study", old.folder / "bundles"
    assert analysis(["report", str(study), "--out", str(tmp_path)]) == 0
    for then in (study / "report/tables").glob("*.csv"):
        today, released = pd.read_csv(tmp_path / "tables" / then.name), pd.read_csv(then)
        pd.testing.assert_frame_equal(today[released.columns], released)
    stored = {
        path: path.read_bytes()
        for name in ("model.pt", "cases.csv")
        for path in study.glob(f"jobs/**/{name}")
    }
    assert cspca(["study", str(old.folder / "plan.json"), f"--out={study}", f"--bundles={bundles}"]) == 0
    assert "Trainings kept from another version of cspca: 2." in capsys.readouterr().out
    assert all(path.read_bytes() == content for path, content in stored.items())
    assert set(study.glob("jobs/**/model.pt")) <= stored.keys()
    assert len(set(study.glob("jobs/**/cases.csv")) - stored.keys()) == 1
    assert "2 versions of cspca" in (study / "report/index.html").read_text()
