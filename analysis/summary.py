"""A run's headline metrics, as `metrics.json` and as a table for the console."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from analysis import evidence_metrics, metrics, picai
from analysis.errors import UndefinedError, attempt
from analysis.evidence import TARGETS
from analysis.files import write_json
from analysis.masks import bounding_box, mask_dice
from analysis.prepared import PreparedStudy
from analysis.regions import lesions
from analysis.run import Run
from analysis.run_folder import CALIBRATED, UNKNOWN
from analysis.run_header import IMPORTED

METRIC_NAMES = {
    "case_auroc": "Case AUROC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "picai_auroc": "PI-CAI AUROC",
    "picai_ap": "PI-CAI AP",
    "picai_score": "PI-CAI score",
    "dice": "Dice on positives",
}
_CAVEATS = {
    "failed": "Cases that failed, left out of every metric",
    "unlabelled": "Cases without a label, left out of every metric",
    "seen": "Cases whose patient trained or tuned these weights, left out of every metric",
    "calibrated": "Cases that calibrated the threshold, which makes sensitivity optimistic",
    "unchecked": "Cases that could not be checked against the patients that trained these weights",
    "missing_sequences": "Cases scored without HBV or ADC, at a threshold meant for all three sequences",
    "computed_hbv": "Cases whose HBV was computed, and not the scanner's",
    "computed_adc": "Cases whose ADC was computed, and not the scanner's",
    "positive_without_mask": "Positives without a lesion mask, left out of Dice, PI-CAI metrics and regions",
    "lesions_outside_field": "Lesions outside the field that the model saw, counted as misses",
    "lesions_partly_outside_field": "Lesions partly outside the field",
}


@dataclass
class MapResults:
    """What a run's maps show against the uncropped lesion masks, by model."""

    matches: dict[str, list[picai.CaseMatches]]
    dice: dict[str, list[float]]
    shares_in_field: list[float] = field(default_factory=list)
    positive_without_mask: int = 0


def summarise_run(folder: Path) -> dict[str, Any]:
    """Write `metrics.json` into a run folder, and return its content."""
    run = Run.load(folder)
    summary = summarise(run, score_maps(run))
    write_json(run.folder / "metrics.json", summary)
    return summary


def score_maps(run: Run) -> MapResults:
    """Match each scored case's maps to its lesions."""
    results = MapResults({model: [] for model in run.models}, {model: [] for model in run.models})
    for case_id in run.scored.index:
        study = run.study(case_id)
        lesion = study.scan_lesion()
        if lesion is None:
            if run.cases.loc[case_id, "label"]:
                results.positive_without_mask += 1
                continue
            lesion = np.zeros(study.scan_grid.shape, dtype=bool)
        if run.header.kind != IMPORTED:
            results.shares_in_field += _shares_in_field(study, lesion)
        for model in run.models:
            probability = run.probability(case_id, model)
            box = bounding_box((probability != 0) | lesion)  # Most of a large scan lies outside the field.
            probability, truth = probability[box], lesion[box]
            results.matches[model].append(picai.match_lesions(probability, truth))
            if truth.any():
                found = probability > np.float64(run.outline_threshold(model))
                results.dice[model].append(mask_dice(found, truth))
    return results


def _shares_in_field(study: PreparedStudy, scan_lesion: np.ndarray) -> list[float]:
    """For each lesion, the share of it that the model was shown."""
    return [
        float(
            study.scan_grid.cropped(lesion.box)
            .take(study.inside, study.grid, nearest=True)[lesion.mask]
            .mean()
        )
        for lesion in lesions(scan_lesion)
    ]


def summarise(run: Run, maps: MapResults) -> dict[str, Any]:
    """The content of `metrics.json`."""
    processed, scored = run.cases["status"] == "ok", run.scored
    labels, unlabelled = scored["label"], int((processed & run.cases["label"].isna()).sum())
    summary = {
        "threshold": run.threshold,
        "bare_threshold": run.bare_threshold,
        "dice_threshold": run.outline_threshold(),
        "extraction": picai.EXTRACTION,
        "phantom": run.phantom,
        "demo_weights": run.header.demo_weights,
        "counts": {
            "cases": len(run.cases),
            "positive": int((labels == 1).sum()),
            "negative": int((labels == 0).sum()),
            "failed": int((~processed).sum()),
            "unlabelled": unlabelled,
            "seen": int(processed.sum()) - unlabelled - len(labels),
            "calibrated": int((scored["seen"] == CALIBRATED).sum()),
            "unchecked": int((scored["seen"] == UNKNOWN).sum()),
            "missing_sequences": int((run.cases["missing_sequences"][processed] != "").sum()),
            **{
                f"computed_{name}": int(run.cases["computed_sequences"].str.contains(name).sum())
                for name in ("hbv", "adc")
            },
            "positive_without_mask": maps.positive_without_mask,
            "lesions": sum(case.lesions for case in maps.matches["model"]),
            "lesions_outside_field": sum(share == 0 for share in maps.shares_in_field),
            "lesions_partly_outside_field": sum(0 < share < 1 for share in maps.shares_in_field),
        },
        "models": {model: _model_metrics(run, maps, model) for model in run.models},
    }
    if (rows := run.evidence()) is not None:
        counts = {"variant": run.header.variant, "counts": evidence_metrics.evidence_counts(rows)}
        summary["evidence"] = counts | _with_reasons(evidence_metrics.evidence_metrics(rows))
    return summary


