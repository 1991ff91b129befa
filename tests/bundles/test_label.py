"""The real MONAI Label server, started by `cspca label` on this machine."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from email import message_from_bytes
from pathlib import Path

import numpy as np
import pytest
import requests
import SimpleITK as sitk

import cspca
from analysis.run import Run
from cspca.cli import main
from cspca.data.dataset import load_dataset
from cspca.data.preparation import Preparation, prepare_study
from cspca.simulator.cohort import write_phantoms
from cspca.weights import Weights
from tests.bundles.installed import REPOSITORY
from tests.bundles.site import Site, edited_copy
from tests.needs import require

BUNDLES = ["backbone_a2", "p2a_refine", "p2b_evidence"]
CASE = "phantom-a9-0001"


@pytest.fixture(scope="module")
def flipped(tmp_path_factory):
    """Oblique scans with off-centre lesions, stored with their axes swapped and reversed."""
    folder = write_phantoms(tmp_path_factory.mktemp("flipped"), 10, seed=9).parent
    for path in folder.glob("*/t2w.nii.gz"):
        image = sitk.ReadImage(path)
        turned = sitk.DICOMOrient(image, "ARI")
        turned.SetMetaData("ITK_FileNotes", image.GetMetaData("descrip"))
        sitk.WriteImage(turned, path)
    return folder


@pytest.fixture(scope="module")
def stacks(flipped, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    assert main(["stack", str(flipped), "--out", str(folder)]) == 0
    return folder


class Server:
    def __init__(self, site, port):
        self.site = site
        self.url = f"http://127.0.0.1:{port}"

    def open(self, route, data=None, **headers):
        request = urllib.request.Request(self.url + route, data, headers)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300)

    def infer(self, bundle, folder):
        with self.open(f"/infer/{bundle}?image={CASE}&output=all", b"") as reply:
            message = message_from_bytes(
                f"Content-Type: {reply.headers['Content-Type']}\n\n".encode() + reply.read()
            )
        result, mask = (part.get_payload(decode=True) for part in message.get_payload())
        (folder / "mask.nii.gz").write_bytes(mask)
        return json.loads(result), sitk.ReadImage(folder / "mask.nii.gz")


@pytest.fixture(scope="module")
def server(demo, stacks, tmp_path_factory):
    command = Path(os.environ.get("CSPCA_LABEL_ENV", REPOSITORY / ".venv-label"), "bin", "cspca")
    require(command.exists(), "MONAI Label; run `make label-env`")
    site = Site(tmp_path_factory.mktemp("label"), copy_of=demo)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"MONAI_LABEL_SESSION_PATH": str(site.folder / "sessions")}
    server = Server(site, port)
    with subprocess.Popen(
        [command, "label", stacks, "--port", str(port)], cwd=site.folder, env=environment
    ) as process:
        try:
            for _ in range(240):
                try:
                    server.open("/info/").close()
                    break
                except OSError:
                    assert process.poll() is None
                    time.sleep(0.5)
            yield server
        finally:
            process.kill()


def test_all_three_bundles_are_listed(server):
    assert sorted(json.load(server.open("/info/"))["models"]) == BUNDLES


def test_other_web_pages_cannot_read_the_server(server):
    assert "Access-Control-Allow-Origin" not in server.open("/info/", Origin="http://127.0.0.1:1").headers


@pytest.mark.parametrize("bundle", BUNDLES)
def test_the_server_gives_the_command_lines_mask_and_findings(server, stacks, bundle, tmp_path):
    result, mask = server.infer(bundle, tmp_path)
    run = server.site.run(bundle, "inference", dataset_dir=stacks)
    expected = sitk.ReadImage(run / CASE / "detection.nii.gz")
    for part in ("GetSize", "GetOrigin", "GetDirection"):
        assert getattr(mask, part)() == pytest.approx(getattr(expected, part)(), abs=1e-3)
    ours, theirs = (sitk.GetArrayFromImage(image) > 0 for image in (mask, expected))
    assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) >= 0.99
    assert (ours & (sitk.GetArrayFromImage(sitk.ReadImage(stacks / f"labels/final/{CASE}.nii.gz")) > 0)).any()
    findings = json.loads((run / CASE / "findings.json").read_text())["findings"]
    assert [each.keys() for each in result["findings"]] == [each.keys() for each in findings]
    assert result["findings"][0]["probability"] == pytest.approx(findings[0]["probability"], abs=1e-3)
    assert result["demo_weights"]


def test_the_server_the_api_and_the_command_line_give_a_real_study_one_score(server, real_data, tmp_path):
    study = real_data / "prostatex/ProstateX-0000.zip"
    assert main(["stack", str(study), "--out", str(tmp_path)]) == 0
    (stack,) = tmp_path.glob("*.nii.gz")
    (tmp_path / "manifest.csv").write_text(f"case_id,t2w,hbv,adc\npx{f',{stack.name}' * 3}")
    with requests.Session() as session:
        session.trust_env = False
        reply = session.post(
            f"{server.url}/infer/p2a_refine?output=json",
            data={"params": json.dumps({"allow_demo_weights": True})},
            files={"file": (stack.name, stack.read_bytes())},
        )
    run = server.site.run("p2a_refine", "inference", dataset_dir=tmp_path, allow_demo_weights=True)
    model = cspca.load(server.site.folder / "bundles/p2a_refine", allow_demo_weights=True)
    score = model.predict(t2w=stack, hbv=stack, adc=stack).score
    assert score == Run.load(run).cases.loc["px", "score"]
    assert score == pytest.approx(reply.json()["score"], abs=0.02)  # The server has its own build of PyTorch.


@pytest.mark.parametrize("bundle", ["p2a_refine", "backbone_a2"])
def test_a_train_request_fine_tunes_and_keeps_the_earlier_weights(server, bundle, tmp_path):
    model = server.site.model(bundle)
    before = model.read_bytes()
    request = json.dumps({"max_epochs": 1, "device": "cpu"}).encode()
    server.open(f"/train/{bundle}", request, **{"Content-Type": "application/json"}).close()
    for _ in range(240):
        if (task := json.load(server.open("/train/")))["status"] not in ("SUBMITTED", "RUNNING"):
            break
        time.sleep(0.5)
    assert task["status"] == "DONE", "\n".join(task["details"])
    assert [path.read_bytes() for path in (model.parent / "earlier").iterdir()] == [before]
    training = Weights(model.parents[1]).provenance.training
    assert (training["studies"] + training["tune_studies"], training["settings"]["epochs"]) == (8, 1)
    assert server.infer(bundle, tmp_path)[0]["flagged"]


def test_a_stack_is_prepared_as_its_study_is(flipped, stacks):
    original, stacked = (prepare_study(load_dataset(each)[1], Preparation()) for each in (flipped, stacks))
    assert stacked.phantom
    assert np.array_equal(original.gland, stacked.gland)
    assert np.array_equal(original.lesion > 0, stacked.lesion > 0)
    for name, signal in original.signal.items():
        assert (
            np.abs(signal - stacked.signal[name])[original.gland].mean()
            < 0.01 * signal[original.gland].mean()
        )


def test_stack_goes_on_past_a_bad_study_and_never_overwrites(unseen, tmp_path, capsys):
    cohort = edited_copy(
        unseen, tmp_path / "cohort", lambda each: each.assign(adc=["none.nii", None, *each["adc"][2:]])
    )
    arguments = ["stack", str(cohort), "--out", str(tmp_path / "out")]
    assert main(arguments) == main(arguments) == 1
    printed = capsys.readouterr()
    assert "none.nii: no such file" in printed.out
    assert "is not empty" in printed.err
    assert [case.adc is None for case in load_dataset(tmp_path / "out")] == [True, False, False]
