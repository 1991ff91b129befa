import errno
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from analysis.errors import InputError
from analysis.files import write_table
from analysis.prepared import PreparedStudy
from cspca.data import cohort, memo
from cspca.data.cohort import prepare_cohort
from cspca.data.manifest import manifest_table
from cspca.data.preparation import prepare_study
from tests.data.builders import SMALL, assert_same_study, saved_case, stored_as, study_images, with_values


@pytest.fixture
def case(tmp_path):
    return saved_case(tmp_path / "scans", study_images())


@pytest.fixture
def prepare(tmp_path):
    return lambda case, preparation=SMALL: prepare_cohort([case], preparation, tmp_path / "cache")[0]


def in_spawned_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def test_bad_studies_fail_alone_and_the_order_is_kept(tmp_path, case):
    empty = saved_case(tmp_path, study_images() | {"lesion": study_images()["lesion"] * 0}, case_id="empty")
    broken = saved_case(tmp_path, study_images(), case_id="broken", label=1)
    broken.adc.path.unlink()
    cases = [case, broken, empty, replace(case, lesion=None), replace(case, lesion=None, label=1)]
    results = prepare_cohort(cases, SMALL, tmp_path, workers=3)
    assert [result.case for result in results] == cases
    assert [result.label for result in results] == [1, 1, 0, None, 1]
    assert [result.has_lesion_mask for result in results] == [True, False, True, False, False]
    assert (results[1].path, results[1].scan_digest) == (None, "")
    assert results[1].reason == f"{broken.adc.path}: no such file or folder"
    assert results[0].path.parent == tmp_path / "prepared"
    assert_same_study(PreparedStudy.load(results[0].path), prepare_study(case, SMALL))


def test_an_unforeseen_error_fails_only_its_study(prepare, case):
    with mock.patch.object(cohort, "read_study", side_effect=MemoryError("too large")):
        assert prepare(case).reason == f"{case.t2w}: cannot prepare this study (MemoryError: too large)"


def test_a_lesion_outside_the_field_stays_positive_and_is_logged(prepare, tmp_path, caplog):
    def in_a_corner(mask):
        mask[:] = 0
        mask[9, :2, :2] = 1
        return mask

    images = study_images()
    result = prepare(saved_case(tmp_path, images | {"lesion": with_values(images["lesion"], in_a_corner)}))
    assert result.label == 1
    assert "a: a lesion of 12 mm3 is lost" in caplog.text


def test_moved_files_are_not_read_again(prepare, case, tmp_path):
    first = prepare(case)
    moved = saved_case(tmp_path / "elsewhere", study_images(), case_id="b")
    shutil.rmtree(tmp_path / "scans")
    with mock.patch.object(cohort, "read_study", side_effect=AssertionError):
        assert prepare(moved) == replace(first, case=moved)


