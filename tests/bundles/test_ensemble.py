import json
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.bundle import ConfigWorkflow
from scipy import special

from analysis.errors import InputError
from analysis.report.loading import load_series
from analysis.report.series import Options
from analysis.run import Run
from cspca.cli import main
from cspca.handoff.calibrate import calibrate, weights_of
from cspca.networks.base import weights_digest
from cspca.weights import Weights
from cspca.weights.ensemble import open_model, weights_files
from cspca.workflows.averaging import Averaging, choose_weights
from tests.bundles.site import edited_copy, passed_off_as_real, refused, table


def another(site, bundle, name, record=None, **changes):
    """The bundle's weights with noise in every layer, where a training job of its own would leave them."""
    source, target = Weights(site.folder / "bundles" / bundle), Weights(site.folder / "jobs" / name)
    noise = torch.Generator().manual_seed(sum(name.encode()))
    state = {
        key: each * (1 + 0.1 * torch.randn(each.shape, generator=noise))
        + 0.05 * ("head.output" in key) * torch.randn(each.shape, generator=noise)
        if each.is_floating_point() and "gland_finder" not in key
        else each
        for key, each in source.state.items()
    }
    sha256 = weights_digest(state)
    backbone = sha256 if bundle == "backbone_a2" else weights_digest(state, "backbone.")
    provenance = replace(source.provenance, sha256=sha256, backbone_sha256=backbone, seed=7, **changes)
    target.save(state, provenance, record or source.record)
    return str(target.path)


def anywhere(site):
    """Without the rule on distance from the gland, which comes after averaging, maps are as computed."""
    return {
        "preparation": Weights(site.folder / "bundles/backbone_a2").provenance.preparation
        | {"findings_within_mm": None}
    }


@pytest.fixture(scope="module")
def pair(unseen, tmp_path_factory):
    """One study with cancer and one without."""
    return edited_copy(
        unseen, tmp_path_factory.mktemp("pair") / "cohort", lambda each: each.drop_duplicates("label")
    )


def probability(run, case_id, model="model"):
    return special.expit(run.logits(case_id, model).astype(float))


@pytest.mark.parametrize("bundle", ["backbone_a2", "p2a_refine"])
def test_an_ensemble_gives_the_plain_average_of_its_members_runs(site, pair, bundle):
    files = [another(site, bundle, name, **anywhere(site)) for name in "ab"]
    *singles, whole = (
        Run.load(
            site.run(bundle, "evaluate", dataset_dir=pair, weights_file=given, output_dir=f"run{number}")
        )
        for number, given in enumerate([*files, "jobs"])
    )
    assert len(whole.models) == (2 if bundle == "p2a_refine" else 1)
    for model in whole.models:
        for case_id in whole.cases.index:
            first, second = (probability(run, case_id, model) for run in singles)
            assert np.abs(first - second).max() > 1e-3
            np.testing.assert_allclose(probability(whole, case_id, model), (first + second) / 2, atol=1e-6)
    members = {(whole.folder / each["file"]).resolve(): each["sha256"] for each in whole.header.members}
    assert members == {
        site.folder / file: run.header.weights["model"] for file, run in zip(files, singles, strict=True)
    }
    assert (whole.header.flip, whole.header.seed, whole.header.shift["scores"]) == (False, 7, None)
    assert singles[0].tune_scores() is not None
    assert whole.tune_scores() is None


def test_flips_mirror_the_patients_left_and_right_however_the_scan_is_stored(site, pair, tmp_path):
    cohort = edited_copy(pair, tmp_path / "turned", lambda manifest: manifest[:1])
    for path in cohort.glob("*/t2w.nii.gz"):
        image = sitk.ReadImage(path)
        turned = sitk.DICOMOrient(image, "ARI")
        turned.SetMetaData("ITK_FileNotes", image.GetMetaData("descrip"))
        sitk.WriteImage(turned, path)
    settings = {
        "dataset_dir": str(cohort),
        "weights_file": another(site, "p2a_refine", "a", **anywhere(site)),
    }
    flipped = Run.load(site.run("p2a_refine", "inference", flip=True, **settings))

    with chdir(site.folder):
        plain = ConfigWorkflow(site.config("p2a_refine", "inference"), **settings)
        plain.initialize()
        dataset, network, inferer = map(plain.parser.get_parsed_content, ("dataset", "network", "inferer"))
        item = dataset[0]
    steps = item["study"].grid.to_lps(np.eye(3)) - item["study"].grid.to_lps(np.zeros(3))
    axis = int(np.abs(steps[:, 0] / np.linalg.norm(steps, axis=1)).argmax())  # LPS starts with left.
    with torch.no_grad():
        as_is, mirrored = (
            inferer(torch.from_numpy(image.copy())[None], network.eval())[0].numpy()
            for image in (item["image"].numpy(), np.flip(item["image"].numpy(), axis + 1))
        )
    for model, pair in (("model", slice(0, 2)), ("bare", slice(2, 4))):
        first, second = (special.softmax(each[pair], axis=0)[1] for each in (as_is, mirrored))
        expected = (first + np.flip(second, axis)) / 2 * item["study"].inside
        assert np.abs(first - np.flip(second, axis)).max() > 1e-3
        np.testing.assert_allclose(probability(flipped, flipped.cases.index[0], model), expected, atol=1e-5)
    assert (flipped.header.flip, len(flipped.header.members)) == (True, 1)


