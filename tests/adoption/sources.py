"""Other programs' files, and ways to look at what was made of them."""

import numpy as np
import SimpleITK as sitk

import cspca
from cspca.cli import main

SEQUENCES = ("t2w", "adc", "hbv")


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
