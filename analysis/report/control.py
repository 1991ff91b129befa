"""What the page's threshold control needs to count cases, and to place its points on the curves."""

from typing import Any

import numpy as np

from analysis.report.links import Linker
from analysis.report.series import MeasuredRun, Series

_LARGEST_SCORE = 1000.0
"""JSON has no infinity."""


def control_data(series: Series, links: dict[MeasuredRun, Linker]) -> dict[str, Any]:
    """The model's results under every seed, one after another. `report.js` reads them."""
    cases, candidates, maps = [], [], 0
    for measured, table in zip(series.runs, series.paired_by_run, strict=True):
        scores = np.clip(table["score"], -_LARGEST_SCORE, _LARGEST_SCORE)
        for case_id, label, score, flagged in zip(
            table.index, table["label"], scores, table["flagged"], strict=True
        ):
            case = {"id": case_id, "cancer": bool(label), "score": score, "flagged": bool(flagged)}
            cases.append(case | {"address": links[measured](case_id).address})
            if matches := measured.maps.models.get("model", {}).get(case_id):
                candidates += [(hit, confidence) for hit, confidence, _ in matches.rows]
                maps += 1
    thresholds = sorted({measured.run.threshold for measured in series.runs})
    return {
        "cases": cases,
        "candidates": candidates,
        "maps": maps,
        "seeds": series.seeds,
        "thresholds": thresholds,
    }
