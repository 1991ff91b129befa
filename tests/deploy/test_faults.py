"""Kills, outages and archives that misbehave: nothing is lost, and nothing is stored twice."""

import json
import re
import signal
import sqlite3
import ssl
import subprocess
import tempfile
import time
from contextlib import closing
from datetime import date, timedelta

import pytest
from pydicom.uid import RLELossless, generate_uid

from cspca.api import Model
from cspca.deploy.ledger import Entry, open_ledger
from cspca.deploy.watcher import RETRY_S, TRIES
from cspca.results.dicom.report import FAILURE_MARK
from tests.bundles.test_dicom_output import comments
from tests.data.dicom_builders import changed
from tests.deploy.orthanc import PASSWORD, Relay
from tests.deploy.studies import as_dicom, whole
from tests.deploy.test_watch import numbers
from tests.deploy.watching import Processes

ONE_RESULT = [9001, 9002, 9003]


@pytest.fixture
def images(orthanc, watch, phantom):
    """A whole study, which the watcher has yet to see."""
    orthanc.send(study := whole(as_dicom(phantom)))
    return study


def wait_until(condition):
    for _ in range(12_000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def unpaged(orthanc, path):
    return orthanc.ask("GET", re.sub(r"&?(offset|limit)=\d+", "", path))


def is_scoring(watch):
    with closing(sqlite3.connect(watch.out / "watch.sqlite")) as database:
        return any(json.loads(entry)["deaths"] for (entry,) in database.execute("SELECT entry FROM studies"))


def test_killed_at_each_stage(orthanc, relay, watch, images):
    def kill_on(stage):
        def meddle(method, path, _):
            if stage in f"{method} {path}$":
                wait_until(lambda: started)
                watchers.kill()

        relay.meddle, started = meddle, False
        watchers.start()
        started = True
        assert watchers.wait() == -signal.SIGKILL
        relay.meddle = lambda *_: None

    with Processes(watch.words("--interval", 1)) as watchers:
        for stage in ("/studies?", "/series?", "/metadata", f"{images[-1].SeriesInstanceUID}$"):
            kill_on(stage)
        assert any(watch.out.glob("fetched/*/*.dcm"))
        watchers.start()
        wait_until(lambda: is_scoring(watch))
        watchers.kill()
        watchers.wait()
        for stored in (1, 2, 3):
            kill_on("POST")  # Orthanc has the object, and the watcher never hears so.
            assert len(numbers(orthanc)) == stored
        watchers.start()
        wait_until(lambda: any(watch.out.glob("studies/*/findings.json")))
        asked = len(relay.requests)
        wait_until(lambda: len(relay.requests) > asked + 6)
        watchers.kill(signal.SIGTERM)
        assert watchers.wait() == 130
    assert (numbers(orthanc), relay.posts) == (ONE_RESULT, 3)
    segmentation, report, _ = orthanc.results()
    assert segmentation.SOPInstanceUID in str(report)
    assert not (watch.out / "fetched").exists()


def test_a_study_that_keeps_killing_the_watcher_is_reported(orthanc, watch, images):
    watch("--settle", 600)
    with open_ledger(watch.out) as ledger:
        entry = ledger.get(uid := images[0].StudyInstanceUID)
        ledger.save({uid: Entry(**vars(entry) | {"deaths": TRIES})})
    assert [watch(), watch()] == [1, 0]
    (report,) = orthanc.results()
    assert "killed 3 times" in comments(report)[0]


def test_orthanc_goes_down_between_two_objects(orthanc, relay, watch, images, caplog):
    relay.meddle = lambda method, *_: orthanc.stop() if method == "POST" else None
    assert watch() == 1
    watch.url = orthanc.url
    assert [watch() for _ in range(TRIES)] == [1] * TRIES
    assert "could not be reached" in caplog.text
    orthanc.start()
    assert numbers(orthanc) == [9001]
    assert (watch(), numbers(orthanc)) == (0, ONE_RESULT)


def test_paged_and_empty_replies_after_a_long_outage(orthanc, relay, watch, phantom):
    def two_at_a_time(method, path):
        """And with none of the counts that the standard asks for."""
        if method == "POST" or not re.search(r"\?|/instances$", path):
            return None
        offset = int(found[1]) if (found := re.search(r"offset=(\d+)", path)) else 0
        page = unpaged(orthanc, path).json()[offset : offset + 2]
        page = [{tag: item[tag] for tag in item if not tag.startswith("002012")} for item in page]
        return (200, json.dumps(page).encode()) if page else (204, b"")

    with open_ledger(watch.out) as ledger:
        last_poll = date.today() - timedelta(100)
        ledger.save({}, first_day=last_poll, listed_from=last_poll)
    for _ in range(3):
        study = as_dicom(phantom, day=date.today() - timedelta(90))
        orthanc.send(study["t2w"][:3] + study["adc"][:1])
    for empty in ("/studies?", "/series?"):
        relay.answer = lambda _, path, empty=empty: (204, b"") if empty in path else None
        watch()
    relay.answer = two_at_a_time
    assert [watch("--settle", 600), watch(), watch()] == [0, 1, 0]
    assert len({report.StudyInstanceUID for report in orthanc.results()}) == relay.posts == 3
    assert all("3 images): t2w" in comments(report)[0] for report in orthanc.results())


def test_an_archive_that_ignores_the_offset_is_not_asked_for_ever(orthanc, relay, watch, images):
    relay.answer = lambda _, path: (200, unpaged(orthanc, path).content) if "offset=" in path else None
    assert (watch(), numbers(orthanc)) == (0, ONE_RESULT)


def test_broken_replies_are_reported_and_the_study_still_gets_its_result(
    orthanc, relay, watch, images, monkeypatch
):
    fetch, refusal = images[-1].SeriesInstanceUID, {"00081198": {"vr": "SQ", "Value": [{}]}}
    relay.meddle = lambda _, path, body: (200, body[: len(body) // 2]) if path.endswith(fetch) else None
    assert (watch(), numbers(orthanc)) == (1, [])
    relay.meddle = lambda *_: None
    relay.answer = lambda method, _: (202, json.dumps(refusal).encode()) if method == "POST" else None
    assert (watch(), numbers(orthanc)) == (1, [])
    relay.answer = lambda _, path: (503, b"") if path.endswith("/metadata") else None
    assert [watch(), watch()] == [1, 0]
    (report,) = orthanc.results()
    assert report.SeriesDescription == FAILURE_MARK
    assert "HTTP 503" in comments(report)[0]

    later = time.time() + RETRY_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert (watch(), numbers(orthanc)) == (1, [9002])
    later += RETRY_S + 1
    relay.answer = lambda *_: None
    assert (watch(), numbers(orthanc)) == (0, [9002, 9011, 9012, 9013])


def test_a_result_stands_while_a_late_series_cannot_be_read(orthanc, relay, watch, images, monkeypatch):
    assert watch() == 0
    other = {"SeriesInstanceUID": generate_uid(), "SOPInstanceUID": generate_uid(), "SeriesDescription": "t1"}
    orthanc.send(changed(images[:1], **other))
    relay.answer = lambda _, path: (503, b"") if path.endswith("/metadata") else None
    assert [watch() for _ in range(TRIES)] == [1] * TRIES
    relay.answer, later = lambda *_: None, time.time() + RETRY_S + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert (watch(), numbers(orthanc)) == (0, ONE_RESULT)


def test_a_temporary_folder_that_fails_loses_no_compressed_study(
    orthanc, watch, phantom, monkeypatch, capsys
):
    images = whole(as_dicom(phantom))
    images[0].compress(RLELossless, generate_instance_uid=False)
    orthanc.send(images)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(watch.out / "gone"))
        assert (watch(), numbers(orthanc)) == (1, [])
    assert "gone: cannot be written" in capsys.readouterr().err
    assert (watch(), numbers(orthanc)) == (0, ONE_RESULT)


def test_an_unexpected_error_is_reported_without_its_text(orthanc, watch, images, monkeypatch, caplog):
    monkeypatch.setattr(Model, "predict_case", lambda *_: {}[str(images[0].PatientName)])
    assert [watch() for _ in range(TRIES)] == [1] * TRIES
    assert comments(orthanc.results()[0]) == ["unexpected KeyError; cspca goes on trying"]
    assert "Müller" not in caplog.text


def test_a_wrong_password_stops_it_and_is_not_shown(orthanc, watch, images, monkeypatch, capsys, caplog):
    for variable, value in [("CSPCA_ARCHIVE_PASSWORD", "hunter2"), ("CSPCA_ARCHIVE_TOKEN", "hunter2")]:
        monkeypatch.setenv(variable, value)
        monkeypatch.setenv("CSPCA_TRACEBACK", "1")
        assert watch() == 1
        shown = capsys.readouterr().err + caplog.text
        assert "refused the credentials" in shown
        assert "hunter2" not in shown
    monkeypatch.delenv("CSPCA_ARCHIVE_TOKEN")
    monkeypatch.setenv("CSPCA_ARCHIVE_PASSWORD", PASSWORD)
    assert (watch(), numbers(orthanc)) == (0, ONE_RESULT)


def test_a_redirect_is_not_followed(relay, watch, caplog):
    relay.answer = lambda *_: (307, b"")
    assert watch() == 1
    assert "give the final address" in caplog.text
    assert not any("elsewhere" in path for _, path in relay.requests)


def test_certificates_are_verified(tmp_path, orthanc, watch, monkeypatch, capsys):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Relay(orthanc, tls) as secure:
        watch.url = secure.url
        assert (watch(), secure.requests) == (1, [])
        assert "its certificate cannot be verified" in capsys.readouterr().err
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert watch() == 0
