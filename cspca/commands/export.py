from argparse import ArgumentParser, Namespace
from pathlib import Path

from cspca.data.digests import content_digest
from cspca.handoff.export import export
from cspca.runner.bundles import find_bundle
from cspca.weights import open_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a trained bundle's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.zip", help="the zip to write")
    parser.add_argument("--head_only", action="store_true", help="the head's tensors alone, with no code")
    parser.add_argument("--weights_file", help="other weights than the bundle's own; several are an ensemble")
    parser.add_argument("--flip", action="store_true", help="average in each study's mirror image")
    parser.add_argument(
        "--network", type=Path, metavar="FILE", help="your own network's config, if asked for"
    )


def run(arguments: Namespace) -> int:
    model = open_model(find_bundle(arguments.bundle), arguments.weights_file, arguments.flip)
    export(model, arguments.out, arguments.head_only, arguments.network)
    print(f"Wrote {arguments.out} ({arguments.out.stat().st_size / 1e6:.2f} MB).")
    print(f"Give the receiver its SHA-256 by another route: {content_digest(arguments.out)}")
    return 0
