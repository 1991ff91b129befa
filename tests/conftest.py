import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.needs import require

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public scans, labels and result records described in docs/development.md."""
    folder = os.environ.get("CSPCA_TEST_DATA")
    require(folder, "CSPCA_TEST_DATA to name the folder of real test data")
    return Path(folder).resolve()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Workers take whole files, so a fixture is built once. The demo trains for minutes, so it goes first."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("demo" if "demo" in item.fixturenames else item.path.stem))
    items.sort(key=lambda item: "demo" not in item.fixturenames)
