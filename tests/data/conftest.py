import io
import zipfile
from collections import defaultdict

import pydicom
import pytest
import SimpleITK as sitk

from cspca.data.dataset import load_dataset
from cspca.data.images import read_volume
from cspca.data.preparation import Preparation, prepare_study
from tests.data.dicom_builders import (
    ADC,
    HBV,
    T2W,
)


@pytest.fixture(scope="session")
def prostatex_case(real_data):
    (case,) = load_dataset(real_data / "prostatex/ProstateX-0000.zip")
    return case


@pytest.fixture(scope="session")
def prostatex_study(prostatex_case):
    return prepare_study(prostatex_case, Preparation())


@pytest.fixture(scope="session")
def prostatex_images(prostatex_case):
    return {name: read_volume(source).image() for name, source in prostatex_case.sources.items()}


@pytest.fixture(scope="session")
def files(real_data):
    """The bytes of each file of ProstateX-0000, by series number."""
    by_series = defaultdict(list)
    with zipfile.ZipFile(real_data / "prostatex/ProstateX-0000.zip") as archive:
        for name in sorted(archive.namelist()):
            by_series[int(name.split("/")[2].partition(".")[0])].append(archive.read(name))
    return by_series


@pytest.fixture
def slices(files):
    return lambda number: [pydicom.dcmread(io.BytesIO(content)) for content in files[number]]


@pytest.fixture(scope="session")
def by_itk(files, tmp_path_factory):
    """The three sound series, as ITK's own series reader gives them."""
    images = {}
    for number in (T2W, ADC, HBV):
        folder = tmp_path_factory.mktemp("itk")
        for place, content in enumerate(files[number]):
            (folder / f"{place}.dcm").write_bytes(content)
        images[number] = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder))
    return images
