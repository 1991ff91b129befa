from argparse import ArgumentParser, Namespace
from pathlib import Path

from cspca.data.digests import content_digest
from cspca.handoff.attach import attach
from cspca.runner.bundles import find_bundle
from cspca.weights import Weights
from cspca.workflows.launch import sibling_bundle


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.zip", help="what `cspca export` wrote")
    parser.add_argument("--bundle", type=Path, required=True, help="the folder of the bundle to install into")
    parser.add_argument(
        "--backbone_bundle", type=Path, help="a head's backbone (default: backbone_a2 beside it)"
    )
    parser.add_argument(
        "--network", type=Path, metavar="FILE", help="your own network's config, if asked for"
    )


def run(arguments: Namespace) -> int:
    folder = find_bundle(arguments.bundle)
    backbone = Weights(arguments.backbone_bundle or sibling_bundle(str(folder), "backbone_a2"))
    provenance = attach(arguments.file, folder, backbone, arguments.network).provenance
    demo = ", trained on phantoms" if provenance.demo else ""
    print(f"Installed {provenance.title} in {folder / 'models'}{demo}.")
    print(f"The zip's SHA-256, to compare with the sender's: {content_digest(arguments.file)}")
    print("Any threshold in it is the sender's; set your own with `cspca calibrate`.")
    return 0
