from argparse import ArgumentParser, Namespace
from pathlib import Path

from cspca.simulator.cohort import write_phantoms
from cspca.simulator.sites import SITES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="where to write the studies and manifest.csv"
    )
    parser.add_argument("--n", type=int, default=60, help="number of studies (default: 60)")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other patients (default: 0)")
    parser.add_argument(
        "--site", choices=SITES, default="a", help="b and c lie outside a's ranges (default: a)"
    )


def run(arguments: Namespace) -> int:
    print(write_phantoms(arguments.folder, arguments.n, arguments.seed, arguments.site))
    return 0
