"""The report's figures. Every point drawn is a measured one."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from analysis import metrics, picai
from analysis.errors import UndefinedError, attempt
from analysis.prepared import SEQUENCES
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
UNIT_RANGE = (-0.03, 1.03)


@dataclass(frozen=True)
class Figure:
    """An SVG picture. `name` is its file's stem."""

    name: str
    title: str
    caption: str
    svg: str
    panels: Sequence[dict[str, list[float]]] = ()
    """For each panel, the slope and intercept that take `x` and `y` to shares of the picture's size."""
    control: dict[str, Any] | None = None
    """The data of a threshold control that moves a point on each of the `panels`."""


def styled() -> Any:
    """The context in which to draw."""
    return mpl.rc_context(_STYLE)


def new_panels(count: int, height: float = 3.2, **shared: Any) -> tuple[Canvas, list[Axes]]:
    """A canvas as wide as the page, with a row of axes."""
    canvas = Canvas(figsize=(10, height), layout="constrained")
    return canvas, list(canvas.subplots(1, count, squeeze=False, **shared)[0])


def series_svg(canvas: Canvas, shown: list[Series]) -> str:
    """`svg_of` a canvas that shows these series."""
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
        line: dict[str, Any] = {"color": COLOURS[model], "lw": 1.8 if series.seeds == 1 else 1.1}
        for seed, predictions in enumerate(series.predictions(model)):
            scored = predictions.cases
            curve = attempt(metrics.operating_curve, scored["score"], scored["label"])
            if not isinstance(curve, UndefinedError):
                cases.plot(curve["specificity"], curve["sensitivity"], label=None if seed else name, **line)
                point = [
                    rate(scored["flagged"], scored["label"])
                    for rate in (metrics.specificity, metrics.sensitivity)
                ]
                cases.plot(*point, "o", color=COLOURS[model], mec="white", ms=8, zorder=3)
            froc = attempt(picai.froc, list(predictions.maps.values()))
            if not isinstance(froc, UndefinedError):
                rates, found = [0, *froc["false_positives_per_case"]], [0, *froc["lesion_sensitivity"]]
                lesions.plot([*rates, max(rates[-1], 1)], [*found, found[-1]], drawstyle="steps-post", **line)
    cases.set(
        title="Cases", xlabel="Specificity", ylabel="Sensitivity", xlim=UNIT_RANGE[::-1], ylim=UNIT_RANGE
    )
    lesions.set(
        title="Lesions", xlabel="Unmatched candidates per case", ylabel="Lesions found", ylim=UNIT_RANGE
    )
    for axes, last in ((cases, curve), (lesions, froc)):
        if not axes.lines:
            _say_why(axes, last)
    if cases.lines and series.refined:
        cases.legend(loc="lower right")
    caption = (
        f"Exact ROC and FROC curves{', one for each seed' * (series.seeds > 1)}. Dots mark "
        f"{series.threshold_words}, and rings the threshold chosen here."
    )
    svg = series_svg(canvas, [series])  # This settles the layout.
    return Figure("curves", "Operating curves", caption, svg, [_placement(cases), _placement(lesions)])


def _placement(axes: Axes) -> dict[str, list[float]]:
    origin, unit = (axes.transData + axes.figure.transFigure.inverted()).transform([(0, 0), (1, 1)]).round(6)
    return {name: [unit[axis] - origin[axis], origin[axis]] for axis, name in enumerate("xy")}


def strips(axes: Axes, groups: list[tuple[str, str, pd.Series]]) -> None:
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
        strips(axes, [(name, kind, table[sequence]) for name, kind, table in rows])
        axes.set_title(sequence.upper())
    caption = (
        "Each dot is a patient and each bar a median. Cancer is typically dark on T2W and ADC, and bright "
        "on HBV."
    )
    return Figure("contrast", "Contrast by kind of region", caption, series_svg(canvas, shown))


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
    return Figure("head", "What the head changed", caption, series_svg(canvas, [series]))


def seeds(series: Series) -> Figure:
    """Each backbone's operating point, joined to that of its refined model."""
    canvas, (own, matched) = new_panels(2, 3.4)
    for name, effect in zip(series.seed_names, series.head_effect_by_seed, strict=True):
        if isinstance(effect, UndefinedError):
            continue
        across, up = effect.stored_sensitivity.means, effect.stored_specificity.means
        for axes, xs, ys in ((own, across, up), (matched, [0, 1], effect.specificity)):
            axes.plot(xs, ys, color="#c9ced4", lw=1, zorder=0)
            axes.scatter(xs, ys, c=[COLOURS[model] for model in series.models])
            axes.annotate(name, (xs[1], ys[1]), xytext=(6, -3), textcoords="offset points", size=8)
    own.set(title="At the run's threshold", xlabel="Sensitivity", ylabel="Specificity", ylim=UNIT_RANGE)
    own.set_xlim(min(own.get_xlim()[0], 0.8), UNIT_RANGE[1])
    matched.set(title="At matched sensitivity", ylabel="Specificity", xlim=(-0.4, 1.5), ylim=UNIT_RANGE)
    matched.set_xticks([0, 1], list(series.models.values()))
    if not own.lines:
        _say_why(own, series.head_effect)
    caption = "A line joins each backbone (grey) to its own refined model (blue)."
    return Figure("seeds", "Seed by seed", caption, series_svg(canvas, [series]))
