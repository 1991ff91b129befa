"""`cspca init --update`, with a later release played by an edited copy of the shipped bundles."""

import json
import shutil
from pathlib import Path

import pytest

from cspca.cli import main
from cspca.runner import updating
from cspca.runner.bundles import BUNDLES

CONFIG = "backbone_a2/configs/train.json"
DICE = {"_target_": "DiceLoss", "sigmoid": True, "smooth_nr": "@smoothing"}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=4), newline="\r\n")
    return path.read_bytes()


@pytest.fixture
def later(tmp_path, fresh, monkeypatch):
    bundles = shutil.copytree(BUNDLES, tmp_path / "later", ignore=shutil.ignore_patterns("models"))
    edit(bundles / CONFIG, seed=1, tune_share=0.2, optimizer={"_target_": "torch.optim.SGD"})
    (bundles / "backbone_a2/docs/README.md").write_text("A newer card")
    monkeypatch.setattr(updating, "BUNDLES", bundles)
    return bundles


def update(site):
    assert main(["init", str(site.folder), "--update"]) == 0
    return site.folder / "bundles"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_settings_wiring_weights_and_own_files_are_kept_beside_what_is_new(fresh, later):
    config = fresh.folder / "bundles" / CONFIG
    before = edit(config, seed=7, dataset_dir="me@site/é", loss=DICE, smoothing=0)
    own = [fresh.model("backbone_a2"), config.with_name("mine.json")]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    bundles = update(fresh)
    edits = {"seed": 7, "dataset_dir": "me@site/é", "loss": DICE, "smoothing": 0}
    assert json.loads(config.read_bytes()) == json.loads((later / CONFIG).read_text()) | edits
    assert (bundles / "backbone_a2/_earlier/1/configs/train.json").read_bytes() == before
    assert (bundles / "backbone_a2/docs/README.md").read_text() == "A newer card"
    assert [path.read_text() for path in own] == ["mine", "mine"]
    once = files(bundles)
    assert files(update(fresh)) == once


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (CONFIG, lambda path: edit(path, optimizer={"_target_": "torch.optim.Adam"})),
        (CONFIG, lambda path: edit(path, loss={"_target_": "DiceLoss", "smooth_nr": "@gone"})),
        (CONFIG, lambda path: path.write_text(path.read_text()[:-9])),
        ("backbone_a2/docs/README.md", lambda path: path.write_text("Our own card")),
    ],
)
def test_an_edit_that_does_not_fit_stays_with_the_new_file_beside_it(fresh, later, name, change, capsys):
    change(path := fresh.folder / "bundles" / name)
    before = path.read_bytes()
    for _ in range(2):
        update(fresh)
        assert f"{path}: NOT updated" in capsys.readouterr().out
        assert path.read_bytes() == before
    assert Path(f"{path}.new").read_bytes() == (later / name).read_bytes()


def test_an_edited_file_with_nothing_newer_is_left_in_peace(fresh, capsys):
    (fresh.folder / "bundles/backbone_a2/docs/README.md").write_text("Our own card")
    edit(fresh.folder / "bundles" / CONFIG, loss=DICE, smoothing=0)
    before = files(fresh.folder)
    update(fresh)
    assert files(fresh.folder) == before
    assert "NOT" not in capsys.readouterr().out


def test_update_needs_a_copy_and_a_copy_needs_update(fresh, tmp_path, capsys):
    for words, cause in ([tmp_path / "none", "--update"], "no bundles"), ([fresh.folder], "add --update"):
        assert main(["init", *map(str, words)]) == 1
        assert cause in capsys.readouterr().err


def test_going_back_to_an_earlier_default_is_an_edit(fresh, later):
    config = fresh.folder / "bundles" / CONFIG
    earlier = json.loads(config.read_bytes())["seed"]
    update(fresh)
    edit(config, seed=earlier)
    update(fresh)
    assert json.loads(config.read_bytes())["seed"] == earlier != 1


def test_a_part_that_was_taken_out_with_its_uses_stays_out(fresh, later):
    edit(later / CONFIG, loss=DICE, smoothing=0)
    config = update(fresh) / CONFIG
    own = json.loads(config.read_bytes()) | {"loss": {"_target_": "DiceLoss"}}
    del own["smoothing"]
    config.write_text(json.dumps(own))
    edit(later / CONFIG, seed=2)
    update(fresh)
    assert json.loads(config.read_bytes()) == own | {"seed": 2}
