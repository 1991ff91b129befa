"""Assembling the report and writing its files."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jinja2
import pandas as pd

from analysis.errors import InputError
from analysis.files import write_table, write_text
from analysis.region_table import case_contrasts
from analysis.report import comparison_tables, contrast_tables, detection_tables, evidence_tables, figures
from analysis.report.answers import answers
from analysis.report.figures import Figure
from analysis.report.gallery import gallery
from analysis.report.series import PHANTOM_LABEL, Options, Series, load_series
from analysis.report.table import Table, show
from analysis.summary import caveats

_MARK = '<meta name="generator" content="cspca report">'
_LINKED_FILE = re.compile(r'<a download href="((?:tables|figures)/[\w-]+\.(?:csv|svg))">')


@dataclass(frozen=True)
class Section:
    """Tables and figures under one heading."""

    title: str
    prefix: str
    """What its files' names start with."""
    items: Sequence[Table | Figure]


def write_report(runs: Sequence[Path | str], out: Path | str, options: Options | None = None) -> Path:
    """Write `index.html`, `tables/` and `figures/` into `out`, and return the page's path."""
    page = Path(out) / "index.html"
    earlier = earlier_files(page)
    everything = load_series([Path(run) for run in runs], options or Options())
    with figures.styled():
        overview = _overview(everything)
        sections = {series: _sections(series, alone=len(everything) == 1) for series in everything}

    files = files_of([overview], {}, any(series.synthetic for series in everything))
    for series in everything:
        files |= files_of(sections[series], _measurements(series), series.synthetic)
    helpers = {"answers": answers, "gallery": gallery, "notes": _notes}
    html = render("report.html", everything=everything, overview=overview, sections=sections, **helpers)
    return publish(page, html, files, earlier)


def publish(page: Path, html: str, files: dict[str, pd.DataFrame | str], earlier: set[str]) -> Path:
    """Write a page and its files in place of the `earlier` ones, and over nothing else."""
    for name in files.keys() - earlier:
        if (page.parent / name).exists():
            raise InputError(f"{page.parent / name} would be overwritten; choose another output folder")
    for name in earlier:
        (page.parent / name).unlink(missing_ok=True)
    # The page goes first, as its links are the record of which files belong to the report.
    write_text(page, html)
    for name, content in files.items():
        if isinstance(content, str):
            write_text(page.parent / name, content)
        else:
            write_table(page.parent / name, content)
    return page


def earlier_files(page: Path) -> set[str]:
    """The files of the report that this one replaces."""
    if not page.exists():
        return set()
    html = page.read_text(encoding="utf-8", errors="replace")
    if _MARK not in html:
        raise InputError(
            f"{page} is not a cspca report and would be overwritten; choose another output folder"
        )
    return set(_LINKED_FILE.findall(html))


def section_of(title: str, prefix: str, items: Sequence[Table | Figure]) -> Section:
    """Tables without rows are left out."""
    return Section(title, prefix, [item for item in items if isinstance(item, Figure) or item.rows])


def _overview(everything: list[Series]) -> Section:
    items: list[Table | Figure] = []
    if len(everything) > 1:
        items = [comparison_tables.between_models(everything), figures.contrasts(everything)]
        items += _variants(everything)
    return section_of("Side by side", "all", items)


def _variants(everything: list[Series]) -> list[Table | Figure]:
    shown = evidence_tables.by_variant(everything)
    return [figures.variants(shown), evidence_tables.variants(shown)] if shown else []


def _sections(series: Series, alone: bool) -> list[Section]:
    groups: dict[str, Sequence[Table | Figure]] = {
        "What the false positives look like": [
            figures.contrasts([series]),
            contrast_tables.contrast(series),
            contrast_tables.resemblance(series),
            contrast_tables.paired_tests(series),
        ],
        "Detection": [
            figures.curves(series),
            detection_tables.performance(series),
            detection_tables.performance_by_seed(series),
            detection_tables.sweep(series),
            detection_tables.predictive_values(series),
        ],
    }
    if series.refined:
        groups["The refinement head"] = [
            comparison_tables.matched(series),
            comparison_tables.at_threshold(series),
            comparison_tables.baselines(series),
            *([figures.seeds(series)] if len(series.runs) > 1 else []),
            figures.head(series),
            *comparison_tables.suppression_tables(series),
        ]
    if series.evidence is not None:
        groups["The evidence head"] = [
            figures.evidence(series, series.evidence),
            evidence_tables.by_region(series),
            evidence_tables.targets(series),
            *(_variants([series]) if alone else []),
        ]
    groups["The cohort"] = [
        detection_tables.cohort(series),
        detection_tables.failures(series),
        *detection_tables.strata(series),
    ]
    return [section_of(title, str(series.number), items) for title, items in groups.items()]


def _file_name(section: Section, item: Table | Figure) -> str:
    stem = f"{section.prefix}-{item.name}"
    return f"figures/{stem}.svg" if isinstance(item, Figure) else f"tables/{stem}.csv"


def files_of(
    sections: list[Section], tables: dict[str, pd.DataFrame], synthetic: bool
) -> dict[str, pd.DataFrame | str]:
    """Each file's content by name: the sections' items, and further `tables`."""
    items = {_file_name(section, item): item for section in sections for item in section.items}
    tables = tables | {name: item.frame() for name, item in items.items() if isinstance(item, Table)}
    if synthetic:
        tables = {name: table.assign(Caution=PHANTOM_LABEL) for name, table in tables.items()}
    return tables | {name: item.svg for name, item in items.items() if isinstance(item, Figure)}


def _measurements(series: Series) -> dict[str, pd.DataFrame]:
    by_case = pd.concat(
        [case_contrasts(measured.regions).assign(run=measured.name) for measured in series.runs]
    )
    return {
        f"tables/{series.number}-regions.csv": series.regions,
        f"tables/{series.number}-case-contrast.csv": by_case,
    } | ({} if series.evidence is None else {f"tables/{series.number}-evidence.csv": series.evidence})


def _notes(series: Series) -> list[str]:
    """What the results leave out."""
    several = len(series.runs) > 1
    notes = [
        f"{measured.name.capitalize()}. {note}" if several else note
        for measured in series.runs
        for note in caveats(measured.summary["counts"])
    ]
    if any(len(measured.run.scored) != len(series.cases) for measured in series.runs):
        notes.append(f"Comparisons use the {len(series.cases)} labelled cases that every seed processed.")
    return notes


def _data_uri(content: bytes | str, media_type: str) -> str:
    raw = content.encode() if isinstance(content, str) else content
    return f"data:{media_type};base64,{base64.b64encode(raw).decode()}"


def render(template: str, **context: object) -> str:
    """Fill a template, in which users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("analysis.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"show": show, "data_uri": _data_uri}
    environment.tests["missing"] = pd.isna
    environment.globals |= {"file_name": _file_name, "version": version("cspca")}
    return environment.get_template(template).render(**context)
