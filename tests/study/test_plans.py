import json
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

from analysis.errors import InputError
from cspca.cli import main
from cspca.data.memo import FileMemo
from cspca.networks import BACKBONES, build_backbone
from cspca.runner.bundles import BUNDLES
from cspca.simulator.cohort import write_phantoms
from cspca.study.cohorts import Cohort
from cspca.study.jobs import plan_jobs
from cspca.study.plan import PARAMETERS, SCENARIOS, read_plan
from cspca.study.progress import progress_line, seconds_left
from cspca.study.store import Outcome
from cspca.workflows import transforms
from tests.bundles.site import edited_copy
from tests.study.plans import NARROW, write_plan

MANUAL = (Path(__file__).parents[2] / "docs" / "reference" / "study.md").read_text(encoding="utf-8")
ONE = {"analyses": {"a": {}}}


def jobs_in(plan):
    return plan_jobs(read_plan(str(plan)), BUNDLES)


def test_paper_lists_exactly_the_papers_observations(capsys):
    five, three, folds = (42, 123, 456, 789, 1024), (42, 123, 789), range(5)
    ideal, external = "test-ideal", "prostate158-ideal"
    spoilt = [f"test-{fault}_{name}" for fault in ("missing", "artifact") for name in ("t2w", "hbv", "adc")]
    observations = {
        *product(["migf_nnunet"], [0], five, ["paper"], [ideal, external]),  # Sections 3.3 and 3.5
        *product(["migf_nnunet"], [0], five, ["mask_only", "image_aware", "context_aware"], [ideal]),  # 3.4
        *product(
            ["migf_nnunet"], folds, three, ["paper", "context_aware"], [ideal, *spoilt, external]
        ),  # 3.5b
        *product(["nnunet", "unet", "mamba", "migf_mamba"], folds, [42], ["context_aware"], [ideal]),  # 3.5c
    }
    expected = {"prepare/test", "prepare/prostate158"}
    for backbone, fold, seed, head, test in observations:
        expected |= {
            f"{backbone}-fold{fold}-seed{seed}/{job}"
            for job in ("backbone/train", f"{head}/train", f"{head}/{test}")
        }
    assert main(["study", "paper", "--dry_run"]) == 0
    printed = capsys.readouterr().out
    assert sorted(re.findall(r"^to do +(\S+)", printed, re.MULTILINE)) == sorted(expected)
    assert "once: 37 backbones, 17 refinement heads, 47 evidence heads, 276 evaluations" in printed
    assert re.search(r"fold0-seed42/backbone/train +refinement, evidence, cross_validation\n", printed)
    assert re.search(r"Disk still needed: about \d", printed)


def test_paper_has_the_35_and_the_105():
    runs = [job for job in jobs_in("paper") if job.head == "context_aware" and job.cohort == "test"]
    counted = [job for job in runs if {"cross_validation", "backbones"} & set(job.analyses)]
    assert sum(job.scenario == "ideal" for job in counted) == 35
    assert sum("cross_validation" in job.analyses for job in runs) == 105


def test_demo_covers_every_backbone_scenario_and_head_and_the_shifted_site():
    runs = [job for job in jobs_in("demo") if job.kind == "evaluate"]
    assert {job.backbone for job in runs} == set(BACKBONES)
    assert {job.scenario for job in runs} == set(transforms.SCENARIOS)
    assert {job.head for job in runs} == {"paper", "case_level", "mask_only", "image_aware", "context_aware"}
    assert {job.data.phantoms[2] for job in runs} == {"a", "b"}


def test_recipes_trains_both_heads_on_the_same_backbones():
    heads = [job for job in jobs_in("recipes") if job.kind == "train" and job.head]
    assert {(job.config, job.weights_from) for job in heads} == {
        (f"configs/{name}.json", f"migf_nnunet-fold{fold}-seed42/backbone/train")
        for name in ("train", "train_case_level")
        for fold in range(5)
    }


def test_the_plans_constants_are_the_real_ones():
    assert SCENARIOS == transforms.SCENARIOS
    counts = {name: sum(each.numel() for each in build_backbone(name).parameters()) for name in BACKBONES}
    assert counts == pytest.approx(PARAMETERS, rel=0.01)


