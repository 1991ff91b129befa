"""Commands that meet each other, a full or read-only disk, or Ctrl-C, each as a process of its own."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from analysis.run import Run
from cspca.cli import main
from cspca.weights import Weights
from tests.bundles.site import WITHOUT_EPOCHS, refused
from tests.needs import require

PAUSE = "$(print('paused', flush=True), input())"


@pytest.fixture
def cached(trained):
    return {"cache_dir": trained.folder / "runs/cache"}


@contextmanager
def started(site, bundle, name, steps, **overrides):
    command = site.command(bundle, name, run=json.dumps(steps), **overrides)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A test run in the background ignores Ctrl-C, and so would its children.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=site.folder, text=True, preexec_fn=heed_ctrl_c, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def await_pause(process):
    printed = []
    while not (line := process.stdout.readline()).endswith("paused\n"):
        assert line, "".join(printed)
        printed.append(line)


def go_on(*processes):
    for process in processes:
        print(file=process.stdin, flush=True)
    printed = [process.stdout.read() for process in processes]
    assert [process.wait() for process in processes] == [0] * len(processes), printed


def test_a_second_inference_on_a_folder_is_refused_and_the_first_is_whole(site, unseen, cached):
    steps = ["$@run_folder.start()", "$@evaluator.run()", PAUSE, "$@run_folder.finish()"]
    with started(site, "backbone_a2", "inference", steps, dataset_dir=unseen, **cached) as first:
        await_pause(first)
        with refused("inference: another command is writing here"):
            site.run("backbone_a2", "inference", dataset_dir=unseen, **cached)
        go_on(first)
    run = Run.load(site.folder / "runs/backbone_a2/inference")
    assert all(run.probability(case_id).any() for case_id in run.cases.index)


def test_two_trainings_on_one_bundle_keep_both_models(site, cohort, cached):
    models = site.model("p2a_refine").parent
    shutil.rmtree(models)
    steps = [*WITHOUT_EPOCHS[:2], PAUSE, WITHOUT_EPOCHS[2]]
    settings = {"dataset_dir": cohort, "recipe": "demo", **cached}
    with (
        started(site, "p2a_refine", "train", steps, seed=1, output_dir="one", **settings) as one,
        started(site, "p2a_refine", "train", steps, seed=2, output_dir="two", **settings) as two,
    ):
        await_pause(one)
        await_pause(two)
        with refused("one: another command is writing here"):
            site.run("p2a_refine", "train", output_dir="one", **settings)
        go_on(one, two)
    files = [models / "model.pt", *models.glob("earlier/*")]
    assert sorted(Weights(models.parent, file).provenance.seed for file in files) == [1, 2]


def calibrate(run, bundle):
    return main(
        ["calibrate", str(run), "--bundle", str(bundle), "--sensitivity", "0.3", "--confidence", "0.5"]
    )


def test_a_calibration_made_during_fine_tuning_is_kept(site, cohort, unseen, cached):
    bundle = site.folder / "bundles/p2a_refine"
    run = site.run("p2a_refine", "evaluate", dataset_dir=unseen, **cached)
    steps = [*WITHOUT_EPOCHS[:2], PAUSE, WITHOUT_EPOCHS[2]]
    with started(site, "p2a_refine", "train", steps, dataset_dir=cohort, fine_tune=True, **cached) as tuning:
        await_pause(tuning)
        assert calibrate(run, bundle) == 0
        calibration, patients = (
            Weights(bundle).provenance.extras["calibration"],
            Weights(bundle).record.calibrated,
        )
        go_on(tuning)
    after = Weights(bundle)
    assert (after.provenance.threshold, after.record.calibrated) == (calibration["threshold"], patients)


def test_a_calibration_never_brings_back_weights_that_were_replaced(site, cohort, cached):
    stale = Weights(site.folder / "bundles/p2a_refine")
    assert stale.provenance
    site.run("p2a_refine", "train", dataset_dir=cohort, seed=5, run=WITHOUT_EPOCHS, recipe="demo", **cached)
    with refused("model.pt: was replaced meanwhile"):
        stale.save_calibration({"threshold": 0.2}, [])
    assert Weights(stale.bundle_root).provenance.seed == 5


def on_a_mount(site, folder, options, command):
    """Run `command` with a file system of its own on `folder`, which no other process sees."""
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    require(
        shutil.which("unshare") and not subprocess.run([*private, "true"], check=False).returncode,
        "mount namespaces",
    )
    (site.folder / folder).mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o {options} none {folder} && exec "$@"'
    result = subprocess.run(
        [*private, "sh", "-c", script, "sh", *command], cwd=site.folder, capture_output=True, text=True
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    return result.stderr.splitlines()[-1], result.stdout


@pytest.mark.parametrize(("options", "cause"), [("size=64k", "No space left"), ("ro", "Read-only")])
def test_weights_that_cannot_be_written_are_named(site, cohort, cached, options, cause):
    command = site.command(
        "p2a_refine", "train", dataset_dir=cohort, recipe="demo", run=json.dumps(WITHOUT_EPOCHS), **cached
    )
    said, printed = on_a_mount(site, "bundles/p2a_refine/models", options, command)
    assert said.startswith(f"error: {site.model('p2a_refine')}: cannot be written ({cause}")
    assert ("Training with" in printed) == (options != "ro")


def test_a_full_disk_in_inference_names_the_file(site, unseen, cached):
    command = site.command("backbone_a2", "inference", dataset_dir=unseen, output_dir="out", **cached)
    said, _ = on_a_mount(site, "out", "size=64k", command)
    assert said.startswith("error: out/")
    assert "cannot be written (No space left on device)" in said


def test_ctrl_c_prints_no_traceback(site, unseen, cached):
    busy = "$(print('paused', flush=True), [__import__('time').sleep(0.1) for _ in range(600)])"
    with started(site, "backbone_a2", "inference", [busy], dataset_dir=unseen, **cached) as process:
        await_pause(process)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "Stopped. What was finished is kept.\n"
        assert process.wait() != 0


@pytest.mark.parametrize(
    ("step", "is_ours"),
    [
        ({"_target_": "cspca.workflows.settings.flag", "name": "a", "valu": 1}, False),
        ("$(lambda: None)(misspelt=1)", True),
    ],
)
def test_only_a_keyword_in_the_config_is_the_users_fault(tmp_path, step, is_ours):
    config = {"initialize": [{"_target_": "cspca.workflows.launch.start"}], "run": [step]}
    (tmp_path / "a.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", tmp_path / "a.json"]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "unexpected keyword argument" in said
    assert ("Traceback" in said) == is_ours
