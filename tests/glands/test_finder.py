"""The shipped finder, which has seen no real scan."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch
from monai.networks.nets import DynUNet
from scipy import ndimage

from benchmarks.glands import measured, real_scans
from cspca.cli import main
from cspca.data.images import read_volume
from cspca.data.refused_gland import ImplausibleGlandError
from cspca.data.sources import Source
from cspca.glands.finder import GlandFinder
from cspca.glands.shipped import SHIPPED_WEIGHTS, shipped_finder
from cspca.networks.gland import build_coarse_network
from cspca.simulator.cohort import write_phantoms


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), 3, seed=21).parent


@pytest.fixture(scope="module")
def scan(real_data):
    return read_volume(Source(real_data / "real_studies/ProstateX-0002/t2w.nii.gz"))


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def manifest(path, **scans):
    pd.DataFrame({"case_id": list(scans), "t2w": list(scans.values())}).to_csv(path, index=False)
    return str(path)


def test_the_weights_are_small():
    assert SHIPPED_WEIGHTS.stat().st_size < 4e6


def test_real_glands_are_outlined(real_data):
    table = measured(real_scans(real_data))
    assert len(table) == 8
    assert table["gland"].median() >= 0.85
    assert table["gland"].min() >= 0.75
    assert table["peripheral_zone"].median() >= 0.6


def test_storage_order_gain_and_a_wider_field_of_view_change_nothing(scan, tmp_path):
    image = sitk.Cast(sitk.ConstantPad(scan.image(), (220, 0, 0), (0, 130, 0)), sitk.sitkFloat32) * 7.3
    sitk.WriteImage(sitk.DICOMOrient(image, "ASR"), tmp_path / "turned.nii")
    turned = read_volume(Source(tmp_path / "turned.nii"))
    found = scan.grid.take(shipped_finder().zones(turned), turned.grid, nearest=True)
    assert dice(found > 0, shipped_finder().zones(scan) > 0) > 0.96


@pytest.mark.parametrize("kind", ["noise", "blobs", "constant", "hip", "buttocks", "brain"])
def test_a_scan_without_a_prostate_is_refused(scan, kind):
    noise = np.random.default_rng(0).uniform(0, 500, scan.grid.shape).astype(np.float32)
    boxes = {"hip": np.s_[0:19, 0:384, 0:120], "buttocks": np.s_[0:19, 270:384, 0:384]}
    if kind in boxes:
        other = replace(scan, array=scan.array[boxes[kind]], grid=scan.grid.cropped(boxes[kind]))
    elif kind == "brain":
        other = read_volume(Source(Path(nib.__file__).parent / "tests/data/anatomical.nii"))
    else:
        arrays = {
            "noise": noise,
            "blobs": ndimage.gaussian_filter(noise, (2, 12, 12)),
            "constant": 0 * noise + 9,
        }
        other = replace(scan, array=arrays[kind])
    with pytest.raises(ImplausibleGlandError, match="no plausible gland was found"):
        shipped_finder()(other)


def test_the_command_writes_zones_from_t2w_alone_and_pictures_a_refusal(phantoms, tmp_path, capsys):
    study = phantoms / "phantom-a21-0000"
    t2w = nib.load(study / "t2w.nii.gz")
    noise = np.random.default_rng(0).integers(0, 500, t2w.shape, dtype=np.int16)
    nib.save(nib.Nifti1Image(noise, t2w.affine), tmp_path / "noise.nii")
    dataset = manifest(tmp_path / "scans.csv", noise=tmp_path / "noise.nii", man=study / "t2w.nii.gz")
    arguments = ["glands", dataset, "--out", str(tmp_path / "out")]
    assert main(arguments) == 1
    picture = tmp_path / "out/_refused_glands/noise.png"
    assert str(picture) in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert nib.load(tmp_path / "out/man.nii.gz").affine == pytest.approx(t2w.affine, abs=1e-4)
    found, truth = voxels(tmp_path / "out/man.nii.gz"), voxels(study / "gland.nii.gz")
    assert dice(found > 0, truth > 0) > 0.85
    assert min(dice(found == zone, truth == zone) for zone in (1, 2)) > 0.6

    assert main(arguments) == 1
    assert "man.nii.gz exists" in capsys.readouterr().err


def test_check_and_import_maps_find_a_missing_gland(phantoms, tmp_path):
    studies = pd.read_csv(phantoms / "manifest.csv").drop(columns="gland")
    studies.to_csv(dataset := phantoms / "no_glands.csv", index=False)
    main(["check", str(dataset), "--out", str(tmp_path / "check")])
    checked = pd.read_csv(tmp_path / "check/studies.csv")
    assert checked["status"].eq("ok").all()
    assert checked["notes"].str.contains("gland: found by the network").all()
    (maps := tmp_path / "maps").mkdir()
    for case in studies.itertuples():
        lesion = sitk.Cast(sitk.ReadImage(phantoms / case.lesion) > 0, sitk.sitkFloat32)
        sitk.WriteImage(lesion * 0.9, maps / f"{case.case_id}.nii.gz")
    assert main(["import-maps", str(dataset), str(maps), "--out", str(tmp_path / "run")]) == 0
    assert pd.read_csv(tmp_path / "run/cases.csv")["flagged"].tolist() == studies["label"].tolist()


def test_a_coarse_finder_that_weights_carry_is_used_as_it_is(phantoms):
    state = build_coarse_network().state_dict()
    state[list(state)[-1]] -= 100  # The output's bias: it sees no gland anywhere.
    before = torch.get_rng_state()
    with pytest.raises(ImplausibleGlandError, match="nothing looks like a prostate"):
        GlandFinder(state)(read_volume(Source(phantoms / "phantom-a21-0000/t2w.nii.gz")))
    assert torch.equal(before, torch.get_rng_state())


def test_the_zone_network_is_monais_dynunet():
    sizes = {"kernel_size": [3] * 4, "strides": [(1, 2, 2), 2, 2, 2], "upsample_kernel_size": [2] * 3}
    monais = DynUNet(3, 1, 8, **sizes, filters=(16, 32, 64, 96), norm_name="batch", act_name="relu")
    unet, ours = (
        torch.nn.Sequential(monais.skip_layers, monais.output_block).eval(),
        shipped_finder().network.unet,
    )
    unet.load_state_dict(ours.state_dict())
    view = torch.randn(1, 1, 16, 64, 80, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(view), unet(view), atol=1e-3, rtol=1e-3)