def test_dry_run_needs_neither_torch_nor_dask_and_writes_nothing(tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, distributed=None); from cspca.cli import main;"
        "assert main(['study', 'demo', '--out', 'out', '--dry_run']) == 0;"
        "assert main(['study', 'demo', '--out', 'out']) == 1"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 'pip install "cspca[study]"' in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_backbone_is_evaluated_alone_only_where_no_heads_run_carries_it(tmp_path):
    analyses = {"bare": {"scenarios": ["ideal", "missing_adc"]}, "head": {"refinement": "paper"}}
    runs = [job for job in jobs_in(write_plan(tmp_path, analyses=analyses)) if job.kind == "evaluate"]
    assert [(job.head, job.scenario, job.analyses) for job in runs] == [
        ("paper", "ideal", ["head", "bare"]),
        (None, "missing_adc", ["bare"]),
    ]


def test_the_papers_recipe_is_set_only_where_it_is_not_the_default(tmp_path):
    """A further setting would change the keys of a released study's finished jobs."""
    plan = write_plan(tmp_path, analyses={"a": {"refinement": ["paper"], "evidence": ["mask_only"]}})
    assert {job.settings["recipe"] for job in jobs_in(plan) if job.kind != "evaluate"} == {"paper"}
    for path in shutil.copytree(BUNDLES, tmp_path / "bundles").glob("*/configs/train.json"):
        config = json.loads(path.read_bytes())
        del config["recipes"]["robust"]
        path.write_text(json.dumps(config))
    assert not any("recipe" in job.settings for job in plan_jobs(read_plan(str(plan)), tmp_path / "bundles"))


def test_runs_have_no_viewer_unless_asked_and_asking_redoes_no_job(tmp_path):
    plain, asked = (
        jobs_in(write_plan(tmp_path, settings=settings, **ONE))[-1]
        for settings in ({}, {"evaluate": {"viewer": True}})
    )
    assert (plain.settings["viewer"], asked.settings["viewer"]) == (False, True)
    assert plain.key("") == asked.key("")


def test_narrower_settings_win_and_reach_only_their_jobs(tmp_path):
    settings = {"unet": {"epochs": 2}, "backbone": {"epochs": 1}, "all": {"precision": "float32"}}
    analyses = {"a": {"backbones": ["unet", "narrow"], "evidence": "mask_only"}}
    jobs = jobs_in(write_plan(tmp_path, settings=settings, analyses=analyses))[1:]
    assert [job.settings.get("epochs") for job in jobs] == [2, None, None, 1, None, None]
    assert ["backbone_def" in job.settings for job in jobs] == [False] * 3 + [True] * 3
    assert {job.settings["precision"] for job in jobs} == {"float32"}


def test_the_manuals_plan_is_valid(tmp_path):
    (tmp_path / "own.json").write_text(json.dumps(NARROW))
    (tmp_path / "plan.json").write_text(re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL)[0])
    assert {job.backbone for job in jobs_in(tmp_path / "plan.json")} == {None, "migf_nnunet", "my_dynunet"}


