"""A small plan on real schedulers with two worker processes, disturbed in every way that a long study is."""

import json
import os
import re
import shutil
import signal
from contextlib import chdir
from types import SimpleNamespace

import monai.bundle
import psutil
import pytest
import torch
from dask.system import CPU_COUNT
from distributed import LocalCluster
from filelock import FileLock

from cspca.cli import main
from cspca.simulator.cohort import write_phantoms
from cspca.study.cluster import worker_options
from cspca.weights import Weights
from cspca.weights.ensemble import weights_files
from tests.bundles.site import table
from tests.study.plans import finish, jobs_of, receipts, start, tables, wait_for, write_plan

BROKEN = "phantom-a1-0000"
SETTINGS = {
    "backbone": {"recipe": "demo", "epochs": 3, "learning_rate": 0.01},
    "refinement": {"recipe": "demo", "epochs": 1, "false_positive_above": 0.02},
    "evidence": {"recipe": "demo", "epochs": 2, "num_workers": 1},
}
ANALYSES = {
    "heads": {"backbones": "narrow", "refinement": "paper", "evidence": "context_aware", "external": "b"},
    "bare": {"backbones": "narrow", "seeds": [42, 7]},
}


@pytest.fixture(scope="module")
def scheduler():
    """A user's own cluster. Its workers have the threads of the command's own, and so the same rounding."""
    options = worker_options([], CPU_COUNT, 0, 2)[0] | {"threads_per_worker": 1, "memory_limit": 0}
    with LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="module")
def site(tmp_path_factory, scheduler):
    """An undisturbed study, of a cohort with one study that cannot be read."""
    folder = tmp_path_factory.mktemp("study")
    write_phantoms(folder / "cohort", 15, seed=1)
    (folder / "cohort" / BROKEN / "adc.nii.gz").write_bytes(b"cut short")
    external = {"b": {"phantoms": 4, "seed": 2, "site": "b"}}
    content = {
        "dataset": str(folder / "cohort"),
        "external": external,
        "settings": SETTINGS,
        "analyses": ANALYSES,
    }
    site = SimpleNamespace(
        folder=folder, content=content, plan=write_plan(folder, **content), out=folder / "out"
    )
    site.run = lambda out, plan=site.plan: main(
        ["study", str(plan), "--out", str(out), "--scheduler", scheduler]
    )
    assert site.run(site.out) == 0
    return site


@pytest.fixture
def copy(site, tmp_path):
    return shutil.copytree(site.out, tmp_path / "moved")


def assert_as_undisturbed(site, out, finished_before):
    assert finished_before.items() <= receipts(out).items()
    assert len(tables(out)) > 3
    assert tables(out) == tables(site.out)


def test_every_job_is_done_and_one_unreadable_study_is_left_out(site):
    jobs = jobs_of(site.out)
    assert [job["status"] for job in jobs.values()] == ["done"] * 11
    (left_out,) = jobs["narrow-fold0-seed42/backbone/train"]["failed_studies"]
    assert re.match(f"{BROKEN}: .*adc.nii.gz", left_out)
    assert len(list((site.out / "cache" / "prepared").iterdir())) == 14 + 4
    assert len(table(site.out / jobs["narrow-fold0-seed42/paper/b-ideal"]["run"] / "cases.csv")) == 4
    assert "Kept epoch" in (site.out / jobs["narrow-fold0-seed7/backbone/train"]["log"]).read_text()


