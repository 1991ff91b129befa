from argparse import ArgumentParser, Namespace
from pathlib import Path

from cspca.data.digests import content_digest
from cspca.handoff.bundle import find_bundle
from cspca.handoff.export import export


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a trained bundle's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.zip", help="the zip to write")
    parser.add_argument("--head_only", action="store_true", help="the head's tensors alone, with no code")
    parser.add_argument(
        "--network", type=Path, metavar="FILE", help="your own network's config, if asked for"
    )


def run(arguments: Namespace) -> int:
    export(find_bundle(arguments.bundle), arguments.out, arguments.head_only, arguments.network)
    print(f"Wrote {arguments.out} ({arguments.out.stat().st_size / 1e6:.2f} MB).")
    print(f"Give the receiver its SHA-256 by another route: {content_digest(arguments.out)}")
    return 0