def test_a_plan_saved_on_windows_finds_its_data_beside_it(tmp_path):
    text = json.dumps({"dataset": "data\\main"} | ONE, indent=2).replace("\n", "\r\n")
    (tmp_path / "my plan.json").write_bytes(text.encode("utf-8-sig"))
    plan = read_plan(str(tmp_path / "my plan.json"))
    assert (plan.name, plan.dataset.path) == ("my plan", tmp_path / "data" / "main")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot be read as JSON"),
        ('{"analyses": {"a": {}},}', "line 1 column 24"),
        pytest.param("[" * 100_000, "cannot be read as JSON", id="deep"),
        pytest.param(" " * 2**20 + "{}", "over the limit", id="large"),
        ("[]", "the file must be an object"),
        ("{}", 'needs "analyses"'),
        ('{"analyses": {"a": {}, "a": {}}}', "'a' is repeated"),
        ('{"analysis": {}}', "unknown key 'analysis'. Did you mean 'analyses'"),
        ('{"analyses": {"a": {"Seeds": 1}}}', "analyses.a has the unknown key 'Seeds'. Did you mean 'seeds'"),
        ('{"analyses": {"a": {"seeds": [1, 1]}}}', "analyses.a.seeds lists 1 more than once"),
        ('{"analyses": {"a": {"seeds": []}}}', "seeds is empty"),
        ('{"analyses": {"a": {"folds": "0-4"}}}', 'folds must be a whole number .* not "0-4"'),
        ('{"analyses": {"a": {"folds": [true]}}}', "folds must be a whole number"),
        ('{"analyses": {"a": {"backbones": "nnUNet"}}}', "Did you mean 'nnunet'"),
        ('{"analyses": {"a": {"refinement": true}}}', "must be a name in quotes"),
        ('{"analyses": {"a": {"external": "b"}}}', "The plan defines none"),
        ('{"analyses": {"a": {"scenarios": []}}}', "evaluates nothing"),
        ('{"analyses": {"../a": {}}}', "must be a name"),
        (json.dumps({"analyses": {"a": {"folds": [*range(200)], "seeds": [*range(200)]}}}), "over the limit"),
        (json.dumps({"external": {"test": "x"}} | ONE), "cannot use the name 'test'"),
        (json.dumps({"external": {"b": "x"}} | ONE), "which no analysis lists"),
        (json.dumps({"dataset": 3} | ONE), "dataset must be a path"),
        (json.dumps({"dataset": {"phantoms": 9, "site": "z"}} | ONE), "dataset.site cannot be 'z'"),
        (json.dumps({"settings": {"backbone": {"epoch": 1}}} | ONE), "Did you mean 'epochs'"),
        (json.dumps({"settings": {"backbone": {"epochs": float("nan")}}} | ONE), "NaN is not a number"),
        (json.dumps({"settings": {"all": {"output_dir": "x"}}} | ONE), "cannot set 'output_dir'"),
        (json.dumps({"networks": {"mine": "plan.json"}} | ONE), 'needs a "backbone_def"'),
    ],
    ids=lambda value: value[:40],
)
def test_a_faulty_plan_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(InputError, match=f"plan.json: .*{message}"):
        jobs_in(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("paper", "--out DIR"),
        ("papr --dry_run", "The built-in plans are demo, paper, recipes"),
        ("paper --out out", "add --dataset_dir DATASET --external_dir prostate158=DATASET"),
        ("recipes --out out --dataset_dir absent", "absent: no such file or folder"),
        ("recipes --dry_run --external_dir x", "takes no external cohort"),
        ("demo --out out --workers 0", "at least 1"),
        ("demo --out out --bundles absent", "cspca init"),
        ("demo --out .", "study.json is not from this command"),
    ],
)
def test_a_faulty_command_is_refused_before_anything_is_written(
    words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.json").write_text(json.dumps(ONE))
    assert main(["study", *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["study.json"]


def test_a_cohort_is_known_by_its_content(tmp_path):
    def digests(folder):
        cohort = Cohort(folder).identified(tmp_path, FileMemo(tmp_path / "memo.json"))
        return pd.Series([cohort.training_digest, cohort.digest])

    def changed(name, edit):
        return list(digests(edited_copy(original, tmp_path / name, edit)) != digests(original))

    original = write_phantoms(tmp_path / "original", 2).parent
    assert changed("moved_and_reordered", lambda table: table[::-1]) == [False, False]
    assert changed("stratum", lambda table: table.assign(psa=4)) == [False, True]
    assert changed("label", lambda table: table.assign(label=None)) == [True, True]
    assert changed("image", lambda table: table.assign(adc=table["hbv"])) == [True, True]


def test_a_jobs_key_follows_its_config_and_weights_but_not_the_configs_layout(tmp_path):
    def keys(weights="a"):
        return [job.key(weights) for job in plan_jobs(read_plan(str(plan)), tmp_path / "bundles")]

    plan = write_plan(tmp_path, **ONE)
    main(["init", str(tmp_path)])
    config, before = tmp_path / "bundles" / "backbone_a2" / "configs" / "evaluate.json", keys()
    config.write_text(json.dumps(json.loads(config.read_text()), sort_keys=True))
    assert keys() == before
    assert keys("b")[2] != before[2]
    config.write_text(config.read_text().replace('"noise_sd": 0.5', '"noise_sd": 1'))
    assert [one == other for one, other in zip(keys(), before, strict=True)] == [True, True, False]


def test_progress_tells_of_a_fault_as_soon_as_it_is_known(tmp_path):
    prepare, train, _ = jobs = jobs_in(write_plan(tmp_path, **ONE))
    outcomes = {
        prepare.name: Outcome("done", failed_studies=["s17: cut short"]),
        train.name: Outcome("failed", "there is no fold 0"),
    }
    assert progress_line(prepare, jobs, outcomes, 1).endswith("took 0:00:00\n  Left out s17: cut short")
    assert progress_line(train, jobs, outcomes, 1).endswith("/train failed: there is no fold 0")


def test_time_left_comes_from_the_jobs_most_alike(tmp_path):
    jobs = jobs_in(write_plan(tmp_path, analyses={"a": {"seeds": [1, 2, 3, 4]}}))
    outcomes = {jobs[0].name: Outcome("done", seconds=5)}
    assert seconds_left(jobs, outcomes, 2) is None
    outcomes |= {jobs[1].name: Outcome("done", seconds=100), jobs[2].name: Outcome("done", seconds=10)}
    assert seconds_left(jobs, outcomes, 2) == 3 * 110 / 2
    assert seconds_left(jobs, outcomes, 50) == 100