def test_confident_members_keep_their_order_and_finite_scores(site):
    weights = choose_weights(site.folder / "bundles/backbone_a2", None, flip=True)
    members = [lambda image, scale=scale: torch.cat([0 * image, scale * image], 1) for scale in (1, 2)]
    image = torch.tensor([-300.0, 0, 40, 300]).view(1, 1, 1, 1, 4)
    logits = Averaging(lambda inputs, network: network(inputs), weights)(image, members)
    expected = [-300 - np.log(2), 0, 40 + np.log(2), 300 + np.log(2)]
    assert (logits[0, 1] - logits[0, 0]).flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_files_can_be_named_in_any_of_four_ways(tmp_path):
    files = [tmp_path / "study [1]" / job / "model.pt" for job in ("a", "b/c")]
    for path in (*files, files[0].with_name(".0123-model.pt"), files[0].with_name("earlier.pth")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for given in (files, ",".join(map(str, files)), tmp_path / "study [1]", f"{tmp_path}/*/**/model.pt"):
        assert weights_files(given) == files
    for given in ([], True, "", f"{tmp_path}/*.pt", [files[0], tmp_path / "absent.pt"]):
        with pytest.raises(InputError, match="--weights_file"):
            weights_files(given)


def test_members_must_be_distinct_and_of_one_model(site, pair):
    own = str(site.model("backbone_a2"))
    coarse = Weights(site.folder / "bundles/backbone_a2").provenance.preparation | {"margin_mm": 9.0}
    for other, cause in (
        (own, "count twice"),
        (shutil.copy(own, site.folder / "copy.pt"), "count twice"),
        (site.model("p2a_refine"), "bundle differs"),
        (another(site, "backbone_a2", "a", preparation=coarse), "preparation differs"),
    ):
        with refused(cause):
            site.run("backbone_a2", "inference", dataset_dir=pair, weights_file=[own, str(other)])
    assert not (site.folder / "runs").exists()


def test_one_demo_member_makes_the_ensemble_a_demo(site, pair, tmp_path):
    files = [another(site, "backbone_a2", "a", demo=False), another(site, "backbone_a2", "b")]
    settings = {"dataset_dir": passed_off_as_real(pair, tmp_path / "real"), "weights_file": files}
    with refused("b/models/model.pt was trained on phantoms"):
        site.run("backbone_a2", "inference", **settings)
    run = site.run("backbone_a2", "inference", allow_demo_weights=True, **settings)
    assert table(run / "cases.csv")["demo_weights"].all()


def test_evaluation_refuses_a_patient_that_any_member_saw(site, cohort):
    record = Weights(site.folder / "bundles/backbone_a2").record
    another(site, "backbone_a2", "a")
    another(site, "backbone_a2", "b")
    seeds = Run.load(site.run("backbone_a2", "evaluate", dataset_dir=cohort, weights_file="jobs"))
    assert (seeds.header.fold, len(seeds.cases)) == (0, 3)
    another(site, "backbone_a2", "c", replace(record, trained=record.held_out, tuned=[], held_out=[]), fold=1)
    with refused("c/models/model.pt was trained or tuned on .* Evaluate other patients"):
        site.run("backbone_a2", "evaluate", dataset_dir=cohort, weights_file="jobs", fold=0)
    with refused("was trained or tuned on"):
        site.run("backbone_a2", "evaluate", dataset_dir=cohort, weights_file="jobs")


def test_a_threshold_belongs_to_exactly_what_was_calibrated(site, pair, cohort, capsys):
    bundle = site.folder / "bundles/backbone_a2"
    files = [str(site.model("backbone_a2")), another(site, "backbone_a2", "a")]

    def evaluate(output_dir="run", **settings):
        return Run.load(
            site.run("backbone_a2", "evaluate", dataset_dir=pair, output_dir=output_dir, **settings)
        )

    single = evaluate("single")
    own = calibrate(single, weights_of(single, bundle), 0.5, 0.5)["threshold"]
    before = site.model("backbone_a2").read_bytes()
    for settings in ({"flip": True}, {"weights_file": files}):
        with refused("was set for that model alone"):
            evaluate(**settings)

    run = evaluate(weights_file=files, threshold=0.5)
    with refused("made by other weights"):
        calibrate(run, Weights(bundle), 0.5, 0.5)
    flags = ["--bundle", str(bundle), "--sensitivity", "0.5", "--confidence", "0.5"]
    assert main(["calibrate", str(run.folder), *flags]) == 0
    assert "records/ensemble-" in capsys.readouterr().out
    shared = weights_of(run, bundle).provenance.threshold
    assert shared != own
    assert evaluate(weights_file=files[::-1]).threshold == shared
    assert "Results are optimistic" in capsys.readouterr().out
    with refused("was set for that model alone"):
        evaluate(weights_file=files, flip=True)
    assert site.model("backbone_a2").read_bytes() == before

    titles = [each.title for each in load_series([single.folder, run.folder], Options())]
    assert titles == ["backbone_a2 · compact", "backbone_a2 ensemble of 2 · compact"]
    earlier = Run.load(run.folder / "_earlier/1")
    assert weights_of(earlier, bundle).provenance.threshold == shared


def test_an_ensemble_is_not_calibrated_on_its_training_patients(site, cohort):
    run = Run.load(site.run("backbone_a2", "inference", dataset_dir=cohort, fold=1, flip=True))
    with refused("was trained or tuned on"):
        calibrate(run, weights_of(run, site.folder / "bundles/backbone_a2"), 0.5, 0.5)


@pytest.mark.parametrize("settings", [{"flip": True}, {"weights_file": "bundles"}])
def test_the_evidence_bundle_takes_one_model(site, pair, settings):
    with refused("takes one --weights_file and no --flip"):
        site.run("p2b_evidence", "inference", dataset_dir=pair, **settings)


def test_an_exported_ensemble_becomes_the_receivers_own_model(site, fresh, pair, tmp_path, capsys):
    for name in "ab":
        another(site, "p2a_refine", name)
    sent = Run.load(site.run("p2a_refine", "evaluate", dataset_dir=pair, weights_file="jobs", flip=True))
    calibration = calibrate(sent, weights_of(sent, site.folder / "bundles/p2a_refine"), 0.3, 0.5)
    export = [
        "export",
        str(site.folder / "bundles/p2a_refine"),
        f"--weights_file={site.folder / 'jobs'}",
        "--flip",
    ]
    assert main([*export, f"--out={tmp_path / 'heads.zip'}", "--head_only"]) == 1
    assert "without --head_only" in capsys.readouterr().err
    assert main([*export, f"--out={tmp_path / 'all.zip'}"]) == 0

    bundle = fresh.folder / "bundles/p2a_refine"
    shutil.copytree(site.model("p2a_refine").parent, bundle / "models")
    assert main(["attach", str(tmp_path / "all.zip"), "--bundle", str(bundle)]) == 0
    assert site.model("p2a_refine").read_bytes() in map(Path.read_bytes, bundle.glob("models/earlier/*"))
    received = Run.load(fresh.run("p2a_refine", "evaluate", dataset_dir=pair))
    assert received.header.model == "p2a_refine ensemble of 2 with flips"
    assert received.threshold == calibration["threshold"]
    assert dict(received.cases["score"]) == dict(sent.cases["score"])
    with pytest.raises(InputError, match="holds an ensemble"):
        _ = Weights(bundle).provenance


@pytest.fixture
def installed(site):
    """A bundle whose own model is an ensemble."""
    bundle = site.folder / "bundles/backbone_a2"
    open_model(bundle, [another(site, "backbone_a2", name) for name in "ab"]).install()
    return bundle


def test_who_calibrated_an_ensemble_stays_out_of_a_container_and_outlasts_attaching(installed, tmp_path):
    open_model(installed).save_calibration({"threshold": 0.25}, ["a patient"])
    (taken_in,) = installed.glob("models/records/ensemble-*.json")
    assert json.loads(taken_in.read_bytes()) == {"calibration": {"threshold": 0.25}}
    assert main(["export", str(installed), f"--out={tmp_path / 'all.zip'}"]) == 0
    assert main(["attach", str(tmp_path / "all.zip"), f"--bundle={installed}"]) == 0
    assert open_model(installed).record.calibrated == ["a patient"]
    taken_in.write_text(json.dumps({"calibration": {"threshold": 0.5}, "calibrated": ["as released"]}))
    assert open_model(installed).record.calibrated == ["as released"]


def test_a_damaged_ensemble_is_named(installed):
    next(installed.glob("models/members/*")).unlink()
    with pytest.raises(InputError, match="member of the ensemble is gone"):
        open_model(installed)
    for text in ("{", "[]", "{}"):
        (installed / "models/ensemble.json").write_text(text)
        with pytest.raises(InputError, match=r"ensemble\.json"):
            open_model(installed)


def test_another_bundles_weights_are_not_exported_with_these_configs(site, tmp_path, capsys):
    words = [str(site.folder / "bundles/backbone_a2"), f"--weights_file={site.model('p2a_refine')}"]
    assert main(["export", *words, f"--out={tmp_path / 'mixed.zip'}"]) == 1
    assert "was trained by p2a_refine" in capsys.readouterr().err
