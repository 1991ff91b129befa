"""The options by which a deployed command is given its model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import cspca


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add the options that `load_model` reads."""
    parser.add_argument("--bundle", type=Path, required=True, help="a trained bundle's folder")
    parser.add_argument("--weights_file", help="other weights than the bundle's own; several are an ensemble")
    parser.add_argument("--flip", action="store_true", help="average in each study's mirror image")
    parser.add_argument("--device", help="such as cpu or cuda:1; default: a GPU if there is one")
    parser.add_argument(
        "--allow_demo_weights",
        nargs="?",
        const="true",
        default="false",
        metavar="true",
        help="run phantom-trained weights on real scans, and mark every output",
    )


def load_model(arguments: Namespace) -> "cspca.Model":
    """Demo weights are refused here, once, and not in a failure for every study."""
    from cspca.workflows.settings import flag

    allowed = flag("allow_demo_weights", arguments.allow_demo_weights)
    model = cspca.load(
        arguments.bundle,
        allowed,
        arguments.device,
        weights_file=arguments.weights_file,
        flip=arguments.flip or None,
    )
    model.weights.refuse_real_scans(["those that this command takes"], allowed)
    return model
