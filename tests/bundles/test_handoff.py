import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from analysis.__main__ import main as analysis
from analysis.run import Run
from cspca.cli import main
from cspca.networks.base import weights_digest
from cspca.weights import Weights
from tests.bundles.site import Site, refused


def cspca(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def exports(tmp_path_factory, trained):
    folder, bundles = tmp_path_factory.mktemp("exports"), trained.folder / "bundles"
    assert cspca("export", bundles / "p2a_refine", "--out", folder / "whole.zip") == 0
    assert cspca("export", bundles / "p2a_refine", "--out", folder / "head.zip", "--head_only") == 0
    assert cspca("export", bundles / "backbone_a2", "--out", folder / "backbone.zip") == 0
    return folder


@pytest.fixture
def bundle(site):
    """An untrained head's bundle, beside the trained backbone."""
    shutil.rmtree(site.model("p2a_refine").parent)
    return site.folder / "bundles/p2a_refine"


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewritten(source, path, changes, resealed=False):
    """A copy with members changed, or removed where `None`, and optionally with checksums to match."""
    content = {name: data for name, data in (members(source) | changes).items() if data is not None}
    if resealed:
        del content["checksums.json"]
        sums = {name: hashlib.sha256(data).hexdigest() for name, data in content.items()}
        content["checksums.json"] = json.dumps(sums)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in content.items():
            archive.writestr(name, data)
    return path


def assert_refused(path, bundle, capsys, reason):
    def files():
        return {each: each.stat().st_mtime_ns for each in bundle.parents[2].rglob("*")}

    before = files()
    assert cspca("attach", path, "--bundle", bundle) == 1
    assert reason in capsys.readouterr().err
    assert files() == before


def python_without_cspca(folder):
    """Runs Python with every installed package but this project."""
    folder.mkdir()
    for packages in (Path(each) for each in sys.path if each.endswith("-packages")):
        # On PYTHONPATH, a backport such as picai_prep's `dataclasses` would hide the standard library.
        for entry in (each for each in packages.glob("*") if each.stem not in sys.stdlib_module_names):
            if "cspca" not in entry.name and entry.name != "analysis" and not (folder / entry.name).exists():
                (folder / entry.name).symlink_to(entry)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return lambda cwd, *words: subprocess.run(
        [sys.executable, "-S", *map(str, words)], cwd=cwd, env=environment, capture_output=True, text=True
    )


def test_an_export_gives_the_same_probabilities_where_the_project_is_not_installed(
    tmp_path, exports, site, unseen
):
    python, there = python_without_cspca(tmp_path / "packages"), tmp_path / "there"
    assert "No module named 'cspca'" in python(tmp_path, "-c", "import cspca").stderr
    shutil.unpack_archive(exports / "whole.zip", there)
    config = "bundles/p2a_refine/configs/inference.json"
    result = python(there, "-m", "monai.bundle", "run", "--config_file", config, "--dataset_dir", unseen)
    assert result.returncode == 0, result.stderr
    received = Run.load(there / "runs/p2a_refine/inference")
    sent = Run.load(site.run("p2a_refine", "inference", dataset_dir=unseen))
    assert len(received.scored) == 4
    for case_id in sent.cases.index:
        np.testing.assert_allclose(received.probability(case_id), sent.probability(case_id), atol=1e-6)
    assert "calibrate" in python(there, "-m", "cspca.cli", "--help").stdout


def test_the_receiving_site_trains_a_head_and_sends_it_back(tmp_path, exports, site, bundle):
    there = Site(tmp_path / "there")
    shutil.rmtree(there.folder)
    shutil.unpack_archive(exports / "whole.zip", there.folder)
    assert cspca("phantom", tmp_path / "local", "--n", 10, "--seed", 3, "--site", "b") == 0
    there.run("p2a_refine", "train", dataset_dir=tmp_path / "local", recipe="demo", epochs=1, seed=7)
    assert (
        cspca("export", there.folder / "bundles/p2a_refine", "--out", tmp_path / "back.zip", "--head_only")
        == 0
    )
    assert cspca("attach", tmp_path / "back.zip", "--bundle", bundle) == 0
    assert Weights(bundle).provenance.seed == 7
    torch.testing.assert_close(site.state("p2a_refine"), there.state("p2a_refine"), rtol=0, atol=0)


def test_a_head_is_under_a_megabyte_of_tensors_and_json(exports):
    content = members(exports / "head.zip")
    assert (exports / "head.zip").stat().st_size < 1e6
    assert {Path(name).suffix for name in content} == {".npy", ".json"}
    assert (
        sum(np.load(io.BytesIO(data)).size for name, data in content.items() if ".npy" in name)
        == 27 * 80 * 32 + (32 + 64 + 2 + 2) * 32
    )


def test_nothing_of_the_site_leaves_with_an_export(tmp_path, site, cohort):
    folder = site.folder / "bundles/p2a_refine"
    for stray in ("configs/cohort.json", "docs/scan.nii.gz", "models/earlier/old.pth", "notes.txt"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("phantom-a1-0003")
    secrets = ["phantom-a1-", str(tmp_path.parent), str(Path(__file__).parents[2]) + os.sep]
    secrets += Weights(folder).record.trained[:3]
    for options in ((), ("--head_only",)):
        out = tmp_path / f"{len(options)}.zip"
        assert cspca("export", folder, "--out", out, *options) == 0
        for name, data in members(out).items():
            assert not any(secret.encode() in data for secret in secrets), name


@pytest.mark.parametrize("setting", [{"dataset_dir": "cohorts/ward7"}, {"cache_dir": "/home/jo/cache"}])
def test_a_config_that_names_a_local_path_is_not_exported(tmp_path, site, capsys, setting):
    config = Path(site.config("p2a_refine", "train"))
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    assert cspca("export", config.parents[1], "--out", tmp_path / "out.zip") == 1
    assert "train.json: holds a path of this machine" in capsys.readouterr().err
    assert not (tmp_path / "out.zip").exists()


def test_export_refuses_what_it_cannot_do(tmp_path, exports, trained, fresh, capsys):
    for folder, name, options, reason in [
        (trained.folder / "bundles/backbone_a2", tmp_path / "a.zip", ["--head_only"], "has no head"),
        (trained.folder / "bundles/backbone_a2", exports / "head.zip", [], "exists already"),
        (fresh.folder / "bundles/p2a_refine", tmp_path / "a.zip", [], "no weights yet"),
        (tmp_path, tmp_path / "a.zip", [], "not a bundle"),
    ]:
        assert cspca("export", folder, "--out", name, *options) == 1
        assert reason in capsys.readouterr().err


@pytest.mark.parametrize("name", ["head.zip", "whole.zip"])
def test_a_site_with_no_weights_attaches_a_backbone_and_then_its_head(exports, trained, fresh, capsys, name):
    bundles = fresh.folder / "bundles"
    assert_refused(exports / name, bundles / "p2a_refine", capsys, "there is no backbone")
    assert_refused(exports / name, bundles / "p2b_evidence", capsys, "holds weights for 'p2a_refine'")
    assert cspca("attach", exports / "backbone.zip", "--bundle", bundles / "backbone_a2") == 0
    assert cspca("attach", exports / name, "--bundle", bundles / "p2a_refine") == 0
    torch.testing.assert_close(fresh.state("p2a_refine"), trained.state("p2a_refine"), rtol=0, atol=0)


def test_an_attached_head_is_not_evaluated_on_its_backbones_patients(exports, site, bundle, cohort, unseen):
    assert cspca("attach", exports / "head.zip", "--bundle", bundle) == 0
    with refused("was trained or tuned on"):
        site.run("p2a_refine", "evaluate", dataset_dir=cohort, fold=1)
    run = Run.load(site.run("p2a_refine", "evaluate", dataset_dir=unseen))
    assert len(run.scored) == 4
    assert run.tune_scores() is None or run.tune_scores().empty
    assert analysis(["report", str(run.folder), "--out", str(site.folder / "report")]) == 0


def test_attaching_keeps_the_earlier_weights_and_their_record(exports, site):
    folder = site.folder / "bundles/p2a_refine"
    earlier, record = site.model("p2a_refine").read_bytes(), Weights(folder).record
    assert cspca("attach", exports / "head.zip", "--bundle", folder) == 0
    assert [path.read_bytes() for path in folder.glob("models/earlier/*")] == [earlier]
    assert Weights(folder).record == record


def test_a_head_for_another_backbone_is_refused(exports, bundle, capsys):
    backbone = Weights(bundle.with_name("backbone_a2"))
    name = next(name for name in backbone.state if name.endswith("weight"))
    state = backbone.state | {name: backbone.state[name] + 1e-3}
    digests = dict.fromkeys(("sha256", "backbone_sha256"), weights_digest(state))
    backbone.save(state, replace(backbone.provenance, **digests), backbone.record)
    assert_refused(exports / "head.zip", bundle, capsys, "trained on another backbone")


def test_a_changed_export_is_refused(tmp_path, exports, bundle, capsys):
    tensor, content = "tensors/head.norm.bias.npy", members(exports / "head.zip")
    flipped = content[tensor][:-2] + bytes([content[tensor][-2] ^ 1]) + content[tensor][-1:]

    def described(**fields):
        return {"provenance.json": json.dumps(json.loads(content["provenance.json"]) | fields).encode()}

    for changes, resealed, reason in [
        ({tensor: flipped}, False, "was changed after the export"),
        (described(threshold=0.9), False, "was changed after the export"),
        ({tensor: None}, False, "was removed"),
        ({"setup.py": b""}, False, "was added"),
        ({"checksums.json": None}, False, "not written by `cspca export`"),
        ({tensor: flipped}, True, "changed after training"),
        ({"setup.py": b""}, True, "does not hold weights"),
        (described(threshold=7), True, "out of range"),
        (described(format_version=99), True, "newer release"),
        (described(demo=False), True, "contradicts"),
        *[({name: b""}, True, "points outside") for name in ("../x", "/x", "a\\..\\..\\x", "C:x")],
    ]:
        changed = rewritten(exports / "head.zip", tmp_path / "changed.zip", changes, resealed)
        assert_refused(changed, bundle, capsys, reason)
    changed = rewritten(exports / "whole.zip", tmp_path / "changed.zip", {"cspca/cli.py": b""})
    assert_refused(changed, bundle, capsys, "'cspca/cli.py' was changed")


def test_a_truncated_damaged_or_huge_zip_is_refused(tmp_path, exports, bundle, capsys, monkeypatch):
    whole = (exports / "head.zip").read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:-1], whole[:99_000] + bytes(9) + whole[99_009:]):
        (tmp_path / "bad.zip").write_bytes(content)
        assert_refused(tmp_path / "bad.zip", bundle, capsys, "truncated, damaged or not a zip")
    monkeypatch.setattr("cspca.handoff.archive.MAX_EXPORT_BYTES", 1000)
    assert_refused(exports / "head.zip", bundle, capsys, "over the limit")


def test_an_evidence_head_travels_too(tmp_path, site, cohort, unseen):
    site.run("p2b_evidence", "train", dataset_dir=cohort, recipe="demo", epochs=1)
    folder, sent = site.folder / "bundles/p2b_evidence", site.state("p2b_evidence")
    assert cspca("export", folder, "--out", tmp_path / "head.zip", "--head_only") == 0
    assert (tmp_path / "head.zip").stat().st_size < 1e6
    shutil.rmtree(folder / "models")
    assert cspca("attach", tmp_path / "head.zip", "--bundle", folder) == 0
    torch.testing.assert_close(site.state("p2b_evidence"), sent, rtol=0, atol=0)
    assert len(Run.load(site.run("p2b_evidence", "evaluate", dataset_dir=unseen)).scored) == 4
