"""A real Orthanc, and a relay in front of it that can misbehave as other archives and networks do."""

import ctypes
import fcntl
import io
import json
import socket
import struct
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pydicom
import requests

from tests.needs import require

PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
USER, PASSWORD = "cspca", "s3cret-wörd"
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


@contextmanager
def running(folder):
    with _loopback_only():
        server = Orthanc(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def _loopback_only():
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


class Orthanc:
    """Get one from `running`, where its port is private and sure to be free."""

    root = "http://127.0.0.1:8042"
    url = f"{root}/dicom-web"

    def __init__(self, folder):
        folder.mkdir()
        self.config = folder / "orthanc.json"
        settings = {
            "StorageDirectory": str(folder),
            "Plugins": [str(PLUGIN)],
            "DicomServerEnabled": False,
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": True,
            "RegisteredUsers": {USER: PASSWORD},
            "SyncStorageArea": False,
            "HttpThreadsCount": 4,
        }
        self.config.write_text(json.dumps(settings))

    def start(self):
        self.process = subprocess.Popen(["Orthanc", self.config], stderr=subprocess.DEVNULL)
        for _ in range(600):
            with suppress(requests.ConnectionError):
                return self.ask("GET", "/system")
            time.sleep(0.05)
        self.stop()
        raise TimeoutError("Orthanc did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def ask(self, method, path, body=None):
        reply = requests.request(
            method, self.root + path, data=body, auth=(USER, PASSWORD.encode()), timeout=60
        )
        reply.raise_for_status()
        return reply

    def send(self, datasets):
        """One by one, as a scanner does."""
        for dataset in datasets:
            dataset.save_as(stream := io.BytesIO())
            self.ask("POST", "/instances", stream.getvalue())

    def results(self):
        """All that cspca has stored, by series number."""
        query = json.dumps({"Level": "Instance", "Query": {"Manufacturer": "cspca"}})
        files = (
            self.ask("GET", f"/instances/{key}/file") for key in self.ask("POST", "/tools/find", query).json()
        )
        return sorted(
            (pydicom.dcmread(io.BytesIO(file.content)) for file in files), key=lambda d: d.SeriesNumber
        )


class Relay(HTTPServer):
    """`answer(method, path)` may give a status and a body in Orthanc's place.

    `meddle(method, path, body)` gets each of Orthanc's replies, and may do the same.
    """

    def __init__(self, orthanc, tls=None):
        super().__init__(("127.0.0.1", 0), _Forward)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.orthanc, self.url = orthanc, f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}/dicom-web"
        self.requests, self.meddle, self.answer = [], lambda *_: None, lambda *_: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def posts(self):
        return sum(method == "POST" for method, _ in self.requests)


class _Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        relay, kind = self.server, "application/dicom+json"
        relay.requests.append((self.command, self.path))
        body = self._body()
        if not (answer := relay.answer(self.command, self.path)):
            headers = {name: self.headers[name] for name in ("Accept", "Authorization", "Content-Type")}
            url = relay.orthanc.root + self.path
            reply = requests.request(self.command, url, data=body, headers=headers, timeout=60)
            kind = reply.headers.get("Content-Type", kind)
            answer = relay.meddle(self.command, self.path, reply.content) or (
                reply.status_code,
                reply.content,
            )
        with suppress(ConnectionError):
            self.send_response(answer[0])
            self.send_header("Content-Type", kind)
            self.send_header("Location", f"{relay.url}/elsewhere")
            self.end_headers()
            self.wfile.write(answer[1])

    do_POST = do_GET

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def log_message(self, *_):
        pass
