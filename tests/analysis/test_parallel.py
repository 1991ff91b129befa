import threading
import time

import pytest

from analysis import parallel
from analysis.files import read_table
from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo, RunWriter


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)


def test_results_keep_their_order_and_only_a_few_are_made_ahead():
    begun = []

    def square(number):
        begun.append(number)
        time.sleep(0.01 * (number % 3 == 0))
        return number**2

    for number, result in enumerate(parallel.in_order(square, range(30))):
        assert result == number**2
        assert len(begun) <= number + 5


def test_an_error_stops_the_rest_and_leaves_no_thread():
    begun, threads = [], set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(parallel.in_order(lambda number: begun.append(number) or 1 / (number - 3), range(1000)))
    assert len(begun) < 10
    assert set(threading.enumerate()) <= threads


def test_a_runs_rows_keep_their_order_whichever_case_ends_first(tmp_path):
    writer, second_is_done = RunWriter(tmp_path, tmp_path, RunHeader(threshold=0.5)), threading.Event()

    def first():
        assert second_is_done.wait(60)
        writer.add_failure(CaseInfo("slow", "slow", 0), "late")

    def second():
        writer.add_failure(CaseInfo("quick", "quick", 0), "early")
        second_is_done.set()

    writer.in_background("slow", first)
    writer.in_background("quick", second)
    writer.finish()
    assert list(read_table(tmp_path / "cases.csv")["case_id"]) == list(writer.failures) == ["slow", "quick"]


def test_a_run_whose_last_case_raises_is_not_marked_complete(tmp_path):
    writer = RunWriter(tmp_path, tmp_path, RunHeader(threshold=0.5))
    writer.in_background("a", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        writer.finish()
    assert not RunHeader.read(tmp_path).complete
