import shutil

import pytest
import torch

from cspca.data.phantom import write_phantoms
from cspca.weights import Weights
from cspca.workflows.selection import MostSpecific
from tests.bundles.site import QUICK, refused, table


@pytest.fixture(scope="module")
def other_site(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("other"), 10, seed=7, site="b").parent


def test_a_received_head_is_fine_tuned_with_no_backbone_bundle(site, other_site, monkeypatch):
    shutil.rmtree(site.folder / "bundles/backbone_a2")
    shutil.rmtree(site.model("p2a_refine").parent / "records")
    monkeypatch.setattr(MostSpecific, "is_better", lambda *_: True)
    before = site.state("p2a_refine")
    settings = {"fine_tune": True, "false_positive_above": 0.02, "learning_rate": 1e-5, "seed": 1}
    site.run("p2a_refine", "train", dataset_dir=other_site, **settings, **QUICK)
    after = site.state("p2a_refine")
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], before[name]) for name in before if name.startswith("backbone."))
    assert 0 < (after["head.output.weight"] - before["head.output.weight"]).abs().max() < 1e-3
    assert (after["head.fuse.weight"] - before["head.fuse.weight"]).abs().max() < 1e-3


def test_a_fine_tuned_backbone_keeps_its_field_its_finder_and_whom_it_has_seen(site, cohort, other_site):
    before = Weights(site.folder / "bundles/backbone_a2")
    kept = before.preparation, before.gaps.gland_finder.digest
    site.run("backbone_a2", "train", dataset_dir=other_site, fine_tune=True, epochs=1, seed=1)
    after = Weights(before.bundle_root)
    assert (after.preparation, after.gaps.gland_finder.digest) == kept
    assert 0 < (after.state["output.weight"] - before.state["output.weight"]).abs().max() < 1e-3
    with refused("trained or tuned on"):
        site.run("backbone_a2", "evaluate", dataset_dir=cohort)


def test_a_head_is_tuned_on_the_backbones_own_tune_set(trained):
    backbone, head = (
        table(trained.folder / f"runs/{name}/train/splits.csv") for name in ("backbone_a2", "p2a_refine")
    )
    assert backbone["split"].equals(head["split"])


def test_there_must_be_weights_to_fine_tune(fresh, cohort):
    with refused("there are no weights yet"):
        fresh.run("backbone_a2", "train", dataset_dir=cohort, fine_tune=True)
