"""Tables on the evidence head."""

from typing import Any

from analysis.errors import UndefinedError
from analysis.evidence import TARGETS, VARIANTS
from analysis.evidence_metrics import METRIC_NAMES, target_name
from analysis.report.series import Series, same_cohort
from analysis.report.table import OverSeeds, Table, over_seeds


def by_variant(everything: list[Series]) -> list[Series]:
    """Those that have evidence, from the least context to the most."""
    order = {name: place for place, name in enumerate(VARIANTS)}
    shown = [series for series in everything if series.evidence is not None]
    return sorted(shown, key=lambda series: order.get(series.variant, len(order)))


def comparable(first: Series, second: Series) -> bool:
    """Whether two results may differ in their variant, and in nothing else that bears on its error."""
    headers = first.first.header, second.first.header
    agree = len({(header.backbone, header.scenario) for header in headers}) == 1
    return agree and same_cohort(first.listed[0], second.listed[0])


def label(series: Series, shown: list[Series]) -> str:
    """The variant's name, numbered if several results are shown."""
    name = series.variant.replace("_", "-")
    return f"{series.number}: {name}" if len(shown) > 1 else name


def metric(series: Series, name: str) -> OverSeeds | UndefinedError:
    """One evidence metric over the seeds."""
    return over_seeds([seed[name] for seed in series.evidence_metrics])


def variants(shown: list[Series]) -> Table:
    """Each variant's error, as in the paper's Table 3."""
    rows = []
    for series in shown:
        mae = metric(series, "mae")
        row: dict[str, Any] = {"Variant": label(series, shown), "Seeds": series.seeds}
        row |= {"Overall MAE": mae, "Macro-F1": metric(series, "macro_f1")}
        plain = (other for other in shown if other.variant == VARIANTS[0] and comparable(other, series))
        base = next((metric(other, "mae") for other in plain if other is not series), None)
        if isinstance(base, OverSeeds) and isinstance(mae, OverSeeds) and base.mean:
            row |= {"MAE less mask-only": mae.mean - base.mean, "Relative change": mae.mean / base.mean - 1}
        rows.append(row)
    caption = (
        "On lesions and benign mirrors: the mean absolute error of the six predicted contrasts, and F1 over "
        "benign, ISUP 2 and higher grades. A variant is compared with mask-only on the same cases, backbone "
        "and scenario."
    )
    return Table("evidence-variants", "Evidence prediction", caption, rows)


def targets(series: Series) -> Table:
    """The error of each predicted contrast."""
    rows = [
        {
            "Contrast": target_name(name),
            "MAE": metric(series, f"mae_{name}"),
            "R²": metric(series, f"r2_{name}"),
        }
        for name in TARGETS
    ]
    caption = "On the lesions and benign mirrors for which that contrast can be measured."
    return Table("evidence-targets", "Each predicted contrast", caption, rows)


def by_region(series: Series) -> Table:
    """The evidence for each kind of region."""
    rows = []
    for name, words in METRIC_NAMES.items():
        seeds = [seed[name] for seed in series.evidence_metrics]
        value: Any = over_seeds(seeds)
        if all(isinstance(seed, bool) for seed in seeds):
            value = f"in {sum(seeds)} of {len(seeds)} runs"
        if name not in ("mae", "macro_f1"):
            rows.append({"Measure": words, "Value": value})
    caption = (
        "Evidence is 1 - P(benign), averaged within each patient and then over patients. The head was never "
        "shown a false positive. The last two rows compare means, and are not tests."
    )
    return Table("evidence-by-region", "Evidence against benign tissue", caption, rows)
