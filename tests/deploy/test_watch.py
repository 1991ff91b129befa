"""What `cspca watch` takes from a real Orthanc, and what it gives back."""

import io
import json
import shutil
import time
import zipfile
from datetime import date, timedelta

import numpy as np
import pydicom
import pytest
from pydicom.uid import RLELossless, generate_uid

import cspca
from analysis.run_writer import DEMO_MARK
from cspca.cli import main
from cspca.deploy.ledger import open_ledger
from cspca.results.dicom.report import FAILURE_MARK
from tests.bundles.test_dicom_output import assert_matches_nifti, assert_valid, comments
from tests.data.dicom_builders import changed
from tests.deploy.studies import NAME, as_dicom, whole


def slices(path):
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".dcm")]
        return [pydicom.dcmread(io.BytesIO(archive.read(name))) for name in names]


def numbers(orthanc):
    return [result.SeriesNumber for result in orthanc.results()]


def test_a_real_study_gets_valid_objects_that_match_the_nifti(tmp_path, orthanc, relay, watch, real_data):
    path = real_data / "prostatex/ProstateX-0000.zip"
    orthanc.send(scan := slices(path))
    assert watch("--since", "2011-01-01") == 0

    (folder,) = (watch.out / "studies").iterdir()
    assert {file.name for file in watch.out.rglob("*") if file.is_file()} <= {
        *("detection.nii.gz", "findings.json", "watch.sqlite", "watch.lock")
    }
    results = orthanc.results()
    for name, result in zip(("segmentation", "report", "key_images"), results, strict=True):
        result.save_as(folder / f"{name}.dcm")
        assert_valid(folder / f"{name}.dcm")
        assert (result.StudyInstanceUID, result.SeriesDescription) == (scan[0].StudyInstanceUID, DEMO_MARK)
    assert len(orthanc.ask("GET", "/studies").json()) == 1
    assert_matches_nifti(folder)
    # The copy has no masks beside it.
    from_files = cspca.load(watch.bundle, allow_demo_weights=True).predict(shutil.copy(path, tmp_path))
    assert from_files.flagged
    assert json.loads((folder / "findings.json").read_text())["findings"] == from_files.findings
    assert (results[2].pixel_array == (255, 196, 0)).all(axis=-1).any()

    paths = {path.rpartition("/")[2] for _, path in relay.requests}
    assert {image.SeriesNumber for image in scan if image.SeriesInstanceUID in paths} == {4, 7, 8}
    assert (watch("--since", "2011-01-01"), relay.posts) == (0, 3)


def test_an_ambiguous_study_gets_one_report_that_says_why(tmp_path, orthanc, relay, watch, real_data):
    orthanc.send(slices(real_data / "prostatex/ProstateX-0001.zip"))
    assert [watch("--since", "all") for _ in range(2)] == [1, 0]
    (report,) = orthanc.results()
    assert (report.SeriesDescription, relay.posts) == (FAILURE_MARK, 1)
    assert comments(report)[0].startswith("2 series could be the T2W: series 6 (")
    assert "Number of findings" not in str(report)
    report.save_as(tmp_path / "report.dcm")
    assert_valid(tmp_path / "report.dcm")


def test_late_images_replace_a_failure_and_an_unused_series_changes_nothing(orthanc, watch, phantom, caplog):
    study = as_dicom(phantom)
    orthanc.send(study["t2w"] + study["hbv"])
    assert watch() == 1
    late = study["adc"].pop(8)
    orthanc.send(study["adc"])
    assert watch() == 1
    orthanc.send([late])
    assert watch() == 0
    assert numbers(orthanc) == [9002, 9012, 9021, 9022, 9023]
    first, second, _, report, _ = orthanc.results()
    assert comments(first)[0].startswith("found no ADC")
    assert comments(second)[1].startswith("series 3 ('ADC', ")
    assert "a slice is missing" in comments(second)[1]
    assert "replaces" in comments(report)[0]
    replaced = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    assert [series.SeriesInstanceUID for series in replaced] == [
        first.SeriesInstanceUID,
        second.SeriesInstanceUID,
    ]
    assert all(result.PatientName == NAME for result in orthanc.results())

    other = {"SeriesInstanceUID": generate_uid(), "SOPInstanceUID": generate_uid(), "SeriesDescription": "t1"}
    orthanc.send(changed(study["t2w"][:1], **other))
    assert (watch(), len(numbers(orthanc))) == (0, 5)
    kept = caplog.text.encode() + b"".join(
        file.read_bytes() for file in watch.out.rglob("*.*") if file.is_file()
    )
    assert not any(private.encode() in kept for private in ("Müller", "P-4711", "19500102", str(watch.out)))


@pytest.mark.filterwarnings("ignore:Invalid value for VR", "ignore:The value length")
def test_malformed_patient_details_do_not_cost_a_study_its_result(orthanc, watch, phantom):
    study = as_dicom(phantom)
    changed(whole(study), PatientSex="U", PatientBirthDate="00000000", StudyTime="25:61", PatientName="Cher")
    changed(whole(study), PatientID="7" * 210, AccessionNumber="12\\34")
    orthanc.send(study["t2w"])
    assert (watch(), numbers(orthanc)) == (1, [9002])
    orthanc.send(study["hbv"] + study["adc"])
    assert (watch(), numbers(orthanc)) == (0, [9002, 9011, 9012, 9013])


