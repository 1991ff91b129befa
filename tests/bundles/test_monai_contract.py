import json
from contextlib import chdir
from pathlib import Path

import monai.bundle
import pytest
import torch

from cspca.runner.bundles import BUNDLES

NAMES = sorted(path.name for path in BUNDLES.iterdir())


def config(bundle, name):
    return json.loads((BUNDLES / bundle / "configs" / f"{name}.json").read_text())


@pytest.mark.parametrize("bundle", NAMES)
def test_metadata_fits_the_schema(bundle, real_data):
    schema = real_data.parent / "reference" / "monai_meta_schema.json"
    assert schema.exists(), "MONAI would download it"
    monai.bundle.verify_metadata(meta_file=str(BUNDLES / bundle / "configs/metadata.json"), filepath=schema)


@pytest.mark.parametrize("bundle", NAMES)
def test_network_fits_the_metadata_without_any_weights(bundle, fresh, caplog):
    meta_file, config_file = fresh.config(bundle, "metadata"), fresh.config(bundle, "inference")
    monai.bundle.scripts.logger.addHandler(caplog.handler)
    monai.bundle.verify_net_in_out("network_def", meta_file, config_file, device="cpu")
    monai.bundle.scripts.logger.removeHandler(caplog.handler)
    assert "verified with no error" in caplog.text


@pytest.mark.parametrize("bundle", NAMES)
@pytest.mark.parametrize(
    ("name", "kind"), [("train", "train"), ("inference", "infer"), ("evaluate", "infer")]
)
def test_required_properties(bundle, name, kind, site, cohort):
    with chdir(site.folder):
        workflow = monai.bundle.create_workflow(
            config_file=site.config(bundle, name), workflow_type=kind, dataset_dir=str(cohort)
        )
        assert workflow.check_properties() == []


@pytest.mark.parametrize("bundle", NAMES)
@pytest.mark.parametrize("workflow_type", ["train", "inference"])
def test_monai_loads_every_tensor_and_trains_nothing(bundle, workflow_type, site):
    with chdir(site.folder):
        network = monai.bundle.load(bundle, bundle_dir="bundles", workflow_type=workflow_type, device="cpu")
    loaded, stored = network.state_dict(), site.state(bundle)
    assert loaded.keys() == {name for name in stored if "gland_finder." not in name}
    assert all(torch.equal(loaded[name], stored[name]) for name in loaded)
    assert not (site.folder / "runs").exists()


@pytest.mark.parametrize("bundle", NAMES)
def test_a_bundles_configs_agree_on_what_they_share(bundle):
    train, inference, evaluate = (config(bundle, name) for name in ("train", "inference", "evaluate"))
    for key in ("bundle_root", "device", "precision", "cache_dir"):
        assert train[key] == inference[key]
    differing = {key for key in inference.keys() & evaluate.keys() if inference[key] != evaluate[key]}
    assert differing <= {"_desc_", "output_dir", "cohort", "run_folder", "preprocessing"}


def test_bundles_share_their_input_and_their_logging():
    first = config(NAMES[0], "inference")["preprocessing"]
    for bundle in NAMES:
        assert config(bundle, "inference")["preprocessing"] == first
        for name in ("evaluate", "train"):
            assert json.dumps(first["transforms"][1:])[1:-1] in json.dumps(config(bundle, name))
    assert len({path.read_text() for path in BUNDLES.glob("*/configs/logging.conf")}) == 1


@pytest.mark.parametrize("bundle", NAMES)
def test_bundle_has_its_licence_and_model_card(bundle):
    assert (BUNDLES / bundle / "LICENSE").read_text() == (Path(__file__).parents[2] / "LICENSE").read_text()
    assert "not a medical device" in (BUNDLES / bundle / "docs" / "README.md").read_text()
