"""Other programs' files, and ways to look at what was made of them."""

import json

import numpy as np
import SimpleITK as sitk
import torch
from monai.bundle import ConfigParser

import cspca
from cspca.cli import main

SEQUENCES = ("t2w", "adc", "hbv")
LOADING = [{"_target_": "LoadImaged", "keys": "image"}, {"_target_": "EnsureChannelFirstd", "keys": "image"}]


def step(name, **settings):
    return {"_target_": name, "keys": "image", **settings}


def write_bundle(folder, network, steps, inferer, metadata=None):
    """With seeded weights. Returns the config, as MONAI itself builds it."""
    config = {
        "classes": 2,
        "network_def": network,
        "preprocessing": {"_target_": "Compose", "transforms": LOADING + steps},
        "inferer": {"_target_": "SlidingWindowInferer", **inferer},
    }
    for name in ("configs", "models"):
        (folder / name).mkdir(parents=True)
    (folder / "configs/inference.json").write_text(json.dumps(config))
    (folder / "configs/metadata.json").write_text(json.dumps(metadata or {}))
    torch.manual_seed(0)
    parser = ConfigParser(config)
    torch.save(parser.get_parsed_content("network_def").state_dict(), folder / "models/model.pt")
    return parser


def write_anatomy_bundle(folder):
    """In the format of the model zoo's."""
    network = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 3, "strides": [2] * 5}
    network |= {"channels": [16, 32, 64, 128, 256, 512], "num_res_units": 4, "norm": "batch", "dropout": 0.15}
    steps = [
        step("Orientationd", axcodes="RAS"),
        step("Spacingd", pixdim=[0.5] * 3, mode="bilinear"),
        step("ScaleIntensityd", minv=0, maxv=1),
        step("NormalizeIntensityd"),
    ]
    return write_bundle(
        folder, network, steps, {"roi_size": [96] * 3, "overlap": 0.5}, {"task": "Prostate zones"}
    )


def adopt(site, source, *options, bundle="backbone_a2"):
    return main(["adopt", str(source), "--bundle", str(site.folder / "bundles" / bundle), *map(str, options)])


def write_channels(study, files, orientation="LPS"):
    """A study's sequences on its T2W's grid, as nnU-Net wants them."""
    t2w = sitk.DICOMOrient(sitk.ReadImage(study / "t2w.nii.gz"), orientation)
    for name, file in zip(SEQUENCES, files, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        image = sitk.ReadImage(study / f"{name}.nii.gz", sitk.sitkFloat32)
        sitk.WriteImage(t2w if name == "t2w" else sitk.Resample(image, t2w), file, True, 1)
    return t2w


def on_grid(mask, image):
    return sitk.Resample(sitk.ReadImage(mask), image, interpolator=sitk.sitkNearestNeighbor) > 0


def assert_matches(site, expected, files, gland, within=0.02, **settings):
    """In the gland, the bundle's probabilities are `expected`, which lies on the first file's grid."""
    model = cspca.load(site.folder / "bundles/backbone_a2", allow_demo_weights=True, **settings)
    result = model.predict(**dict(zip(SEQUENCES, files, strict=True)), gland=gland)
    inside = sitk.GetArrayFromImage(on_grid(gland, sitk.ReadImage(files[0]))) > 0
    found = sitk.GetArrayFromImage(result.probability)[inside]
    assert np.ptp(expected[inside]) > 5 * within, "so flat a map would match anything"
    assert np.abs(found - expected[inside]).max() < within
