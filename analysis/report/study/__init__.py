"""One page for a whole study: many backbones, folds, seeds, heads, scenarios and cohorts."""

from analysis.digest import digest_run
from analysis.report.study.page import write_study_report

__all__ = ["digest_run", "write_study_report"]
