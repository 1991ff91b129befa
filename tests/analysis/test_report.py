import csv
import gc
import re
import shutil
import tracemalloc
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest

from analysis.__main__ import main
from analysis.files import read_table, write_table
from analysis.report import Options, write_report
from analysis.report.loading import load_series
from analysis.run_writer import CaseInfo
from tests.analysis.builders import LESION, MIMIC, logit_map, make_study, painted, refined_cohort, write_run
from tests.browser import opened, page_facts

MARKUP = "<img src=x onerror=alert(1)>"
FORMULA = "=HYPERLINK(1)"


def html_of(tmp_path, *runs, **options):
    return write_report(runs, tmp_path / "report", Options(**options)).read_text(encoding="utf-8")


def verdicts(html):
    return re.findall(r'class="verdict">(.*?)<', html)


def table(folder, name):
    return pd.read_csv(folder / "report/tables" / f"{name}.csv", index_col=0)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """A refined run with awkward text everywhere that a user can put some."""
    folder = tmp_path_factory.mktemp("reported")
    cases = refined_cohort(24, ids=[MARKUP, FORMULA, *map(str, range(22))])
    cases = [
        (replace(case, strata={MARKUP: [FORMULA, MARKUP][int(case.label)]}), *rest) for case, *rest in cases
    ]
    run = write_run(folder / "run", cases, model=MARKUP, failures=[CaseInfo("<b>lost", "x", 1)])
    write_table(
        run / "tune.csv",
        pd.DataFrame({"label": [0, 1, 0, 1], "score": [0, 2, 1, 3], "bare_score": [1, 2, 3, 4]}),
    )
    write_report([run], folder / "report", Options(gallery=99, by=[MARKUP]))
    return folder


@pytest.mark.parametrize("width", [1200, 400])
def test_the_page_renders_in_chromium_without_a_network(reported, width):
    with opened(reported / "report/index.html", width) as page:
        facts = page_facts(page)
    assert {MARKUP, FORMULA} <= set(facts["cases"])
    assert "<b>lost" in facts["text"]
    assert (facts["scripts"], facts["overflow"]) == (1, 0)
    assert len(facts["plots"]) == 3
    assert min(facts["plots"] + facts["outlines"]) > 0
    assert all(
        address.startswith(("data:", "#"))
        for address in facts["addresses"]
        if "#case=" not in address and address != "../run/index.html"
    )
    assert facts["text"].count("not a medical device") == 1
    assert "Synthetic phantoms" in facts["text"]


def test_the_page_opens_with_the_answers_that_were_painted(reported):
    html = (reported / "report/index.html").read_text(encoding="utf-8")
    assert verdicts(html) == ["Flagged 12 of 12 cases with cancer", "Yes", "Cancer, more than benign tissue"]
    assert table(reported, "1-contrast").loc["Lesion", "ADC"] == pytest.approx(-0.5, abs=0.02)


def test_no_cell_is_a_formula_and_every_file_is_labelled_as_phantom(reported):
    for path in (reported / "report/tables").iterdir():
        rows = list(csv.reader(path.read_text(encoding="utf-8").splitlines()))
        assert not any(cell.startswith("=") for row in rows for cell in row)
        assert "not a clinical result" in rows[1][-1]
    assert {MARKUP, FORMULA} <= set(read_table(reported / "report/tables/1-regions.csv")["case_id"])
    for path in (reported / "report/figures").iterdir():
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
        assert "not a clinical result" in path.read_text(encoding="utf-8")


def test_scalings_equal_the_threshold_sweep(reported):
    rows = table(reported, "1-baselines")
    assert rows["Specificity"].iloc[:3].nunique(dropna=False) == 1
    assert rows["Brier score"].nunique() == 4


def test_results_split_by_a_manifest_column(tmp_path):
    kinds = {"ISUP 1": [2, 2], "biopsy-negative": [2, -2], "never biopsied": [-2, -2], "": [-2]}
    cases = [
        (
            CaseInfo(f"{kind}-{n}", f"{kind}-{n}", 0, {"negative_type": kind}),
            make_study(mimics=[MIMIC]),
            logit_map((MIMIC, logit)),
        )
        for kind, logits in kinds.items()
        for n, logit in enumerate(logits)
    ]
    assert "By negative_type" in html_of(tmp_path, write_run(tmp_path / "run", cases))
    rows = table(tmp_path, "1-by-column-1")
    assert dict(rows["Specificity"]) == {
        "ISUP 1": 0,
        "biopsy-negative": 0.5,
        "never biopsied": 1,
        "(blank)": 1,
    }
    assert list(rows.loc["ISUP 1", ["False positives", "ADC"]]) == pytest.approx([2, -0.5])


def cohort(labels, study, *maps):
    return [(CaseInfo(str(n), str(n), label), study, *maps) for n, label in enumerate(labels)]


def rehead(cases, change):
    return [(case, study, change(refined, bare), bare) for case, study, refined, bare in cases]


def swapped(cases):
    return [(case, study, bare, refined) for case, study, refined, bare in cases]


