"""The main command with no flags, as a newcomer runs it: installed from a wheel, outside the checkout."""

import json
import shutil
import zipfile

import pytest
import SimpleITK as sitk
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from benchmarks.precision import MARGIN, changes
from cspca.simulator.cohort import write_phantoms
from cspca.weights import Weights
from tests.bundles.installed import REPOSITORY, Environment, main_command
from tests.bundles.site import edited_copy, table


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("strangers"), 80, seed=11).parent


def test_the_wheel_carries_bundles_and_no_weights_but_the_finders(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "cspca/bundles/p2a_refine/configs/train.json" in names
    assert not [name for name in names if "/models/" in name or name.startswith("tests")]
    assert [name for name in names if name.endswith((".pt", ".pth"))] == ["cspca/glands/finder.pt"]


def test_the_demo_says_that_it_is_one(demo):
    assert "uses the built-in phantom cohort" in demo.printed
    assert "a demo backbone is trained first" in demo.printed
    assert all(Weights(bundle).provenance.demo for bundle in (demo.folder / "bundles").iterdir())


def test_the_demo_backbone_learns_and_leaves_false_positives(demo, strangers):
    run = demo.run("p2a_refine", "evaluate", dataset_dir=strangers)
    bare = json.loads((run / "metrics.json").read_text())["models"]["bare"]
    assert bare["case_auroc"] >= 0.75
    assert bare["specificity"] < 1
    assert json.loads((run / "run.json").read_text())["shift"]["moved"] == []


def test_the_shift_check_names_what_moved_at_another_site(demo, tmp_path):
    run = demo.run("p2a_refine", "inference", dataset_dir=write_phantoms(tmp_path, 20, site="b").parent)
    assert "adc" in json.loads((run / "run.json").read_text())["shift"]["moved"]


def test_bfloat16_stays_close_to_float32(demo, strangers, tmp_path):
    cohort = edited_copy(strangers, tmp_path / "cohort", lambda each: each[:20])
    found = changes(demo.folder / "bundles/p2a_refine", tmp_path, dataset_dir=cohort)
    assert 0 < found["voxel"].max() < MARGIN
    assert found["near_threshold"][found["flag_changed"]].all()


def test_the_demo_head_is_trained_and_each_model_has_its_own_threshold(demo, strangers, tmp_path):
    backbone, head = (Weights(demo.folder / "bundles" / name) for name in ("backbone_a2", "p2a_refine"))
    assert head.provenance.training["kept_epoch"] > 0
    assert head.state["head.output.weight"].any()
    run = demo.run("p2a_refine", "inference", dataset_dir=strangers, output_dir=tmp_path)
    cases = table(run / "cases.csv")
    thresholds = {"": head.provenance.threshold, "bare_": backbone.provenance.threshold}
    assert len({0.5, *thresholds.values()}) == 3
    for prefix, threshold in thresholds.items():
        assert cases[f"{prefix}flagged"].tolist() == (expit(cases[f"{prefix}score"]) > threshold).tolist()
        assert cases[f"{prefix}flagged"][cases["label"] == 1].mean() >= 0.7
    aurocs = [roc_auc_score(cases["label"], cases[column]) for column in ("score", "bare_score")]
    assert aurocs[0] > aurocs[1] - 0.05


def test_demo_weights_find_the_larger_real_cancer_without_a_gland_mask(demo, real_data, tmp_path):
    folder = real_data / "real_studies"
    cohort = edited_copy(folder, tmp_path / "real", lambda each: each.drop(columns="gland"))
    run = demo.run("p2a_refine", "inference", dataset_dir=cohort, allow_demo_weights=True)
    assert table(run / "cases.csv")["score"].idxmax() == "ProstateX-0002"
    strongest = json.loads((run / "ProstateX-0002/findings.json").read_text())["findings"][0]
    lesion = sitk.ReadImage(folder / "ProstateX-0002/lesion.nii.gz")
    assert lesion[lesion.TransformPhysicalPointToIndex(strongest["centroid_lps_mm"])]


def test_studies_without_gland_masks_get_nearly_the_same_scores(demo, strangers, tmp_path):
    scores = []
    for name, columns in (("given", []), ("found", ["gland"])):
        cohort = edited_copy(
            strangers, tmp_path / name, lambda each, columns=columns: each[:20].drop(columns=columns)
        )
        scores.append(table(demo.run("backbone_a2", "inference", dataset_dir=cohort) / "cases.csv")["score"])
    assert scores[0].corr(scores[1]) > 0.8


def test_installed_from_a_git_url_the_main_command_works(demo, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.install(f"git+{REPOSITORY.as_uri()}")
    environment.run("cspca", "init", ".", cwd=tmp_path)
    # The backbone is the one trained above, to save minutes.
    shutil.copytree(demo.model("backbone_a2").parent, tmp_path / "bundles/backbone_a2/models")
    environment.run(*main_command(), "--cache_dir", demo.folder / "runs/cache", "--epochs", 1, cwd=tmp_path)
    assert Weights(tmp_path / "bundles/p2a_refine").provenance.bundle == "p2a_refine"
