"""Sequences that were scanned more than once: settling which series counts, and showing those left open."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.dicom.choice import options, selector
from cspca.data.dicom.series import Catalogue, Series
from cspca.data.manifest import Case
from cspca.data.reading import drawn_on

RULES = {"latest": max, "earliest": min}


@dataclass(frozen=True)
class Repeat:
    """A sequence of one case, and the series that could each be it."""

    case_id: str
    sequence: str
    series: dict[str, Series]
    """By what `#series=` calls each."""


def repeats_of(case: Case, catalogue: Catalogue) -> list[Repeat]:
    """The case's DICOM sequences that more than one series fits."""
    repeats = []
    for name in SEQUENCES:
        if (source := case.sources.get(name)) and source.is_dicom:
            with suppress(InputError, OSError):  # Reading the study names the fault.
                found = catalogue(source.path)
                if len(fitting := options(found, source, name)) > 1:
                    repeats.append(
                        Repeat(case.case_id, name, {selector(series, found): series for series in fitting})
                    )
    return repeats


def choose_repeats(case: Case, catalogue: Catalogue, rule: str | None = None) -> tuple[Case, list[Repeat]]:
    """The case with the series that its masks were drawn on or the rule gives, and what stays open."""
    still_open = []
    for repeat in repeats_of(case, catalogue):
        fitting = list(repeat.series.values())
        chosen = drawn_on(fitting, case) if repeat.sequence == "t2w" else None
        if chosen := chosen or (_by_time(fitting, rule) if rule else None):
            name = next(name for name, series in repeat.series.items() if series is chosen)
            source = replace(case.sources[repeat.sequence], series=name)
            case = replace(case, **{repeat.sequence: source})  # type: ignore[arg-type]
        else:
            still_open.append(repeat)
    return case, still_open


def _by_time(fitting: Sequence[Series], rule: str) -> Series:
    """Scanners number series as they go, which settles it where an anonymiser has removed the times."""
    all_timed = all(series.acquired.partition(" ")[2] for series in fitting)
    return RULES[rule](fitting, key=lambda series: (series.acquired * all_timed, series.number.zfill(12)))
