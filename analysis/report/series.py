"""One model's measured runs, over its training seeds and its folds."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis.bootstrap import Estimate
from analysis.comparison import MATCHED_SENSITIVITY, Comparison, compare_runs, pair_cases, pair_run
from analysis.errors import InputError, UndefinedError, attempt
from analysis.evidence_metrics import evidence_metrics
from analysis.map_scores import MapScores
from analysis.performance import Predictions, Result, performance
from analysis.region_table import FALSE_POSITIVE_KINDS
from analysis.report.table import counted, span_in_words
from analysis.resemblance import resemblance
from analysis.run import Run
from analysis.summary import thresholds_in_words

PHANTOM_LABEL = "Phantom data or phantom-trained weights: not a clinical result"
"""Carried by each figure and table file, since those get copied out of the report."""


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
    link_viewer: bool = False
    """Link to the viewer even through folders whose names might identify someone."""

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
    maps: MapScores
    counts: dict[str, int]
    """As in `metrics.json`."""
    region_thresholds: dict[str, float]
    regions: pd.DataFrame
    evidence: pd.DataFrame | None


@dataclass(eq=False)
class Series:
    """One model in one scenario. Its folds share no patient, and each has a run for each training seed."""

    number: int
    options: Options
    folds: list[list[MeasuredRun]]

    @property
    def runs(self) -> list[MeasuredRun]:
        return [measured for fold in self.folds for measured in fold]

    @property
    def seeds(self) -> int:
        return len(self.folds[0])

    @property
    def pooled(self) -> bool:
        """Whether it is a cross-validation."""
        return len(self.folds) > 1

    @property
    def first(self) -> Run:
        return self.folds[0][0].run

    def name(self, measured: MeasuredRun) -> str:
        """What tells a run from the others. Its folder's name might be a patient's."""
        header = measured.run.header
        parts = [f"fold {header.fold}"] * self.pooled + [f"seed {header.seed}"] * (header.seed is not None)
        return ", ".join(parts) or "run"

    @property
    def seed_names(self) -> list[str]:
        """For each row of a `column`."""
        rows = (sorted({str(fold[row].run.header.seed) for fold in self.folds}) for row in range(self.seeds))
        return ["run" if "None" in seeds else f"seed {', '.join(seeds)}" for seeds in rows]

    @property
    def title(self) -> str:
        header = self.first.header
        parts = [header.model or "Model", self.variant, self.first.objective, header.backbone]
        parts += [header.scenario if header.scenario != "ideal" else None]
        parts += [
            "cross-validation" if self.pooled else None if header.fold is None else f"fold {header.fold}"
        ]
        return " · ".join(str(part) for part in parts if part)

    @property
    def description(self) -> str:
        """How many cases, folds and seeds it has."""
        text = counted(len(self.listed[0]), "listed case")
        text += f", pooled out of fold from {len(self.folds)} folds" * self.pooled
        return text + f", under {self.seeds} seeds" * (self.seeds > 1) + "."

    @property
    def threshold_words(self) -> str:
        """Where cases are flagged, to follow "at"."""
        pairs = {(measured.run.threshold, measured.run.bare_threshold) for measured in self.runs}
        if len(pairs) == 1:
            return f"a threshold of {thresholds_in_words(*pairs.pop())}"
        own, bare = map(span_in_words, zip(*pairs, strict=True))
        return f"each run's own threshold, {own}" + f" ({bare} for the backbone)" * (bare != own)

    @property
    def outline_words(self) -> str:
        """The probability at which the model's false positives are outlined."""
        return span_in_words([measured.region_thresholds["model"] for measured in self.runs])

    @property
    def outline_caption(self) -> str:
        """The same as a sentence, with the backbone's."""
        bare = span_in_words([measured.region_thresholds[next(iter(self.models))] for measured in self.runs])
        other = f" ({bare} for the backbone)" * (bare != self.outline_words)
        return f"False positives are outlined above a probability of {self.outline_words}{other}."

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

    def _by_seed(self, tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
        return [pd.concat(tables[seed :: self.seeds]) for seed in range(self.seeds)]

    @cached_property
    def listed(self) -> list[pd.DataFrame]:
        """Each seed's table of all the cases."""
        return self._by_seed([measured.run.cases for measured in self.runs])

    @cached_property
    def paired_by_run(self) -> list[pd.DataFrame]:
        """Each run's table of the labelled cases that every seed of its fold processed."""
        folds = (
            {f"run {n}": measured.run.cases for n, measured in enumerate(fold, start=1)}
            for fold in self.folds
        )
        return [table for fold in folds for table in pair_cases(fold)]

    @cached_property
    def paired(self) -> list[pd.DataFrame]:
        """The same for each seed, with the folds pooled."""
        return self._by_seed(self.paired_by_run)

    def predictions(self, model: str) -> list[Predictions]:
        """By seed."""
        maps = [
            ChainMap(*(measured.maps.models.get(model, {}) for measured in runs))
            for runs in zip(*self.folds, strict=True)
        ]
        prefix = self.first.models[model]
        return [
            Predictions.of(cases, prefix, scores) for cases, scores in zip(self.paired, maps, strict=True)
        ]

    @cached_property
    def performance(self) -> dict[str, dict[str, Result]]:
        """The headline metrics by model, and their change."""
        return performance({model: self.predictions(model) for model in self.models})

    @property
    def cases(self) -> pd.DataFrame:
        return self.paired[0]

    def column(self, name: str, model: str = "model") -> np.ndarray:
        """A model's `score` or `flagged`, shaped (seeds, cases)."""
        return np.array([table[self.first.models[model] + name] for table in self.paired])

    @cached_property
    def psa_densities(self) -> np.ndarray:
        """For each of the `cases`, its PSA over the volume of its gland mask; NaN where not known."""
        densities = [
            fold[0].run.described(case_id).get("psa_density")
            for fold, cases in zip(self.folds, self.paired_by_run[:: self.seeds], strict=True)
            for case_id in cases.index
        ]
        return np.array(densities, dtype=float)

    @cached_property
    def regions(self) -> pd.DataFrame:
        return pd.concat(
            [measured.regions.assign(run=self.name(measured)) for measured in self.runs], ignore_index=True
        )

    @cached_property
    def evidence(self) -> pd.DataFrame | None:
        """Every run's rows of `evidence.csv`, if every run has them."""
        tables = [
            measured.evidence.assign(run=self.name(measured))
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


def same_cohort(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Whether two `Run.cases` list the same cases, of the same patients, with no labels that disagree."""
    patients = [cases["patient_id"].sort_index() for cases in (first, second)]
    disagree = (first["label"] - second["label"]).abs() > 0
    same_kind = first["phantom"].eq(1).any() == second["phantom"].eq(1).any()
    return bool(same_kind and patients[0].equals(patients[1]) and not disagree.any())


def share_no_one(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Whether two `Run.cases` have neither a case nor a patient in common, as two folds do."""
    return not (first.index.isin(second.index).any() or first["patient_id"].isin(second["patient_id"]).any())
