import doctest
from pathlib import Path

from tests.analysis.builders import refined_cohort, write_run

MANUAL = Path(__file__).parents[2] / "docs/reference/analysis.md"


def test_the_manuals_examples_give_what_they_show(tmp_path, monkeypatch):
    write_run(tmp_path / "runs/mine", [(case, study, bare) for case, study, _, bare in refined_cohort(12)])
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(MANUAL), module_relative=False, encoding="utf-8")
    assert (failed, attempted > 30) == (0, True)
