"""`cspca adopt`: a model that was trained elsewhere, as the frozen backbone or the gland finder."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from analysis.prepared import SEQUENCES
from cspca.adoption.adopt import adopt, read_source
from cspca.adoption.monai_steps import NORMALISATIONS
from cspca.adoption.source import FINDER, ROLES, Choices, SourceModel
from cspca.networks.allocator import reuse_freed_memory
from cspca.runner.bundles import find_bundle
from cspca.weights import Weights
from cspca.workflows.settings import flag


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        type=Path,
        help="an nnU-Net v2 results folder, the PI-CAI U-Net's weights, or a MONAI bundle or config",
    )
    add("--bundle", type=Path, required=True, help="the folder of the bundle to install into")
    add("--licence", metavar="TEXT|FILE", help="the source's licence, to travel with the weights")
    add("--folds", nargs="+", metavar="FOLD", help="only these (default: every numbered fold)")
    add("--demo", metavar="true", help="it was trained on phantoms")
    add = parser.add_argument_group("whom the source has seen").add_argument
    add("--splits", type=Path, metavar="FILE", help="a list of folds, each with case ids under train and val")
    add("--dataset", type=Path, help="its training studies, so that their scans are known under any name")
    add = parser.add_argument_group("if asked for").add_argument
    add("--role", choices=ROLES)
    add("--channels", nargs="+", type=str.lower, choices=SEQUENCES, help="its inputs, in order")
    add("--labels", nargs="+", metavar="LABEL", help="the outputs that mean cancer, or gland")
    add("--orientation", type=str.upper, metavar="LPS", help="where x, y and z of its training files run")
    add = parser.add_argument_group("for a MONAI network, where its config does not say").add_argument
    add("--weights", nargs="+", type=Path, metavar="FILE", help="one for each fold, in order")
    add("--normalisation", nargs="+", metavar="RULE", help=f"one, or one for each channel: {NORMALISATIONS}")
    add("--spacing_mm", nargs=3, type=float, metavar="MM", help="in the order of the network's axes")
    add("--window", nargs=3, type=int, metavar="VOXELS", help="in the same order")
    add("--activation", choices=("softmax", "sigmoid"))
    add("--decoder_layers", nargs=3, metavar="LAYER", help="what the heads read, finest first")


def run(arguments: Namespace) -> int:
    reuse_freed_memory()
    bundle = find_bundle(arguments.bundle)
    arguments.demo = flag("demo", arguments.demo or False)
    choices = Choices(**{option.name: getattr(arguments, option.name) for option in fields(Choices)})
    source = read_source(arguments.source, choices)
    print("\n  ".join(_account(source, adopt(source, bundle, choices))))
    return 0


def _account(source: SourceModel, weights: Weights) -> list[str]:
    """What was understood, for the user to check."""
    design, intake = source.design, source.design.intake
    steps = (*intake.before_resampling, *intake.after_resampling)
    inputs = (
        f"{name.upper()} ({', '.join(step.rule for step in steps if channel in step.channels) or 'unscaled'})"
        for channel, name in enumerate(intake.channels)
    )
    lines = [
        f"Adopted {design.name} as the {source.role.replace('_', ' ')} in {weights.path}.",
        f"Weights: {', '.join(f'{file.parent.name}/{file.name}' for file in source.files)}",
        f"Inputs: {', '.join(inputs)}",
        f"Windows: {' x '.join(map(str, intake.window))} voxels of "
        f"{' x '.join(f'{mm:.3g}' for mm in intake.spacing_mm)} mm, "
        f"{'oriented ' + intake.orientation if intake.orientation else 'in the directions of each file'}",
        f"Output: {design.activation} of {' + '.join(source.meanings)}",
        f"Mirrored along axes: {', '.join(map(str, design.mirrors)) or 'none'}",
        f"Licence: {(design.licence.strip() or 'none found; see --licence').splitlines()[0]}",
    ]
    if source.role == FINDER:
        return [*lines, "It is used where a study has no gland mask. Heads trained from now on inherit it."]
    if weights.knows_its_patients:
        patients = "known by their ids and scans"
    elif weights.record:
        patients = "known by their ids alone, so metrics mark all others as unchecked; see --dataset"
    else:
        patients = "unknown, so every metric is marked as unchecked; see --splits and --dataset"
    demo = ["It was trained on phantoms, and refuses real scans."] * weights.provenance.demo
    threshold = f"Threshold: {weights.provenance.threshold}, until `cspca calibrate` sets one for your site"
    return [*lines, f"Training patients: {patients}", threshold, *demo]
