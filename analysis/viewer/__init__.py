"""The `index.html` of a run folder, which shows its cases with no server and no network."""

from analysis.viewer.rebuild import write_viewer

__all__ = ["write_viewer"]
