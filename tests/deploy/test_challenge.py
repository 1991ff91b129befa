import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

import cspca
from analysis.picai import picai_eval
from analysis.run_writer import DEMO_MARK
from cspca.cli import main
from cspca.deploy.challenge import likelihood
from tests.bundles.site import table
from tests.bundles.test_ensemble import another
from tests.deploy.studies import as_challenge

MAP = "images/cspca-detection-map/cspca_detection_map.mha"
LIKELIHOOD = "cspca-case-level-likelihood.json"


def challenge(site, given, output, *options):
    words = "--bundle", site.folder / "bundles/p2a_refine", "--input", given, "--output", output, *options
    return main(["challenge", *map(str, words)])


def images_in(given):
    return {name: next(given.glob(f"*/*-{name.rstrip('w')}-*/*")) for name in ("t2w", "hbv", "adc")}


def test_picai_eval_scores_the_output_as_our_own_evaluation_does(tmp_path, site, real_data):
    cohort, rows = real_data / "real_studies", []
    outputs = [tmp_path / "out" / f"ProstateX-000{number}" for number in range(3)]
    for output in outputs:
        given = as_challenge(cohort / output.name, tmp_path / "in" / output.name)
        assert challenge(site, given, output, "--allow_demo_weights", "true") == 0
        rows.append(
            {"case_id": output.name, **images_in(given), "lesion": cohort / output.name / "lesion.nii.gz"}
        )
    pd.DataFrame(rows).to_csv(tmp_path / "manifest.csv", index=False)
    run = site.run("p2a_refine", "evaluate", dataset_dir=tmp_path / "manifest.csv", allow_demo_weights=True)
    ours, scores = json.loads((run / "metrics.json").read_text()), table(run / "cases.csv")["score"]
    theirs = picai_eval.evaluate(
        y_det=[str(output / MAP) for output in outputs],
        y_true=[str(row["lesion"]) for row in rows],
        num_parallel_calls=1,
    )
    assert theirs.AP > 0
    expected = [ours["models"]["model"][name] for name in ("picai_ap", "picai_auroc", "picai_score")]
    assert [theirs.AP, theirs.auroc, theirs.score] == pytest.approx(expected, abs=1e-9)
    likelihoods = [json.loads((output / LIKELIHOOD).read_text()) for output in outputs]
    assert np.tan(np.pi * (np.array(likelihoods) - 0.5)) == pytest.approx(scores.to_numpy(), abs=1e-4)


def test_an_ensemble_gives_a_marked_map_on_a_real_t2ws_flipped_grid(tmp_path, site, real_data):
    given = as_challenge(real_data / "real_studies/ProstateX-0000", tmp_path / "in", orientation="RAI")
    another(site, "p2a_refine", "one")
    another(site, "p2a_refine", "two")
    members = str(site.folder / "jobs/*/models/model.pt")
    assert challenge(site, given, tmp_path, "--weights_file", members, "--flip", "--allow_demo_weights") == 0
    files = images_in(given)
    t2w, detection = sitk.ReadImage(files["t2w"]), sitk.ReadImage(tmp_path / MAP)
    assert detection.IsSameImageGeometryAs(t2w)
    result = cspca.load(site.folder / "bundles/p2a_refine", True, weights_file=members, flip=True).predict(
        **files
    )
    assert result.provenance.title == "p2a_refine ensemble of 2 with flips"
    assert json.loads((tmp_path / LIKELIHOOD).read_text()) == likelihood(result.score)
    peak = result.verdict.probability.argmax()
    assert sitk.GetArrayViewFromImage(detection).flat[peak] == result.verdict.probability.flat[peak]
    assert detection.GetMetaData("Caution") == (tmp_path / "DEMO.txt").read_text().strip() == DEMO_MARK


@given(st.floats(-1000, 1000, width=32))
def test_likelihoods_keep_the_order_of_scores(score):
    higher = max(float(np.nextafter(np.float32(score), np.inf)), score + 1e-9)
    assert likelihood(-math.inf) == 0 < likelihood(score) < likelihood(higher) < 1


def test_a_study_that_fails_gets_no_output(tmp_path, trained, phantom, capsys):
    def refusal(*options):
        assert challenge(trained, given, tmp_path / "out", *options) == 1
        return capsys.readouterr().err

    given = as_challenge(phantom, tmp_path / "in")
    (adc,) = given.glob("*/*adc*/*")
    assert "--allow_demo_weights true" in refusal()
    adc.write_bytes(adc.read_bytes()[:2000])
    assert f"{adc}: " in refusal("--allow_demo_weights", "true")
    shutil.copy(adc, adc.with_name("second.mha"))
    assert "transverse-adc-prostate-mri: must hold one .mha file, and holds 2" in refusal()
    assert not (tmp_path / "out").exists()


def test_an_earlier_result_is_kept(tmp_path, trained, phantom, capsys):
    (tmp_path / LIKELIHOOD).write_text("0.25")
    assert challenge(trained, as_challenge(phantom, tmp_path / "in"), tmp_path, "--allow_demo_weights") == 1
    assert "holds a result already" in capsys.readouterr().err
    assert (tmp_path / LIKELIHOOD).read_text() == "0.25"
