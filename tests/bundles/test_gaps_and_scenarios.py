from types import SimpleNamespace

import numpy as np
import pytest
import torch

from analysis.errors import InputError
from analysis.run import Run
from cspca.cli import main
from cspca.weights import Weights
from cspca.workflows.label import PrepareStackd
from cspca.workflows.transforms import SCENARIOS, Scenariod
from tests.bundles.site import QUICK, edited_copy, refused, table

CONSENT = {"allow_missing_sequences": "true"}


def spoil(name, case_id="a"):
    inside = np.ones((4, 40, 40), dtype=bool)
    inside[0] = False
    item = {
        "image": torch.ones(3, 4, 40, 40),
        "study": SimpleNamespace(inside=inside, signal=dict.fromkeys(["t2w", "hbv", "adc"])),
        "prepared": SimpleNamespace(case=SimpleNamespace(case_id=case_id)),
    }
    return Scenariod(name, 0.5)(item)["image"]


@pytest.mark.parametrize(("channel", "sequence"), list(enumerate(["t2w", "hbv", "adc"])))
def test_a_scenario_spoils_its_own_sequence_alone(channel, sequence):
    missing, noisy = spoil(f"missing_{sequence}"), spoil(f"artifact_{sequence}")
    assert not missing[channel].any()
    assert noisy[channel, 1:].std() == pytest.approx(0.5, abs=0.02)
    assert (noisy[channel, 0] == 1).all()
    assert all((image[other] == 1).all() for image in (missing, noisy) for other in {0, 1, 2} - {channel})


def test_noise_is_seeded_by_case():
    assert torch.equal(spoil("artifact_adc"), spoil("artifact_adc"))
    assert not torch.equal(spoil("artifact_adc"), spoil("artifact_adc", case_id="b"))


def test_an_unknown_scenario_lists_the_seven():
    assert len(SCENARIOS) == 7
    with pytest.raises(InputError, match="ideal, missing_t2w"):
        spoil("motion")


@pytest.mark.parametrize("bundle", ["backbone_a2", "p2a_refine", "p2b_evidence"])
def test_every_evaluate_config_takes_a_scenario(site, unseen, bundle):
    ideal, spoilt = (
        Run.load(site.run(bundle, "evaluate", dataset_dir=unseen, scenario=name, output_dir=name))
        for name in ("ideal", "missing_hbv")
    )
    assert spoilt.header.scenario == "missing_hbv"
    assert (ideal.cases["score"] != spoilt.cases["score"]).all()


@pytest.fixture(scope="module")
def gappy(unseen, tmp_path_factory):
    def blank(manifest):
        for row, column in enumerate(["t2w", "hbv", "adc"]):
            manifest.loc[row, column] = None
        return manifest

    return edited_copy(unseen, tmp_path_factory.mktemp("gappy") / "cohort", blank)


@pytest.mark.parametrize("name", ["inference", "evaluate"])
def test_a_study_without_diffusion_fails_by_default(site, gappy, name, capsys):
    with refused("3 of the studies failed"):
        site.run("p2a_refine", name, dataset_dir=gappy, output_dir="out")
    cases = table(site.folder / "out/cases.csv")
    assert cases["status"].tolist() == ["failed", "failed", "failed", "ok"]
    assert cases["reason"].iloc[1].startswith("no hbv is named (--allow_missing_sequences true")
    printed = capsys.readouterr().out
    assert " of 1 studies flagged" in printed
    assert "neither flagged nor cleared: 3" in printed


def test_only_a_backbone_trained_with_dropout_reads_a_study_with_a_gap(site, cohort, gappy):
    with refused("1 of the studies failed"):
        site.run("backbone_a2", "inference", dataset_dir=gappy, output_dir="gated", **CONSENT)
    cases = table(site.folder / "gated/cases.csv")
    assert cases["status"].tolist() == ["failed", "ok", "ok", "ok"]
    assert cases["missing_sequences"].fillna("").tolist() == ["t2w", "hbv", "adc", ""]
    assert Run.load(site.folder / "gated").header.provenance["modality_dropout"] > 0

    site.run("backbone_a2", "train", dataset_dir=cohort, backbone="nnunet", **QUICK)
    with refused("3 of the studies failed"):  # Although the cache now holds two of them.
        site.run("backbone_a2", "inference", dataset_dir=gappy, output_dir="bare", **CONSENT)
    assert "modality dropout" in table(site.folder / "bare/cases.csv").loc["phantom-a2-0002", "reason"]


def test_monai_label_scores_a_stack_with_a_gap_only_on_request(trained, gappy, tmp_path):
    main(["stack", str(gappy), "--out", str(tmp_path / "stacks")])
    request = {"image": str(tmp_path / "stacks" / f"{table(gappy / 'manifest.csv').index[1]}.nii.gz")}
    prepare = PrepareStackd(Weights(trained.folder / "bundles/backbone_a2"), allow_demo_weights=True)
    with refused("no hbv is named .--allow_missing_sequences"):
        prepare(request)
    assert "hbv" not in prepare(request | CONSENT)["study"].signal


def test_check_excuses_what_the_bundle_does(trained, gappy, tmp_path, capsys):
    arguments = ["check", str(gappy), "--out", str(tmp_path)]
    assert main(arguments) == main([*arguments, "--bundle", str(trained.folder / "bundles/p2a_refine")]) == 1
    output = capsys.readouterr().out
    assert output.index("Prepared 1 of 4") < output.index("Prepared 3 of 4")


def test_every_bundle_carries_the_backbones_gland_finder(trained):
    digests = {Weights(bundle).gaps.gland_finder.digest for bundle in (trained.folder / "bundles").iterdir()}
    assert len(digests) == 1
