import pytest

from cspca.data.phantom import write_phantoms
from tests.bundles.site import QUICK, Site


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("cohort"), 15, seed=1).parent


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("unseen"), 4, seed=2).parent


@pytest.fixture(scope="session")
def trained(tmp_path_factory, cohort):
    """Briefly trained bundles that no test may change."""
    site = Site(tmp_path_factory.mktemp("trained"))
    site.run("backbone_a2", "train", dataset_dir=cohort, **QUICK)
    site.run("p2a_refine", "train", dataset_dir=cohort, recipe="demo", epochs=2, false_positive_above=0.02)
    return site


@pytest.fixture
def site(tmp_path, trained):
    return Site(tmp_path / "site", copy_of=trained)


@pytest.fixture
def fresh(tmp_path):
    return Site(tmp_path / "fresh")
