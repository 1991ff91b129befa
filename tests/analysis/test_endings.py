import shutil
import signal
import subprocess
import sys

import pytest

from analysis.__main__ import main
from analysis.endings import run_command
from analysis.errors import InputError
from analysis.run import Run
from tests.analysis.builders import refined_cohort, write_run

KILLED_AT_STEP = """
import os, signal, sys
from pathlib import Path
from analysis.run_header import RunHeader
from analysis.run_writer import RunWriter

def count(event, _):
    if event in ("os.rename", "os.remove", "os.link", "os.rmdir") and next(steps) == last:
        os.kill(os.getpid(), signal.SIGKILL)

for last, folder in enumerate(map(Path, sys.argv[1:])):
    if not (child := os.fork()):
        steps = iter(range(10**6))
        sys.addaudithook(count)
        RunWriter(folder, folder, RunHeader(threshold=0.5))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def is_whole(folder, scores):
    try:
        run = Run.load(folder)
    except InputError:
        return False
    assert [run.logits(case_id).max() for case_id in run.cases.index] == scores
    assert all(run.probability(case_id).any() and run.study(case_id) for case_id in run.cases.index)
    return True


def test_a_kill_at_any_step_of_making_room_leaves_the_earlier_run_whole(tmp_path):
    first = write_run(tmp_path / "run", refined_cohort(2))
    scores = list(Run.load(first).cases["score"])
    folders = [shutil.copytree(first, tmp_path / str(step)) for step in range(40)]
    command = [sys.executable, "-c", KILLED_AT_STEP, *folders]
    ends = list(map(int, subprocess.run(command, capture_output=True, check=True).stdout.split()))
    assert (ends[0], ends[-1]) == (-signal.SIGKILL, 0)
    for folder in folders:
        assert is_whole(folder, scores) or is_whole(folder / "_earlier/1", scores)
        again = Run.load(write_run(folder, refined_cohort(1)))
        assert list(again.cases["status"]) == ["ok"]
        assert is_whole(folder / "_earlier/1", scores)


def test_a_run_without_its_cache_says_what_to_copy(tmp_path, capsys):
    copy = shutil.copytree(write_run(tmp_path / "run", refined_cohort(1)), tmp_path / "elsewhere/run")
    assert main(["metrics", str(copy)]) == 1
    said = capsys.readouterr().err
    assert (
        f"not at {tmp_path}/elsewhere/run-prepared/0.npz. A run needs the cache that it was made with" in said
    )


@pytest.mark.parametrize(
    ("typed", "variable", "has_traceback"), [(True, "", False), (True, "1", True), (False, "", True)]
)
def test_a_missing_file_is_the_users_fault_only_if_they_named_it(
    tmp_path, capsys, monkeypatch, typed, variable, has_traceback
):
    monkeypatch.setenv("CSPCA_TRACEBACK", variable)
    absent = tmp_path / "absent"
    assert run_command(absent.read_text, [str(absent if typed else tmp_path)]) == 1
    said = capsys.readouterr().err
    assert ("Traceback" in said) == has_traceback
    assert (f"error: {absent}: No such file or directory" in said) == typed


def test_a_file_in_the_way_of_a_named_folder_is_the_users_to_move(tmp_path, capsys):
    (tmp_path / "out").touch()
    assert run_command((tmp_path / "out/tables").mkdir, [f"--out={tmp_path / 'out'}"]) == 1
    assert capsys.readouterr().err == f"error: {tmp_path / 'out/tables'}: Not a directory\n"


def test_ctrl_c_ends_in_one_line(capsys):
    assert run_command(lambda: signal.default_int_handler(signal.SIGINT, None), []) == 130
    assert capsys.readouterr().err == "Stopped. What was finished is kept.\n"
