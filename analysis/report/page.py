"""Assembling the report on runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from analysis.privacy import patient_numbers
from analysis.region_table import case_contrasts
from analysis.report import (
    case_tables,
    comparison_tables,
    contrast_tables,
    detection_tables,
    evidence_figures,
    evidence_tables,
    figures,
)
from analysis.report.answers import Answer, answers
from analysis.report.clinical_section import clinical_questions
from analysis.report.control import control_data
from analysis.report.figures import Figure
from analysis.report.gallery import galleries
from analysis.report.links import CaseLink, Linker, viewer_address
from analysis.report.loading import load_series
from analysis.report.publishing import Section, earlier_files, files_of, publish, render, section_of
from analysis.report.series import MeasuredRun, Options, Series
from analysis.report.table import Table
from analysis.summary import caveats

_MISTAKES = "Misses and false positives"
_DOWNLOADS = {
    "every region": "regions",
    "contrast by case": "case-contrast",
    "evidence by region": "evidence",
}


@dataclass(frozen=True)
class Results:
    """All that the page shows of one series."""

    series: Series
    viewers: dict[str, str]
    """Addresses, by the run's name."""
    answers: list[Answer]
    notes: list[str]
    sections: list[Section]
    downloads: dict[str, str]
    """The files of its measurements, by what the page calls them."""


def write_report(runs: Sequence[Path | str], out: Path | str, options: Options | None = None) -> Path:
    """Write `index.html`, `tables/` and `figures/` into `out`, and return the page's path."""
    page = Path(out) / "index.html"
    earlier = earlier_files(page)
    everything = load_series([Path(run) for run in runs], options or Options())
    with figures.styled():
        overview = _overview(everything)
        results = [_results(series, page.parent, alone=len(everything) == 1) for series in everything]

    files = files_of([overview], {}, any(series.synthetic for series in everything))
    stand_ins = patient_numbers(series.listed[0] for series in everything)
    for result in results:
        tables = {
            result.downloads[words]: table.assign(patient_id=table["patient_id"].map(stand_ins))
            for words, table in _measurements(result.series).items()
        }
        files |= files_of(result.sections, tables, result.series.synthetic)
    return publish(page, render("report.html", files, results=results, overview=overview), files, earlier)


def _results(series: Series, out: Path, alone: bool) -> Results:
    viewers = {
        measured: viewer_address(measured.run.folder, out, any_names=series.options.link_viewer)
        for measured in series.runs
    }
    links: dict[MeasuredRun, Linker] = {
        measured: partial(CaseLink.of, viewer=to) for measured, to in viewers.items()
    }
    reader, clinical = clinical_questions(series)
    downloads = {words: f"tables/{series.number}-{stem}.csv" for words, stem in _DOWNLOADS.items()}
    if series.evidence is None:
        del downloads["evidence by region"]
    cards = answers(series)
    return Results(
        series,
        {series.name(measured): address for measured, address in viewers.items() if address},
        [cards[0], *reader, *cards[1:]],
        _notes(series),
        _sections(series, links, clinical, alone),
        downloads,
    )


def _overview(everything: list[Series]) -> Section:
    items: list[Table | Figure] = []
    if len(everything) > 1:
        items = [comparison_tables.between_models(everything), figures.contrasts(everything)]
        items += _variants(everything)
    return section_of("Side by side", "all", items)


def _variants(everything: list[Series]) -> list[Table | Figure]:
    shown = evidence_tables.by_variant(everything)
    return [evidence_figures.variants(shown), evidence_tables.variants(shown)] if shown else []


def _sections(
    series: Series, links: dict[MeasuredRun, Linker], clinical: list[Table | Figure], alone: bool
) -> list[Section]:
    groups = {} if series.cases.empty else _scored_items(series, links, clinical, alone)
    groups["The cohort"] = [
        detection_tables.cohort(series),
        case_tables.flagged_unscored(series, links),
        case_tables.failures(series, links),
        *detection_tables.strata(series),
    ]
    sections = [section_of(title, str(series.number), items) for title, items in groups.items()]
    pictured = [
        replace(s, galleries=galleries(series, links)) if s.title == _MISTAKES else s for s in sections
    ]
    return [section for section in pictured if section.items or any(g.exhibits for g in section.galleries)]


def _scored_items(
    series: Series, links: dict[MeasuredRun, Linker], clinical: list[Table | Figure], alone: bool
) -> dict[str, Sequence[Table | Figure]]:
    groups: dict[str, Sequence[Table | Figure]] = {
        "Detection": [
            replace(figures.curves(series), control=control_data(series, links)),
            detection_tables.performance(series),
            detection_tables.performance_by_run(series),
            detection_tables.sweep(series),
            detection_tables.predictive_values(series),
        ],
        "Clinical questions": clinical,
        _MISTAKES: [case_tables.missed(series, links), case_tables.false_alarms(series, links)],
        "What the false positives look like": [
            figures.contrasts([series]),
            contrast_tables.contrast(series),
            contrast_tables.resemblance(series),
            contrast_tables.paired_tests(series),
        ],
    }
    if series.refined:
        groups["Refinement"] = [
            comparison_tables.matched(series),
            comparison_tables.baselines(series),
            *([figures.seeds(series)] if series.seeds > 1 else []),
            figures.head(series),
            *comparison_tables.suppression_tables(series),
        ]
    if series.evidence is not None:
        groups["Evidence"] = [
            evidence_figures.evidence(series, series.evidence),
            evidence_tables.by_region(series),
            evidence_tables.targets(series),
            *(_variants([series]) if alone else []),
        ]
    return groups


def _measurements(series: Series) -> dict[str, pd.DataFrame]:
    by_case = [case_contrasts(measured.regions).assign(run=series.name(measured)) for measured in series.runs]
    tables = zip(_DOWNLOADS, (series.regions, pd.concat(by_case), series.evidence), strict=True)
    return {words: table for words, table in tables if table is not None}


def _notes(series: Series) -> list[str]:
    """What the results leave out."""
    several = len(series.runs) > 1
    notes = [
        f"{series.name(measured).capitalize()}. {note}" if several else note
        for measured in series.runs
        for note in caveats(measured.counts)
    ]
    if sum(len(measured.run.scored) for measured in series.runs) != series.seeds * len(series.cases):
        notes.append(f"Comparisons use the {len(series.cases)} labelled cases that every seed processed.")
    return notes
