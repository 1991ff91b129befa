import json
import re
import shutil
from itertools import product

import pandas as pd
import pytest

from analysis import measurements
from analysis.__main__ import main
from analysis.evidence_metrics import NUMBER_COLUMNS, TEXT_COLUMNS
from analysis.files import read_table, write_table
from analysis.region_table import run_regions
from analysis.report.study import digest_run, write_study_report
from analysis.run import Run
from analysis.run_writer import CaseInfo
from analysis.summary import summarise_run
from tests.analysis.builders import LESION, MIMIC, logit_map, make_study, refined_cohort, write_run
from tests.analysis.test_report import MARKUP
from tests.browser import opened, page_facts, unprinted_rows

SCENARIOS = ["ideal", *map("_".join, product(("missing", "artifact"), ("t2w", "hbv", "adc")))]
BUNDLES = {None: "backbone_a2", "paper": "p2a_refine", "case_level": "p2a_refine"}
PROBABILITIES = NUMBER_COLUMNS[-4:-1]


def job(head, analyses=("main",), **changes):
    place = {"backbone": "migf_nnunet", "fold": 0, "seed": 1, "scenario": "ideal", "cohort": "test"}
    place |= {key: changes[key] for key in place.keys() & changes}
    name = "-".join(map(str, [head or "backbone", *place.values()]))
    fixed = {"name": name, "kind": "evaluate", "status": "done", "reason": "", "run": f"runs/{name}"}
    bundle = BUNDLES.get(head, "p2b_evidence")
    return fixed | place | {"bundle": bundle, "head": head, "analyses": list(analyses)} | changes


def write_study(folder, jobs, name="small", **plan):
    folder.mkdir(exist_ok=True)
    (folder / "study.json").write_text(
        json.dumps({"format_version": 1, "name": name, "plan": plan, "jobs": jobs})
    )
    return folder


def write_evidence(run, lesion=(0.7, 0.9), benign=(0.1, 0.3), false_positive=(0.4, 0.6), error=0.1):
    kinds = {"lesion": lesion, "benign": benign, "false_positive": false_positive}
    rows = [
        {"case_id": n, "patient_id": n, "region": kind, "truth": "benign", "evidence": value}
        | {"measured_t2w_ring": value, "predicted_t2w_ring": value + error}
        | dict(zip(PROBABILITIES, (1 - value, value, 0), strict=True))
        for kind, values in kinds.items()
        for n, value in enumerate(values)
    ]
    write_table(run / "evidence.csv", pd.DataFrame(rows, columns=[*TEXT_COLUMNS, *NUMBER_COLUMNS]))


def scored(folder, each, bare, refined, cancers=(3, 4), **description):
    """Negatives with these log-odds, and cancers that neither model changes."""
    negative, positive = make_study(mimics=[MIMIC]), make_study([LESION])
    maps = [
        (negative, 0, (MIMIC, after), (MIMIC, before)) for before, after in zip(bare, refined, strict=True)
    ]
    maps += [(positive, 1, (LESION, value), (LESION, value)) for value in cancers]
    ids = (f"{each['cohort']}{each['fold']}-{n}" for n in range(len(maps)))
    cases = [
        (CaseInfo(name, name, label), study, *map(logit_map, peaks))
        for name, (study, label, *peaks) in zip(ids, maps, strict=True)
    ]
    write_run(
        folder / each["run"], cases, **{key: each[key] for key in ("seed", "fold", "scenario")}, **description
    )
    return each


def table(folder, name, *index):
    return pd.read_csv(folder / f"report/tables/{name}.csv", index_col=list(index) or 0)


def tally(row, column):
    return [row[column + part] for part in ("", ", planned", ", undefined", ", missing")]