QUIET, ALARM = logit_map(), logit_map((MIMIC, 2))
EDGE_CASES = {
    "negatives only": (
        lambda: cohort([0, 0], make_study(), ALARM, ALARM),
        "no positive cases",
        ["Cannot tell"] * 2,
    ),
    "positives only": (
        lambda: cohort([1], make_study([LESION]), logit_map((LESION, 2))),
        "no negative cases",
        ["Flagged 1 of 1 cases with cancer", "There are none"],
    ),
    "nothing detected": (
        lambda: rehead(swapped(rehead(refined_cohort(4), lambda *_: QUIET)), lambda *_: QUIET),
        "no case is flagged",
        ["No, it changed nothing", "There are none"],
    ),
    "empty rings": (
        lambda: cohort([0], replace(make_study(), gland=painted(LESION)), ALARM),
        "empty ring",
        ["No case has cancer", "Cannot tell"],
    ),
    "unlabelled": (
        lambda: cohort([None], make_study(), ALARM, ALARM),
        "without a label",
        ["Flagged 1 of 1"],
    ),
    "all failed": (
        lambda: cohort([0, 1], make_study(), QUIET * float("nan")),
        "Cases that failed",
        ["No case was processed"],
    ),
    "few patients": (lambda: refined_cohort(4), "no tune.csv", ["Too few patients to tell"] * 2),
    "a shift only": (
        lambda: rehead(refined_cohort(12), lambda _, bare: bare - 3),
        "+0.0 points",
        ["No clear gain", "Cancer, more than benign tissue"],
    ),
    "a harmful head": (
        lambda: swapped(refined_cohort(24)),
        "-75.0 points",
        ["No, it did worse than the original", "Cancer, more than benign tissue"],
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize(("cases", "words", "expected"), EDGE_CASES.values(), ids=EDGE_CASES)
def test_an_awkward_run_gets_a_stated_result(tmp_path, cases, words, expected):
    html = html_of(tmp_path, write_run(tmp_path / "run", cases()))
    text = re.sub(r"(?s)<script>.*?</script>|<[^>]*>", " ", html)
    assert verdicts(html)[-2:] == expected
    assert words in text
    assert not re.search(r"\b(nan|None|inf)\b|&lt;NA", text)


def test_seeds_are_pooled_other_models_compared_and_other_cohorts_kept_apart(tmp_path):
    second_seed = list(refined_cohort(8, seed=2))
    runs = [
        write_run(tmp_path / "a1", refined_cohort(8, seed=1), seed=1),
        write_run(tmp_path / "a2", second_seed[:0:-1], seed=2, failures=[second_seed[0][0]]),
        write_run(tmp_path / "b", [each[:3] for each in refined_cohort(8)], model="other"),
        write_run(tmp_path / "c", refined_cohort(6), seed=3),
    ]
    html = html_of(tmp_path, *runs, runs[0])
    assert list(table(tmp_path, "1-matched-sensitivity").index) == ["seed 1", "seed 2", "All seeds"]
    assert "the 7 labelled cases that every seed processed" in html
    assert dict(table(tmp_path, "all-between-models")["Cases"]) == {"1 → 2": 7}
    assert list(table(tmp_path, "3-cohort")["Cases"]) == [6]


def test_heads_of_two_recipes_are_not_pooled_as_seeds(tmp_path):
    case_level = {"training": {"settings": {"objective": "case_level"}}}
    runs = [
        write_run(tmp_path / "paper", refined_cohort(2), seed=1),
        write_run(tmp_path / "ours", refined_cohort(2), seed=2, provenance=case_level),
    ]
    assert [series.title for series in load_series(runs, Options())] == ["test", "test · case_level"]


def test_a_new_report_replaces_only_its_own_files(reported, tmp_path):
    shutil.copytree(reported / "report", tmp_path / "report")
    (tmp_path / "report/tables/mine.csv").write_text("mine")
    html_of(tmp_path, write_run(tmp_path / "run", cohort([0], make_study(), QUIET)))
    assert not (tmp_path / "report/tables/1-baselines.csv").exists()
    assert (tmp_path / "report/tables/mine.csv").read_text() == "mine"


def test_the_commands_print_their_files_path_last(tmp_path, capsys):
    run = write_run(tmp_path / "run", refined_cohort(2))
    assert main(["regions", str(run), "--threshold", "0.999"]) == 0
    assert set(pd.read_csv(capsys.readouterr().out.splitlines()[-1])["region"]) == {
        "lesion",
        "benign",
        "control",
    }
    assert main(["report", str(run), "--out", str(tmp_path), "--prevalence", "0.05"]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'index.html'}\n"
    assert "if 5% of" in (tmp_path / "index.html").read_text(encoding="utf-8")
    assert main(["metrics", str(run)]) == 0
    assert "PI-CAI score" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--by", "centre"], "no run has a manifest column named centre"),
        (["--threshold", "50"], "between 0 and 1"),
        (["--sensitivity", "94"], "at most 1"),
    ],
)
def test_a_bad_option_is_explained(reported, tmp_path, capsys, flags, cause):
    assert main(["report", str(reported / "run"), "--out", str(tmp_path), *flags]) == 1
    assert cause in capsys.readouterr().err


def test_someone_elses_page_is_not_overwritten(reported, tmp_path, capsys):
    (tmp_path / "index.html").write_text("mine")
    assert main(["report", str(reported / "run"), "--out", str(tmp_path)]) == 1
    assert "not a cspca report" in capsys.readouterr().err
    assert (tmp_path / "index.html").read_text() == "mine"


def test_memory_does_not_grow_with_the_number_of_volumes(tmp_path):
    def peak(count):
        gc.collect()
        tracemalloc.start()
        load_series([write_run(tmp_path / str(count), refined_cohort(count))], Options())
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = peak(4), peak(40)
    assert (many - few) / 36 < logit_map().nbytes / 4
