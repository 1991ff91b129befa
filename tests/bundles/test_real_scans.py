"""Public scans through the real configs. Brief training shows geometry, not detection."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch

from analysis.run import Run
from cspca.cli import main
from cspca.weights import Weights
from cspca.workflows.inferer import FieldInferer
from cspca.workflows.transforms import NormaliseSequencesd
from tests.bundles.site import Site, table

LESION_CENTROID_LPS = (28.0, 33.2, -38.4)


def prostatex(data, number, t2w_series):
    name = data / "prostatex" / f"ProstateX-{number}"
    images = {"t2w": f"{name}.zip#series={t2w_series}", "hbv": f"{name}.zip", "adc": f"{name}.zip"}
    return {"case_id": name.name, **images, **{mask: f"{name}_{mask}.nii.gz" for mask in ("gland", "lesion")}}


def write_manifest(path, *rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def real_site(real_data, tmp_path_factory):
    """One epoch of the paper's recipe, at its own spacing, on three complete studies."""
    site = Site(tmp_path_factory.mktemp("real"))
    files = {"t2w": "t2w", "hbv": "dwi", "adc": "adc", "gland": "whole_gland", "lesion": "lesion"}
    picai = {column: real_data / "picai_study/10000" / f"{name}.nii.gz" for column, name in files.items()}
    rows = prostatex(real_data, "0000", 4), prostatex(real_data, "0001", 6), {"case_id": "10000", **picai}
    short = {"dataset_dir": write_manifest(site.folder / "three.csv", *rows), "epochs": 1, "recipe": "paper"}
    site.run("backbone_a2", "train", batch_size=1, **short, **{"recipes#paper#cancer_repeats": 1})
    site.run("p2a_refine", "train", false_positive_above=0.02, **short)
    return site


@pytest.fixture(scope="module")
def manifest(real_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("indexed") / "manifest.csv"
    assert main(["index", str(real_data / "prostatex/ProstateX-0000.zip"), "--out", str(path)]) == 0
    return path


def test_a_short_run_on_three_real_studies_gives_weights_that_are_no_demo(real_site):
    for bundle in ("backbone_a2", "p2a_refine"):
        run = real_site.folder / "runs" / bundle / "train"
        provenance = json.loads((run / "training.json").read_text())["provenance"]
        assert (provenance["demo"], provenance["preparation"]["field"]) == (False, [32, 128, 128])
        assert table(run / "splits.csv")["status"].tolist() == ["ok"] * 3
        assert np.isfinite(pd.read_csv(run / "metrics.csv")["loss"].iloc[-1])


def test_refined_maps_are_on_the_original_oblique_grid(real_site, manifest, real_data):
    run = real_site.run("p2a_refine", "inference", dataset_dir=manifest, threshold=0.02)
    reference = sitk.ReadImage(real_data / "prostatex/ProstateX-0000_lesion.nii.gz")
    assert np.degrees(np.arccos(reference.GetDirection()[8])) > 18
    for name in ("probability", "bare_probability", "detection"):
        image = sitk.ReadImage(run / "ProstateX-0000" / f"{name}.nii.gz")
        assert image.GetSize() == (384, 384, 19)
        for part in ("GetOrigin", "GetSpacing", "GetDirection"):
            assert getattr(image, part)() == pytest.approx(getattr(reference, part)(), abs=1e-3)
        assert 0 < sitk.GetArrayFromImage(image).max() <= 1


def test_the_lesion_comes_back_in_its_place(real_site, manifest, real_data, monkeypatch):
    # A network that sees the lesion mask and repeats it, so that fields, blending and writing are all real.
    monkeypatch.setattr(
        NormaliseSequencesd, "__call__", lambda _, item: item | {"image": (item["label"] > 0).float()}
    )
    blend = FieldInferer.__call__
    monkeypatch.setattr(
        FieldInferer,
        "__call__",
        lambda self, x, _: blend(self, x, lambda f, **_: 9 * torch.cat([1 - f, f] * 2, 1)),
    )
    run = real_site.run("p2a_refine", "inference", dataset_dir=manifest, output_dir="echo")
    image = sitk.ReadImage(run / "ProstateX-0000/probability.nii.gz")
    found = sitk.GetArrayFromImage(image) > 0.5
    truth = sitk.GetArrayFromImage(sitk.ReadImage(real_data / "prostatex/ProstateX-0000_lesion.nii.gz")) > 0
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) >= 0.99
    (finding,) = json.loads((run / "ProstateX-0000/findings.json").read_text())["findings"]
    centroid = image.TransformContinuousIndexToPhysicalPoint(np.argwhere(found).mean(0)[::-1])
    for position in (centroid, finding["centroid_lps_mm"]):
        assert np.linalg.norm(np.subtract(position, LESION_CENTROID_LPS)) < 0.5


def test_the_evidence_bundle_explains_real_studies_even_without_adc(site, real_data, tmp_path):
    folder = real_data / "prostate158/test/001"
    no_adc = {"case_id": "001", "t2w": folder / "t2.nii.gz", "hbv": folder / "dwi.nii.gz"}
    rows = prostatex(real_data, "0000", 4), no_adc | {"gland": folder / "t2_anatomy_reader1.nii.gz"}
    dataset = write_manifest(tmp_path / "two.csv", *rows)
    allowed = {"allow_demo_weights": True, "allow_missing_sequences": True}
    run = site.run("p2b_evidence", "inference", dataset_dir=dataset, threshold=0.03, **allowed)
    assert Run.load(run).cases["missing_sequences"].tolist() == ["", "adc"]
    complete, lacking = (json.loads((run / row["case_id"] / "findings.json").read_text()) for row in rows)
    assert any("no ADC" in note for note in lacking["notes"])
    for report, has_adc in ((complete, True), (lacking, False)):
        assert report["findings"]
        assert all(0 <= finding["evidence"] <= 1 for finding in report["findings"])
        for kind in ("measured_contrast", "predicted_contrast"):
            assert any(each[kind]["adc_ring"] is not None for each in report["findings"]) == has_adc


def test_a_zip_alone_gives_maps_and_findings(real_site, real_data, tmp_path):
    alone = shutil.copy(real_data / "prostatex/ProstateX-0000.zip", tmp_path)
    run = real_site.run("p2a_refine", "inference", dataset_dir=alone, output_dir="alone", threshold=0.02)
    (folder,) = (path.parent for path in run.glob("*/probability.nii.gz"))
    written = json.loads((folder / "findings.json").read_text())
    assert written["findings"]
    assert any(note.startswith("gland: found by the network") for note in written["notes"])


def test_the_default_recipe_trains_on_real_studies_without_gland_masks(fresh, real_data):
    folder = real_data / "real_studies"
    studies = pd.read_csv(folder / "manifest.csv").drop(columns="gland")
    for column in ("t2w", "hbv", "adc", "lesion"):
        studies[column] = [folder / name for name in studies[column]]
    settings = {
        "dataset_dir": write_manifest(fresh.folder / "no_glands.csv", *studies.to_dict("records")),
        "epochs": 1,
    }
    fresh.run("backbone_a2", "train", **settings)
    run = fresh.run("p2a_refine", "train", **settings, **{"recipes#robust#views": 1})
    assert table(run / "splits.csv")["status"].tolist() == ["ok"] * 6
    head = Weights(fresh.folder / "bundles/p2a_refine")
    assert (head.provenance.backbone, head.provenance.demo) == ("compact", False)
    assert (head.preparation.normalisation, head.preparation.findings_within_mm) == ("gland", 5)
    assert head.state["head.output.weight"].any()