def test_a_second_call_starts_no_cluster_and_touches_no_result_even_after_a_move(site, copy, capsys):
    kept = {path: path.stat().st_mtime_ns for path in (*receipts(copy), copy / "report" / "index.html")}
    assert main(["study", str(site.plan), "--out", str(copy), "--scheduler", "never://used"]) == 0
    assert "11 of 11 jobs are already done" in capsys.readouterr().out
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_results_equal_those_of_the_configs_run_by_hand(site, tmp_path):
    jobs, threads = jobs_of(site.out), torch.get_num_threads()

    def weights(head):
        return site.out / jobs[f"narrow-fold0-seed42/{head}/train"]["folder"] / "models" / "model.pt"

    def by_hand(bundle, name, **overrides):
        configs = [f"bundles/{bundle}/configs/{name}.json", str(site.folder / "narrow.json")]
        with chdir(tmp_path):
            monai.bundle.run(config_file=configs, dataset_dir=site.folder / "cohort", **overrides)

    main(["init", str(tmp_path)])
    torch.set_num_threads(max(1, CPU_COUNT // 2))
    try:
        with pytest.raises(RuntimeError):  # For the study that was left out.
            by_hand("p2b_evidence", "train", backbone_file=weights("backbone"), **SETTINGS["evidence"])
        by_hand("p2b_evidence", "evaluate", output_dir="evidence")
    finally:
        torch.set_num_threads(threads)
    run = site.out / jobs["narrow-fold0-seed42/context_aware/test-ideal"]["run"]
    for name in ("cases.csv", "evidence.csv"):
        assert (tmp_path / "evidence" / name).read_bytes() == (run / name).read_bytes()
    # The evidence head needed no features but those that the refinement head uses too.
    own, shared = (
        {p.name for p in cache.glob("features/*")} for cache in (tmp_path / "runs/cache", site.out / "cache")
    )
    assert own
    assert own < shared


def test_killing_a_worker_loses_no_finished_job(site, tmp_path):
    process = start(site.plan, tmp_path, "--workers", "2")
    (receipt, *_) = wait_for(lambda: list(tmp_path.glob("jobs/*seed42/backbone/train/*/done.json")), process)
    worker = int(re.search(r"process (\d+)", receipt.with_name("log.txt").read_text())[1])
    assert worker in [child.pid for child in psutil.Process(process.pid).children()]
    os.kill(worker, signal.SIGKILL)
    finished = receipts(tmp_path)
    status, printed = finish(process)
    assert status == 0, printed
    assert re.search(r"\[10/11 done, about \d:\d\d:\d\d left\]", printed)
    assert_as_undisturbed(site, tmp_path, finished)


def test_ctrl_c_leaves_a_report_of_what_is_done(site, copy):
    shutil.rmtree(copy / "report")
    for folder in copy.glob("jobs/*/paper"):
        shutil.rmtree(folder)
    # A shell makes its background jobs ignore the signal, and only a handler is undone in a child.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(site.plan, copy, "--workers", "1")
    signal.signal(signal.SIGINT, earlier)
    wait_for(lambda: list(copy.glob("jobs/*/paper/train/*/log.txt")), process)
    process.send_signal(signal.SIGINT)
    status, printed = finish(process)
    assert status == 130, printed
    assert {job["status"] for job in jobs_of(copy / "_earlier/1").values()} == {"done"}
    statuses = {name: job["status"] for name, job in jobs_of(copy).items()}
    assert {status for name, status in statuses.items() if "/paper/" in name} == {"stopped"}
    assert {status for name, status in statuses.items() if "/backbone/" in name} == {"done"}
    assert "the command was stopped" in (copy / "report/index.html").read_text()


def test_killing_the_command_loses_no_finished_job_and_training_resumes(site, scheduler, tmp_path):
    process = start(site.plan, tmp_path, "--workers", "2")
    (checkpoint, *_) = wait_for(lambda: list(tmp_path.glob("jobs/*/*/train/*/*/checkpoint-*")), process)
    workers = psutil.Process(process.pid).children()
    process.kill()
    finish(process)  # Returns once the workers, which share its output, have gone too.
    psutil.wait_procs(workers, timeout=5)
    finished = receipts(tmp_path)

    # On the user's cluster, a killed command's workers go on with their jobs while the next command starts.
    process = start(site.plan, tmp_path, "--scheduler", scheduler)
    (log,) = wait_for(lambda: list(tmp_path.glob("jobs/*/paper/train/*/log.txt")), process)
    process.kill()
    finish(process)
    finished |= receipts(tmp_path)

    assert site.run(tmp_path) == 0
    assert "Resuming after epoch" in (checkpoint.parents[1] / "log.txt").read_text()
    assert log.read_text().count(": started ") == 1
    assert_as_undisturbed(site, tmp_path, finished)


def test_a_changed_plan_redoes_only_what_changed_and_a_failure_stops_only_its_dependants(
    site, copy, tmp_path, caplog
):
    settings = SETTINGS | {
        "paper": {"learning_rate": -1},
        "context_aware": {"epochs": 3, "num_workers": 0},
    }
    finished = receipts(copy)
    assert site.run(copy, write_plan(tmp_path, **site.content | {"settings": settings})) == 1
    assert finished.items() <= receipts(copy).items()
    before, after = jobs_of(site.out), jobs_of(copy)
    changed = {name.partition("/")[2]: job["status"] for name, job in after.items() if job != before[name]}
    assert changed == {
        "paper/train": "failed",
        **dict.fromkeys(("paper/test-ideal", "paper/b-ideal"), "blocked"),
        **{f"context_aware/{each}": "done" for each in ("train", "test-ideal", "b-ideal")},
    }
    assert "--learning_rate must be" in after["narrow-fold0-seed42/paper/train"]["reason"]
    assert (
        "Blocked: narrow-fold0-seed42/paper/b-ideal: it needs narrow-fold0-seed42/paper/train" in caplog.text
    )
    assert "narrow-fold0-seed42/paper/train" in (copy / "report" / "index.html").read_text()

    # The earlier weights of both heads are still there, and neither goes by a current name.
    assert len(weights_files(f"{copy}/jobs/narrow-*/*/train/*/models")) == 5
    current = weights_files(f"{copy}/jobs/current/narrow-*/*")
    assert {file.resolve().parents[1] for file in current} == {
        copy / after[f"narrow-fold0-{name}/train"]["folder"]
        for name in ("seed42/backbone", "seed7/backbone", "seed42/context_aware")
    }
    assert all(Weights(tmp_path, file).record.trained for file in current)


def test_prostate158_runs_on_its_anatomy_masks_and_a_cohort_that_mostly_fails_is_a_failure(
    site, copy, tmp_path, real_data
):
    analyses = {"a": {"backbones": "narrow", "scenarios": [], "external": "real"}}
    content = site.content | {"external": {"real": str(real_data / "prostate158")}, "analyses": analyses}
    assert site.run(copy, write_plan(tmp_path, **content | {"settings": SETTINGS})) == 1
    jobs = jobs_of(copy)
    assert (jobs["prepare/real"]["status"], jobs["prepare/real"]["failed_studies"]) == ("done", [])
    assert len(list((copy / "cache" / "prepared").iterdir())) == 14 + 4 + 1
    # This study has no ADC, which only a backbone with modality dropout can do without.
    assert re.match(
        "1 of 1 studies failed.*no adc", jobs["narrow-fold0-seed42/backbone/real-ideal"]["reason"]
    )


def test_a_second_command_on_the_same_folder_is_refused(site):
    summary = json.loads((site.out / "study.json").read_bytes())
    with FileLock(site.out / "jobs" / ".lock"):
        status, printed = finish(start(site.plan, site.out))
    assert (status, "another `cspca study` is at work" in printed) == (1, True)
    assert json.loads((site.out / "study.json").read_bytes()) == summary
