import shutil
import signal

import pytest

from tests.bundles.conftest import cohort, site, trained, unseen  # noqa: F401
from tests.deploy.orthanc import PASSWORD, PLUGIN, USER, Relay, running
from tests.deploy.watching import Watch
from tests.needs import require


@pytest.fixture
def orthanc(tmp_path, monkeypatch):
    require(shutil.which("Orthanc") and PLUGIN.exists(), "Debian's orthanc and orthanc-dicomweb")
    monkeypatch.setenv("CSPCA_ARCHIVE_USER", USER)
    monkeypatch.setenv("CSPCA_ARCHIVE_PASSWORD", PASSWORD)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    on_terminate = signal.getsignal(signal.SIGTERM)
    with running(tmp_path / "orthanc") as server:
        yield server
    signal.signal(signal.SIGTERM, on_terminate)


@pytest.fixture
def relay(orthanc):
    with Relay(orthanc) as server:
        yield server


@pytest.fixture
def watch(tmp_path, relay, trained):  # noqa: F811
    """A watcher that has started, on an empty archive."""
    watcher = Watch(relay.url, trained.folder / "bundles/p2a_refine", tmp_path / "out")
    assert watcher() == 0
    return watcher


@pytest.fixture
def phantom(unseen):  # noqa: F811
    return unseen / "phantom-a2-0001"
