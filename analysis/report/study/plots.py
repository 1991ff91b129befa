"""The figures that span many runs. Every dot is one run."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from analysis.errors import UndefinedError
from analysis.report.figures import COLOURS, Figure, new_panels, svg_of
from analysis.report.study import evidence
from analysis.report.study.observations import Job, defined, distinct, finished, grouped
from analysis.report.study.refinement import Effects

_RECIPE_COLOURS = (COLOURS["model"], "#7d4fb0", COLOURS["benign"])
_KINDS = {"lesion": "Lesion", "false_positive": "False positive", "benign": "Benign mirror"}


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f5f6f8", lw=0, zorder=0)


def _legend(axes: Axes, colours: dict[str, str]) -> None:
    handles = [axes.plot([], [], "o", color=colour)[0] for colour in colours.values()]
    axes.figure.legend(
        handles, list(colours), loc="outside lower center", ncols=len(colours), handletextpad=0
    )


def gains(effects: Effects, heads: Sequence[Job], synthetic: bool) -> list[Figure]:
    """Each setting's gain, and each fold's when there are several."""
    if not finished(heads):
        return []
    rows = grouped(heads, lambda job: job.setting)
    folds = grouped(
        (job for job in heads if job.held_out and job.ideal), lambda job: f"Held out, fold {job.fold}"
    )
    if len(folds) > 1:
        rows = dict(list(rows.items())[:1]) | folds | rows
    recipes = distinct(heads, "head_name")
    colours = {name: _RECIPE_COLOURS[place % len(_RECIPE_COLOURS)] for place, name in enumerate(recipes)}
    canvas, panels = new_panels(2, 1.4 + len(rows) * (0.14 + 0.12 * len(recipes)), sharex=True, sharey=True)
    for row, jobs in enumerate(rows.values()):
        for recipe, group in grouped(jobs, lambda job: job.head_name).items():
            if isinstance(effect := effects.over_backbone(group).effect, UndefinedError):
                continue
            height, colour = row - 0.4 + 0.8 * (recipes.index(recipe) + 0.5) / len(recipes), colours[recipe]
            for axes, change in zip(
                panels, (effect.stored_specificity, effect.matched_specificity), strict=True
            ):
                points = change.by_run
                axes.plot(points, np.full(len(points), height), "o", color=colour, ms=4, mew=0, alpha=0.35)
                axes.plot(points.mean(), height, "D", color=colour, ms=6, mec="white", mew=0.6, zorder=3)
                if change.estimate:
                    axes.hlines(height, change.estimate.low, change.estimate.high, color=colour, lw=1.6)
    for axes, title in zip(panels, ("At the stored threshold", "At matched sensitivity"), strict=True):
        _name_rows(axes, list(rows))
        axes.axvline(0, color="#9aa3ad", lw=1, zorder=1)
        axes.set(title=title, xlabel="Gain in specificity")
    low, high = panels[0].get_xlim()
    panels[0].set_xlim(min(low, -0.02), max(high, 0.02))
    _legend(panels[0], {f"{name} recipe": colour for name, colour in colours.items()})
    caption = (
        "Each dot is a head less its own backbone. Diamonds are means, and lines their 95% intervals over "
        "patients. Moving the threshold gains nothing in the right panel."
    )
    return [Figure("gains", "Gain in specificity", caption, svg_of(canvas, synthetic))]


def evidence_levels(jobs: Sequence[Job], synthetic: bool) -> list[Figure]:
    """Each run's mean evidence, by backbone and by scenario."""
    splits = {
        "By backbone": grouped(evidence.across_backbones(jobs), lambda job: str(job.backbone)),
        "By scenario": grouped(evidence.across_scenarios(jobs), lambda job: str(job.scenario)),
    }
    shown = {title: groups for title, groups in splits.items() if any(map(finished, groups.values()))}
    if not shown:
        return []
    canvas, panels = new_panels(len(shown), 1.4 + 0.38 * max(map(len, shown.values())), sharex=True)
    for axes, (title, groups) in zip(panels, shown.items(), strict=True):
        for row, group in enumerate(groups.values()):
            for offset, kind in zip((-0.22, 0, 0.22), _KINDS, strict=True):
                points = defined(evidence.values(group, f"evidence_{kind}"))
                axes.plot(
                    points, [row + offset] * len(points), "o", color=COLOURS[kind], ms=5, mew=0, alpha=0.6
                )
        _name_rows(axes, list(groups))
        axes.set(title=title, xlabel="Mean evidence, 1 - P(benign)", xlim=(-0.03, 1.03))
    _legend(panels[0], {name: COLOURS[kind] for kind, name in _KINDS.items()})
    caption = "Each dot is one run's mean over its held-out patients. The head never saw a false positive."
    return [Figure("evidence", "Evidence by kind of region", caption, svg_of(canvas, synthetic))]
