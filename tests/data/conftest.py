import pytest

from cspca.data.dataset import load_dataset
from cspca.data.images import read_image
from cspca.data.preparation import Preparation, prepare_study


@pytest.fixture(scope="session")
def prostatex_case(real_data):
    (case,) = load_dataset(real_data / "prostatex/ProstateX-0000.zip")
    return case


@pytest.fixture(scope="session")
def prostatex_study(prostatex_case):
    return prepare_study(prostatex_case, Preparation())


@pytest.fixture(scope="session")
def prostatex_images(prostatex_case):
    return {name: read_image(source) for name, source in prostatex_case.sources.items()}
