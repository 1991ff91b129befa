"""The PI-CAI baseline's format, with seeded weights, against a plain version of its published steps."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.networks.nets import UNet
from scipy import ndimage

import cspca
from analysis.errors import InputError
from cspca.data.cohort import PreparedCase
from cspca.data.manifest import Case
from cspca.weights import Weights
from tests.adoption.sources import SEQUENCES, adopt, assert_matches
from tests.bundles.site import Site

SIZE, SPACING = (256, 256, 20), (0.5, 0.5, 3.0)


def baseline(seed):
    torch.manual_seed(seed)
    strides = [(2, 2, 2), (1, 2, 2), (1, 2, 2), (1, 2, 2), (2, 2, 2)]
    network = UNet(3, 3, 2, [32, 64, 128, 256, 512, 1024], strides).eval()
    network.model[2].conv.weight.data *= 6
    return network


def respaced(image, spacing):
    size = np.round(np.multiply(image.GetSize(), image.GetSpacing()) / spacing).astype(int).tolist()
    return sitk.Resample(
        image, size, sitk.Transform(), sitk.sitkBSpline, image.GetOrigin(), spacing, image.GetDirection()
    )


def centred(image, size):
    spare = np.subtract(image.GetSize(), size)
    cut, added = spare.clip(0), (-spare).clip(0)
    image = sitk.Crop(image, (cut // 2).tolist(), (cut - cut // 2).tolist())
    return sitk.ConstantPad(image, (added // 2).tolist(), (added - added // 2).tolist())


@torch.no_grad()
def published_steps(networks, files):
    scans = [sitk.ReadImage(file) for file in files]
    wholes = [respaced(scan, SPACING) for scan in scans]
    t2w, *diffusion = (centred(whole, SIZE) for whole in wholes)
    channels = []
    for image in (t2w, *(sitk.Resample(scan, t2w, interpolator=sitk.sitkBSpline) for scan in diffusion)):
        values = sitk.GetArrayFromImage(image).astype(np.float32)
        values = values.clip(*np.percentile(values, (0.5, 99.5)))
        channels.append((values - values.mean()) / values.std())
    image = torch.tensor(np.array(channels), dtype=torch.float32)[None]
    maps = [
        ndimage.gaussian_filter(network(image.flip(axes)).flip(axes).sigmoid()[0, 1].numpy(), 1.5)
        for network in networks
        for axes in ([], [4])
    ]
    mean = sitk.GetImageFromArray(np.mean(maps, axis=0))
    mean.SetSpacing(SPACING)
    return sitk.GetArrayFromImage(respaced(centred(mean, wholes[0].GetSize()), scans[0].GetSpacing()))


@pytest.fixture(scope="module")
def networks():
    return [baseline(0), baseline(1)]


@pytest.fixture(scope="module")
def adopted(networks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("picai")
    (folder / "weights").mkdir()
    for fold, network in zip((0, 2), networks, strict=True):
        torch.save(
            {"epoch": 9, "model_state_dict": network.state_dict()}, folder / f"weights/unet_F{fold}.pt"
        )
    cases = ["10000_1000000", "10001_1000001", "10002_1000002"]
    splits = [{"train": sorted(set(cases) - {case}), "val": [case]} for case in cases]
    (folder / "splits.json").write_text(json.dumps(splits))
    site = Site(folder / "site")
    assert adopt(site, folder, "--splits", folder / "splits.json") == 0
    return site


def test_it_matches_the_published_steps(adopted, networks, real_data, tmp_path):
    study = real_data / "real_studies/ProstateX-0002"
    files = [tmp_path / f"{name}.mha" for name in SEQUENCES]
    for name, file in zip(SEQUENCES, files, strict=True):
        image = sitk.DICOMOrient(sitk.ReadImage(study / f"{name}.nii.gz"), "LPS")
        # Voxels of another size than the model's, so that the way there and the way back both count.
        sitk.WriteImage(respaced(image, (0.62, 0.62, 3.3)) if name == "t2w" else image, file)
    expected = published_steps(networks, files)
    assert_matches(adopted, expected, files, study / "gland.nii.gz", within=0.005)


def test_a_gland_beyond_its_central_field_fails(adopted, real_data):
    study = real_data / "real_studies/ProstateX-0002"
    images = {name: sitk.ReadImage(study / f"{name}.nii.gz") for name in (*SEQUENCES, "gland")}
    images["t2w"] = sitk.ConstantPad(images["t2w"], (260, 0, 0))
    with pytest.raises(InputError, match=r"adopted model's field covers only \d+% of the gland"):
        cspca.load(adopted.folder / "bundles/backbone_a2").predict(**images)


def test_its_splits_are_followed_by_patient(adopted):
    weights = Weights(adopted.folder / "bundles/backbone_a2")
    studies = [PreparedCase(Case(f"later{number}", patient_id=f"1000{number}"), None) for number in range(4)]
    assert weights.folds_left_out(studies) == {"later0": {1}, "later2": {0}}
    assert weights.seen(studies) == {"later1": "trained"}
    assert not weights.knows_its_patients


def test_a_checkout_without_its_large_files_is_named(fresh, tmp_path, capsys):
    (tmp_path / "unet_F0.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert adopt(fresh, tmp_path) != 0
    assert "git lfs pull" in capsys.readouterr().err
