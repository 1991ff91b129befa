"""Figures on the evidence head."""

from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from analysis.errors import UndefinedError
from analysis.evidence import TARGETS
from analysis.evidence_metrics import patient_evidence, target_name
from analysis.report import evidence_tables
from analysis.report.figures import COLOURS, UNIT_RANGE, Figure, new_panels, series_svg, strips
from analysis.report.series import Series


def evidence(series: Series, rows: pd.DataFrame) -> Figure:
    """Each patient's evidence, by kind of region."""
    canvas, (axes,) = new_panels(1, 2.6)
    strips(axes, [(name, kind, patient_evidence(rows, kind)) for kind, name in series.kinds.items()])
    axes.set(xlabel="Evidence, 1 - P(benign)", xlim=UNIT_RANGE)
    caption = "Each dot is a patient and each bar a median."
    return Figure("evidence", "Evidence by kind of region", caption, series_svg(canvas, [series]))


def variants(shown: list[Series]) -> Figure:
    """Each evidence variant's error and R², as in the paper's Figure 3."""
    canvas, (errors, fits) = new_panels(2, 2.2 + 0.35 * len(shown), sharey=True, width_ratios=(2, 3))
    _errors_by_seed(errors, shown)
    _r_squared_map(fits, shown)
    errors.set_yticks(range(len(shown)), [evidence_tables.label(series, shown) for series in shown])
    caption = (
        "Left: each dot is a run, and lines join one seed's variants. Right: R² for each predicted contrast, "
        "averaged over seeds; darker is better, and below zero is worse than guessing the mean."
    )
    return Figure("evidence-variants", "Error of the predicted contrasts", caption, series_svg(canvas, shown))


def _errors_by_seed(axes: Axes, shown: list[Series]) -> None:
    points = [
        {
            series.name(measured): found["mae"]
            for measured, found in zip(series.runs, series.evidence_metrics, strict=True)
            if not isinstance(found["mae"], UndefinedError)
        }
        for series in shown
    ]
    for row, errors in enumerate(points):
        axes.plot(list(errors.values()), [row] * len(errors), "o", color=COLOURS["model"])
    joined = set()
    for upper, lower in combinations(range(len(shown)), 2):
        if upper not in joined and evidence_tables.comparable(shown[upper], shown[lower]):
            joined.add(upper)
            for seed in sorted(points[upper].keys() & points[lower].keys()):
                ends = points[upper][seed], points[lower][seed]
                axes.plot(ends, (upper, lower), color="#c9ced4", lw=1, zorder=0)
    axes.set(title="Overall MAE", xlim=(0, 1.05 * axes.get_xlim()[1]))


def _r_squared_map(axes: Axes, shown: list[Series]) -> None:
    cells = [[evidence_tables.metric(series, f"r2_{name}") for name in TARGETS] for series in shown]
    values = np.array([[np.nan if isinstance(c, UndefinedError) else c.mean for c in row] for row in cells])
    axes.pcolormesh(
        np.arange(len(TARGETS) + 1) - 0.5, np.arange(len(shown) + 1) - 0.5, values, cmap="Blues", clim=(0, 1)
    )
    for (row, column), value in np.ndenumerate(values):
        text = "undefined" if np.isnan(value) else f"{value:z.2f}"
        axes.text(column, row, text, ha="center", va="center", color="white" if value > 0.6 else "#1b232c")
    axes.set_xticks(range(len(TARGETS)), [target_name(name).replace(" to", "\nto") for name in TARGETS])
    axes.set(title="R²", ylim=(len(shown) - 0.5, -0.5))
    axes.tick_params(length=0)