def text_of(page):
    return re.sub(
        r"<style>.*?</style>|<script>.*?</script>|<[^>]*>",
        " ",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


@pytest.fixture(scope="module")
def refined(tmp_path_factory):
    """The threshold is 0, and finding both cancers needs a threshold of 3."""
    folder = tmp_path_factory.mktemp("refined")
    lost = [CaseInfo("=lost", "x", 1)]
    jobs = [
        # Specificity when stored, and when matched: 1/4 to 3/4, and 2/4 to 3/4.
        scored(folder, job("paper", ["main", MARKUP]), [-1, 1, 5, 5], [-1, -1, -1, 5], failures=lost),
        # Only a shift: 0 to 2/4, and 4/4 to 4/4.
        scored(folder, job("paper", [MARKUP], fold=1), [1, 1, 2, 2], [-1, -1, 1, 1]),
        # Worse: 4/4 to 3/4, both ways.
        scored(folder, job("paper", [MARKUP], fold=1, seed=2), [-1] * 4, [-1, -1, -1, 5]),
        job("paper", [MARKUP], seed=2, status="blocked", reason="it needs train-2", run=None),
        scored(folder, job("case_level"), [-1, 1, 5, 5], [-1] * 4, failures=lost),
        scored(folder, job("paper", cohort="site/b"), [1, 1], [1, 1]),
        scored(folder, job("paper", scenario="missing_adc"), [1], [1], cancers=()),
        job(None, name="train-1", kind="train", failed_studies=[f"s17: {folder}/adc: cut"], run=None),
        job(None, name="train-2", kind="train", status="failed", reason=f"{folder}/w.pt: {MARKUP}", run=None),
    ]
    write_study_report(write_study(folder, jobs, MARKUP))
    return folder


def test_each_head_is_paired_with_its_own_backbone(refined):
    stored, matched = (
        table(refined, f"analysis-img_src_x_onerror_alert_1-{name}").iloc[0] for name in ("stored", "matched")
    )
    columns = ["Specificity before", "Specificity after", "Gain in specificity"]
    assert list(stored[columns]) == pytest.approx([5 / 12, 8 / 12, 3 / 12])
    assert list(matched[columns]) == pytest.approx([10 / 12, 10 / 12, 0])
    assert (tally(stored, "Positive in"), stored["Negative in"]) == ([2, 4, 0, 1], 1)
    assert (tally(matched, "Positive in"), matched["Sensitivity after"]) == ([1, 4, 0, 1], 1)
    folds = table(refined, "analysis-img_src_x_onerror_alert_1-stored-by-fold", "Fold")
    assert dict(folds["Gain in specificity"]) == {0: 0.5, 1: 0.125}


def test_recipes_stand_side_by_side_and_against_each_other(refined):
    gains = table(refined, "analysis-main-matched", "Setting", "Recipe")["Gain in specificity"]
    assert dict(gains.dropna()) == {
        ("Held out", "paper"): 0.25,
        ("Held out", "case-level"): 0.5,
        ("site/b (external)", "paper"): 0,
    }
    between = table(refined, "analysis-main-recipes").iloc[0]
    assert list(between[["Recipes", "Specificity before", "Specificity after"]]) == [
        "paper → case-level",
        0.75,
        1,
    ]
    row = table(refined, "analysis-main-performance", "Cohort", "Metric").loc["Held out", "Specificity"]
    assert [row[f"{name}, paper recipe"] for name in ("Backbone", "Refined", "Change")] == [0.25, 0.75, 0.5]
    assert row["Change, case-level recipe"] == 0.75
    verdicts = re.findall(
        'class="verdict">(.*?)<', (refined / "report/index.html").read_text(encoding="utf-8")
    )
    assert verdicts[:4] == ["Too few patients to tell"] * 3 + ["No, it changed nothing"]


def test_a_run_with_one_class_is_undefined(refined):
    row = table(refined, "analysis-main-stored").loc["Held out, missing_adc"]
    assert tally(row, "Positive in") == [0, 1, 1, 0]
    assert row["Undefined because"] == "there are no positive cases"


def test_the_primary_analysis_gets_contrast_and_suppression(refined):
    assert table(refined, "primary-held_out-contrast").loc[
        "False positive, backbone", "ADC"
    ] == pytest.approx(-0.5)
    sizes = table(refined, "primary-held_out-paper-suppression-by-size")
    assert list(sizes[["Regions", "Suppressed"]].sum()) == [3, 2]


def test_failures_are_named_as_text_and_phantoms_labelled(refined):
    page = refined / "report/index.html"
    html, text = page.read_text(encoding="utf-8"), text_of(page)
    assert MARKUP not in html
    assert "Failed: train-2" in text
    assert "Synthetic phantoms" in text
    assert not re.search(r"\b(nan|None|inf)\b", text)
    assert table(refined, "jobs-failed").loc["train-2", "Reason"] == f"[path]: {MARKUP}"
    assert list(table(refined, "jobs-blocked")["Reason"]) == ["it needs train-2"]
    assert list(table(refined, "study-left-out").iloc[0][:3]) == ["'=lost", 2, "the T2W file is truncated"]
    assert list(table(refined, "study-not-trained-on").loc["s17"][:2]) == [1, "[path]: cut"]
    cohorts = table(refined, "study-cohorts")
    assert list(cohorts.loc["Held out, fold 1", ["Studies", "With cancer", "Without"]]) == [6, 2, 4]
    files = {str(path.relative_to(page.parent)) for path in page.parent.glob("*/*")}
    assert files == set(re.findall(r'data-file="(.*?)"', html))
    assert all("not a clinical result" in (page.parent / name).read_text(encoding="utf-8") for name in files)


def test_the_page_fits_a_phone_in_chromium(refined):
    with opened(refined / "report/index.html", 400) as shown:
        page = page_facts(shown)
    assert f"Study: {MARKUP}" in page["text"]
    assert f"[path]: {MARKUP}" in page["text"]
    assert (page["scripts"], page["overflow"]) == (1, 0)
    assert min(page["plots"]) > 0


def test_a_moved_study_gives_the_same_tables_without_its_volumes(refined, tmp_path, capsys):
    moved = shutil.copytree(
        refined, tmp_path / "moved", ignore=shutil.ignore_patterns("*.npz", "*.gz", "report")
    )
    (moved / "study.json").write_text((moved / "study.json").read_text().replace(str(refined), str(moved)))
    assert main(["report", str(moved), "--out", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'out/index.html'}\n"
    ours, theirs = (
        {path.name: path.read_bytes() for path in folder.glob("tables/*")}
        for folder in (tmp_path / "out", refined / "report")
    )
    assert ours == theirs


def test_every_cell_of_the_page_is_printed(refined):
    assert unprinted_rows(refined / "report/index.html") == []


@pytest.mark.parametrize("primary", [True, False])
def test_a_cross_validation_is_pooled_and_audited_over_all_its_folds(tmp_path, primary):
    """The head clears 1, 2 and 3 of each fold's 4 negatives, all of which the backbone flags."""
    jobs = [
        scored(
            tmp_path,
            job("paper", ["one"] * (fold == 0) + ["folds"], fold=fold),
            [1] * 4,
            [-1] * (fold + 1) + [1] * (3 - fold),
        )
        for fold in range(3)
    ]
    order = ["folds", "one"] if primary else ["one", "folds"]
    plan = {name: {"refinement": ["paper"]} for name in order}
    text = text_of(write_study_report(write_study(tmp_path, jobs, analyses=plan)))
    rows = table(tmp_path, "analysis-folds-pooled", "Model")
    assert dict(rows["Specificity"]) == {"backbone": 0, "paper recipe": 0.5, "change": 0.5}
    assert list(rows.loc["paper recipe", ["Folds", "Cases", "PI-CAI AP"]]) == [3, 18, 1]
    assert rows.loc["change", "Specificity, 95% low"] > 0
    audit = table(tmp_path, f"{'primary' if primary else 'pooled'}-held_out-contrast")["Regions"]
    assert (audit["False positive, backbone"], audit["False positive, refined"]) == (12, 6)
    assert "3 of 3 folds pooled" in text
    assert not (tmp_path / "report/tables/analysis-one-pooled.csv").exists()


def paper_plan():
    """Sections 3.3 to 3.5c, with each run under every analysis that uses it."""
    wanted = [("fold0", "migf_nnunet", 0, seed, "ideal") for seed in (42, 123, 456, 789, 1024)]
    wanted += product(["folds"], ["migf_nnunet"], range(5), (42, 123, 789), SCENARIOS)
    wanted += product(
        ["backbones"], ("nnunet", "unet", "mamba", "migf_mamba", "migf_nnunet"), range(5), [42], ["ideal"]
    )
    jobs = {}
    for analysis, *place in wanted:
        each = job(
            "context_aware", [], **dict(zip(("backbone", "fold", "seed", "scenario"), place, strict=True))
        )
        jobs.setdefault(tuple(place), each)["analyses"].append(analysis)
    return jobs


def evidence_run(folder, name, **evidence):
    write_evidence(
        write_run(folder / name, [(case, study, bare) for case, study, _, bare in refined_cohort(2)]),
        **evidence,
    )
    return name


def test_the_papers_plan_is_counted_out_of_35_and_105(tmp_path):
    jobs, usual = paper_plan(), evidence_run(tmp_path, "usual")
    for each in jobs.values():
        each["run"] = usual
    jobs["unet", 1, 42, "ideal"]["run"] = evidence_run(tmp_path, "quiet", false_positive=())
    jobs["mamba", 2, 42, "ideal"]["run"] = evidence_run(tmp_path, "faint", false_positive=(0.05, 0.15))
    jobs["migf_nnunet", 3, 123, "ideal"] |= {"status": "failed", "reason": "out of memory"}
    jobs["migf_nnunet", 4, 42, "missing_t2w"]["run"] = "deleted"
    text = text_of(write_study_report(write_study(tmp_path, list(jobs.values()))))

    totals = table(tmp_path, "reproduction-totals", "Runs of", "Across")
    backbones, scenarios = (totals.loc["Cross-validation", name] for name in ("Backbones", "Scenarios"))
    assert tally(backbones, "Lesion > benign") == [34, 35, 0, 1]
    assert tally(backbones, "False positive > benign") == [32, 35, 1, 1]
    assert tally(scenarios, "Lesion > benign") == [103, 105, 0, 2]
    assert tally(totals.loc["Whole study", "Backbones"], "Lesion > benign") == [36, 37, 0, 1]
    assert "Above benign in 32 of 35 runs (1 undefined, 1 missing)" in text
    # Means of 0.8, 0.5 and 0.2, each with a deviation of 0.1 * sqrt(2).
    columns = ["Lesion less benign", "Cohen's d, lesion", "Ratio, false positive to benign", "MAE"]
    assert list(scenarios[columns]) == pytest.approx([0.6, 6 / 2**0.5, 2.5, 0.1])

    grid = table(tmp_path, "reproduction-false-positive")
    assert [tally(grid.loc[name], fold) for name, fold in [("unet", "Fold 1"), ("mamba", "Fold 2")]] == [
        [0, 1, 1, 0],
        [0, 1, 0, 0],
    ]
    assert tally(
        table(tmp_path, "analysis-folds-evidence").loc["Held out, missing_t2w"], "Lesion > benign"
    ) == [14, 15, 0, 1]
    assert tally(table(tmp_path, "analysis-folds-evidence-by-fold").loc["3"], "Lesion > benign") == [
        2,
        3,
        0,
        1,
    ]
    assert "[path]: not a run folder" in table(tmp_path, "jobs-failed")["Reason"].iloc[1]


def test_variants_are_paired_and_only_the_one_with_most_context_is_counted(tmp_path):
    errors = {"context_aware": (0.1, 0.4), "mask_only": (0.3, 0.3)}
    jobs = [
        job(variant, seed=seed, run=evidence_run(tmp_path, f"{variant}{seed}", error=error))
        for variant, seeds in errors.items()
        for seed, error in enumerate(seeds)
    ]
    jobs.append(job(None, backbone="unet", run="bare"))
    write_run(tmp_path / "bare", [each[:3] for each in refined_cohort(2)])
    assert "It is below mask-only in 1 of 2 runs" in text_of(write_study_report(write_study(tmp_path, jobs)))
    rows = table(tmp_path, "analysis-main-variants")
    assert dict(rows["Overall MAE"]) == pytest.approx({"mask-only": 0.3, "context-aware": 0.25})
    assert rows.loc["context-aware", "MAE less mask-only"] == pytest.approx(-0.05)
    assert tally(table(tmp_path, "reproduction-totals").iloc[0], "Lesion > benign") == [2, 2, 0, 0]
    assert dict(table(tmp_path, "analysis-main-backbones", "Backbone")["Runs"]) == {
        "migf_nnunet": 2,
        "unet": 1,
    }


def test_an_analysis_without_heads_shows_only_the_backbone_of_a_borrowed_run(tmp_path):
    jobs = [job("paper", ["heads", "bare"], run="run")]
    write_run(tmp_path / "run", refined_cohort(12))
    page = write_study_report(
        write_study(tmp_path, jobs, analyses={"bare": {}, "heads": {"refinement": ["paper"]}})
    )
    assert [path.name for path in page.parent.glob("*/analysis-bare-*")] == ["analysis-bare-backbones.csv"]
    assert table(tmp_path, "analysis-bare-backbones")["Specificity"].item() == 0
    assert "From the primary analysis, bare" in text_of(page)
    gain = table(tmp_path, "analysis-heads-matched").filter(like="Gain in specificity").iloc[0]
    assert 0 <= gain.iloc[1] < gain.iloc[0] <= gain.iloc[2]


@pytest.mark.parametrize("heads", [[], [None, "paper", "case_level", "mask_only", "context_aware"]])
def test_a_study_without_any_result_gets_a_page(tmp_path, heads):
    jobs = [job(head, status="blocked", reason="it needs prepare", run=None) for head in heads]
    jobs.append(
        job(None, name="prepare", kind="prepare", status="failed", reason="no such dataset", run=None)
    )
    text = text_of(write_study_report(write_study(tmp_path, jobs)))
    assert f"{len(jobs)} of {len(jobs)} jobs gave no result" in text
    assert "no such dataset" in text
    assert not re.search(r"\b(nan|None)\b|Above benign", text)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("{", [], "study.json: cannot read this study"),
        ('{"format_version": 1, "jobs": [{}]}', [], "study.json: cannot read this study"),
        ('{"format_version": 2}', [], "newer release"),
        ("{}", ["--gallery", "3"], "only a report on runs takes --gallery"),
        ("{}", ["another"], "name it alone"),
    ],
)
def test_a_bad_study_or_option_is_explained(tmp_path, capsys, content, flags, cause):
    (tmp_path / "study.json").write_text(content)
    assert main(["report", str(tmp_path), *flags, "--out", str(tmp_path / "out")]) == 1
    assert cause in capsys.readouterr().err


