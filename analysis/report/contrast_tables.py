"""Tables on what the false positives look like."""

from typing import Any

from analysis.errors import UndefinedError, attempt
from analysis.prepared import SEQUENCES
from analysis.region_table import FALSE_POSITIVE_KINDS
from analysis.report.series import Series
from analysis.report.table import P, Table
from analysis.resemblance import ALL_SEQUENCES, paired_contrast, patient_contrasts


def contrast(series: Series) -> Table:
    """The median patient's ratios for each kind of region."""
    rows = []
    for kind, name in series.kinds.items():
        regions = series.regions[series.regions["region"] == kind]
        patients = patient_contrasts(regions, kind)
        counts = {
            "Regions": len(regions),
            "Without a ratio": int((regions["note"] != "").sum()),
            "Patients": len(patients),
        }
        medians = {
            sequence.upper(): patients[sequence].median()
            if patients[sequence].count()
            else UndefinedError("no region of that kind has a ratio")
            for sequence in SEQUENCES
        }
        rows.append({"Region": name} | counts | medians)
    caption = (
        "The median patient's ratio: -0.2 is 20% darker than the gland within 5 mm. A region more than 5 mm "
        "outside the gland has an empty ring, and so no ratio."
    )
    seeds = " Regions are counted once for each seed." if series.seeds > 1 else ""
    return Table(
        "contrast", "Contrast with the surrounding gland", f"{caption} {series.outline_caption}{seeds}", rows
    )


def resemblance(series: Series) -> Table:
    """How much nearer cancer than benign tissue the false positives are."""
    rows: list[dict[str, Any]] = []
    for model, result in series.resemblance.items():
        named = {"Region": series.kinds[FALSE_POSITIVE_KINDS[model]]}
        if isinstance(result, UndefinedError):
            rows.append(named | {"Sequence": "All together", "Nearer cancer by": result})
            continue
        for sequence, margin in result.items():
            name = "All together" if sequence == ALL_SEQUENCES else sequence.upper()
            rows.append(named | {"Sequence": name, "Nearer cancer by": margin, "p": P(margin.p)})
    caption = (
        "The false positives' distance from the benign mirrors, less their distance from the lesions, with "
        "its 95% interval. Above zero is nearer cancer. All together is in standard deviations."
    )
    return Table(
        "resemblance", "Nearer cancer or nearer benign?", f"{caption} {series.outline_caption}", rows
    )


def paired_tests(series: Series) -> Table:
    """Kinds of region against each other, within patients."""
    suspects = [FALSE_POSITIVE_KINDS[model] for model in series.models]
    pairs = [(kind, other) for kind in suspects for other in ("lesion", "benign", "control")]
    rows: list[dict[str, Any]] = []
    for first, second in [("lesion", "benign"), *pairs]:
        named = {"Region": series.kinds[first], "Against": series.kinds[second]}
        results = {
            name.upper(): attempt(paired_contrast, series.regions, first, second, name) for name in SEQUENCES
        }
        if all(isinstance(result, UndefinedError) for result in results.values()):
            results = {"All": results["T2W"]}
        for sequence, result in results.items():
            cells: dict[str, Any] = {"Patients": None, "Mean difference": result}
            if not isinstance(result, UndefinedError):
                cells = {"Patients": result.patients, "Mean difference": result.difference}
                cells |= {"Effect size": result.effect_size, "Wilcoxon p": P(result.wilcoxon_p)}
            rows.append(named | {"Sequence": sequence} | cells)
    caption = (
        "Patients who have both kinds of region. The effect size is the rank-biserial correlation, from -1 "
        "to +1. Intervals are 95%, and p is not corrected for the number of tests."
    )
    return Table("paired-tests", "Within the same patient", f"{caption} {series.outline_caption}", rows)
