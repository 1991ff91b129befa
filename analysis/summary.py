"""A run's headline metrics, as `metrics.json` and as a table for the console."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from analysis import evidence_metrics, picai
from analysis.bootstrap import Interval
from analysis.decision import probability_in_words
from analysis.errors import UndefinedError
from analysis.evidence import TARGETS
from analysis.files import write_json
from analysis.map_scores import MapScores
from analysis.performance import METRIC_NAMES, Predictions, Result, performance
from analysis.run import Run
from analysis.run_folder import CALIBRATED, UNKNOWN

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


def summarise_run(folder: Path) -> dict[str, Any]:
    """Write `metrics.json` into a run folder, and return its content."""
    run = Run.load(folder)
    summary = summarise(run, MapScores.measure(run))
    write_json(run.folder / "metrics.json", summary)
    return summary


def summarise(run: Run, maps: MapScores) -> dict[str, Any]:
    """The content of `metrics.json`."""
    predictions = {
        model: Predictions.of(run.scored, prefix, maps.models.get(model, {}))
        for model, prefix in run.models.items()
    }
    results = performance({model: [predictions[model]] for model in sorted(predictions)})  # "bare" is first.
    summary = {
        "threshold": run.threshold,
        "bare_threshold": run.bare_threshold,
        "dice_threshold": run.outline_threshold(),
        "extraction": picai.EXTRACTION,
        "phantom": run.phantom,
        "demo_weights": run.header.demo_weights,
        "counts": count_cases(run, maps),
        "models": {model: _with_reasons(own.values()) for model, own in predictions.items()},
        "intervals": {model: {name: _interval(row[name]) for name in row} for model, row in results.items()},
    }
    if (rows := run.evidence()) is not None:
        counts = {"variant": run.header.variant, "counts": evidence_metrics.evidence_counts(rows)}
        summary["evidence"] = counts | _with_reasons(evidence_metrics.evidence_metrics(rows))
    return summary


def count_cases(run: Run, maps: MapScores) -> dict[str, int]:
    """The cases and lesions that the metrics rest on, and those that they leave out."""
    processed, scored = run.cases["status"] == "ok", run.scored
    labels, unlabelled = scored["label"], int((processed & run.cases["label"].isna()).sum())
    return {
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
        "lesions": sum(case.lesions for case in maps.models.get("model", {}).values()),
        "lesions_outside_field": sum(share == 0 for share in maps.shares_in_field),
        "lesions_partly_outside_field": sum(0 < share < 1 for share in maps.shares_in_field),
    }


def _interval(result: Result) -> dict[str, float] | None:
    return asdict(result) if isinstance(result, Interval) else None


def _with_reasons(results: dict[str, Any]) -> dict[str, Any]:
    """Each metric's value, or `None` with the reason under "undefined"."""
    reasons = {name: str(value) for name, value in results.items() if isinstance(value, UndefinedError)}
    return results | dict.fromkeys(reasons) | {"undefined": reasons}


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
    bare = f" ({probability_in_words(bare_threshold)} for the backbone)"
    return probability_in_words(threshold) + (bare if bare_threshold != threshold else "")


def format_summary(summary: dict[str, Any]) -> str:
    """`metrics.json` as a table for the console."""
    counts, models = summary["counts"], summary["models"]
    headings = {"bare": "backbone", "model": "refined"} if "bare" in models else {"model": "model"}
    intervals = summary["intervals"]["model"]
    lines = [
        f"{counts['positive']} positive and {counts['negative']} negative cases, "
        f"threshold {thresholds_in_words(summary['threshold'], summary['bare_threshold'])}",
        " " * 18
        + "".join(f"{heading:>11}" for heading in headings.values())
        + "   95% interval" * any(intervals.values()),
    ]
    for metric, name in METRIC_NAMES.items():
        values = [models[model][metric] for model in headings]
        cells = "".join(map(_cell, values))
        if interval := intervals[metric]:
            cells += f"   {interval['low']:.3f} to {interval['high']:.3f}"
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