def test_stored_measurements_equal_a_direct_measurement(tmp_path):
    run = write_run(tmp_path / "run", refined_cohort(2, ids=["007", "NA"]))
    digest_run(run)
    pd.testing.assert_frame_equal(measurements.read_regions(run), run_regions(Run.load(run)), atol=1e-12)
    assert measurements.read_measurements(run)["summary"] == summarise_run(run)


def test_stored_measurements_follow_their_run(tmp_path):
    def write(box):
        return write_run(tmp_path / "run", [(CaseInfo("a", "a", 0), make_study(), logit_map((box, 2)))])

    def suspects(run):
        digest_run(run)
        return list(measurements.read_regions(run).query("region == 'false_positive'")["voxels"])

    # These two runs have the same run.json and cases.csv.
    assert suspects(write(MIMIC)) == [50]
    run = write(LESION)
    assert suspects(run) == [72]
    for name in ("digest.json", "digest-regions.json"):
        (run / name).write_text("{")
        assert suspects(run) == [72]
    summarise_run(run)
    write_table(run / "cases.csv", read_table(run / "cases.csv").assign(label=""))
    assert suspects(run) == []
    assert measurements.read_measurements(run)["left_out"] == {"a": "it has no label"}
    assert measurements.read_measurements(run)["summary"]["counts"]["unlabelled"] == 1
