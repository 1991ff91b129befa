import json

import pytest
import torch
from monai.bundle import ConfigParser

from benchmarks.refinement import measure
from cspca.networks.base import weights_digest
from cspca.runner.bundles import BUNDLES
from cspca.weights import Weights
from cspca.workflows.best_ranking import BestRanking
from cspca.workflows.cohorts import RunCohort
from cspca.workflows.handlers import Tune
from tests.bundles.site import Site, refused, table

CONFIG = ("p2a_refine", "train_case_level")
BRIEF = {"recipe": "demo", "epochs": 2, "recipes#demo#views": 3, "val_interval": 1}


@pytest.fixture(scope="module")
def case_level(tmp_path_factory, trained, cohort):
    site = Site(tmp_path_factory.mktemp("case_level") / "site", copy_of=trained)
    site.settings = {"dataset_dir": cohort, "cache_dir": site.folder / "cache", **BRIEF}
    site.run(*CONFIG, **site.settings)
    return site


def test_the_single_file_config_is_made_from_its_two_sources():
    configs = BUNDLES / "p2a_refine/configs"
    merged = ConfigParser.load_config_files([configs / "train.json", configs / "case_level.json"])
    assert json.loads((configs / "train_case_level.json").read_text()) == merged, "run `make configs`"
    assert merged["recipes"]["paper"]["objective"] == "case_level"


def test_a_term_of_the_other_objective_is_refused(site, cohort):
    with refused("--loss#gamma is no term of the case_level objective"):
        site.run(*CONFIG, dataset_dir=cohort, **BRIEF, **{"loss#gamma": 1})


def test_the_weights_have_the_papers_format_and_name_their_objective(case_level, trained):
    state, paper = case_level.state("p2a_refine"), trained.state("p2a_refine")
    assert {name: each.shape for name, each in state.items()} == {n: each.shape for n, each in paper.items()}
    assert weights_digest(state, "backbone.") == weights_digest(paper, "backbone.")
    assert state["head.output.weight"].any()
    training = Weights(case_level.folder / "bundles/p2a_refine").provenance.training
    assert (training["settings"]["objective"], training["kept_epoch"]) == ("case_level", 2)


def test_a_stopped_run_resumes_to_the_same_weights_from_cached_features(case_level, site, monkeypatch):
    features = set((case_level.folder / "cache/features").iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(Tune, "__call__", lambda _, engine: 1 / (2 - engine.state.epoch))
        with pytest.raises(RuntimeError):
            site.run(*CONFIG, **case_level.settings)
    assert list(site.folder.glob("runs/p2a_refine/train/checkpoint-*"))
    site.run(*CONFIG, **case_level.settings)
    assert weights_digest(site.state("p2a_refine")) == weights_digest(case_level.state("p2a_refine"))
    assert set((case_level.folder / "cache/features").iterdir()) == features


def test_fine_tuning_starts_from_the_trained_head(case_level, tmp_path, monkeypatch):
    monkeypatch.setattr(BestRanking, "is_better", lambda *_: True)
    site = Site(tmp_path / "site", copy_of=case_level)
    site.run(*CONFIG, **case_level.settings | {"fine_tune": True, "epochs": 1, "learning_rate": 1e-6})
    before, after = (each.state("p2a_refine")["head.output.weight"] for each in (case_level, site))
    assert not torch.equal(before, after)
    assert torch.allclose(before, after, atol=1e-4)


def test_a_misspelt_setting_is_refused(site):
    with refused("Did you mean --recipes::demo::views"):
        site.run(*CONFIG, **{"recipes#demo#view": 2})


def test_the_benchmark_scores_a_head_as_evaluation_does(case_level, unseen):
    run = case_level.run("p2a_refine", "evaluate", dataset_dir=unseen)
    cases, models = table(run / "cases.csv"), json.loads((run / "metrics.json").read_text())["models"]
    weights = Weights(case_level.folder / "bundles/p2a_refine")
    cohort = RunCohort(unseen, case_level.folder / "runs/cache", weights, None, False, unseen_only=True)
    results = measure({"head": weights}, cohort)
    for name, model, column in (("sweep", "bare", "bare_score"), ("head", "model", "score")):
        assert results[name].scores == pytest.approx(cases[column].tolist(), abs=1e-3)
        summary = results[name].summary(cases["label"].tolist())
        expected = [models[model][metric] for metric in ("picai_ap", "dice", "sensitivity")]
        assert [summary[each] for each in ("ap", "dice", "sensitivity_as_stored")] == pytest.approx(expected)
