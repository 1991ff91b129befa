import shutil
from dataclasses import replace
from unittest.mock import ANY

import numpy as np
import pytest
from playwright.sync_api import expect

from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo, RunWriter
from tests.analysis.builders import LESION, MIMIC, logit_map, make_study, write_run
from tests.browser import printed_pages
from tests.viewer.pages import box_in, middle, open_case, pixels, rows

MARKUP = "<img src=x onerror=alert(1)> &amp; {{ 1 }}"
ODD_IDS = [MARKUP, "a+b #1 %20?é", "index.html", "007"]
UPPER = np.s_[7:8, 12:17, 28:33]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cancer, healthy, quiet = make_study([LESION], [MIMIC]), make_study(), logit_map()
    partial = replace(
        healthy, signal={"t2w": healthy.signal["t2w"]}, notes=("t2w: from /home/Jo Bloggs/a.nii",)
    )
    both = logit_map((LESION, 3), (UPPER, 1))
    cases = [
        (CaseInfo("case 10", "p", 1, {"psa": "6,9"}), cancer, both, logit_map((LESION, 2), (MIMIC, 1))),
        (CaseInfo("case 9", "p", 1), cancer, quiet, quiet),
        (CaseInfo("case 2", "p", 0), healthy, logit_map((MIMIC, 1)), quiet),
        (CaseInfo("case 3", "p", None), partial, quiet, quiet),
    ]
    return write_run(tmp_path_factory.mktemp("a b#") / "run", cases, failures=[CaseInfo("case 1", "p", 1)])


def listed(page):
    page.locator("#list").wait_for()
    return [row[0].removeprefix("case ") for row in rows(page, "#cases")]


def slices(page):
    return page.locator("#panels .slice").all_inner_texts()


def test_the_list_filters_searches_and_sorts(page, run):
    page.goto((run / "index.html").as_uri())
    assert listed(page) == ["1", "2", "3", "9", "10"]
    expect(page.locator("#masthead")).to_contain_text("Synthetic phantoms")
    expected = {"Flagged 2": ["2", "10"], "Not flagged 2": ["3", "9"], "Missed 1": ["9"]}
    for name, ids in (expected | {"False positive 1": ["2"], "Failed 1": ["1"]}).items():
        page.get_by_role("button", name=name, exact=True).click()
        assert listed(page) == ids
    page.get_by_role("button", name="All 5").click()
    page.get_by_role("button", name="Score").click()
    assert listed(page) == ["10", "2", "9", "3", "1"]
    page.get_by_role("button", name="Score").click()
    assert listed(page) == ["9", "3", "2", "10", "1"]
    page.get_by_role("searchbox").fill("CASE right")
    assert rows(page, "#cases") == [
        [
            "case 10",
            "Flagged",
            "0.95",
            "0.88",
            "2",
            "Right mid-gland",
            "7",
            "35",
            "0.20",
            "Significant cancer",
        ]
    ]


def test_the_keys_move_through_the_listed_cases_and_back(page, run):
    page.goto((run / "index.html").as_uri())
    page.get_by_role("button", name="Flagged 2", exact=True).click()
    page.get_by_role("link", name="case 2").click()
    expect(page.get_by_role("heading")).to_have_text("case 2")
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("heading")).to_have_text("case 10")
    page.keyboard.press("Escape")
    assert listed(page) == ["2", "10"]


def test_the_patients_right_is_drawn_and_named_as_right(page, run):
    """The lesion has a smaller LPS x than the gland, and the scan is stored with its columns reversed."""
    open_case(page, run, "case 10")
    panel = page.locator("#panels .adc")
    (row, column), grey = middle(box_in(panel, "path.findings")), pixels(panel)
    assert middle(box_in(panel, "text=/^R$/"))[1] < column < middle(box_in(panel, "path.gland"))[1]
    assert row > middle(box_in(panel, "path.gland"))[0] > middle(box_in(panel, "text=/^A$/"))[0]
    assert [grey[row, column], grey[row, -column]] == pytest.approx(
        [255 * 700 / 2500, 255 * 1400 / 2500], abs=4
    )
    assert rows(page, "#details")[0][:2] == ["Finding 1", "Right mid-gland"]


