import json
import subprocess
import sys
from contextlib import chdir

import numpy as np
import pytest
import SimpleITK as sitk

import cspca
from analysis.run import Run
from analysis.run_writer import DEMO_MARK

NAMES = ("t2w", "hbv", "adc")


def paths(folder):
    return {name: folder / f"{name}.nii.gz" for name in NAMES}


@pytest.fixture(scope="module")
def model(trained):
    return cspca.load(trained.folder / "bundles/p2a_refine", allow_demo_weights=True, threshold=0.01)


@pytest.fixture(scope="module")
def phantom(unseen):
    return min(unseen.glob("*/t2w.nii.gz")).parent


@pytest.mark.parametrize("bundle", ["backbone_a2", "p2a_refine", "p2b_evidence"])
def test_a_dicom_study_gets_the_command_lines_result_and_nothing_is_written(site, bundle, real_data):
    study = real_data / "prostatex/ProstateX-0000.zip"
    settings = {"allow_demo_weights": True, "threshold": 0.01}
    before = set(site.folder.rglob("*"))
    with chdir(site.folder):
        result = cspca.load(f"bundles/{bundle}", **settings).predict(study)
    assert set(site.folder.rglob("*")) == before

    run = Run.load(site.run(bundle, "inference", dataset_dir=study, **settings))
    (case_id,) = run.cases.index
    assert (result.score, result.flagged) == tuple(run.cases.loc[case_id, ["score", "flagged"]])
    assert result.findings
    assert result.findings == json.loads((run.folder / case_id / "findings.json").read_text())["findings"]
    written = sitk.ReadImage(run.folder / case_id / "probability.nii.gz")
    np.testing.assert_array_equal(*map(sitk.GetArrayFromImage, (result.probability, written)))
    assert result.probability.GetOrigin() == pytest.approx(written.GetOrigin(), abs=1e-3)


def test_images_in_memory_and_in_any_axis_order_score_as_their_files_do(model, phantom):
    files = paths(phantom) | {"gland": phantom / "gland.nii.gz"}
    images = {name: sitk.DICOMOrient(sitk.ReadImage(path), "ARI") for name, path in files.items()}
    from_memory = model.predict(**images)
    assert from_memory.score == pytest.approx(model.predict(**files).score, abs=0.05)
    assert from_memory.probability.GetSize() == images["t2w"].GetSize()


def test_a_phantom_in_memory_needs_no_consent_and_a_real_scan_does(trained, phantom, real_data):
    strict = cspca.load(trained.folder / "bundles/backbone_a2")
    assert strict.predict(
        **{name: sitk.ReadImage(path) for name, path in paths(phantom).items()}
    ).demo_weights
    with pytest.raises(cspca.InputError, match=r"trained on phantoms.*allow_demo_weights=True"):
        strict.predict(real_data / "prostatex/ProstateX-0000.zip")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"adc": None}, "no adc is named.*allow_missing_sequences=True"),
        ({"adc": "absent.nii.gz"}, "absent.nii.gz: no such file"),
        ({"t2w": np.zeros((4, 4, 4))}, "t2w must be a path or a SimpleITK image, not ndarray"),
        ({"t2w": sitk.Image(8, 8, sitk.sitkInt16)}, "the t2w image: has the shape 8x8"),
        ({"hbv": sitk.Image([8, 8, 8], sitk.sitkVectorUInt8, 3)}, "the hbv image: has the shape 8x8x8x3"),
    ],
)
def test_a_bad_study_raises_our_own_error(model, phantom, changes, cause):
    with pytest.raises(cspca.InputError, match=cause):
        model.predict(**paths(phantom) | changes)


def test_a_bad_bundle_or_a_whole_cohort_raises_our_own_error(model, fresh, unseen):
    with pytest.raises(cspca.InputError, match="there are no weights yet"):
        cspca.load(fresh.folder / "bundles/p2a_refine")
    with pytest.raises(cspca.InputError, match="not a bundle"):
        cspca.load(fresh.folder)
    with pytest.raises(cspca.InputError, match="holds 4 studies"):
        model.predict(unseen)


def test_a_result_shows_itself_in_a_notebook(model, phantom):
    result = model.predict(**paths(phantom))
    result.notes += ("<script>",)
    page = result._repr_html_()
    assert DEMO_MARK in page
    assert DEMO_MARK in repr(result)
    assert page.count("<tr>") == len(result.findings) > 0
    assert "data:image/png" in page
    assert "<script>" not in page


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, cspca; print(*{'numpy', 'torch', 'monai'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
