import pytest

from cspca.simulator.cohort import write_phantoms
from tests.bundles.installed import Environment, build_wheel, main_command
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
    site.run("p2b_evidence", "train", dataset_dir=cohort, **QUICK)
    return site


@pytest.fixture
def site(tmp_path, trained):
    return Site(tmp_path / "site", copy_of=trained)


@pytest.fixture
def fresh(tmp_path):
    return Site(tmp_path / "fresh")


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="session")
def demo(wheel, tmp_path_factory):
    """The main command with no flags, installed from a wheel and run outside the checkout."""
    folder = tmp_path_factory.mktemp("demo")
    environment = Environment(folder / "venv")
    environment.install(wheel)
    assert str(folder) in environment.run("python", "-c", "import cspca; print(cspca.__file__)", cwd=folder)
    environment.run("cspca", "init", "work", cwd=folder)
    site = Site(folder / "work")
    site.printed = environment.run(*main_command(), cwd=site.folder)
    environment.run(*main_command("p2b_evidence"), cwd=site.folder)
    return site
