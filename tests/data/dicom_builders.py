"""Rewriting real DICOM slices as other scanners and exports store them."""

import copy
import random

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.uid import EnhancedMRImageStorage

from analysis.grid import Grid
from cspca.data.sources import Source
from tests.data.builders import assert_same_grid

T2W, CORONAL, MULTI_B, ADC, HBV = 4, 5, 6, 7, 8


SIEMENS_B = (0x0019, 0x100C)


def save(folder, datasets):
    folder.mkdir(parents=True, exist_ok=True)
    for place, dataset in enumerate(datasets):
        dataset.save_as(folder / f"{place:03}")
    return Source(folder)


def changed(datasets, **attributes):
    for dataset in datasets:
        dataset.update(attributes)
    return datasets


def rebranded(datasets, description="DWI", maker="", **attributes):
    """Without any of Siemens' hints at what the slices are."""
    for dataset in datasets:
        dataset.remove_private_tags()
    plain = {"SequenceName": "", "ProtocolName": "", "ImageType": ["ORIGINAL", "PRIMARY", "M"]}
    return changed(datasets, SeriesDescription=description, Manufacturer=maker, **plain | attributes)


def item(**attributes):
    return changed([Dataset()], **attributes)


def doubled_b(datasets):
    for dataset in datasets:
        dataset[SIEMENS_B].value = b"%4d" % (2 * int(dataset[SIEMENS_B].value))
    return datasets


def height(dataset):
    return dataset.ImagePositionPatient[2]


def at_b(multi_b, b_value):
    chosen = [dataset for dataset in multi_b if dataset.SequenceName == f"*ep_b{b_value}t"]
    return sorted(chosen, key=height)


def shell_of(multi_b, b_value):
    return np.stack([dataset.pixel_array for dataset in at_b(multi_b, b_value)])


def enhanced(datasets):
    """One enhanced multi-frame file, with the frames shuffled and each scaled in its own way."""
    datasets = random.Random(0).sample(datasets, len(datasets))
    merged = copy.deepcopy(datasets[0])
    merged.remove_private_tags()
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SequenceName"):
        delattr(merged, keyword)
    merged.SOPClassUID = merged.file_meta.MediaStorageSOPClassUID = EnhancedMRImageStorage
    merged.NumberOfFrames = len(datasets)
    merged.PixelData = np.stack([d.pixel_array + place for place, d in enumerate(datasets)]).tobytes()
    merged.BitsStored, merged.HighBit = 16, 15
    merged.SharedFunctionalGroupsSequence = item(
        PixelMeasuresSequence=item(PixelSpacing=datasets[0].PixelSpacing),
        PlaneOrientationSequence=item(ImageOrientationPatient=datasets[0].ImageOrientationPatient),
    )
    merged.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=dataset.ImagePositionPatient),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-place),
            MRDiffusionSequence=item(DiffusionBValue=float(dataset[SIEMENS_B].value)),
        )[0]
        for place, dataset in enumerate(datasets)
    ]
    return merged


def assert_is(volume, image, factor=1):
    assert_same_grid(volume.grid, Grid.of(image))
    np.testing.assert_allclose(volume.array, sitk.GetArrayFromImage(image) * factor, rtol=1e-6)
