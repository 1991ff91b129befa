"""The export as a build context. Its command runs here as it does in the image."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from analysis.run import Run
from cspca.cli import main
from cspca.deploy.challenge import likelihood as likelihood_of
from cspca.handoff.requirements import pins
from cspca.handoff.runtime import runtime_files
from tests.bundles.site import edited_copy
from tests.bundles.test_dicom_output import REAL
from tests.deploy.studies import as_challenge, as_dicom, whole
from tests.needs import require

# The user 1000 has no capability. The root is read-only but for $OUT and $TMPDIR, and /dev/shm has 64 MB.
_CONFINED = """
mount --bind "$OUT" "$OUT"
mount -t tmpfs tmpfs "$TMPDIR"
mount -t tmpfs -o size=64m tmpfs /dev/shm
mount -o remount,bind,ro /
exec unshare --user --map-user=1000 --map-group=1000 "$@"
"""


@pytest.fixture(scope="module")
def context(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("context")
    assert (
        main(["export", str(trained.folder / "bundles/p2a_refine"), "--out", str(folder / "export.zip")]) == 0
    )
    shutil.unpack_archive(folder / "export.zip", folder)
    return folder


@pytest.fixture
def container(tmp_path, context, orthanc):
    """It runs in Orthanc's network, which reaches nothing else."""
    require(shutil.which("unshare"), "unshare")
    for name in ("out", "tmp"):
        (tmp_path / name).mkdir()
    entrypoint = json.loads((context / "Dockerfile").read_text().partition("ENTRYPOINT")[2].splitlines()[0])

    def run(*words):
        environment = {
            name: value for name, value in os.environ.items() if name.startswith(("CSPCA_", "OMP_"))
        }
        environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "OUT": str(tmp_path / "out"),
            "TMPDIR": str(tmp_path / "tmp"),
        }
        command = [*(word.replace("/opt/cspca", str(context)) for word in entrypoint), *map(str, words)]
        confined = [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            _CONFINED,
            "sh",
            *command,
            "--allow_demo_weights",
            "true",
        ]
        result = subprocess.run(confined, cwd=context, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]

    return run


def test_the_three_uses_run_unprivileged_and_read_only_and_agree(
    tmp_path, orthanc, container, unseen, phantom
):
    out = tmp_path / "out"
    cohort = edited_copy(unseen, tmp_path / "cohort", lambda manifest: manifest.drop(columns="gland")[1:2])
    container("infer", "--dataset_dir", cohort, "--output_dir", out / "run", "--cache_dir", out / "cache")
    container("challenge", "--input", as_challenge(phantom, tmp_path / "in"), "--output", out)
    (score,) = Run.load(out / "run").cases["score"]
    likelihood = json.loads((out / "cspca-case-level-likelihood.json").read_text())
    assert likelihood == pytest.approx(likelihood_of(score), abs=1e-4)
    orthanc.send(whole(as_dicom(phantom)))
    container("watch", orthanc.url, "--out", out, "--once", "--since", "all", "--settle", 0)
    assert [result.Modality for result in orthanc.results()] == ["SEG", "SR", "OT"]


def test_every_requirement_is_pinned_with_what_it_needs_in_turn(context):
    pinned = dict(line.split("==") for line in (context / "constraints.txt").read_text().split())
    named = {Requirement(line).name for line in (context / "requirements.txt").read_text().splitlines()}
    assert {"highdicom", "torch"} <= named
    assert {name.lower().replace("_", "-") for name in named} | {"sympy", "markupsafe"} <= pinned.keys()
    assert all(found == version(name).partition("+")[0] for name, found in pinned.items())
    assert not {"pytest", "onnx", "cspca"} & pinned.keys()


def test_the_extras_that_a_model_needs_go_with_it():
    files = runtime_files(replace(REAL, extras={"needs": ["onnx"]}))
    assert b"\nonnxruntime>=" in files["requirements.txt"]
    assert b"\nonnxruntime==" in files["constraints.txt"]


def test_gpu_libraries_are_left_to_the_build_of_torch(caplog):
    assert pins([Requirement("cuda-bindings==13.0.3"), Requirement("triton")]) == []
    assert not caplog.text


def test_what_is_absent_or_too_old_here_is_left_unpinned_with_a_warning(caplog):
    assert pins([Requirement("mpmath>=999"), Requirement("cspca-absent-package")]) == []
    assert "installed here: cspca-absent-package, mpmath." in caplog.text
