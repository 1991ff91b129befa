"""Training on the labels that MONAI Label has collected."""

import tempfile
from dataclasses import replace
from pathlib import Path

from monai.bundle import ConfigParser

from analysis.errors import InputError
from analysis.files import write_table
from cspca.data.layouts.stacks import stack_cases
from cspca.data.manifest import manifest_table
from cspca.data.sources import Source
from cspca.runner.config import RunningConfig


def restate_training_request(config: RunningConfig) -> None:
    """Restate MONAI Label's overrides as fine-tuning on a dataset.

    Label splits its records by file, which can put one patient on both sides, and knows nothing of folds or
    gland masks. As a manifest they get the same splits and checks as any other cohort.
    """
    parser, lists = config.parser, ("train::dataset::data", "validate::dataset::data")
    given = [parser.get(name) for name in lists]
    records = [record for listed in given if isinstance(listed, list) for record in listed]
    if not (config.folder and isinstance(given[0], list)):
        return
    if not records:
        raise InputError("there are no saved labels to train on")
    cases = stack_cases([Path(record["image"]) for record in records])
    cases = [
        replace(case, lesion=Source(Path(record["label"])))
        for case, record in zip(cases, records, strict=True)
    ]
    folder = Path(parser.get_parsed_content("cache_path"), "label")
    folder.mkdir(parents=True, exist_ok=True)
    manifest = Path(tempfile.mkdtemp(dir=folder), "manifest.csv")
    write_table(manifest, manifest_table(cases, manifest.parent))

    stored = ConfigParser(ConfigParser.load_config_file(config.folder / "train.json"))
    parser.update({name: stored[name] for name in (*lists, "train::handlers")})
    if isinstance(epochs := parser["train::trainer::max_epochs"], int):
        parser.update({"epochs": epochs, "train::trainer::max_epochs": stored["train::trainer::max_epochs"]})
    config.override({"dataset_dir": str(manifest), "fine_tune": True})
