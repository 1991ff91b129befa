from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from analysis.run import Run
from cspca.handoff.calibrate import calibrate, weights_of
from cspca.runner.bundles import find_bundle


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="the bundle's run on labelled local studies")
    parser.add_argument(
        "--bundle", type=Path, required=True, help="the folder of the bundle that made the run"
    )
    parser.add_argument("--sensitivity", type=float, default=0.9, help="the least wanted (default: 0.9)")
    parser.add_argument("--confidence", type=float, default=0.95, help="that it is reached (default: 0.95)")


def run(arguments: Namespace) -> int:
    local = Run.load(arguments.folder)
    weights = weights_of(local, find_bundle(arguments.bundle))
    before = weights.provenance
    calibration = calibrate(local, weights, arguments.sensitivity, arguments.confidence)
    if before.demo:
        print("These are demo weights, trained on phantoms. Nothing here is a clinical result.")
    stored_in = weights.calibration_path
    print(f"Threshold {before.threshold:.6g} -> {calibration['threshold']}, stored in {stored_in}.")
    print(*_described(calibration), sep="\n")
    return 0


def _described(found: dict[str, Any]) -> Iterator[str]:
    confidence = f"{100 * found['confidence']:g}%"
    yield (
        f"Sensitivity: at least {found['sensitivity']} with {confidence} confidence "
        f"({found['cancers_flagged']} of {found['cancers']} patients with cancer are flagged)."
    )
    if share := found["specificity"]:
        yield (
            f"Expected specificity: {share['value']:.3f} ({confidence} interval {share['low']:.3f} to "
            f"{share['high']:.3f}), from {found['negatives']} patients without cancer."
        )
    else:
        yield "Expected specificity: unknown, as the run has no patient without cancer."
    if found["failed_cancers"]:
        yield f"Failed studies with cancer, counted as missed: {found['failed_cancers']}."
    if found["left_out"]:
        yield f"Studies left out, being unlabelled, or failed and without cancer: {found['left_out']}."
