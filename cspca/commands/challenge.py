import gc
from argparse import ArgumentParser, Namespace
from pathlib import Path

from cspca.deploy.options import add_model_arguments, load_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--input", type=Path, default=Path("/input"), help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("/output"), help="default: %(default)s")


def run(arguments: Namespace) -> int:
    # A run is mostly imports, whose objects the collector would search again and again, and at the exit.
    gc.disable()
    try:
        return _score(arguments)
    finally:
        gc.freeze()
        gc.enable()


def _score(arguments: Namespace) -> int:
    from cspca.deploy.challenge import find_images, refuse_earlier_result, write_result

    images = find_images(arguments.input)
    refuse_earlier_result(arguments.output)
    result = load_model(arguments).predict(**images)
    write_result(result, arguments.output)
    print(*result.notes, f"Wrote {arguments.output}: {result}", sep="\n")
    return 0
