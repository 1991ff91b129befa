"""`python -m analysis`. Each command imports what it needs, which keeps `--help` quick."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from analysis.endings import run_command
from analysis.errors import InputError


def _metrics(run: Path) -> str:
    from analysis.summary import format_summary, summarise_run

    return format_summary(summarise_run(run))


def _regions(run: Path, threshold: float | None = None) -> str:
    from analysis.files import write_table
    from analysis.region_table import run_regions
    from analysis.run import Run

    loaded = Run.load(run)
    table = run_regions(loaded, threshold)
    write_table(run / "regions.csv", table)
    counts = ", ".join(f"{count} {kind}" for kind, count in table["region"].value_counts().items())
    return (
        f"Regions: {counts or 'none'}. Without a contrast ratio: {(table['note'] != '').sum()}.\nCases left "
        f"out as failed, unlabelled or seen: {len(loaded.cases) - len(loaded.scored)}.\n{run / 'regions.csv'}"
    )


def _viewer(run: Path) -> str:
    from analysis.viewer import write_viewer

    return str(write_viewer(run))


def _report(runs: list[Path], out: Path, **options: Any) -> str:
    from analysis.experiment_record import FILE_NAME
    from analysis.report import Options, write_report
    from analysis.report.study import write_study_report

    if not (experiments := [folder for folder in runs if (folder / FILE_NAME).is_file()]):
        return str(write_report(runs, out, Options(**options)))
    if len(runs) > 1:
        raise InputError(f"{experiments[0]} is a study, which gets a report of its own; name it alone")
    if unused := [f"--{name}" for name in options if name in ("threshold", "gallery")]:
        raise InputError(
            f"{experiments[0]} is a study, and only a report on runs takes {' or '.join(unused)}"
        )
    return str(write_study_report(experiments[0], out, Options(**options)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m analysis", description="Measure and report on run folders."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[..., str], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        added.set_defaults(action=action)
        return added

    metrics = command("metrics", _metrics, "write RUN/metrics.json and print the headline metrics")
    regions = command("regions", _regions, "write RUN/regions.csv: every region with its contrast ratios")
    viewer = command("viewer", _viewer, "write RUN/index.html, which shows each case with its findings")
    report = command("report", _report, "write one HTML page, with its tables as CSV and its figures as SVG")
    for subparser in (metrics, regions, viewer):
        subparser.add_argument("run", type=Path, metavar="RUN")
    report.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="run folders, or one study's folder"
    )
    report.add_argument("--out", type=Path, required=True, metavar="DIR")
    for subparser in (regions, report):
        subparser.add_argument(
            "--threshold",
            type=float,
            help="the probability that outlines a false positive (default: 0.5, or the run's if lower)",
        )
    report.add_argument("--sensitivity", type=float, help="where models are matched (default: 0.94)")
    report.add_argument("--prevalence", type=float, help="for PPV and NPV (default: 0.3)")
    report.add_argument(
        "--by", action="append", metavar="COLUMN", help="also split results by this manifest column"
    )
    report.add_argument(
        "--gallery",
        type=int,
        metavar="N",
        help="missed cancers and false positives to picture, of each (default: 12)",
    )
    report.add_argument(
        "--link_viewer",
        action="store_true",
        help="link cases to the viewer, whatever folder names that puts in the page",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    arguments = vars(_parser().parse_args(argv))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("analysis").setLevel(logging.INFO)

    def command() -> int:
        print(arguments.pop("action")(**arguments))
        return 0

    return run_command(command, argv)


if __name__ == "__main__":
    sys.exit(main())
