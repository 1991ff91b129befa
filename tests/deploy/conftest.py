import ctypes
import fcntl
import shutil
import signal
import socket
import struct
from pathlib import Path

import pytest

from tests.bundles.conftest import cohort, site, trained, unseen  # noqa: F401
from tests.deploy.orthanc import PASSWORD, PLUGIN, USER, Orthanc, Relay
from tests.deploy.watching import Watch
from tests.needs import require

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


@pytest.fixture
def loopback_only():
    """Moves this thread, and all that it starts, into a network that has nothing but 127.0.0.1.

    Debian's Orthanc has no setting for the address that it listens on, and takes every one.
    """
    home = Path("/proc/thread-self/ns/net")
    require(home.exists(), "Linux")
    libc = ctypes.CDLL(None)
    with home.open() as before:
        require(libc.unshare(_CLONE_NEWNET) == 0, "a network namespace: run as root, or under `unshare -rn`")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture
def orthanc(tmp_path, loopback_only, monkeypatch):
    require(shutil.which("Orthanc") and PLUGIN.exists(), "Debian's orthanc and orthanc-dicomweb")
    monkeypatch.setenv("CSPCA_ARCHIVE_USER", USER)
    monkeypatch.setenv("CSPCA_ARCHIVE_PASSWORD", PASSWORD)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server, on_terminate = Orthanc(tmp_path / "orthanc"), signal.getsignal(signal.SIGTERM)
    server.start()
    yield server
    server.stop()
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
