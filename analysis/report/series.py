"""Measuring runs, and grouping those that differ only in their training seed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.bootstrap import Estimate
from analysis.comparison import MATCHED_SENSITIVITY, Comparison, compare_runs, pair_cases, pair_run
from analysis.errors import InputError, UndefinedError, attempt
from analysis.evidence_metrics import evidence_metrics
from analysis.region_table import FALSE_POSITIVE_KINDS, region_thresholds, run_regions
from analysis.resemblance import resemblance
from analysis.run import Run
from analysis.summary import MapResults, score_maps, summarise

PHANTOM_LABEL = "Phantom data or phantom-trained weights: not a clinical result"
"""Carried by each figure and table file, since those get copied out of the report."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """What the command line can set."""

    threshold: float | None = None
    """The probability that outlines a false positive; see `region_thresholds`."""
    sensitivity: float = MATCHED_SENSITIVITY
    prevalence: float = 0.3
    by: Sequence[str] = ()
    """Manifest columns to split results by, besides the clinical ones with few values."""
    gallery: int = 12

    def __post_init__(self) -> None:
        if not 0 < self.sensitivity <= 1:
            raise InputError(f"the sensitivity must be above 0 and at most 1, not {self.sensitivity}")
        if not 0 < self.prevalence < 1:
            raise InputError(f"the prevalence must lie between 0 and 1, not {self.prevalence}")
        if self.gallery < 0:
            raise InputError(f"the gallery cannot hold {self.gallery} regions")


@dataclass(frozen=True, eq=False)
class MeasuredRun:
    """A run with all that a report needs from its volumes."""

    run: Run
    maps: MapResults
    summary: dict[str, Any]
    region_thresholds: dict[str, float]
    regions: pd.DataFrame
    evidence: pd.DataFrame | None

    @property
    def folder_name(self) -> str:
        return self.run.folder.resolve().name

    @property
    def name(self) -> str:
        seed = self.run.header.seed
        return self.folder_name if seed is None else f"seed {seed}"


@dataclass(eq=False)
class Series:
    """One model on one cohort in one scenario, with a run for each training seed."""

    number: int
    options: Options
    runs: list[MeasuredRun] = field(default_factory=list)

    @property
    def first(self) -> Run:
        return self.runs[0].run

    @property
    def title(self) -> str:
        header = self.first.header
        parts = [
            header.model or self.first.folder.resolve().name,
            self.variant,
            _objective(self.first),
            header.backbone,
        ]
        parts += [header.scenario if header.scenario != "ideal" else None]
        parts += [None if header.fold is None else f"fold {header.fold}"]
        return " · ".join(str(part) for part in parts if part)

    @property
    def variant(self) -> str:
        """The evidence head's, if there is one."""
        return self.first.header.variant or ""

    @property
    def synthetic(self) -> bool:
        """Whether the scans are phantoms, or the weights were trained on them."""
        return self.first.phantom or self.first.header.demo_weights

    @property
    def refined(self) -> bool:
        return "bare" in self.first.models

    @property
    def models(self) -> dict[str, str]:
        """What to call each model."""
        return {"bare": "Backbone", "model": "Refined"} if self.refined else {"model": "Model"}

    @property
    def kinds(self) -> dict[str, str]:
        """What to call each kind of region."""
        suspects = {
            FALSE_POSITIVE_KINDS[model]: f"False positive, {name.lower()}"
            if self.refined
            else "False positive"
            for model, name in self.models.items()
        }
        return {"lesion": "Lesion", **suspects, "benign": "Benign mirror", "control": "Random control"}

    @cached_property
    def paired(self) -> list[pd.DataFrame]:
        """Each run's table of the labelled cases that every run processed."""
        return pair_cases({str(measured.run.folder): measured.run.cases for measured in self.runs})

    @property
    def cases(self) -> pd.DataFrame:
        return self.paired[0]

    def column(self, name: str, model: str = "model") -> np.ndarray:
        """A model's `score` or `flagged`, shaped (runs, cases)."""
        return np.array([table[self.first.models[model] + name] for table in self.paired])

    @cached_property
    def regions(self) -> pd.DataFrame:
        return pd.concat(
            [measured.regions.assign(run=measured.name) for measured in self.runs], ignore_index=True
        )

    @cached_property
    def evidence(self) -> pd.DataFrame | None:
        """Every run's rows of `evidence.csv`, if every run has them."""
        tables = [
            measured.evidence.assign(run=measured.name)
            for measured in self.runs
            if measured.evidence is not None
        ]
        return pd.concat(tables, ignore_index=True) if len(tables) == len(self.runs) else None

    @cached_property
    def evidence_metrics(self) -> list[dict[str, Any]]:
        """By run."""
        return [
            evidence_metrics(measured.evidence) for measured in self.runs if measured.evidence is not None
        ]

    @property
    def shifts(self) -> dict[str, bool]:
        """Each sentence that compares the scans with the training scans, and whether a sequence moved."""
        shifts = filter(None, (measured.run.header.shift for measured in self.runs))
        return {shift["summary"]: bool(shift["moved"]) for shift in shifts}

    def _head_effect(self, tables: list[pd.DataFrame]) -> Comparison | UndefinedError:
        target = self.options.sensitivity
        return attempt(lambda: compare_runs([pair_run(cases, target) for cases in tables], target))

    @cached_property
    def head_effect(self) -> Comparison | UndefinedError:
        return self._head_effect(self.paired)

    @cached_property
    def head_effect_by_seed(self) -> list[Comparison | UndefinedError]:
        return [self._head_effect([cases]) for cases in self.paired]

    @cached_property
    def resemblance(self) -> dict[str, dict[str, Estimate] | UndefinedError]:
        """By model."""
        return {
            model: attempt(resemblance, self.regions, FALSE_POSITIVE_KINDS[model]) for model in self.models
        }