def _model_metrics(run: Run, maps: MapResults, model: str) -> dict[str, Any]:
    cases, prefix, matches = run.scored, run.models[model], maps.matches[model]
    results = {
        "case_auroc": attempt(metrics.auroc, cases[f"{prefix}score"], cases["label"]),
        "sensitivity": attempt(metrics.sensitivity, cases[f"{prefix}flagged"], cases["label"]),
        "specificity": attempt(metrics.specificity, cases[f"{prefix}flagged"], cases["label"]),
        "picai_auroc": attempt(picai.picai_auroc, matches),
        "picai_ap": attempt(picai.average_precision, matches),
        "picai_score": attempt(picai.picai_score, matches),
        "dice": attempt(_mean_dice, maps.dice[model]),
    }
    return _with_reasons(results)


def _with_reasons(results: dict[str, Any]) -> dict[str, Any]:
    """Each metric's value, or `None` with the reason under "undefined"."""
    reasons = {name: str(value) for name, value in results.items() if isinstance(value, UndefinedError)}
    return results | dict.fromkeys(reasons) | {"undefined": reasons}


def _mean_dice(values: list[float]) -> float:
    if not values:
        raise UndefinedError("there are no outlined lesions")
    return float(np.mean(values))


def caveats(counts: dict[str, int]) -> list[str]:
    """What the metrics leave out, in plain words."""
    return [f"{words}: {counts[name]}." for name, words in _CAVEATS.items() if counts.get(name)]


def _cell(value: float | bool | None) -> str:
    if isinstance(value, float):
        return f"{value:11.3f}"
    return f"{'undefined' if value is None else 'yes' if value else 'no':>11}"


def _evidence_lines(evidence: dict[str, Any]) -> list[str]:
    counts = evidence["counts"]
    lines = [
        f"Evidence ({evidence['variant']}) on {counts['lesion']} lesions, {counts['benign']} benign regions "
        f"and {counts['false_positive']} false positives",
        f"{'MAE':>29}{'R-squared':>11}",
    ]
    for name in TARGETS:
        cells = _cell(evidence[f"mae_{name}"]) + _cell(evidence[f"r2_{name}"])
        lines.append(f"{evidence_metrics.target_name(name):18}{cells}")
    for name, words in evidence_metrics.METRIC_NAMES.items():
        reason = evidence["undefined"].get(name)
        lines.append(f"{words:42}{_cell(evidence[name])}" + (f"  ({reason})" if reason else ""))
    if counts["ungraded_lesions"]:
        lines.append(
            f"Lesions of unknown grade, which either cancer class meets: {counts['ungraded_lesions']}."
        )
    return lines


def thresholds_in_words(threshold: float, bare_threshold: float) -> str:
    """The model's, and its backbone's where that differs."""
    return f"{threshold:.4g}" + (
        f" ({bare_threshold:.4g} for the backbone)" if bare_threshold != threshold else ""
    )


def format_summary(summary: dict[str, Any]) -> str:
    """`metrics.json` as a table for the console."""
    counts, models = summary["counts"], summary["models"]
    headings = {"bare": "backbone", "model": "refined"} if "bare" in models else {"model": "model"}
    lines = [
        f"{counts['positive']} positive and {counts['negative']} negative cases, "
        f"threshold {thresholds_in_words(summary['threshold'], summary['bare_threshold'])}",
        " " * 18 + "".join(f"{heading:>11}" for heading in headings.values()),
    ]
    for metric, name in METRIC_NAMES.items():
        values = [models[model][metric] for model in headings]
        cells = "".join(map(_cell, values))
        reason = models["model"]["undefined"].get(metric)
        lines.append(f"{name:18}{cells}" + (f"  ({reason})" if reason else ""))
    if "evidence" in summary:
        lines += _evidence_lines(summary["evidence"])
    lines += caveats(counts)
    if summary["phantom"]:
        lines.append("Measured on synthetic phantoms: not a clinical result.")
    elif summary["demo_weights"]:
        lines.append("The weights were trained on synthetic phantoms: not a clinical result.")
    return "\n".join(lines)
