"""The `cspca` command."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version

from analysis.endings import run_command

COMMANDS = {
    "init": "copy the bundles out of the installed package",
    "doctor": "say whether this machine can train, on which device, and how long it will take",
    "phantom": "write a synthetic cohort",
    "index": "write a manifest for PI-CAI, Prostate158, nnU-Net raw or DICOM",
    "check": "report every problem in a dataset",
    "glands": "find each study's gland and zones on its T2W",
    "adopt": "take a model that was trained elsewhere as the backbone or the gland finder",
    "import-maps": "turn another detector's probability maps into a run folder",
    "stack": "write one 4D NIfTI per study, for MONAI Label",
    "label": "set up and start a MONAI Label server",
    "export": "pack a trained bundle, or its head alone, for another site",
    "attach": "verify an export and install its weights",
    "calibrate": "set a bundle's threshold from a site's labelled run",
    "watch": "score new studies in a DICOMweb archive, and store the results back",
    "challenge": "score one study in the PI-CAI challenge's folders",
    "study": "run a plan of trainings and evaluations, such as the paper's, and report on it",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    argv = sys.argv[1:] if argv is None else list(argv)
    return run_command(lambda: _run(argv), argv)


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="cspca", description="Tools around the cspca MONAI bundles.")
    parser.add_argument("--version", action="version", version=version("cspca"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # Importing only this command keeps start-up quick.
            command = importlib.import_module(f"cspca.commands.{name.replace('-', '_')}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    for package in ("cspca", "analysis"):
        logging.getLogger(package).setLevel(logging.INFO)
    return int(arguments.run(arguments))


if __name__ == "__main__":  # An unpacked export has no `cspca` script.
    sys.exit(main())
