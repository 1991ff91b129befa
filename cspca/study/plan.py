"""A study plan: which models are trained, and on what they are evaluated."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from analysis.evidence import VARIANTS
from cspca.study.cohorts import Cohort
from cspca.study.fields import Field

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("plans").glob("*.json"))}
MAX_JOBS = 20_000
HELD_OUT = "test"

# Spelt out, because importing the networks takes seconds. A test holds these equal to the real ones.
PARAMETERS = {
    "migf_nnunet": 9.5e6,
    "nnunet": 7.1e6,
    "unet": 31.8e6,
    "mamba": 9.8e6,
    "migf_mamba": 18.7e6,
    "compact": 1.78e6,
}
SCENARIOS = (
    *("ideal", "missing_t2w", "missing_hbv", "missing_adc"),
    *("artifact_t2w", "artifact_hbv", "artifact_adc"),
)
RECIPE_CONFIGS = {"paper": "train.json", "case_level": "train_case_level.json"}

_SECTIONS = ("all", "backbone", "refinement", "evidence", "evaluate", *PARAMETERS, *RECIPE_CONFIGS, *VARIANTS)
_ANALYSIS_DEFAULTS = {
    "backbones": "migf_nnunet",
    "folds": 0,
    "seeds": 42,
    "refinement": [],
    "evidence": [],
    "scenarios": "ideal",
    "external": [],
}


@dataclass(frozen=True)
class Analysis:
    """Every head on every backbone, fold and seed; each in every scenario, and on every external cohort."""

    backbones: tuple[str, ...]
    folds: tuple[int, ...]
    seeds: tuple[int, ...]
    heads: tuple[str, ...]
    scenarios: tuple[str, ...]
    external: tuple[str, ...]

    @property
    def most_jobs(self) -> int:
        models = math.prod(map(len, (self.backbones, self.folds, self.seeds)))
        return models * (1 + max(1, len(self.heads)) * (1 + len(self.scenarios) + len(self.external)))


@dataclass(frozen=True)
class Plan:
    """The cohorts, analyses and settings of an experiment."""

    name: str
    source: Field
    dataset: Cohort
    external: dict[str, Cohort]
    networks: dict[str, dict[str, Any]]
    """The configs of the user's own backbones."""
    settings: dict[str, Field]
    analyses: dict[str, Analysis]


def read_plan(name_or_file: str) -> Plan:
    """A built-in plan by its name, or a JSON file."""
    file = BUILT_IN.get(name_or_file, Path(name_or_file).expanduser())
    if not file.exists():
        raise InputError(f"{file}: no such plan file. The built-in plans are {', '.join(BUILT_IN)}")
    source = Field.read(file)
    sections: dict[str, Any] = {key: {} for key in ("external", "networks", "settings", "analyses")}
    fields = source.with_defaults({"name": file.stem, "dataset": {"studies": 1500}} | sections)
    external = {key: Cohort.parse(entry) for key, entry in _own_names(fields["external"], HELD_OUT).items()}
    networks = {key: _network(entry) for key, entry in _own_names(fields["networks"], *_SECTIONS).items()}
    analyses = {
        key: _analysis(entry, (*PARAMETERS, *networks), tuple(external))
        for key, entry in fields["analyses"].named_entries().items()
    }
    if not analyses:
        raise source.error('needs "analyses", such as {"first": {"folds": [0], "refinement": ["paper"]}}')
    if (count := sum(analysis.most_jobs for analysis in analyses.values())) > MAX_JOBS:
        raise source.error(f"asks for up to {count:,} jobs, which is over the limit of {MAX_JOBS:,}")
    for unused in external.keys() - {key for analysis in analyses.values() for key in analysis.external}:
        raise fields["external"].error(f'has {unused!r}, which no analysis lists under its own "external"')
    settings = fields["settings"].entries((*_SECTIONS, *networks))
    dataset = Cohort.parse(fields["dataset"])
    return Plan(fields["name"].text(), source, dataset, external, networks, settings, analyses)


def _own_names(field: Field, *taken: str) -> dict[str, Field]:
    entries = field.named_entries()
    for name in entries.keys() & set(taken):
        raise field.error(f"cannot use the name {name!r}, which has a meaning of its own")
    return entries


def _network(field: Field) -> dict[str, Any]:
    config = Field.read(field.path())
    if "backbone_def" not in (entries := config.entries()):
        raise config.error('needs a "backbone_def"; see "Your own network" in docs/reference/networks.md')
    definition = entries["backbone_def"]
    if (weights := definition.entries().get("weights")) and weights.value is not None:
        definition.value["weights"] = str(weights.path())
    return config.value


def _analysis(field: Field, backbones: tuple[str, ...], external: tuple[str, ...]) -> Analysis:
    fields = field.with_defaults(_ANALYSIS_DEFAULTS)

    def chosen(key: str, known: tuple[str, ...]) -> tuple[str, ...]:
        return fields[key].listed(lambda entry: entry.choice(known), may_be_empty=key != "backbones")

    analysis = Analysis(
        backbones=chosen("backbones", backbones),
        folds=fields["folds"].listed(lambda entry: entry.whole_number(0, 999)),
        seeds=fields["seeds"].listed(lambda entry: entry.whole_number(0, 2**32 - 1)),
        heads=chosen("refinement", tuple(RECIPE_CONFIGS)) + chosen("evidence", VARIANTS),
        scenarios=chosen("scenarios", SCENARIOS),
        external=chosen("external", external),
    )
    if not analysis.scenarios and not analysis.external:
        raise field.error("evaluates nothing: it needs a scenario or an external cohort")
    return analysis
