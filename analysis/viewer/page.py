"""The viewer's one page: its style, its scripts and the list of cases. Slices load when asked for."""

import base64
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Template
from scipy import special

from analysis.decision import probability_in_words
from analysis.files import write_text
from analysis.privacy import without_paths
from analysis.run import Run
from analysis.run_folder import FIRST_BYTES, VIEWER_DATA, VIEWER_PAGE, case_folder
from analysis.run_header import IMPORTED

_ASSETS = files("analysis.viewer") / "assets"
_LISTED_OF_A_FINDING = ("side", "level", "zone", "diameter_mm")


def write_page(run: Run, described: Mapping[str, dict[str, Any]]) -> None:
    """`described` has what `findings.json` says of each case that did not fail."""
    header = run.header
    cases = run.cases.astype(object).where(run.cases.notna(), None).to_dict("index")
    content = {
        "threshold": header.threshold,
        "bare_threshold": run.bare_threshold,
        "imported": header.kind == IMPORTED,
        "cases": [_entry(run, str(name), row, described.get(str(name), {})) for name, row in cases.items()],
    }
    scripts = {
        f"viewer/{script.name}": "data:text/javascript;base64,"
        + base64.b64encode(script.read_bytes()).decode()
        for script in _ASSETS.iterdir()
        if script.name.endswith(".js")
    }
    page = Template((_ASSETS / "page.html.j2").read_text("utf-8"), autoescape=True).render(
        header=header,
        in_words=probability_in_words,
        phantom=run.phantom,
        refined="bare" in run.models,
        style=(_ASSETS / "style.css").read_text("utf-8"),
        scripts=scripts,
        content=content,
    )
    write_text(run.folder / VIEWER_PAGE, FIRST_BYTES[VIEWER_PAGE] + page)


def _entry(run: Run, case_id: str, row: Mapping[Any, Any], described: dict[str, Any]) -> dict[str, Any]:
    entry = {"id": case_id, "label": row["label"]}
    if row["status"] != "ok":
        return entry | {"failure": without_paths(row["reason"])}
    findings = described["findings"]
    return entry | {
        "script": [case_folder(run.folder, case_id).name, VIEWER_DATA],
        **{f"{prefix}score": float(special.expit(row[f"{prefix}score"])) for prefix in run.models.values()},
        **{f"{prefix}flagged": bool(row[f"{prefix}flagged"]) for prefix in run.models.values()},
        **{name: row[name] for name in ("phantom", "seen", "missing_sequences", "computed_sequences")},
        **{name: described[name] for name in ("gland_ml", "psa", "psa_density")},
        "count": len(findings),
        "first": {name: findings[0].get(name) for name in _LISTED_OF_A_FINDING} if findings else None,
    }
