from argparse import ArgumentParser, Namespace
from pathlib import Path

from cspca.results.imported import import_maps


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, metavar="DATASET", help="a manifest, or a dataset's folder")
    parser.add_argument(
        "maps", type=Path, metavar="MAPS", help="a folder of <case_id>.nii.gz, .mha, .nrrd or .npz"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder to write")
    parser.add_argument("--threshold", type=float, default=0.5, help="flag regions above this (default: 0.5)")
    parser.add_argument("--name", help="the detector's name in the viewer and in reports")
    parser.add_argument("--no_viewer", dest="viewer", action="store_false", help="write no index.html")


def run(arguments: Namespace) -> int:
    failures = import_maps(
        arguments.dataset,
        arguments.maps,
        arguments.out,
        arguments.threshold,
        arguments.name,
        arguments.viewer,
    )
    print(arguments.out)
    return 1 if failures else 0
