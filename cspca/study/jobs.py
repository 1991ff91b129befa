"""From a plan to its jobs. A job that several analyses need is made once."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from cspca.data.digests import code_digest, content_digest, text_digest
from cspca.data.sources import files_below
from cspca.study.cohorts import Cohort
from cspca.study.fields import Field, suggestion
from cspca.study.plan import HELD_OUT, RECIPE_CONFIGS, Analysis, Plan

BACKBONE, REFINEMENT, EVIDENCE = "backbone_a2", "p2a_refine", "p2b_evidence"
_SECTION_OF = {BACKBONE: "backbone", REFINEMENT: "refinement", EVIDENCE: "evidence"}
_SET_BY_THE_STUDY = {
    *("dataset_dir", "output_dir", "cache_dir", "bundle_root", "weights_file", "feature_cache_gb"),
    *("backbone", "backbone_def", "backbone_bundle", "backbone_file", "fine_tune"),
    *("fold", "seed", "scenario", "variant"),
}


@dataclass(frozen=True)
class Job:
    """One run of a bundle's config, with all that decides its result."""

    name: str
    kind: str
    """"prepare", "train" or "evaluate"."""
    data: Cohort
    files: dict[str, str]
    """The text of the bundle's files as they were when the command started, by path."""
    config: str
    settings: dict[str, Any]
    """The overrides that bear on the result. Paths are added on the worker."""
    bundle: str | None = None
    head: str | None = None
    backbone: str | None = None
    fold: int | None = None
    seed: int | None = None
    scenario: str | None = None
    cohort: str | None = None
    prepared_by: str | None = None
    weights_from: str | None = None
    initial_weights: str = ""
    """The hash of the file that an own network starts from."""
    shares_features: bool = False
    analyses: list[str] = field(default_factory=list)
    code: str = field(default_factory=code_digest)
    """That of the command, so that every worker gives the job the same key."""

    @property
    def needs(self) -> list[str]:
        return [name for name in (self.prepared_by, self.weights_from) if name]

    @property
    def stored_config(self) -> dict[str, Any]:
        return json.loads(self.files[self.config])

    def key(self, weights_digest: str) -> str:
        """The same for the same config, settings, data and weights, wherever those are kept.

        Other code gives a new key too, except to a training: an upgrade must not cost weeks of it.
        """
        data = self.data.digest if self.kind == "evaluate" else self.data.training_digest
        config, settings = map(_bearing_on_results, (self.stored_config, self.settings))
        described = [config, settings, data, weights_digest, self.initial_weights]
        described += [] if self.kind == "train" else [self.code]
        return text_digest(json.dumps(described, sort_keys=True))[:16]


def _bearing_on_results(part: dict[str, Any]) -> dict[str, Any]:
    """Without comments, or the viewer, which can be added to a run later."""
    return {name: value for name, value in part.items() if name != "viewer" and not name.startswith("_desc")}


def plan_jobs(plan: Plan, bundles: Path) -> list[Job]:
    """Each job comes after those that it needs, and a backbone's heads and evaluations stay together."""
    maker = _Maker(plan, bundles)
    jobs: dict[str, Job] = {}
    # Analyses without heads go last, to use the bare results that the heads' runs carry.
    for name, analysis in sorted(plan.analyses.items(), key=lambda item: not item[1].heads):
        for job in maker.jobs_of(analysis):
            job = jobs.setdefault(job.name, job)
            if name not in job.analyses:
                job.analyses.append(name)
    families: dict[tuple[object, ...], list[Job]] = {(None, None, None): []}
    for job in jobs.values():
        families.setdefault((job.backbone, job.fold, job.seed), []).append(job)
    return [job for family in families.values() for job in _arranged(family)]


def _arranged(family: list[Job]) -> list[Job]:
    """Heads train in a row, while their features are stored. A lone evidence head reads each once."""
    heads = [job.bundle for job in family if job.kind == "train" and job.head]
    shared = len(heads) > 1 or REFINEMENT in heads
    trained_first = sorted(family, key=lambda job: job.kind == "evaluate")
    return [replace(job, shares_features=shared) for job in trained_first]