def test_new_content_with_the_old_size_and_time_is_noticed(prepare, case, tmp_path):
    before, stat = PreparedStudy.load(prepare(case).path), case.hbv.path.stat()
    saved_case(tmp_path / "scans", {"hbv": study_images()["hbv"] * 2})
    os.utime(case.hbv.path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    np.testing.assert_array_equal(
        PreparedStudy.load(prepare(case).path).signal["hbv"], 2 * before.signal["hbv"]
    )


@pytest.fixture
def remembered(prepare, case, monkeypatch):
    """The result of a case whose files and entry were old enough to be remembered."""
    monkeypatch.setattr(memo, "_SETTLED_NS", 20_000_000)
    prepare(case)
    time.sleep(0.05)
    return prepare(case)


def test_untouched_files_and_entries_are_not_opened_again(prepare, case, remembered):
    with (
        mock.patch("hashlib.file_digest", side_effect=AssertionError),
        mock.patch("numpy.load", side_effect=AssertionError),
    ):
        assert prepare(case) == remembered
    assert "contradicts the stated label" in prepare(replace(case, label=0)).reason


def test_a_remembered_file_that_changes_is_noticed(prepare, case, remembered, tmp_path):
    stat = case.hbv.path.stat()
    saved_case(tmp_path / "scans", {"hbv": study_images()["hbv"] * 2})
    os.utime(case.hbv.path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare(case).path not in (None, remembered.path)


@pytest.mark.parametrize("damaged", ["entry", "memo"])
def test_damage_after_remembering_is_mended(prepare, case, remembered, tmp_path, damaged):
    path = remembered.path if damaged == "entry" else tmp_path / "cache/files_read.json"
    path.write_bytes(bytes(path.stat().st_size))
    assert prepare(case) == remembered
    assert_same_study(PreparedStudy.load(remembered.path), prepare_study(case, SMALL))


def test_a_file_that_was_just_written_is_not_remembered(tmp_path):
    (path := tmp_path / "scan").write_text("new")
    files = memo.FileMemo(tmp_path / "memo.json")
    assert files.of(path, lambda path: path.read_text()) == "new"
    files.save()
    assert not (tmp_path / "memo.json").exists()


def test_a_change_in_the_file_beside_an_image_is_noticed(prepare, tmp_path):
    case = saved_case(tmp_path, study_images(), ".mhd")
    before = PreparedStudy.load(prepare(case).path)
    (2 * np.fromfile(tmp_path / "a_hbv.raw", np.float32)).tofile(tmp_path / "a_hbv.raw")
    np.testing.assert_array_equal(
        PreparedStudy.load(prepare(case).path).signal["hbv"], 2 * before.signal["hbv"]
    )


def test_entries_expire_when_a_reader_changes_and_stay_for_stored_runs(prepare, case, tmp_path, pytestconfig):
    old = prepare(case).path
    for package in ("analysis", "cspca"):
        shutil.copytree(pytestconfig.rootpath / package, tmp_path / package)
    with (tmp_path / "analysis/nifti.py").open("a") as reader:
        reader.write("\n_stored = read_voxels\nread_voxels = lambda *a: _stored(*a) * 2\n")
    write_table(tmp_path / "manifest.csv", manifest_table([case], tmp_path))
    script = (
        "from cspca.data import cohort, dataset; cases = dataset.load_dataset('.');"
        f"print(cohort.prepare_cohort(cases, cohort.{SMALL}, 'cache')[0].path)"
    )
    new = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip()
    before, after = (PreparedStudy.load(path).signal["hbv"] for path in (old, tmp_path / new))
    np.testing.assert_array_equal(after, 2 * before)


def test_other_settings_get_their_own_entry(prepare, case):
    prepare(case)
    assert PreparedStudy.load(prepare(case, replace(SMALL, field=(20, 50, 50))).path).grid.shape == (
        20,
        50,
        50,
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda content: content[:-999],
        lambda content: content[:90_000] + b"?" + content[90_001:],
    ],
    ids=["emptied", "truncated", "one byte"],
)
def test_a_damaged_entry_is_rebuilt(prepare, case, damage):
    path = prepare(case).path
    path.write_bytes(damage(path.read_bytes()))
    assert_same_study(PreparedStudy.load(prepare(case).path), prepare_study(case, SMALL))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(("label", "content"), [(0, "holds a lesion"), (1, "is empty")])
def test_a_mask_that_contradicts_the_label_fails_the_study(prepare, tmp_path, warm, label, content):
    case = saved_case(tmp_path, study_images() | {"lesion": study_images()["lesion"] * (1 - label)})
    if warm:
        assert prepare(case).label == 1 - label
    result = prepare(replace(case, label=label))
    assert (result.path, result.label) == (None, label)
    assert result.reason == f"{case.lesion}: the mask {content}, which contradicts the stated label {label}"


def test_the_digest_knows_a_scan_however_it_is_stored(prepare, case, tmp_path):
    images = study_images()
    again = saved_case(tmp_path, images | {"t2w": stored_as(images["t2w"], (2, 0, 1), [True] * 3)}, ".mha")
    other = saved_case(tmp_path, images | {"t2w": images["t2w"] + 1})
    assert prepare(again).scan_digest == prepare(case).scan_digest != prepare(other).scan_digest


def test_a_full_disk_stops_the_cohort_and_leaves_nothing(prepare, case, tmp_path):
    def fill_the_disk(path, **_):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("numpy.savez", fill_the_disk), pytest.raises(InputError, match="No space left on device"):
        prepare(case)
    assert not list((tmp_path / "cache/prepared").iterdir())


def prepare_and_die_while_writing(case, cache):
    def die(path, **_):
        path.write_bytes(b"PK")
        os._exit(9)

    with mock.patch("numpy.savez", die):
        prepare_cohort([case], SMALL, cache)


def test_a_spawned_process_recovers_from_a_kill_during_writing(case, tmp_path):
    with pytest.raises(BrokenProcessPool):
        in_spawned_process(prepare_and_die_while_writing, case, tmp_path)
    (leftover,) = (tmp_path / "prepared").iterdir()
    (result,) = in_spawned_process(prepare_cohort, [case], SMALL, tmp_path)
    assert result.path != leftover
    assert_same_study(PreparedStudy.load(result.path), prepare_study(case, SMALL))
