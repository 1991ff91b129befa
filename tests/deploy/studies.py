"""Studies as a scanner or the challenge would send them."""

from datetime import date

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

NAME = "Müller^Jörg"
_DESCRIPTIONS = {"t2w": "t2_tse_tra", "hbv": "DWI b1400", "adc": "ADC"}


def as_dicom(phantom, description="MR Prostate", day=None):
    """The slices of each sequence in a phantom's folder, as a new study."""
    study = {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": NAME,
        "PatientID": "P-4711",
        "PatientBirthDate": "19500102",
        "StudyInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "StudyDate": f"{day or date.today():%Y%m%d}",
        "StudyDescription": description,
    }
    return {
        name: _slices(sitk.ReadImage(phantom / f"{name}.nii.gz"), study, number, words)
        for number, (name, words) in enumerate(_DESCRIPTIONS.items(), start=1)
    }


def _slices(image, study, number, description):
    planes = sitk.GetArrayFromImage(image).round().clip(0).astype(np.uint16)
    series = {
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "SeriesInstanceUID": generate_uid(),
        "SeriesNumber": number,
        "SeriesDescription": description,
        "ImageOrientationPatient": np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel().round(6).tolist(),
        "PixelSpacing": np.round(image.GetSpacing()[1::-1], 6).tolist(),
    }
    slices = [Dataset() for _ in planes]
    for index, (dataset, plane) in enumerate(zip(slices, planes, strict=True)):
        dataset.update(study | series | {"InstanceNumber": index + 1})
        dataset.ImagePositionPatient = np.round(
            image.TransformIndexToPhysicalPoint((0, 0, index)), 4
        ).tolist()
        dataset.preamble, dataset.file_meta = bytes(128), FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.file_meta.MediaStorageSOPClassUID = MRImageStorage
        dataset.set_pixel_data(plane, "MONOCHROME2", 16)
    return slices


def whole(study):
    return [dataset for series in study.values() for dataset in series]


def as_challenge(study, folder, orientation="LPS"):
    """The three images of a study's folder, as Grand Challenge gives them."""
    for name, slug in {"t2w": "t2", "hbv": "hbv", "adc": "adc"}.items():
        image = sitk.DICOMOrient(sitk.ReadImage(study / f"{name}.nii.gz"), orientation)
        (place := folder / f"images/transverse-{slug}-prostate-mri").mkdir(parents=True)
        sitk.WriteImage(image, place / "0a1b2c.mha")
    return folder
