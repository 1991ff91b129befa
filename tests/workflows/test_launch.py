import json

import pytest
from monai.bundle import ConfigWorkflow

from tests.bundles.site import refused


@pytest.mark.parametrize("name", ["train", "train_case_level"])
def test_an_override_may_replace_the_only_use_of_a_setting_in_any_config(name, tmp_path):
    start = {"_target_": "cspca.workflows.launch.start"}
    config = tmp_path / f"{name}.json"
    config.write_text(json.dumps({"rate": 1, "step": "@rate", "initialize": [start], "run": ["$@step + 1"]}))
    (tmp_path / "draft.json").write_text("{")
    workflow = ConfigWorkflow(str(config), step=4)
    workflow.initialize()
    assert workflow.run() == [5]
    with refused("Did you mean --rate"):
        ConfigWorkflow(str(config), rat=4).initialize()
