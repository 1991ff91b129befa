"""A viewer for a run that has none."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from analysis.errors import InputError
from analysis.findings_table import write_findings_table
from analysis.folders import claim, release
from analysis.psa import psa_fields
from analysis.run import Run
from analysis.run_folder import FINDINGS_TABLE, VIEWER_PAGE, case_folder, is_foreign
from analysis.verdict import Verdict
from analysis.viewer.case_data import write_case_data
from analysis.viewer.page import write_page


def write_viewer(run_folder: Path | str) -> Path:
    """Write a finished run's `index.html`, and `findings.csv` if there is none, from its prepared studies."""
    folder = Path(run_folder)
    Run.load(folder)  # Before the claim, which would make a folder that is not there.
    lock = claim(folder)
    try:
        run, page = Run.load(folder), folder / VIEWER_PAGE
        if is_foreign(page):
            raise InputError(f"{page}: is not a viewer, and would be overwritten; move or rename it")
        done = run.cases.index[run.cases["status"] == "ok"]
        described = {name: _add_case(run, name) for name in tqdm(done, "Drawing", unit="study", disable=None)}
        if not (folder / FINDINGS_TABLE).exists():
            write_findings_table(run, described)
        write_page(run, described)
    finally:
        release(lock)
    return page


def _add_case(run: Run, case_id: str) -> dict[str, Any]:
    """The stored log-odds give the verdict again, and with it any keys that its `findings.json` lacks."""
    folder, study = case_folder(run.folder, case_id), run.study(case_id)
    own, *bare = (Verdict(run.header.decision(name), study, run.logits(case_id, name)) for name in run.models)
    stored = run.described(case_id).get("findings", [])
    if len(stored) != len(own.regions):
        raise InputError(
            f"{folder / 'findings.json'}: lists {len(stored)} findings, but the rule in run.json gives "
            f"{len(own.regions)}"
        )
    own.explain = lambda _: stored
    write_case_data(folder, own, *bare)
    described, strata = own.described(), {name: str(run.cases.at[case_id, name]) for name in run.strata}
    return described | psa_fields(case_id, strata, described["gland_ml"])