class _Maker:
    def __init__(self, plan: Plan, bundles: Path) -> None:
        self.plan = plan
        self.bundles = bundles
        self.files = cache(_bundle_files)
        self.digest = cache(content_digest)
        self.evaluations: dict[tuple[object, ...], Job] = {}

    def jobs_of(self, analysis: Analysis) -> Iterator[Job]:
        tests = [(HELD_OUT, scenario) for scenario in analysis.scenarios]
        tests += [(cohort, "ideal") for cohort in analysis.external]
        yield from map(self._prepare, (None, *analysis.external))
        for model in product(analysis.backbones, analysis.folds, analysis.seeds):
            backbone = self._train_backbone(*model)
            heads = [self._train_head(backbone, head) for head in analysis.heads]
            yield from (backbone, *heads)
            for trained, test in product(heads or [backbone], tests):
                job = self._evaluate(trained, *test)
                with_bare_results = self.evaluations.setdefault((*model, *test), job)
                yield job if heads else with_bare_results

    def _prepare(self, external: str | None) -> Job:
        """The backbone's training config says how studies are prepared."""
        data = self.plan.external[external] if external else self.plan.dataset
        config = self._config(BACKBONE, "train.json", ["backbone"])
        return Job(f"prepare/{external or HELD_OUT}", "prepare", data, **config, cohort=external)

    def _train_backbone(self, backbone: str, fold: int, seed: int) -> Job:
        own = self.plan.networks.get(backbone, {})
        initial = own.get("backbone_def", {}).get("weights")
        return Job(
            f"{backbone}-fold{fold}-seed{seed}/backbone/train",
            "train",
            self.plan.dataset,
            **self._config(
                BACKBONE, "train.json", ["backbone", backbone], backbone=backbone, fold=fold, seed=seed
            ),
            bundle=BACKBONE,
            backbone=backbone,
            fold=fold,
            seed=seed,
            prepared_by=f"prepare/{HELD_OUT}",
            initial_weights=self.digest(Path(initial)) if initial else "",
        )

    def _train_head(self, base: Job, head: str) -> Job:
        bundle = REFINEMENT if head in RECIPE_CONFIGS else EVIDENCE
        chosen = {"backbone": base.backbone, "fold": base.fold, "seed": base.seed}
        chosen |= {"variant": head} if bundle == EVIDENCE else {}
        if head == "paper" and "objective" in json.loads(
            self.files(self.bundles / bundle)["configs/train.json"]
        ):
            chosen["objective"] = "voxel"
        return replace(
            base,
            name=base.name.replace("/backbone/", f"/{head}/"),
            **self._config(
                bundle, RECIPE_CONFIGS.get(head, "train.json"), [_SECTION_OF[bundle], head], **chosen
            ),
            bundle=bundle,
            head=head,
            weights_from=base.name,
            analyses=[],
        )

    def _evaluate(self, trained: Job, cohort: str, scenario: str) -> Job:
        held_out = cohort == HELD_OUT
        chosen = {"backbone": trained.backbone, "fold": trained.fold if held_out else None}
        return replace(
            trained,
            name=f"{trained.name.removesuffix('/train')}/{cohort}-{scenario}",
            kind="evaluate",
            data=self.plan.dataset if held_out else self.plan.external[cohort],
            **self._config(str(trained.bundle), "evaluate.json", ["evaluate"], scenario=scenario, **chosen),
            scenario=scenario,
            cohort=cohort,
            prepared_by=f"prepare/{cohort}",
            weights_from=trained.name,
            analyses=[],
        )

    def _config(self, bundle: str, name: str, sections: list[str], **chosen: Any) -> dict[str, Any]:
        """A job's `files`, `config` and `settings`. Later sections of the plan's settings win."""
        files, config = self.files(self.bundles / bundle), f"configs/{name}"
        if config not in files:
            raise InputError(f"{self.bundles / bundle / config}: no such file. `cspca init DIR` writes it")
        stored = json.loads(files[config])
        # A study repeats the paper's unless its plan says otherwise. Without "robust", that is the default.
        settings: dict[str, Any] = {"recipe": "paper"} if "robust" in stored.get("recipes", ()) else {}
        if "viewer" in stored:  # Few of a study's hundreds of runs are ever looked at.
            settings["viewer"] = False
        settings |= self.plan.networks.get(chosen.get("backbone", ""), {})
        for section in ("all", *sections):
            if overrides := self.plan.settings.get(section):
                settings |= _checked(overrides, stored, f"{bundle}/{config}")
        return {"files": files, "config": config, "settings": settings | chosen}


def _bundle_files(bundle: Path) -> dict[str, str]:
    paths = [*files_below(bundle / "configs"), *bundle.glob("LICENSE"), *bundle.glob("docs/README.md")]
    return {
        path.relative_to(bundle).as_posix(): (
            json.dumps(Field.read(path).value, indent=2)
            if path.suffix == ".json"
            else path.read_text("utf-8")
        )
        for path in paths
    }


def _checked(overrides: Field, config: dict[str, Any], config_name: str) -> dict[str, Any]:
    """Finds most misspellings before anything runs. The bundle finds those inside an id."""
    for key in overrides.entries():
        name = re.split("#|::", key.removeprefix("+"))[0]
        if name in _SET_BY_THE_STUDY:
            raise overrides.error(f"cannot set {name!r}, which the study chooses for each job")
        if name not in config:
            hint = suggestion(name, [key for key in config if key not in _SET_BY_THE_STUDY])
            raise overrides.error(f"has {name[:60]!r}, which is not a setting of {config_name}. {hint}")
    return overrides.value
