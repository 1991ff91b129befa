"""The tutorial and the how-tos, run as they are printed, with the demo's small recipe as the default."""

import json
import re
from pathlib import Path

import pytest

from analysis.run import Run
from cspca.simulator.cohort import write_phantoms
from cspca.weights import Weights
from tests.bundles.manual import DOCS, follow
from tests.bundles.site import Site


@pytest.fixture
def reader(fresh, unseen):
    for path in fresh.folder.glob("bundles/*/configs/train.json"):
        config = json.loads(path.read_text())
        config["recipes"]["robust"] = config["recipes"]["demo"] | {"epochs": 1}
        path.write_text(json.dumps(config))
    (fresh.folder / "STUDIES").symlink_to(unseen)
    return fresh


def as_nnunet_raw(cohort, folder):
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir(parents=True)
    for study in (path.parent for path in cohort.glob("*/t2w.nii.gz")):
        (folder / f"labelsTr/{study.name}.nii.gz").symlink_to(study / "lesion.nii.gz")
        for number, name in enumerate(("t2w", "adc", "hbv")):
            (folder / f"imagesTr/{study.name}_000{number}.nii.gz").symlink_to(study / f"{name}.nii.gz")
    description = {
        "channel_names": {"0": "T2W", "1": "ADC", "2": "HBV"},
        "labels": {"background": 0, "lesion": 1},
    }
    (folder / "dataset.json").write_text(json.dumps(description))


def test_the_tutorial(demo, tmp_path):
    site = Site(tmp_path, copy_of=demo)  # Which has run its first block.
    (site.folder / "runs").mkdir()
    (site.folder / "runs/cache").symlink_to(demo.folder / "runs/cache")
    assert "<cspca result: " in follow("tutorial.md", site.folder, skipping=["cspca init"])
    assert len(Run.load(site.folder / "runs/p2a_refine/evaluate").cases) == 60
    for name in ("runs/report/index.html", "results/index.html", "results/findings.csv"):
        assert (site.folder / name).exists()


def test_training_on_a_cohort_and_receiving_the_model(reader, cohort, tmp_path):
    as_nnunet_raw(cohort, reader.folder / "COHORT")
    follow("how-to/train.md", reader.folder)
    assert (reader.folder / "report/index.html").exists()

    other = Site(tmp_path / "other")
    for name in ("model.zip", "STUDIES"):
        (reader.folder / name).rename(other.folder / name)
    write_phantoms(other.folder / "LABELLED", 75, seed=3)
    assert "at least 0.9 with 95% confidence" in follow("how-to/receive.md", other.folder)
    sent, received = (Run.load(site.folder / "results") for site in (reader, other))
    assert dict(received.cases["score"]) == dict(sent.cases["score"])
    assert received.threshold != sent.threshold


def test_changing_the_training(reader, cohort):
    for path in cohort.iterdir():
        (reader.folder / path.name).symlink_to(path)
    follow("how-to/customise.md", reader.folder)
    bundle = reader.folder / "bundles/backbone_a2"
    configs = [
        Weights(bundle, file).provenance.training["config"] for file in bundle.glob("models/earlier/*")
    ]
    assert sorted(str(config["loss"].get("gamma")) for config in configs) == ["1", "None"]
    assert sum("RandZoomd" in json.dumps(config) for config in configs) == 1


@pytest.mark.parametrize(
    "page", [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))], ids=lambda path: path.name
)
def test_every_link_leads_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", Path(target).read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                heading
            )
