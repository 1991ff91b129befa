import pytest

from cspca.simulator.cohort import write_phantoms
from tests.bundles.site import Site


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), 12, seed=3).parent


@pytest.fixture
def fresh(tmp_path):
    return Site(tmp_path / "fresh")
