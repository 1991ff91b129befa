"""The cases of a series that have clinical values, and the ways of choosing whom to biopsy among them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from analysis import clinical
from analysis.clinical_columns import NAMES, clinical_cells, numbers
from analysis.errors import UndefinedError, attempt
from analysis.report.series import Series

MODEL, COMBINED = "Model", "Model with PSA density"
PIRADS_CUTS = (3, 4, 5)
DENSITY_CUT = 0.15
BIOPSY_BIAS = (
    "PI-RADS decided who was biopsied, as is usual, and men without a biopsy count as free of cancer. That "
    "flatters the radiologist's sensitivity, and counts a cancer that only the model saw as a false alarm."
)


@dataclass(frozen=True, eq=False)
class Clinic:
    """The scored cases that have every one of some clinical values."""

    cases: pd.DataFrame
    values: dict[str, np.ndarray]
    """By "pirads" and "psad"."""
    scores: np.ndarray
    """Shaped (seeds, cases), like `flagged`."""
    flagged: np.ndarray
    total: int
    """The series' cases, with the values or without."""
    derived: bool
    """Whether the PSA density is the run's own, as the manifest gave only the PSA."""

    @classmethod
    def of(cls, series: Series, *wanted: str) -> Self | None:
        """With those of the `wanted` columns that the manifest had; `None` if it had none."""
        cells = clinical_cells(series.cases[series.cases.columns.intersection(series.first.strata)])
        values = {name: numbers(cells[name]).to_numpy() for name in wanted if name in cells}
        has_only_psa = "psa" in cells and "psad" not in cells
        if derived := "psad" in wanted and has_only_psa and not np.isnan(series.psa_densities).all():
            values["psad"] = series.psa_densities
        if not values:
            return None
        known = pd.DataFrame(values).notna().all(axis=1).to_numpy()
        scores, flagged = (series.column(name)[:, known] for name in ("score", "flagged"))
        values = {name: column[known] for name, column in values.items()}
        return cls(series.cases[known], values, scores, flagged == 1, len(known), derived)

    @property
    def labels(self) -> np.ndarray:
        return self.cases["label"].to_numpy()

    @property
    def basis(self) -> str:
        """Which cases these are, for a caption."""
        names, cancers = " and ".join(NAMES[name] for name in self.values), int(self.labels.sum())
        return (
            f"On the {len(self.cases):,} of {self.total:,} cases with a readable {names}; "
            f"{cancers:,} have cancer.{self.density_note}"
        )

    @property
    def density_note(self) -> str:
        """A sentence to append, where the PSA density was derived."""
        return (
            " The manifest has no PSA density, so it is the PSA over the gland mask's volume." * self.derived
        )

    @cached_property
    def reader_points(self) -> dict[int, clinical.ReaderPoint | UndefinedError]:
        """By the lowest PI-RADS that counts as positive."""
        return {
            cut: attempt(clinical.reader_point, self.cases, self.values["pirads"] >= cut, self.scores)
            for cut in PIRADS_CUTS
        }

    @cached_property
    def risks(self) -> dict[str, np.ndarray]:
        """Cross-validated probabilities of cancer, shaped (seeds, cases), by what they are made from."""

        def by_seed(*others: np.ndarray) -> np.ndarray:
            return np.array([clinical.out_of_fold_risk(self.cases, row, *others) for row in self.scores])

        if "psad" not in self.values:
            return {MODEL: by_seed()}
        density = clinical.log_density(self.values["psad"])
        alone = clinical.out_of_fold_risk(self.cases, density)[None]
        return {NAMES["psad"]: alone, MODEL: by_seed(), COMBINED: by_seed(density)}

    @property
    def usual_rules(self) -> dict[str, np.ndarray]:
        """Whom each rule without a model sends for biopsy."""
        pirads, density = self.values.get("pirads"), self.values.get("psad")
        rules: dict[str, np.ndarray] = {}
        if pirads is not None:
            rules |= {f"PI-RADS {cut} or more": pirads >= cut for cut in PIRADS_CUTS[:2]}
        if density is not None:
            rules[f"PSA density {DENSITY_CUT} or more"] = density >= DENSITY_CUT
        if pirads is not None and density is not None:
            raised = (pirads == 3) & (density >= DENSITY_CUT)
            rules[f"PI-RADS 4 or more, or 3 with PSA density {DENSITY_CUT} or more"] = (pirads >= 4) | raised
        return rules
