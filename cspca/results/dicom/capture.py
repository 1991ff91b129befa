"""The key images as a secondary capture, which any viewer can show."""

import numpy as np
from highdicom.sc import SCImage
from PIL import ImageDraw, ImageFont, ImageOps
from pydicom import Dataset

from analysis.key_images import key_images
from analysis.verdict import Verdict
from cspca.results.dicom.edition import KEY_IMAGES, Edition

_BANNER = 32


def capture(source: Dataset, verdict: Verdict, edition: Edition, mark: str) -> Dataset:
    """The mark is drawn in, since a picture gets copied without its header."""
    sheet = ImageOps.expand(key_images(verdict), (0, _BANNER, 0, 0))
    count = len(verdict.findings)
    title = f"{count or 'No'} finding{'s' * (count != 1)}  |  {mark}"
    ImageDraw.Draw(sheet).text((6, _BANNER // 2), title, "white", ImageFont.load_default(18), "lm")
    picture = SCImage.from_ref_dataset(
        ref_dataset=source,
        pixel_array=np.array(sheet),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),
        **edition.new_series(KEY_IMAGES, mark),
    )
    picture.copy_patient_and_study_information(source)
    picture.BodyPartExamined = "PROSTATE"
    return picture
