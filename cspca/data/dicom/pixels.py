"""The stored values of one DICOM file."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, MultiFrameGrayscaleWordSecondaryCaptureImageStorage

from analysis.files import writing


def stored_values(stream: IO[bytes]) -> np.ndarray:
    """Shaped (frame, row, column), before any rescaling."""
    dataset = pydicom.dcmread(stream, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian  # The standard's default.
    if dataset.get("SamplesPerPixel", 1) != 1:
        raise ValueError("it is a colour image")
    is_compressed = dataset.file_meta.TransferSyntaxUID.is_compressed
    values = _decompressed(dataset) if is_compressed else dataset.pixel_array
    return values.reshape(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)


def _decompressed(dataset: Dataset) -> np.ndarray:
    """SimpleITK has the JPEG codecs that pydicom lacks. It gets the pixels alone, lest it rescale them."""
    meta = FileMetaDataset()
    meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    bare = pydicom.FileDataset("", {}, preamble=bytes(128), file_meta=meta, is_implicit_VR=False)
    bare.SOPClassUID = meta.MediaStorageSOPClassUID = MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SamplesPerPixel, bare.PhotometricInterpretation = 1, "MONOCHROME2"
    bare.NumberOfFrames = dataset.get("NumberOfFrames") or 1
    for keyword in ("Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"):
        bare.add(dataset[keyword])
    bare.add(dataset["PixelData"])
    with ExitStack() as stack:
        with writing(Path(tempfile.tempdir or "the temporary folder")):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pixels.dcm")
            bare.save_as(path)
        return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
