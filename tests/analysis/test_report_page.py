"""The report as its reader meets it: the threshold control, links, downloads, dark theme and print."""

import base64
import codecs
import io
import re
import shutil
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from analysis.__main__ import main
from analysis.privacy import is_plain_name
from analysis.report import Options, write_report
from analysis.run_writer import CaseInfo
from tests.analysis.builders import LESION, MIMIC, logit_map, make_study, refined_cohort, write_run
from tests.analysis.test_report import MARKUP, table
from tests.browser import opened, unprinted_rows

AWKWARD = "</script>" + MARKUP + " 'é\" #1 %41"
CANCERS, OTHERS = (-1.5, -0.5, 0.5, 1.5, 2.5, 3.5), (-3.5, -2.5, -2, -1, 1, 2)
"""Log-odds, where 0.9 is 2.2 and 0.2 is -1.4."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Half of the cases of each class are in each of two folds."""
    folder, studies = tmp_path_factory.mktemp("page"), (make_study(mimics=[MIMIC]), make_study([LESION]))
    cases = []
    for n, (label, score) in enumerate([(1, score) for score in CANCERS] + [(0, score) for score in OTHERS]):
        strata = {"pirads": str(2 + label + n % 3), "psad": str(0.02 * n), "site": "W" * 60 + str(n % 2)}
        maps = (logit_map(((MIMIC, LESION)[label], score + lift)) for lift in (0, 1 - label))
        cases.append(
            (
                CaseInfo(f"case-{n}" if n else AWKWARD.replace("/", ""), f"MRN77{n}", label, strata),
                studies[label],
                *maps,
            )
        )
    lost = [[CaseInfo(AWKWARD, "MRN7799", 1)], []]
    runs = [write_run(folder / f"fold{n}", cases[n::2], fold=n, failures=lost[n]) for n in (0, 1)]
    write_report(runs, folder / "report")
    return folder


def counts(page):
    return [int(text.split()[0]) for text in page.locator("[data-count]").all_text_contents()]


def is_on_the_curve(page, point):
    """Whether the picture has the model's blue at the centre of a ring."""
    picture = np.array(Image.open(io.BytesIO(point.screenshot())).convert("RGB"), dtype=int)[7:12, 7:12]
    return (np.abs(picture - (0x1F, 0x6F, 0xB2)).sum(axis=2) < 60).any()


def test_the_threshold_control_moves_the_counts_and_the_points(folder):
    with opened(folder / "report/index.html") as page:
        box, slider, rings = (
            page.get_by_role("spinbutton"),
            page.get_by_role("slider"),
            page.locator(".point"),
        )
        assert (box.input_value(), counts(page)) == ("0.5", [4, 2, 2, 4])
        places = set()
        for threshold, expected in {"0.9": [2, 4, 0, 6], "0.2": [5, 1, 3, 3], "7": [5, 1, 3, 3]}.items():
            box.fill(threshold)
            assert counts(page) == expected
            assert all(is_on_the_curve(page, ring) for ring in rings.all())
            places |= {ring.get_attribute("style") for ring in rings.all()}
        assert len(places) == 4
        assert page.locator("[data-cases=missed] a").all_text_contents() == [AWKWARD.replace("/", "")]
        slider.press("End")
        assert counts(page) == [0, 6, 0, 6]
        slider.press("Home")
        assert counts(page) == [6, 0, 6, 0]
        page.get_by_role("button", name="Reset").click()
        assert (box.input_value(), counts(page)) == ("0.5", [4, 2, 2, 4])


def test_the_control_names_no_threshold_where_each_fold_has_its_own(tmp_path):
    cases = list(refined_cohort(4))
    runs = [
        write_run(tmp_path / f"fold{n}", cases[2 * n :][:2], fold=n, threshold=(0.01, 0.999)[n])
        for n in (0, 1)
    ]
    with opened(write_report(runs, tmp_path / "report")) as page:
        assert (page.get_by_role("spinbutton").input_value(), counts(page)) == ("", [1, 1, 1, 1])
        assert page.locator(".point:visible").count() == 1
        page.get_by_role("spinbutton").fill("0.01")
        assert (counts(page), page.locator(".point:visible").count()) == ([2, 0, 2, 0], 2)


def test_every_case_that_is_named_opens_in_its_own_folds_viewer_and_markup_stays_text(folder):
    with opened(folder / "report/index.html") as page:
        links = page.locator("a[href*='#case=']").evaluate_all(
            "links => links.map(a => [a.textContent, a.href])"
        )
        assert page.locator("[onerror]").count() == 0
        assert page.locator(".case").count() == page.locator(".case a").count() == 2 + 2
    assert {AWKWARD, "case-1", "case-10", "case-11"} <= {name for name, _ in links}
    for name, address in links:
        path, case = address.split("#case=")
        fold = int(name[5:]) % 2 if name.startswith("case-") else 0
        assert (path, unquote(case)) == ((folder / f"fold{fold}/index.html").as_uri(), name)


def test_a_link_opens_its_case_in_the_viewer(folder):
    with opened(folder / "report/index.html") as page:
        for name in ("case-11", AWKWARD.replace("/", ""), AWKWARD):
            page.locator("td").get_by_role("link", name=name, exact=True).first.click()
            page.get_by_role("heading", name=name, exact=True).wait_for()
            page.go_back()