def test_the_slices_are_linked_and_a_finding_is_a_click_from_its_own(page, run):
    open_case(page, run, "case 10")
    assert slices(page) == ["Slice 5"] * 3  # The scan's ten slices are stored from head to foot.
    page.keyboard.press("ArrowUp")
    assert slices(page) == ["Slice 4"] * 3
    page.locator("#panels .hbv").hover()
    page.mouse.wheel(0, 120)
    expect(page.locator("#panels .slice")).to_have_text(["Slice 5"] * 3)
    page.get_by_role("button", name="Finding 2").click()
    assert (slices(page), page.locator("#panels text").all_text_contents()) == (["Slice 2"] * 3, ["2"] * 3)
    page.keyboard.press("1")
    assert slices(page) == ["Slice 5"] * 3
    for _ in range(12):
        page.keyboard.press("ArrowDown")
    assert slices(page) == ["Slice 9"] * 3


def test_a_drag_windows_one_image_by_the_levels_that_it_states(page, run):
    open_case(page, run, "case 10")
    panel = page.locator("#panels .adc")
    panel.hover()
    page.mouse.down()
    panel.hover(position={"x": 120, "y": 260})
    page.mouse.up()
    low, high = map(float, panel.locator(".levels").inner_text().split("\N{EN DASH}"))
    assert 300 < low < 1400 < high < 2500
    assert np.median(pixels(panel)) == pytest.approx(255 * (1400 - low) / (high - low), abs=4)
    expect(page.locator("#panels .t2w .levels")).to_contain_text("0\N{EN DASH}440")
    page.get_by_role("button", name="Reset").click()
    assert np.median(pixels(panel)) == pytest.approx(255 * 1400 / 2500, abs=3)


def test_the_scale_measures_the_gland_at_any_zoom(page, run):
    open_case(page, run, "case 10")
    panel, widths = page.locator("#panels .t2w"), []
    for _ in range(2):
        bar = panel.locator(".scale")
        pixels_per_mm = bar.bounding_box()["width"] / float(bar.inner_text().split()[0])
        widths.append(panel.locator("path.gland").evaluate("path => path.getBoundingClientRect().width"))
        assert widths[-1] / pixels_per_mm == pytest.approx(40, abs=0.5)
        page.keyboard.press("+")
    assert widths[1] == pytest.approx(1.25 * widths[0], rel=0.01)


def test_outlines_can_be_hidden_and_show_what_the_head_removed(page, run):
    def drawn():
        return page.locator("#panels .t2w path").evaluate_all("paths => paths.map(p => p.classList[0])")

    open_case(page, run, "case 10")
    assert [row[:2] for row in rows(page, "#details")[2:]] == [
        ["Reference 1", "Right mid-gland Overlaps finding 1."],
        ["Removed", "Left mid-gland Found before refinement, and not after."],
    ]
    assert drawn() == ["gland", "lesions", "bare", "bare", "findings"]
    page.locator("#layers").get_by_text("Before refinement").click()
    page.keyboard.press("o")
    assert drawn() == []
    page.keyboard.press("o")
    assert drawn() == ["gland", "lesions", "findings"]


def test_a_missed_cancer_opens_on_its_lesion(page, run):
    open_case(page, run, "case 9")
    assert rows(page, "#details") == [
        ["Reference 1", "Right mid-gland No finding overlaps it.", "5", "<0.01", "", ANY, "700", ""]
    ]
    expect(page.locator("#panels path.lesions")).to_have_count(3)


def test_gaps_and_failures_are_named_without_a_path(page, run, tmp_path):
    open_case(page, run, "case 3")
    expect(page.get_by_text("Not in this study")).to_have_count(2)
    expect(page.locator("#details")).to_contain_text("t2w: from [path]")
    open_case(page, run, "case 1")
    expect(page.locator("#case-message")).to_contain_text(
        "neither flagged nor cleared. the T2W file is trunc"
    )
    expect(page.locator("#panels")).to_be_hidden()
    page.goto(f"{(run / 'index.html').as_uri()}#case=%zz")
    expect(page.locator("#list-message")).to_have_text("This run has no case named %zz.")
    shutil.copy(run / "index.html", tmp_path)
    open_case(page, tmp_path, "case 10")
    expect(page.locator("#case-message")).to_contain_text("images cannot be read")


