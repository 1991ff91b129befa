"""One self-contained HTML page for one or more runs, with its tables as CSV and its figures as SVG."""

from analysis.report.page import write_report
from analysis.report.series import Options

__all__ = ["Options", "write_report"]
