"""What training draws: its curves, and a few of the tune set's predictions."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from analysis.files import written_whole
from analysis.key_images import grey_levels, view_through
from analysis.masks import Region, numbered
from analysis.prepared import SEQUENCES
from analysis.regions import lesions
from analysis.verdict import Verdict

_TRUTH, _FOUND = "#00e676", "#ffc400"


def draw_curves(path: Path, table: pd.DataFrame) -> None:
    """`table` is `metrics.csv`, indexed by epoch."""
    figure = Figure(figsize=(9, 3.4))
    losses = table.filter(["loss", "tune_loss"])
    metrics = table.filter(["tune_auroc", "tune_dice", "tune_sensitivity", "tune_specificity", "tune_mae"])
    for axes, columns in zip(figure.subplots(1, 2), (losses, metrics), strict=True):
        for name, values in columns.items():
            axes.plot(values.dropna(), marker=".", label=str(name).replace("_", " "))
        axes.set_xlabel("Epoch")
        axes.locator_params(axis="x", integer=True)
        if len(columns.columns):
            axes.legend(frameon=False)
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.15, top=0.95)
    _save(figure, path)


def draw_samples(path: Path, samples: Mapping[str, Verdict], epoch: int) -> None:
    """A column for each case id, on a slice through its largest lesion, or else its strongest finding."""
    figure = Figure(figsize=(max(6, 2.2 * len(samples)), 7.2))
    grid = figure.subplots(len(SEQUENCES), len(samples), squeeze=False)
    for column, (case_id, verdict) in zip(grid.T, samples.items(), strict=True):
        study = verdict.study
        truth = [] if study.lesion is None else sorted(lesions(study.lesion), key=lambda part: -part.size)
        view = view_through(study, [*truth, *verdict.regions, Region.of(study.gland)][0])
        outlines = {_TRUTH: truth, _FOUND: verdict.regions}
        column[0].set_title(f"{case_id}\nscore {verdict.score:.1f}", fontsize=9, parse_math=False)
        for axes, name in zip(column, SEQUENCES, strict=True):
            axes.set_axis_off()
            if name in study.signal:
                axes.imshow(grey_levels(name, study.signal[name][view]), cmap="gray", vmin=0, vmax=255)
                for colour, regions in outlines.items():
                    if (mask := numbered(regions, study.grid.shape)[view] > 0).any():
                        axes.contour(mask, [0.5], colors=colour, linewidths=1)
    kind = "Phantoms" if any(verdict.study.phantom for verdict in samples.values()) else "Tune studies"
    figure.suptitle(f"{kind} at epoch {epoch}: T2W, HBV and ADC. Lesions green, findings amber", fontsize=10)
    figure.subplots_adjust(left=0.01, right=0.99, bottom=0.01, top=0.88, wspace=0.03, hspace=0.03)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with written_whole(path) as scratch:
        figure.savefig(scratch, dpi=90)