def test_any_id_opens_its_own_case_and_stays_text(page, tmp_path):
    study = replace(make_study(), notes=(MARKUP,))
    cases = [(CaseInfo(name, "p", 0), study, logit_map((MIMIC, 1 + n / 2))) for n, name in enumerate(ODD_IDS)]
    write_run(
        tmp_path / "run", cases, failures=[CaseInfo(f"</script>{MARKUP}", "p", 0)], model=f"<b>{MARKUP}"
    )
    run = write_run(tmp_path / "run", []) / "_earlier/1"
    for name, probability in zip(ODD_IDS, ["0.73", "0.82", "0.88", "0.92"], strict=True):
        open_case(page, run, name)
        assert rows(page, "#details")[0][3] == probability
        assert page.locator(".notes li").first.inner_text() == MARKUP
    page.keyboard.press("Escape")
    assert set(listed(page)) == {*ODD_IDS, f"</script>{MARKUP}"}
    expect(page.locator("#masthead")).to_contain_text(f"<b>{MARKUP}")
    expect(page.locator("img[src=x]")).to_have_count(0)
    page.goto((tmp_path / "run/index.html").as_uri())
    expect(page.locator("#list-message")).to_have_text("No case matches.")


@pytest.mark.parametrize("paper", ["A4", "Letter"])
@pytest.mark.parametrize("count", [3, 8, 14])
def test_a_case_prints_on_one_page_with_every_cell(page, tmp_path, paper, count):
    peaks = [(np.s_[1 + n % 8, 8:11, 3 * n : 3 * n + 2], 1 + n / 7) for n in range(count)]
    reason = {
        "zone": "peripheral",
        "evidence": 0.8,
        "measured_contrast": {"t2w_ring": -0.3, "adc_ring": -0.4},
    }
    writer = RunWriter(tmp_path, tmp_path, RunHeader(threshold=0.5))
    case = CaseInfo("a", "a", 1, {"psa": "7"})
    writer.add(case, make_study([LESION]), "a.npz", logit_map(*peaks), explain=lambda _: [reason] * count)
    writer.finish()
    open_case(page, tmp_path, "a")
    (text,) = printed_pages(page, paper)
    table = rows(page, "#details")
    assert len(table) == count + 1
    words = text.split()
    for word in " ".join(cell for row in table for cell in row).split():
        words.remove(word)
    assert all(mark in text for mark in ("Synthetic phantoms", "PHANTOM", "0.20 ng/mL", "High b-value"))


def test_the_listed_cases_print_a_page_each(page, run):
    page.goto((run / "index.html").as_uri())
    assert printed_pages(page)[0].count("cancer") == 4
    page.evaluate("window.print = () => {}; 0")
    page.get_by_role("button", name="Print 5 cases").click()
    expect(page.locator("article")).to_have_count(5)
    pages = printed_pages(page)
    assert [text.split("case ")[1].split()[0] for text in pages] == listed(page)


def test_nothing_of_a_case_is_off_a_phones_screen(page, run):
    page.set_viewport_size({"width": 360, "height": 700})
    open_case(page, run, "case 10")
    edges = page.locator(".panel, #case td, #case button, dd").evaluate_all(
        "all => all.map(each => each.getBoundingClientRect().right)"
    )
    assert 300 < max(edges) <= page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("kind", ["inference", "imported"])
def test_only_our_own_models_have_a_field_and_no_threshold_is_rounded_to_one(page, tmp_path, kind):
    cases = [(CaseInfo("a", "a", 0), make_study(), logit_map())]
    open_case(page, write_run(tmp_path / "run", cases, threshold=0.99996, kind=kind), "a")
    expect(page.locator("#masthead")).to_contain_text("threshold 0.99996")
    assert page.get_by_role("button", name="Model's field").count() == (kind == "inference")
