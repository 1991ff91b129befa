"""The report's figures. Every point drawn is a measured one."""

import io
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from analysis import metrics, picai
from analysis.errors import UndefinedError, attempt
from analysis.evidence import TARGETS
from analysis.evidence_metrics import patient_evidence, target_name
from analysis.prepared import SEQUENCES
from analysis.report import evidence_tables
from analysis.report.comparison_tables import suppression_groups
from analysis.report.series import PHANTOM_LABEL, Series
from analysis.resemblance import patient_contrasts
from analysis.suppression import suppression_rates

COLOURS = {
    "model": "#1f6fb2",
    "bare": "#8a94a0",
    "lesion": "#c2364b",
    "false_positive": "#e08a00",
    "bare_false_positive": "#a8752a",
    "benign": "#1b8a78",
    "control": "#8a94a0",
}
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "xtick.color": "#46505b",
    "ytick.color": "#46505b",
    "text.parse_math": False,
    "svg.hashsalt": "cspca",
}
_UNIT_RANGE = (-0.03, 1.03)


@dataclass(frozen=True)
class Figure:
    """An SVG picture. `name` is its file's stem."""

    name: str
    title: str
    caption: str
    svg: str


def styled() -> Any:
    """The context in which to draw."""
    return mpl.rc_context(_STYLE)


def new_panels(count: int, height: float = 3.2, **shared: Any) -> tuple[Canvas, list[Axes]]:
    """A canvas as wide as the page, with a row of axes."""
    canvas = Canvas(figsize=(10, height), layout="constrained")
    return canvas, list(canvas.subplots(1, count, squeeze=False, **shared)[0])


def _svg(canvas: Canvas, shown: list[Series]) -> str:
    return svg_of(canvas, any(series.synthetic for series in shown))


def svg_of(canvas: Canvas, synthetic: bool) -> str:
    """The canvas as SVG, labelled if it shows `synthetic` results."""
    if synthetic:
        canvas.suptitle(
            PHANTOM_LABEL,
            x=0.995,
            ha="right",
            size=8,
            color="#8a5a00",
        )
    text = io.StringIO()
    canvas.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return text.getvalue()


def _say_why(axes: Axes, reason: object) -> None:
    axes.text(
        0.5, 0.5, f"Not drawn:\n{reason}", ha="center", va="center", color="#66707b", transform=axes.transAxes
    )


def curves(series: Series) -> Figure:
    """The ROC and FROC curves."""
    canvas, (cases, lesions) = new_panels(2, 3.8)
    for model, name in series.models.items():
        line: dict[str, Any] = {"color": COLOURS[model], "lw": 1.8 if len(series.runs) == 1 else 1.1}
        for measured in series.runs:
            scored, prefix = measured.run.scored, measured.run.models[model]
            curve = attempt(metrics.operating_curve, scored[f"{prefix}score"], scored["label"])
            if not isinstance(curve, UndefinedError):
                cases.plot(
                    curve["specificity"],
                    curve["sensitivity"],
                    label=name if measured is series.runs[0] else None,
                    **line,
                )
                point = measured.summary["models"][model]
                cases.plot(
                    point["specificity"],
                    point["sensitivity"],
                    "o",
                    color=COLOURS[model],
                    mec="white",
                    ms=8,
                    zorder=3,
                )
            froc = attempt(picai.froc, measured.maps.matches[model])
            if not isinstance(froc, UndefinedError):
                rates, found = [0, *froc["false_positives_per_case"]], [0, *froc["lesion_sensitivity"]]
                lesions.plot([*rates, max(rates[-1], 1)], [*found, found[-1]], drawstyle="steps-post", **line)
    cases.set(
        title="Cases", xlabel="Specificity", ylabel="Sensitivity", xlim=_UNIT_RANGE[::-1], ylim=_UNIT_RANGE
    )
    lesions.set(
        title="Lesions", xlabel="Unmatched candidates per case", ylabel="Lesions found", ylim=_UNIT_RANGE
    )
    for axes, last in ((cases, curve), (lesions, froc)):
        if not axes.lines:
            _say_why(axes, last)
    if cases.lines and series.refined:
        cases.legend(loc="lower right")
    caption = "Exact ROC and FROC curves, one for each run. Dots mark the run's threshold."
    return Figure("curves", "Operating curves", caption, _svg(canvas, [series]))


def _strips(axes: Axes, groups: list[tuple[str, str, pd.Series]]) -> None:
    """One row of dots for each (name, kind, values), with a bar at the median."""
    rng = np.random.default_rng(0)
    axes.axvline(0, color="#c9ced4", lw=1, zorder=0)
    for row, (_, kind, values) in enumerate(groups):
        if len(values := values.dropna()):
            scatter = row + rng.uniform(-0.22, 0.22, len(values))
            axes.plot(
                values,
                scatter,
                "o",
                color=COLOURS[kind],
                ms=4.5,
                mew=0,
                alpha=0.65 if len(values) < 80 else 0.3,
            )
            axes.vlines(values.median(), row - 0.36, row + 0.36, color="#1b232c", lw=1.6, zorder=1)
    axes.set_yticks(range(len(groups)), [name for name, *_ in groups])
    axes.set(ylim=(len(groups) - 0.4, -0.6), xlabel="Contrast ratio")
    axes.tick_params(axis="y", length=0)