def test_a_study_waits_until_it_has_stopped_growing(orthanc, relay, watch, phantom, monkeypatch):
    def after(seconds):
        monkeypatch.setattr(time, "time", lambda: start + seconds)
        assert watch("--settle", 600) == 0
        return numbers(orthanc)

    start, images = time.time(), whole(as_dicom(phantom))
    orthanc.send(images[:-2])
    assert after(0) == after(599) == []
    orthanc.send(images[-2:-1])
    assert after(700) == after(1299) == []
    # The last image arrives while the others are being fetched.
    relay.meddle = lambda _, path, __: (
        orthanc.send(images[-1:]) if path.endswith(images[-1].SeriesInstanceUID) else None
    )
    assert after(1301) == after(1302) == []
    assert after(1903) == [9001, 9002, 9003]


def test_it_starts_from_now_and_takes_only_recent_prostates(tmp_path, orthanc, watch, phantom):
    def studies_with_results():
        return {result.StudyDescription for result in orthanc.results()}

    def send(description, days_old=0, **attributes):
        study = as_dicom(phantom, description, date.today() - timedelta(days_old))
        orthanc.send(changed(study["t2w"][:1], **attributes))

    send("Prostate, there before")
    watch.out = tmp_path / "later"
    assert watch() == 0
    send("RM PRÓSTATA", days_old=13)
    send("Pelvis", BodyPartExamined="PROSTATE")
    send("Brain")
    send("Prostate CT", Modality="CT")
    send("Prostate, a prior", days_old=400)
    send("Prostate, undated", StudyDate="")
    watch()
    assert studies_with_results() == {"RM PRÓSTATA", "Pelvis"}
    watch("--since", "all")
    assert len(orthanc.results()) == 5
    assert not studies_with_results() & {"Brain", "Prostate CT"}
    watch("--since", "all", "--match", "brain")
    assert "Brain" in studies_with_results()


def test_looking_further_back_finds_nothing_new(tmp_path, orthanc, watch, phantom):
    for days_old in (3, 20):
        orthanc.send(as_dicom(phantom, day=date.today() - timedelta(days_old))["t2w"][:1])
    watch.out = tmp_path / "later"
    assert [watch("--since", date.today()), watch(), watch("--days", 30)] == [0, 0, 0]
    assert numbers(orthanc) == []
    assert (watch("--since", "all"), numbers(orthanc)) == (1, [9002, 9002])


def test_fetched_images_are_private_in_a_folder_that_is_not(orthanc, relay, watch, phantom):
    watch.out.chmod(0o755)
    modes = set()
    relay.meddle = lambda *_: modes.update(path.stat().st_mode & 0o777 for path in watch.out.glob("fetched"))
    orthanc.send(whole(as_dicom(phantom)))
    assert (watch(), modes) == (0, {0o700})


def test_a_dry_run_stores_nothing_and_a_lost_folder_repeats_nothing(tmp_path, orthanc, relay, watch, phantom):
    images = whole(as_dicom(phantom))
    for image in images[-5:]:
        image.compress(RLELossless, generate_instance_uid=False)
    orthanc.send(images)
    assert (watch("--dry_run", "--since", "all"), relay.posts) == (0, 0)
    (tried,) = watch.out.glob("dry_run/studies/*/segmentation.dcm")
    assert (watch(), relay.posts) == (0, 3)
    np.testing.assert_array_equal(orthanc.results()[0].pixel_array, pydicom.dcmread(tried).pixel_array)
    watch.out = tmp_path / "new"
    assert (watch("--since", "all"), relay.posts) == (0, 3)


def test_what_would_fail_every_study_stops_the_command(watch, capsys):
    def refusal(*words):
        assert main(list(words)) == 1
        return capsys.readouterr().err

    assert "was trained on phantoms" in refusal(*watch.words("--allow_demo_weights", "false"))
    with open_ledger(watch.out):
        assert "another `cspca watch` is using it" in refusal(*watch.words())
    (watch.out / "watch.sqlite").write_text("not a database, and long enough to be read as none")
    assert "watch.sqlite: cannot be used" in refusal(*watch.words())
    watch.out /= "other"
    (watch.out / "fetched").mkdir(parents=True)
    assert "fetched is in the way" in refusal(*watch.words())
    watch.url = watch.url.replace("//", "//jo:hunter2@")
    assert "hunter2" not in (message := refusal(*watch.words()))
    assert "CSPCA_ARCHIVE_PASSWORD" in message
    watch.url = "127.0.0.1/dicom-web"
    assert "is not a DICOMweb root" in refusal(*watch.words())


@pytest.mark.parametrize("option", ["--since=1/2/2024", "--since=9999-01-01", "--settle=-1", "--match=("])
def test_a_mistaken_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        main(["watch", "http://127.0.0.1", "--bundle", "b", "--out", "o", option])
    assert f"argument {option.partition('=')[0]}: " in capsys.readouterr().err
