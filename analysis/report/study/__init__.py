"""One page for a whole experiment: many backbones, folds, seeds, heads, scenarios and cohorts."""

from pathlib import Path

from analysis.measurements import read_measurements
from analysis.report.study.page import write_study_report

__all__ = ["digest_run", "write_study_report"]


def digest_run(run: Path) -> None:
    """Measure a run folder for the report, unless it holds the measurements of its present content."""
    read_measurements(Path(run))