def test_a_report_never_replaces_the_viewer_and_the_command_adds_one(tmp_path, capsys):
    run = write_run(tmp_path / "run", refined_cohort(2))
    viewer = (page := run / "index.html").read_bytes()
    assert main(["report", str(run), "--out", str(run)]) == 1
    assert "is a run's viewer" in capsys.readouterr().err
    assert page.read_bytes() == viewer
    page.unlink()
    assert main(["viewer", str(run)]) == 0
    assert page.read_bytes() == viewer


def test_folds_are_pooled_and_every_miss_and_false_positive_is_listed(folder):
    rows = table(folder, "1-performance")
    pairs = np.greater.outer(CANCERS, OTHERS).mean()
    assert list(rows["Refined"].iloc[:3]) == pytest.approx([pairs, 4 / 6, 4 / 6])
    assert rows.loc["Specificity", "Refined, 95% low"] < 0.4
    assert list(table(folder, "1-missed-cancers")["Run"]) == ["fold 0", "fold 1"]
    assert list(table(folder, "1-false-positives").index) == ["case-10", "case-11"]
    assert table(folder, "1-contrast").loc["Lesion", "Patients"] == 6


def test_folds_that_share_a_patient_are_not_pooled(tmp_path):
    first, second = (list(refined_cohort(2, ids=ids)) for ids in ("ab", "cd"))
    runs = [write_run(tmp_path / f"fold{n}", cases, fold=n) for n, cases in enumerate((first, second))]
    assert "pooled out of fold" not in write_report(runs, tmp_path / "report").read_text(encoding="utf-8")


def test_downloads_work_when_the_page_is_sent_alone(folder, tmp_path):
    with opened(shutil.copy(folder / "report/index.html", tmp_path / "sent.html")) as page:
        names = page.locator("[data-file]").evaluate_all("links => links.map(a => [a.dataset.file, a.href])")
        with page.expect_download() as started:
            page.get_by_role("link", name="every region").click()
        started.value.save_as(saved := tmp_path / started.value.suggested_filename)
    assert len(names) == len(list(folder.glob("report/*/*")))
    for name, address in names:
        assert base64.b64decode(address.partition("base64,")[2]) == (folder / "report" / name).read_bytes()
    assert saved.name == "1-regions.csv"
    assert saved.read_bytes().startswith(codecs.BOM_UTF8 + b"case_id,")


def test_every_cell_is_printed(folder):
    assert unprinted_rows(folder / "report/index.html") == []


def test_the_first_screen_is_plain_and_follows_a_dark_theme(folder):
    with opened(folder / "report/index.html", color_scheme="dark") as page:
        text = " ".join(page.locator("header, nav, .summary").all_inner_texts())
        assert np.array(Image.open(io.BytesIO(page.screenshot())).convert("L")).mean() < 60
        for link in page.locator("nav a[href^='#1']").all():
            assert (
                page.locator(f"[id='{link.get_attribute('href')[1:]}']").text_content() == link.text_content()
            )
    assert not re.search(r"\bhead\b|backbone|HBV", text, re.IGNORECASE)


def test_patients_keep_their_grouping_and_lose_their_ids(tmp_path):
    cases = [
        (replace(case, patient_id=f"MRN{9 - n // 2}"), *rest)
        for n, (case, *rest) in enumerate(refined_cohort(4))
    ]
    write_report([write_run(tmp_path / "run", cases)], tmp_path / "report")
    assert not any("MRN" in path.read_text(encoding="utf-8") for path in tmp_path.glob("report/*/*.csv"))
    for name in ("regions", "case-contrast"):
        rows = pd.read_csv(tmp_path / f"report/tables/1-{name}.csv")
        assert list(rows.groupby("case_id")["patient_id"].first()) == ["patient-1"] * 2 + ["patient-2"] * 2


def test_a_link_holds_a_folders_name_only_if_it_is_plain_or_asked_for(tmp_path, caplog):
    run = write_run(tmp_path / "Jo Smith", refined_cohort(2))
    assert "Smith" not in write_report([run], tmp_path / "report").read_text(encoding="utf-8")
    assert "--link_viewer" in caplog.text
    assert 'href="../index.html#case=000"' in write_report([run], run / "report").read_text(encoding="utf-8")
    assert main(["report", str(run), "--out", str(tmp_path / "report"), "--link_viewer"]) == 0
    assert '"../Jo%20Smith/index.html#case=000"' in (tmp_path / "report/index.html").read_text(
        encoding="utf-8"
    )
    (run / "index.html").write_text("The user's own page")
    assert "#case=" not in write_report([run], run / "report", Options(link_viewer=True)).read_text(
        encoding="utf-8"
    )
    assert all(map(is_plain_name, ["..", "p2a_refine", "backbone_a2", "fold0-seed42", "Run 3"]))
    assert not any(map(is_plain_name, ["smith", "run_4412907", "12-03-1950", "run-smith", "王"]))


def test_a_report_of_the_release_before_is_replaced(folder, tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/1-old.csv").write_text("old")
    marks = '<meta name="generator" content="cspca report"><a download href="tables/1-old.csv">'
    (tmp_path / "index.html").write_text(marks)
    write_report([folder / "fold1"], tmp_path)
    assert not (tmp_path / "tables/1-old.csv").exists()
