"""Assembling the experiment's page."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from analysis.report import figures
from analysis.report.clinical_section import clinical_questions
from analysis.report.figures import Figure
from analysis.report.publishing import Section, earlier_files, files_of, publish, render, section_of
from analysis.report.series import Options
from analysis.report.study import accounting, evidence, plots, primary, refinement
from analysis.report.study.answers import answers
from analysis.report.study.observations import Experiment, Job, distinct, load_experiment, runs_cell
from analysis.report.study.primary import CloseUp
from analysis.report.study.refinement import Effects
from analysis.report.table import Table, counted, show


@dataclass(frozen=True)
class Chapter:
    """A part of the page that the navigation names."""

    title: str
    description: str
    sections: list[Section]


def write_study_report(study_dir: Path, out: Path | None = None, options: Options | None = None) -> Path:
    """Write `index.html`, `tables/` and `figures/` into `out` or `study_dir/report`; return the page."""
    page = Path(out or Path(study_dir) / "report") / "index.html"
    earlier, options = earlier_files(page), options or Options()
    experiment = load_experiment(Path(study_dir))
    effects, close_ups = Effects(experiment, options.sensitivity), primary.close_ups(experiment, options)
    with figures.styled():
        chapters = [
            *_analyses(experiment, effects, options),
            _reproduction(experiment),
            *_close_ups(close_ups),
            _accounting(experiment, page.parent, options),
        ]
    chapters = [chapter for chapter in chapters if any(section.items for section in chapter.sections)]
    sections = [section for chapter in chapters for section in chapter.sections]
    files = files_of(sections, {}, experiment.synthetic)
    html = render(
        "study.html",
        files,
        experiment=experiment,
        chapters=chapters,
        answers=answers(experiment, effects, close_ups),
        shifts=accounting.shift_warnings(experiment),
    )
    return publish(page, html, files, earlier)


def _stems(names: Iterable[str]) -> list[str]:
    """For file names: each name in plain letters, numbered if another comes out the same."""
    stems = ["_".join(re.findall("[a-z0-9]+", name.lower()))[:40] or "unnamed" for name in names]
    return [f"{stem}-{n}" if stems.count(stem) > 1 else stem for n, stem in enumerate(stems, start=1)]


def _describe(observations: Sequence[Job]) -> str:
    sizes = [
        counted(len(distinct(observations, key)), key) for key in ("backbone", "fold", "seed", "scenario")
    ]
    return f"{', '.join(sizes)}. {show(runs_cell(observations))} evaluations gave a result."


def _analyses(experiment: Experiment, effects: Effects, options: Options) -> list[Chapter]:
    chapters = []
    for (name, observations), stem in zip(
        experiment.analyses.items(), _stems(experiment.analyses), strict=True
    ):
        heads, prefix = refinement.heads_of(observations), f"analysis-{stem}"
        gains: list[Table | Figure] = [
            *plots.gains(effects, heads, experiment.synthetic),
            *refinement.tables(effects, heads),
        ]
        predictions: list[Table | Figure] = [evidence.variants(observations)]
        if observations is evidence.most_variants(experiment):
            predictions += primary.prediction(experiment, options, observations)
        sections = [
            section_of(
                "Detection",
                prefix,
                [
                    primary.pooled(experiment, options, observations),
                    refinement.performance(heads),
                    refinement.backbones(observations),
                ],
            ),
            section_of("The refinement head against its own backbone", prefix, gains),
            section_of("The evidence head", prefix, [*predictions, *evidence.tables(observations)]),
        ]
        chapters.append(Chapter(f"Analysis: {name}", _describe(observations), sections))
    return chapters


def _reproduction(experiment: Experiment) -> Chapter:
    scope, jobs = next(iter(evidence.scopes(experiment).items()))
    details: list[Table | Figure] = [
        *plots.evidence_levels(jobs, experiment.synthetic),
        *evidence.grids(evidence.across_backbones(jobs)),
    ]
    sections = [
        section_of("Across the analyses", "reproduction", [evidence.totals(experiment)]),
        section_of(scope, "reproduction", details),
    ]
    description = "How often lesions and false positives carry more evidence of cancer than benign tissue."
    return Chapter("Reproduction", description, sections)


def _close_ups(close_ups: Sequence[CloseUp]) -> list[Chapter]:
    chapters = []
    cohorts = list(dict.fromkeys(close_up.cohort for close_up in close_ups))
    stems = dict(zip(cohorts, _stems(cohorts), strict=True))
    for close_up in close_ups:
        prefix = f"{close_up.prefix}-{stems[close_up.cohort]}"
        sections = [
            section_of("Clinical questions", prefix, clinical_questions(close_up.main)[1]),
            section_of("What the false positives look like", prefix, primary.contrast(close_up)),
        ]
        sections += [
            section_of(f"What the {name} recipe changes", f"{prefix}-{recipe}", primary.suppression(series))
            for (name, series), recipe in zip(close_up.recipes.items(), _stems(close_up.recipes), strict=True)
        ]
        chapters.append(Chapter(f"In depth: {close_up.title}", close_up.description, sections))
    return chapters


def _accounting(experiment: Experiment, out: Path, options: Options) -> Chapter:
    sections = [
        section_of(
            "Studies",
            "study",
            [
                accounting.cohorts(experiment),
                accounting.left_out(experiment, out, options),
                accounting.not_trained_on(experiment),
            ],
        ),
        section_of("Jobs", "jobs", accounting.jobs(experiment)),
    ]
    return Chapter("Cohorts and jobs", "What the results rest on, and what they leave out.", sections)
