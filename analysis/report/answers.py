"""The answers in plain words with which the page opens."""

from dataclasses import dataclass

import pandas as pd

from analysis.bootstrap import Estimate, Interval
from analysis.comparison import Comparison
from analysis.errors import TooFewPatientsError, UndefinedError
from analysis.prepared import SEQUENCES
from analysis.region_table import FALSE_POSITIVE_KINDS
from analysis.report.series import Series
from analysis.report.table import counted, span_in_words
from analysis.resemblance import ALL_SEQUENCES, patient_contrasts
from analysis.suppression import GONE, KEPT, SHRUNK


@dataclass(frozen=True)
class Answer:
    """One card. Its `tone` is "good", "bad", "plain" or "unsure"."""

    question: str
    verdict: str
    detail: str
    tone: str = "unsure"


def answers(series: Series) -> list[Answer]:
    """A series' cards, in the page's order. They use no word that only this project's users know."""
    if series.cases.empty:
        return [_flagged(series)]
    return [_detection(series), *([_head(series)] if series.refined else []), false_positives(series)]


def side(estimate: Estimate) -> int:
    """+1 or -1 when the whole interval lies on that side of zero."""
    return (estimate.low > 0) - (estimate.high < 0)


def change_in_words(change: Estimate) -> str:
    """A difference of two shares, as a sentence."""
    value, low, high = (f"{100 * share:+z.1f}" for share in (change.value, change.low, change.high))
    return f"The change is {value} points, with a 95% interval from {low} to {high}."


def spelt_out(text: str) -> str:
    """For readers who do not know the abbreviation."""
    return text.replace("HBV", "high-b diffusion")


def _threshold(series: Series) -> str:
    own = span_in_words([measured.run.threshold for measured in series.runs])
    return f"A case is flagged above a probability of {own}." + " Counts are means over seeds." * (
        series.seeds > 1
    )


def _flagged(series: Series) -> Answer:
    question = "How many cases did it flag?"
    if (flagged := pd.concat(series.listed)["flagged"].dropna()).empty:
        return Answer(question, "No case was processed", "The reasons are listed below.", "bad")
    verdict = (
        f"Flagged {round(flagged.sum() / series.seeds, 1):g} of {round(len(flagged) / series.seeds, 1):g}"
    )
    detail = f"{_threshold(series)} No case is labelled and new to the model, so accuracy is unknown."
    return Answer(question, verdict, detail, "plain")


def _detection(series: Series) -> Answer:
    question = "How many cancers did it find?"
    labels, flagged = series.cases["label"].to_numpy(), series.column("flagged").mean(axis=0)
    found, alarms = (f"{round(flagged[labels == k].sum(), 1):g} of {(labels == k).sum()}" for k in (1, 0))
    detail = (
        f"It also flagged {alarms} cases without cancer." if (labels == 0).any() else "Every case has cancer."
    )
    for name in ("sensitivity", "specificity"):
        if isinstance(rate := series.performance["model"][name], Interval):
            detail += (
                f" {name.capitalize()} is {rate.value:.0%} (95% interval {rate.low:.0%} to {rate.high:.0%})."
            )
    detail += f" {_threshold(series)}"
    if not labels.any():
        return Answer(question, "No case has cancer", detail.replace("also ", ""))
    return Answer(question, f"Flagged {found} cases with cancer", detail, "plain")


def _head(series: Series) -> Answer:
    patients = series.cases.groupby("label")["patient_id"].nunique().reindex([0, 1], fill_value=0)
    basis = f"This rests on {counted(patients[1], 'patient')} with cancer and {patients[0]} without."
    return judge_head(
        "Did refining the detector help, beyond moving the threshold?", series.head_effect, basis
    )


def judge_head(question: str, result: Comparison | UndefinedError, basis: str) -> Answer:
    """The verdict on a gain in specificity at matched sensitivity. `basis` says what it rests on."""
    if isinstance(result, UndefinedError):
        return Answer(question, "Cannot tell", f"The two cannot be compared, because {result}.")
    if result.unchanged == len(result.matched_specificity.by_run):
        return Answer(
            question, "No, it changed nothing", "Every case has exactly its original score.", "plain"
        )
    reached = " and ".join(f"{rate:.0%}" for rate in result.sensitivity)
    gain, specificity = result.gain, result.specificity
    detail = (
        f"Set to find the same share of cancers (they reach {reached}), the original detector clears "
        f"{specificity[0]:.0%} of the cases without cancer and the refined one {specificity[1]:.0%}. {basis}"
    )
    if gain is None:
        return Answer(question, "Too few patients to tell", detail)
    detail += f" {change_in_words(gain)}"
    if specificity == (1, 1):
        return Answer(question, "No, there was nothing left to gain", detail, "plain")
    verdict, tone = {
        1: ("Yes", "good"),
        -1: ("No, it did worse than the original", "bad"),
        0: ("No clear gain", "unsure"),
    }[side(gain)]
    return Answer(question, verdict, detail, tone)


def false_positives(series: Series) -> Answer:
    """Whether their contrast is nearer that of cancer or of benign tissue."""
    question = "What do the false positives resemble?"
    regions, counts = series.regions, series.regions["region"].value_counts()
    levels = series.outline_words
    if all(len(measured.run.scored) == measured.counts["positive_without_mask"] for measured in series.runs):
        detail = (
            "No processed case has a lesion mask or a negative label, so no detection is known to be false."
        )
        return Answer(question, "Cannot tell", detail)
    kind = FALSE_POSITIVE_KINDS["model"]
    if kind not in counts:
        detail = (
            f"No region above a probability of {levels} lies clear of the lesions, where those are known."
        )
        return Answer(question, "There are none", detail + _changes(regions), "plain")
    owner = "The refined detector" if series.refined else "The model"
    seeds = f" over {series.seeds} seeds" if series.seeds > 1 else ""
    found = counted(counts[kind], "false-positive region")
    detail = f"{owner} has {found} above a probability of {levels}{seeds}."
    detail += _changes(regions)
    detail += _typical_contrasts(regions, kind)
    result = series.resemblance["model"]
    if isinstance(result, UndefinedError):
        heading = "Too few patients to tell" if isinstance(result, TooFewPatientsError) else "Cannot tell"
        return Answer(question, heading, f"{detail} There is no verdict, because {result}.")
    lean = side(result[ALL_SEQUENCES])
    verdict = {
        1: "Cancer, more than benign tissue",
        -1: "Benign tissue, more than cancer",
        0: "No clear lean either way",
    }
    return Answer(question, verdict[lean], detail, "plain" if lean else "unsure")


def _changes(regions: pd.DataFrame) -> str:
    """What a head did to its backbone's false positives; nothing where there were none to change."""
    fates, new = regions["fate"].value_counts(), regions["created"].sum()
    gone, shrunk, kept = (fates.get(fate, 0) for fate in (GONE, SHRUNK, KEPT))
    if not gone + shrunk + kept + new:
        return ""
    return (
        f" Of the original detector's {gone + shrunk + kept}: {gone} gone, {shrunk} shrunk and {kept} no "
        f"smaller, with {new} new."
    )


def _typical_contrasts(regions: pd.DataFrame, kind: str) -> str:
    subjects = {
        kind: "Against the gland around them, false positives",
        "lesion": "Cancers",
        "benign": "Benign regions opposite them",
    }
    text = ""
    for name, subject in subjects.items():
        patients = patient_contrasts(regions, name)
        if ratios := [f"{s.upper()} {patients[s].median():+z.0%}" for s in SEQUENCES if patients[s].count()]:
            text += f" {subject} show {', '.join(ratios)}."
    return spelt_out(text)
