"""What the two kinds of report share: sections, templates, and writing a page with its files."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files as package_files
from pathlib import Path

import jinja2
import pandas as pd

from analysis.errors import InputError
from analysis.files import table_text, write_text
from analysis.report.answers import spelt_out
from analysis.report.figures import Figure
from analysis.report.gallery import Gallery
from analysis.report.series import PHANTOM_LABEL
from analysis.report.table import Table, has_long_word, show
from analysis.run_folder import has_viewer

_MARK = '<meta name="generator" content="cspca report">'
_LINKED_FILE = re.compile(r'<a (?:download href|data-file)="((?:tables|figures)/[\w-]+\.(?:csv|svg))"')
_BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel reads UTF-8 as the system's code page."""


@dataclass(frozen=True)
class Section:
    """Tables and figures under one heading."""

    title: str
    prefix: str
    """What its files' names start with."""
    items: Sequence[Table | Figure]
    galleries: Sequence[Gallery] = ()

    @property
    def anchor(self) -> str:
        return f"{self.prefix}-{self.title.lower().replace(' ', '-')}"


def publish(page: Path, html: str, files: dict[str, str], earlier: set[str]) -> Path:
    """Write a page and its files in place of the `earlier` ones, and over nothing else."""
    for name in files.keys() - earlier:
        if (page.parent / name).exists():
            raise InputError(f"{page.parent / name} would be overwritten; choose another output folder")
    for name in earlier:
        (page.parent / name).unlink(missing_ok=True)
    # The page goes first, as its links are the record of which files belong to the report.
    write_text(page, html)
    for name, content in files.items():
        write_text(page.parent / name, content)
    return page


def earlier_files(page: Path) -> set[str]:
    """The files of the report that this one replaces."""
    if not page.exists():
        return set()
    if has_viewer(page.parent):
        raise InputError(
            f"{page} is a run's viewer; write the report elsewhere, as to {page.parent / 'report'}"
        )
    html = page.read_text(encoding="utf-8", errors="replace")
    if _MARK not in html:
        raise InputError(
            f"{page} is not a cspca report and would be overwritten; choose another output folder"
        )
    return set(_LINKED_FILE.findall(html))


def section_of(title: str, prefix: str, items: Sequence[Table | Figure]) -> Section:
    """Tables without rows are left out."""
    return Section(title, prefix, [item for item in items if isinstance(item, Figure) or item.rows])


def _file_name(section: Section, item: Table | Figure) -> str:
    stem = f"{section.prefix}-{item.name}"
    return f"figures/{stem}.svg" if isinstance(item, Figure) else f"tables/{stem}.csv"


def files_of(sections: list[Section], tables: dict[str, pd.DataFrame], synthetic: bool) -> dict[str, str]:
    """Each file's content by name: the sections' items, and further `tables`."""
    items = {_file_name(section, item): item for section in sections for item in section.items}
    tables = tables | {name: item.frame() for name, item in items.items() if isinstance(item, Table)}
    if synthetic:
        tables = {name: table.assign(Caution=PHANTOM_LABEL) for name, table in tables.items()}
    texts = {name: _BYTE_ORDER_MARK + table_text(table) for name, table in tables.items()}
    return texts | {name: item.svg for name, item in items.items() if isinstance(item, Figure)}


def _data_uri(content: bytes | str, media_type: str) -> str:
    raw = content.encode() if isinstance(content, str) else content
    return f"data:{media_type};base64,{base64.b64encode(raw).decode()}"


def render(template: str, files: dict[str, str], **context: object) -> str:
    """Fill a template, in which users' text stays text. The page carries its own `files`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"show": show, "data_uri": _data_uri, "spelt_out": spelt_out}
    environment.tests |= {"missing": pd.isna, "breakable": has_long_word}
    script = (package_files("analysis.report") / "templates/report.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"file_name": _file_name, "version": version("cspca")}
    return environment.get_template(template).render(
        files=files, script_text=script, script_hash=script_hash, **context
    )
