import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

from analysis.errors import InputError
from analysis.files import writing
from cspca.runner.bundles import BUNDLES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the bundles go into DIR/bundles")


def run(arguments: Namespace) -> int:
    target = arguments.folder / "bundles"
    if target.exists():
        raise InputError(f"{target} exists already; choose another folder")
    with writing(target):
        shutil.copytree(BUNDLES, target, ignore=shutil.ignore_patterns("models"))
    print(f"Wrote {target}. To train the demo, run this in {arguments.folder}:")
    print("python -m monai.bundle run --config_file bundles/p2a_refine/configs/train.json")
    return 0
