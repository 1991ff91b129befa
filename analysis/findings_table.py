"""`findings.csv`: a whole run's findings, for a spreadsheet."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from analysis.evidence import CLASSES, TARGETS
from analysis.files import escape_cell, written_whole
from analysis.run import Run
from analysis.run_folder import FINDINGS_TABLE

_OF_THE_CASE = ("case_id", "patient_id", "status", "label", "flagged", "gland_ml", "psa", "psa_density")
_OF_THE_FINDING = (
    *("finding", "probability", "side", "level", "zone", "slice", "diameter_mm", "volume_mm3", "adc_mean"),
    *("share_in_gland", "x_mm", "y_mm", "z_mm"),
)
_EVIDENCE = (
    "evidence",
    *(f"probability_{name}" for name in CLASSES),
    *(f"measured_{name}" for name in TARGETS),
)
_MARKS = ("missing_sequences", "computed_sequences", "seen", "phantom", "demo_weights")


def write_findings_table(run: Run, described: Mapping[str, dict[str, Any]]) -> None:
    """A row for each finding, and one for each case that has none, so that no failed case is overlooked."""
    rows: list[dict[Any, Any]] = []
    for case in run.cases.reset_index().to_dict("records"):
        facts = described.get(case["case_id"], {})
        case |= {name: facts.get(name) for name in ("gland_ml", "psa", "psa_density")}
        shared = {name: case[name] for name in (*_OF_THE_CASE, *_MARKS)}
        findings = enumerate(facts.get("findings", ()), start=1)
        rows += [shared | _flat(finding) | {"finding": number} for number, finding in findings] or [shared]
    evidence = _EVIDENCE if any("evidence" in row for row in rows) else ()
    columns = [*_OF_THE_CASE, *_OF_THE_FINDING, *evidence, *_MARKS]
    table = pd.DataFrame([[_cell(row.get(name)) for name in columns] for row in rows], columns=columns)
    with written_whole(run.folder / FINDINGS_TABLE) as scratch:
        # Without the byte order mark, Excel reads the file in the system's old code page.
        table.to_csv(scratch, index=False, lineterminator="\r\n", encoding="utf-8-sig")


def _flat(finding: dict[str, Any]) -> dict[str, Any]:
    return {
        **finding,
        "volume_mm3": round(finding["volume_mm3"], 1),
        **dict(zip(("x_mm", "y_mm", "z_mm"), finding["centroid_lps_mm"], strict=True)),
        **{f"probability_{name}": value for name, value in (finding.get("class_probability") or {}).items()},
        **{f"measured_{name}": value for name, value in (finding.get("measured_contrast") or {}).items()},
    }


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return escape_cell(value)
    return "" if pd.isna(value) else f"{round(value, 4):.10g}"