def contrasts(shown: list[Series]) -> Figure:
    """One series' regions, or several series' one under another."""
    rows = [
        (
            f"{series.number}: {name}" if len(shown) > 1 else name,
            kind,
            patient_contrasts(series.regions, kind),
        )
        for series in shown
        for kind, name in series.kinds.items()
    ]
    canvas, panels = new_panels(
        len(SEQUENCES), 1 + len(rows) * (0.45 if len(shown) == 1 else 0.28), sharey=True
    )
    for axes, sequence in zip(panels, SEQUENCES, strict=True):
        _strips(axes, [(name, kind, table[sequence]) for name, kind, table in rows])
        axes.set_title(sequence.upper())
    caption = (
        "Each dot is a patient and each bar a median. Cancer is typically dark on T2W and ADC, and bright "
        "on HBV."
    )
    return Figure("contrast", "Contrast by kind of region", caption, _svg(canvas, shown))


def head(series: Series) -> Figure:
    """Scores before and after the head, and which false positives it suppressed."""
    canvas, (scores, *bars) = new_panels(3)
    for label, kind, name in ((0, "benign", "No cancer"), (1, "lesion", "Cancer")):
        chosen = series.cases["label"].to_numpy() == label
        points = [series.column("score", model)[:, chosen].ravel() for model in ("bare", "model")]
        scores.plot(*points, "o", color=COLOURS[kind], ms=4.5, mew=0, alpha=0.65, label=name)
    low, high = (
        min(scores.get_xlim()[0], scores.get_ylim()[0]),
        max(scores.get_xlim()[1], scores.get_ylim()[1]),
    )
    scores.plot([low, high], [low, high], color="#c9ced4", lw=1, zorder=0)
    scores.set(title="Case scores (log-odds)", xlabel="Backbone", ylabel="Refined")
    scores.legend(loc="upper left", handletextpad=0)
    regions, groupings = suppression_groups(series)
    for axes, (name, groups) in zip(bars, groupings.items(), strict=True):
        rates = suppression_rates(groups, regions["suppressed"])
        drawn = axes.barh(range(len(rates)), rates["rate"], height=0.55, color=COLOURS["model"])
        axes.bar_label(drawn, [f"{row.suppressed} of {row.regions}" for row in rates.itertuples()], padding=4)
        axes.set_yticks(
            range(len(rates)), [str(group).replace(" to compare", "") for group in rates["group"]]
        )
        axes.set(
            title=f"By {name.split()[0]}",
            xlabel="Share suppressed",
            xlim=(0, 1.3),
            ylim=(3.6, -0.6),
            xticks=[0, 0.5, 1],
        )
        if rates.empty:
            _say_why(axes, "there are no false positives")
    caption = (
        "The head lowered the scores below the diagonal. The bars show which of the backbone's false "
        "positives it suppressed, by the likeness of their contrast to the same case's cancer and by their "
        "size."
    )
    return Figure("head", "What the head changed", caption, _svg(canvas, [series]))


def seeds(series: Series) -> Figure:
    """Each backbone's operating point, joined to that of its refined model."""
    canvas, (own, matched) = new_panels(2, 3.4)
    for measured, effect in zip(series.runs, series.head_effect_by_seed, strict=True):
        if isinstance(effect, UndefinedError):
            continue
        points = [measured.summary["models"][model] for model in series.models]
        across, up = ([point[name] for point in points] for name in ("sensitivity", "specificity"))
        for axes, xs, ys in ((own, across, up), (matched, [0, 1], effect.specificity)):
            axes.plot(xs, ys, color="#c9ced4", lw=1, zorder=0)
            axes.scatter(xs, ys, c=[COLOURS[model] for model in series.models])
            axes.annotate(measured.name, (xs[1], ys[1]), xytext=(6, -3), textcoords="offset points", size=8)
    own.set(title="At the run's threshold", xlabel="Sensitivity", ylabel="Specificity", ylim=_UNIT_RANGE)
    own.set_xlim(min(own.get_xlim()[0], 0.8), _UNIT_RANGE[1])
    matched.set(title="At matched sensitivity", ylabel="Specificity", xlim=(-0.4, 1.5), ylim=_UNIT_RANGE)
    matched.set_xticks([0, 1], list(series.models.values()))
    if not own.lines:
        _say_why(own, series.head_effect)
    caption = "A line joins each backbone (grey) to its own refined model (blue)."
    return Figure("seeds", "Seed by seed", caption, _svg(canvas, [series]))


def evidence(series: Series, rows: pd.DataFrame) -> Figure:
    """Each patient's evidence, by kind of region."""
    canvas, (axes,) = new_panels(1, 2.6)
    _strips(axes, [(name, kind, patient_evidence(rows, kind)) for kind, name in series.kinds.items()])
    axes.set(xlabel="Evidence, 1 - P(benign)", xlim=_UNIT_RANGE)
    caption = "Each dot is a patient and each bar a median."
    return Figure("evidence", "Evidence by kind of region", caption, _svg(canvas, [series]))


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
    return Figure("evidence-variants", "Error of the predicted contrasts", caption, _svg(canvas, shown))


def _errors_by_seed(axes: Axes, shown: list[Series]) -> None:
    points = [
        {
            measured.name: found["mae"]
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
