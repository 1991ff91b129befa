import json

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from analysis.findings import describe_finding
from analysis.masks import Region
from cspca.cli import main
from tests.analysis.builders import SHAPE, make_study, painted

STUDY = make_study()
KNOWN = {"ProstateX-0000": (310, 9.9, 1157, "mid"), "ProstateX-0002": (705, 13.6, 950, "base")}


def described(mask):
    return describe_finding(Region.of(mask), np.zeros(SHAPE), STUDY)


@pytest.mark.parametrize("axes", ["LPS", "RAI", "SLA"])
def test_the_real_lesions_are_described_as_published_in_any_stored_order(real_data, tmp_path, axes):
    (tmp_path / "maps").mkdir()
    rows = []
    for case_id in KNOWN:
        files = {name: f"{case_id}_{name}.nii.gz" for name in ("t2w", "hbv", "adc", "gland")}
        for name, file in (files | {"lesion": f"maps/{case_id}.nii.gz"}).items():
            image = sitk.ReadImage(real_data / "real_studies" / case_id / f"{name}.nii.gz")
            image = sitk.Cast(image > 0, sitk.sitkFloat32) * 0.9 if name == "lesion" else image
            sitk.WriteImage(sitk.DICOMOrient(image, axes), tmp_path / file)
        rows.append({"case_id": case_id} | files)
    pd.DataFrame(rows).to_csv(tmp_path / "manifest.csv", index=False)
    assert main(["import-maps", str(tmp_path), str(tmp_path / "maps"), "--out", str(tmp_path / "run")]) == 0

    for case_id, (volume, diameter, adc, level) in KNOWN.items():
        case = json.loads((tmp_path / "run" / case_id / "findings.json").read_text())
        (finding,) = case["findings"]
        assert finding["volume_mm3"] == pytest.approx(volume, abs=1)
        assert finding["diameter_mm"] == diameter
        assert finding["adc_mean"] == pytest.approx(adc, abs=1)
        assert (finding["side"], finding["level"], finding["zone"]) == ("right", level, "peripheral")
        stored = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / f"maps/{case_id}.nii.gz"))
        areas = np.moveaxis(stored, 2 if axes == "SLA" else 0, 0).sum(axis=(1, 2))
        assert finding["slice"] == areas.argmax()
        if case_id == "ProstateX-0000":
            assert case["gland_ml"] == 44.3


@pytest.mark.parametrize(
    ("box", "side", "level", "share"),
    [
        (np.s_[1:3, 20:24, 2:6], "right", "apex", 0.5),
        (np.s_[4:6, 20:24, 22:27], "midline", "mid", 1),
        (np.s_[9, 20:24, 23:33], "left", "base", 0),
    ],
)
def test_place_in_the_gland(box, side, level, share):
    finding = described(painted(box))
    assert (finding["side"], finding["level"], finding["share_in_gland"]) == (side, level, share)


@given(st.integers(0, 2**32 - 1))
def test_the_diameter_is_the_longest_distance_within_any_slice(seed):
    mask = np.random.default_rng(seed).random(SHAPE) < 0.002
    plain = max(pdist(np.argwhere(plane)).max(initial=0) for plane in mask)
    assert described(mask)["diameter_mm"] == round(plain, 1)
