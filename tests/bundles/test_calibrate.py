"""`cspca calibrate` on real runs of the bundles, whose tables are then filled with known scores."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

from cspca.cli import main
from cspca.weights import Weights
from tests.bundles.site import Site, table


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory, trained, unseen):
    return Site(tmp_path_factory.mktemp("evaluated"), trained).run(
        "backbone_a2", "evaluate", dataset_dir=unseen
    )


@pytest.fixture
def bundle(site):
    return site.folder / "bundles/backbone_a2"


@pytest.fixture
def run(tmp_path, evaluated):
    """46 cancers scoring 1 to 46, of which one may be missed, and 10 others scoring -5 to 4."""
    folder = shutil.copytree(evaluated, tmp_path / "run")
    ids = [f"p{number}" for number in range(56)]
    scores = np.float64([*range(1, 47), *range(-5, 5)])
    cases = {"case_id": ids, "patient_id": ids, "label": [1] * 46 + [0] * 10, "score": scores}
    first = table(folder / "cases.csv").iloc[0].to_dict()
    pd.DataFrame(first | cases | {"prepared": [f"key-{each}.npz" for each in ids]}).to_csv(
        folder / "cases.csv", index=False
    )
    return folder


def edit(run, rows, **cells):
    cases = table(run / "cases.csv").astype(object)
    for column, value in cells.items():
        cases.loc[rows, column] = value
    cases.to_csv(run / "cases.csv")


def calibrate(run, bundle, *options):
    return main(["calibrate", str(run), "--bundle", str(bundle), *options])


def assert_refused(run, bundle, capsys, reason):
    before = {path: path.stat().st_mtime_ns for path in bundle.rglob("*")}
    assert calibrate(run, bundle) == 1
    assert reason in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in bundle.rglob("*")} == before


def test_the_threshold_is_stored_and_its_specificity_given(run, bundle, capsys):
    before = Weights(bundle)
    record = before.record
    assert calibrate(run, bundle) == 0
    after = Weights(bundle)
    assert 2 - 1e-6 < special.logit(after.provenance.threshold) < 2
    assert (after.provenance.sha256, after.record.trained) == (before.provenance.sha256, record.trained)
    assert "p1" not in json.dumps(after.provenance.extras["calibration"])
    shown = capsys.readouterr().out
    assert "45 of 46 patients" in shown
    assert "0.700 (95% interval 0.348 to 0.933)" in shown
    assert "phantoms" in shown


def test_the_next_run_flags_at_or_above_the_calibrated_score(site, bundle, evaluated, unseen):
    assert calibrate(evaluated, bundle, "--sensitivity", "0.5", "--confidence", "0.75") == 0
    cases = table(site.run("backbone_a2", "inference", dataset_dir=unseen) / "cases.csv")
    assert cases["flagged"].eq(cases["score"] >= cases["score"][cases["label"] == 1].min()).all()


def test_a_failed_cancer_counts_as_missed(run, bundle, capsys):
    edit(run, ["p45", "p50"], status="failed", score=None, prepared=None)
    assert calibrate(run, bundle) == 0
    assert special.logit(Weights(bundle).provenance.threshold) == pytest.approx(1)
    assert "counted as missed: 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "cells", "reason"),
    [
        (slice("p0", "p18"), {"patient_id": "one"}, "at least 29 patients with cancer, and there are 28"),
        (["p1", "p2"], {"status": "failed", "score": None}, "2 failed and count as missed"),
        (["p1"], {"status": "failed", "score": None, "label": None}, "may be a missed cancer"),
        (["p1"], {"score": None}, "p1 has no score"),
        (["p1", "p2"], {"prepared": "key-same.npz"}, "one scan under two patient ids"),
    ],
)
def test_an_unfair_sample_is_refused(run, bundle, capsys, rows, cells, reason):
    edit(run, rows, **cells)
    assert_refused(run, bundle, capsys, reason)


def test_a_scan_that_the_weights_saw_is_refused_under_any_id(run, bundle, trained, capsys):
    seen = set(Weights(bundle).record.trained)
    prepared = (trained.folder / "runs/cache/prepared").glob("*.npz")
    edit(run, ["p7"], prepared=next(path.name for path in prepared if path.stem.split("-")[1] in seen))
    assert_refused(run, bundle, capsys, "trained or tuned on the patient or scan of p7")


def test_a_run_of_other_weights_is_refused(run, bundle, capsys):
    assert_refused(run, bundle.with_name("p2a_refine"), capsys, "made by other weights")


def test_a_spoilt_run_is_refused(run, bundle, capsys):
    header = json.loads((run / "run.json").read_text()) | {"scenario": "missing_adc"}
    (run / "run.json").write_text(json.dumps(header))
    assert_refused(run, bundle, capsys, "missing_adc")


def test_phantoms_do_not_calibrate_real_weights(run, bundle, capsys):
    weights = Weights(bundle)
    weights.save(weights.state, replace(weights.provenance, demo=False), weights.record)
    assert_refused(run, bundle, capsys, "holds phantoms")


def test_training_again_drops_the_calibration(site, run, bundle, cohort):
    assert calibrate(run, bundle) == 0
    site.run("backbone_a2", "train", dataset_dir=cohort, recipe="demo", epochs=1, seed=7)
    provenance = Weights(bundle).provenance
    assert (provenance.threshold, provenance.extras.get("calibration")) == (0.5, None)