def load_series(folders: Sequence[Path], options: Options) -> list[Series]:
    """Measure the runs, and group them."""
    runs = [Run.load(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    if not runs:
        raise InputError("a report needs at least one run folder")
    for column in options.by:
        if not any(column in run.strata for run in runs):
            known = ", ".join(dict.fromkeys(name for run in runs for name in run.strata)) or "none"
            raise InputError(f"no run has a manifest column named {column}; their columns are: {known}")
    everything: list[Series] = []
    for run, thresholds in [(run, region_thresholds(run, options.threshold)) for run in runs]:
        logger.info("Measuring %s", run.folder)
        series = next((series for series in everything if _is_another_seed(run, series)), None)
        if series is None:
            everything.append(series := Series(len(everything) + 1, options))
        maps = score_maps(run)
        regions = run_regions(run, options.threshold)
        series.runs.append(MeasuredRun(run, maps, summarise(run, maps), thresholds, regions, run.evidence()))
    return everything


def same_cohort(first: Run, second: Run) -> bool:
    """Whether two runs list the same cases, of the same patients, with no labels that disagree."""
    patients = [run.cases["patient_id"].sort_index() for run in (first, second)]
    disagree = (first.cases["label"] - second.cases["label"]).abs() > 0
    return first.phantom == second.phantom and patients[0].equals(patients[1]) and not disagree.any()


def _objective(run: Run) -> str | None:
    """What a refinement head was trained for, if not by the paper's recipe."""
    return run.header.provenance.get("training", {}).get("settings", {}).get("objective")


def _is_another_seed(run: Run, series: Series) -> bool:
    seeds = [member.header.seed for member in (run, *(measured.run for measured in series.runs))]
    shared = ("model", "variant", "backbone", "scenario", "fold", "demo_weights", "min_volume_mm3")
    return (
        None not in seeds
        and seeds.count(seeds[0]) == 1
        and all(getattr(run.header, key) == getattr(series.first.header, key) for key in shared)
        and _objective(run) == _objective(series.first)
        and run.models == series.first.models
        and same_cohort(run, series.first)
    )
