"""The main command with no flags, as a newcomer runs it: installed from a wheel, outside the checkout."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from analysis.errors import InputError
from benchmarks.precision import changes
from cspca.data.dataset import load_dataset
from cspca.data.images import read_volume
from cspca.data.volume import Volume
from cspca.simulator.cohort import write_phantoms
from cspca.weights import Weights
from tests.bundles.installed import REPOSITORY, Environment, main_command
from tests.bundles.site import edited_copy, table


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("strangers"), 80, seed=11).parent


def test_the_wheel_carries_bundles_and_no_weights(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "cspca/bundles/p2a_refine/configs/train.json" in names
    assert not [name for name in names if "/models/" in name or name.startswith("tests")]


def test_the_demo_says_that_it_is_one(demo):
    assert "uses the built-in phantom cohort" in demo.printed
    assert "a demo backbone is trained first" in demo.printed
    assert all(Weights(bundle).provenance.demo for bundle in (demo.folder / "bundles").iterdir())


def test_the_demo_backbone_learns_and_leaves_false_positives(demo, strangers):
    run = demo.run("p2a_refine", "evaluate", dataset_dir=strangers)
    bare = json.loads((run / "metrics.json").read_text())["models"]["bare"]
    assert bare["case_auroc"] >= 0.8
    assert bare["specificity"] < 1
    assert json.loads((run / "run.json").read_text())["shift"]["moved"] == []


def test_the_shift_check_names_what_moved_at_another_site(demo, tmp_path):
    run = demo.run("p2a_refine", "inference", dataset_dir=write_phantoms(tmp_path, 20, site="b").parent)
    assert "adc" in json.loads((run / "run.json").read_text())["shift"]["moved"]


def test_bfloat16_stays_close_to_float32(demo, strangers, tmp_path):
    cohort = edited_copy(strangers, tmp_path / "cohort", lambda each: each[:20])
    found = changes(demo.folder / "bundles/p2a_refine", tmp_path, dataset_dir=cohort)
    assert 0 < found["voxel"].max() < 0.02
    assert found["near_threshold"][found["flag_changed"]].all()


def test_the_gland_is_found_within_3_mm(demo, strangers):
    find = Weights(demo.folder / "bundles/p2a_refine").gaps.gland_finder
    errors = []
    for case in load_dataset(strangers):
        found, truth = find(read_volume(case.t2w)), sitk.ReadImage(case.gland.path)
        centre = np.argwhere(sitk.GetArrayFromImage(truth)).mean(0)[::-1]
        offset = found.grid.to_lps(ndimage.center_of_mass(found.array))
        errors.append(np.linalg.norm(offset - truth.TransformContinuousIndexToPhysicalPoint(centre)))
    assert np.mean(np.array(errors) <= 3) >= 0.95


def test_a_scan_without_a_prostate_has_no_gland(demo, strangers):
    find = Weights(demo.folder / "bundles/p2a_refine").gaps.gland_finder
    scan = read_volume(load_dataset(strangers)[0].t2w)
    noise = np.random.default_rng(0).uniform(0, 500, scan.grid.shape)
    with pytest.raises(InputError, match=r"noise\.nii: no plausible gland"):
        find(Volume(noise, scan.grid, "noise.nii"))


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
