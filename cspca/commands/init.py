from argparse import ArgumentParser, Namespace
from pathlib import Path

from analysis.errors import InputError
from cspca.runner.bundles import BUNDLES
from cspca.runner.updating import update_bundles


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the bundles go into DIR/bundles")
    parser.add_argument(
        "--update", action="store_true", help="bring them up to date, keeping weights and edits"
    )


def run(arguments: Namespace) -> int:
    target = arguments.folder / "bundles"
    if target.resolve() == BUNDLES.resolve():
        raise InputError(f"{target}: these are the package's own bundles; choose another folder")
    if target.exists() and not arguments.update:
        raise InputError(f"{target} exists already; choose another folder, or add --update")
    if arguments.update and not target.is_dir():
        raise InputError(f"{target}: there are no bundles to update; leave out --update to copy them")
    for line in update_bundles(target):
        print(line)
    if arguments.update:
        print(f"Updated {target}. No weights were touched.")
    else:
        where = "here" if arguments.folder.resolve() == Path.cwd() else f"in {arguments.folder}"
        print(f"Wrote {target}. To train the demo, run this {where}:")
        print("python -m monai.bundle run --config_file bundles/p2a_refine/configs/train.json")
    return 0
