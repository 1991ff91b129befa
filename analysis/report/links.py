"""Links from a report to the cases in a run's viewer."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Self
from urllib.parse import quote

from analysis.privacy import is_plain_name
from analysis.run_folder import VIEWER_PAGE, has_viewer

logger = logging.getLogger(__name__)


class CaseLink(str):
    """A case id, with where the viewer shows it if it does."""

    address: str | None

    @classmethod
    def of(cls, case_id: str, viewer: str | None) -> Self:
        link = cls(case_id)
        link.address = viewer and f"{viewer}#case={quote(case_id, safe='')}"
        return link


Linker = Callable[[str], CaseLink]


def viewer_address(run: Path, out: Path, *, any_names: bool, own_below: Path | None = None) -> str | None:
    """The way from the report in `out` to a run's viewer, unless a folder on it might be named after someone.

    The folders below `own_below` were named by cspca.
    """
    if not has_viewer(run) or run.resolve().anchor != out.resolve().anchor:
        return None
    way, chosen = (Path(os.path.relpath(end.resolve(), out.resolve())) for end in (run, own_below or run))
    private = [name for name in chosen.parts if not is_plain_name(name)]
    if private and not any_names:
        logger.warning(
            "Cases are not linked to the viewer, as the page would then hold the folder name %r. If that "
            "names no one, add --link_viewer; or write the report to %s",
            private[0],
            (own_below or run) / "report",
        )
        return None
    return quote((way / VIEWER_PAGE).as_posix())
