"""The clinical questions: the model beside the radiologist, with PSA density, and as a guide to biopsy."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from analysis import clinical
from analysis.clinical_columns import NAMES
from analysis.errors import UndefinedError, attempt
from analysis.metrics import operating_curve
from analysis.report.answers import Answer, change_in_words, side
from analysis.report.clinic import BIOPSY_BIAS, COMBINED, MODEL, PIRADS_CUTS, Clinic
from analysis.report.figures import COLOURS, UNIT_RANGE, Figure, new_panels, svg_of
from analysis.report.series import Series
from analysis.report.table import Probability, Table

_RISKS = np.arange(2, 51) / 100
_RISKS_IN_TABLE = (0.05, 0.1, 0.2, 0.3)
_MOST_MISSED = 40.0
"""Per cent. No one would choose a rule beyond it, so the figure stops there unless a usual one does."""
_LINE_COLOURS = {MODEL: COLOURS["model"], COMBINED: "#7d4fb0", NAMES["psad"]: COLOURS["benign"]}
_RULE_STYLES = (("#c2364b", "o"), ("#e08a00", "s"), ("#1b8a78", "^"), ("#a8752a", "D"))


def clinical_questions(series: Series) -> tuple[list[Answer], list[Table | Figure]]:
    """The opening answer and the section's items, as far as the manifest's columns allow."""
    answers: list[Answer] = []
    items: list[Table | Figure] = []
    read, measured, both = (Clinic.of(series, *names) for names in (["pirads"], ["psad"], ["pirads", "psad"]))
    if read:
        items += [*_reader_figure(read, series), _reader_table(read)]
        answers += _reader_answer(read)
    if both:
        items.append(_auroc_table(read, measured))
        if not isinstance(attempt(clinical.class_patients, both.cases), UndefinedError):
            items += [_biopsy_figure(both, series), _biopsy_table(both, series), _benefit_table(both)]
    return answers, items


def _reader_answer(clinic: Clinic) -> list[Answer]:
    if isinstance(point := clinic.reader_points[PIRADS_CUTS[0]], UndefinedError):
        return []
    verdict, tone = {
        1: ("It clears more men without cancer", "good"),
        -1: ("It clears fewer men without cancer", "bad"),
        0: ("No clear difference", "unsure"),
    }[side(point.difference)]
    detail = (
        f"At PI-RADS 3 or more the radiologist finds {point.sensitivity.value:.0%} of the cancers and clears "
        f"{point.specificity.value:.0%} of the other cases. Set to find as many, the model clears "
        f"{point.model_specificity.value:.0%}. {change_in_words(point.difference)} PI-RADS decided who was "
        "biopsied, which favours the radiologist."
    )
    return [Answer("How does it compare with the radiologist?", verdict, detail, tone)]


def _reader_table(clinic: Clinic) -> Table:
    rows, labels = [], clinic.labels
    for cut, point in clinic.reader_points.items():
        positive = clinic.values["pirads"] >= cut
        row: dict[str, Any] = {"PI-RADS": f"{cut} or more" if cut < 5 else "5"}
        row["Cancers flagged"] = int((positive & (labels == 1)).sum())
        row["Others cleared"] = int((~positive & (labels == 0)).sum())
        if isinstance(point, UndefinedError):
            row["Model's specificity"] = point
        else:
            row |= {
                "Sensitivity": point.sensitivity,
                "Specificity": point.specificity,
                "Model's threshold": Probability(special.expit(point.model_cut)),
                "Model's sensitivity": point.model_sensitivity,
                "Model's specificity": point.model_specificity,
                "Model less radiologist": point.difference,
            }
        rows.append(row)
    caption = (
        f"{clinic.basis} The model's threshold is the most specific that finds as many cancers, picked "
        f"afresh in each resample of patients. Brackets are 95% intervals. {BIOPSY_BIAS}"
    )
    return Table("radiologist", "The model at the radiologist's sensitivity", caption, rows)


def _reader_figure(clinic: Clinic, series: Series) -> list[Figure]:
    points = {cut: p for cut, p in clinic.reader_points.items() if not isinstance(p, UndefinedError)}
    if not points:
        return []
    canvas, (axes,) = new_panels(1, 3.8)
    for seed, scores in enumerate(clinic.scores):
        curve, label = operating_curve(scores, clinic.labels), None if seed else MODEL
        axes.plot(curve["specificity"], curve["sensitivity"], color=COLOURS["model"], label=label)
    for (cut, point), (colour, marker) in zip(points.items(), _RULE_STYLES, strict=False):
        across, up = point.specificity, point.sensitivity
        axes.hlines(up.value, across.low, across.high, color=colour, lw=1)
        axes.vlines(across.value, up.low, up.high, color=colour, lw=1)
        label = f"Radiologist, PI-RADS {cut}" + " or more" * (cut < 5)
        axes.plot(across.value, up.value, marker, color=colour, label=label)
    axes.set(xlabel="Specificity", ylabel="Sensitivity", xlim=UNIT_RANGE[::-1], ylim=UNIT_RANGE, aspect=1)
    axes.legend(loc="lower left", bbox_to_anchor=(1, 0))
    caption = f"{clinic.basis} Crosses are 95% intervals. A point above the curve is ahead of the model."
    return [
        Figure(
            "radiologist", "The radiologist on the model's curve", caption, svg_of(canvas, series.synthetic)
        )
    ]


def _auroc_table(read: Clinic | None, measured: Clinic | None) -> Table:
    def row(clinic: Clinic, name: str, values: Any) -> dict[str, Any]:
        results = attempt(lambda: clinical.aurocs(clinic.cases, clinic.scores, values()))
        cells: Any = [results] * 3 if isinstance(results, UndefinedError) else results
        named = {"Predictor": name, "Cases": len(clinic.cases)}
        return named | {"AUROC": cells[1], "The model's": cells[0], "Predictor less model": cells[2]}

    rows = [row(read, NAMES["pirads"], lambda: read.values["pirads"])] if read else []
    if measured:
        rows.append(row(measured, NAMES["psad"], lambda: measured.values["psad"]))
        rows.append(row(measured, COMBINED, lambda: measured.risks[COMBINED]))
    caption = (
        "Each on the cases that have its value, with 95% intervals by patient. AUROC needs no threshold. The "
        f"combination is a logistic regression, cross-validated by patient in {clinical.FOLDS} folds."
    )
    caption += measured.density_note if measured else ""
    return Table("clinical-auroc", "Beside PI-RADS and PSA density", caption, rows)


def _biopsy_table(clinic: Clinic, series: Series) -> Table:
    rules = {"Everyone": np.ones(len(clinic.cases), dtype=bool)} | clinic.usual_rules
    rules["Flagged by the model"] = clinic.flagged
    if (pirads := clinic.values.get("pirads")) is not None:
        rules["PI-RADS 4 or more, or 3 and flagged"] = (pirads >= 4) | ((pirads == 3) & clinic.flagged)
    name, risks = list(clinic.risks.items())[-1]
    rules |= {f"{name}: risk {risk:.0%} or more": risks >= risk for risk in _RISKS_IN_TABLE}
    rows = []
    for rule, biopsied in rules.items():
        avoided, missed = clinical.biopsy_counts(biopsied, clinic.labels)
        cells = {"Biopsies avoided": round(avoided), "Share of biopsies": avoided / len(clinic.cases)}
        cells |= {"Cancers missed": round(missed), "Share of cancers": missed / clinic.labels.sum()}
        rows.append({"Who is biopsied": rule} | cells)
    caption = f"{clinic.basis} The model flags at {series.threshold_words}. Risks are cross-validated."
    caption += " Counts are rounded means over seeds." * (series.seeds > 1)
    return Table("biopsies", "Biopsies avoided against cancers missed", caption, rows)


def _net_benefits(clinic: Clinic, risks: Any) -> dict[str, list[float]]:
    fixed = {"Everyone": np.ones(len(clinic.cases))} | clinic.usual_rules
    curves = {
        name: [clinical.net_benefit(biopsied, clinic.labels, risk) for risk in risks]
        for name, biopsied in fixed.items()
    }
    return curves | {
        name: [clinical.net_benefit(estimated >= risk, clinic.labels, risk) for risk in risks]
        for name, estimated in clinic.risks.items()
    }


def _benefit_table(clinic: Clinic) -> Table:
    rows = [
        {"Who is biopsied": name + ", by risk" * (name in clinic.risks)}
        | {f"At {risk:.0%}": benefit for risk, benefit in zip(_RISKS_IN_TABLE, benefits, strict=True)}
        for name, benefits in _net_benefits(clinic, _RISKS_IN_TABLE).items()
    ]
    caption = "The decision curve's values, at the risks of cancer above which a man would choose a biopsy."
    return Table("net-benefit", "Net benefit", caption, rows)


def _biopsy_figure(clinic: Clinic, series: Series) -> Figure:
    canvas, (trade, decision) = new_panels(2, 4.4)
    _draw_trade(trade, clinic)
    colours = {name: colour for name, (colour, _) in zip(clinic.usual_rules, _RULE_STYLES, strict=False)}
    colours |= _LINE_COLOURS | {"Everyone": COLOURS["bare"]}
    for name, benefits in _net_benefits(clinic, _RISKS).items():
        line: dict[str, Any] = {"lw": 1.8} if name in clinic.risks else {"lw": 1, "ls": "--"}
        decision.plot(
            100 * _RISKS, benefits, color=colours[name], label=name if name == "Everyone" else None, **line
        )
    decision.axhline(0, color="#1b232c", lw=0.8, label="No one")
    decision.set(title="Decision curve", xlabel="Risk above which to biopsy, %", ylabel="Net benefit")
    decision.set_ylim(np.multiply(clinic.labels.mean(), (-0.15, 1.08)).tolist())
    canvas.legend(loc="outside lower center", ncols=3)
    caption = (
        f"{clinic.basis} Left: lower and further right is better. Right: higher is better; net benefit is "
        "cancers found per man, less needless biopsies weighed at the odds of that risk. Solid lines use "
        "cross-validated risks, and hold for this cohort's share of cancers."
    )
    return Figure("biopsies", "Whom to biopsy", caption, svg_of(canvas, series.synthetic))


def _draw_trade(axes: Axes, clinic: Clinic) -> None:
    labels, highest = clinic.labels, _MOST_MISSED
    for name, seeds in clinic.risks.items():
        for seed, risks in enumerate(seeds):
            curve = operating_curve(risks, labels)
            missed = 1 - curve["sensitivity"]
            avoided = missed * labels.mean() + curve["specificity"] * (1 - labels.mean())
            axes.plot(100 * avoided, 100 * missed, color=_LINE_COLOURS[name], label=None if seed else name)
    for (name, biopsied), (colour, marker) in zip(clinic.usual_rules.items(), _RULE_STYLES, strict=False):
        counts = np.divide(clinical.biopsy_counts(biopsied, labels), (len(labels), labels.sum()))
        axes.plot(*100 * counts, marker, color=colour, mec="white", ms=8, label=name)
        highest = max(highest, 100 * counts[1] + 5)
    axes.set_ylim(-1, highest)
    axes.set(title="Biopsies against cancers", xlabel="Biopsies avoided, %", ylabel="Cancers missed, %")
