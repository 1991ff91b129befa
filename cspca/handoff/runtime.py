"""What a whole export needs in order to run where cspca is not installed."""

from collections.abc import Iterable
from importlib.metadata import requires, version
from pathlib import Path

import analysis
import cspca
from cspca.handoff.container import container_files
from cspca.handoff.requirements import pins, requirements
from cspca.runner.bundles import BUNDLES
from cspca.weights.provenance import Provenance

_CODE_SUFFIXES = {".py", ".typed", ".html", ".css", ".j2", ".js", ".json", ".pt"}
_INSTRUCTIONS = """\
# {bundle}

Research software, not a medical device.{demo} `provenance.json` describes the weights.

In this folder, with Python 3.11 or newer:

    pip install -r requirements.txt
    python -m monai.bundle run --config_file bundles/{bundle}/configs/inference.json --dataset_dir DATASET

`python -m cspca.cli` is the `cspca` command. Before relying on the threshold, evaluate on labelled studies
from your own site and run `python -m cspca.cli calibrate RUN --bundle bundles/{bundle}`.

## As a container

    docker build -t cspca .                            # CPU
    docker build -t cspca --build-arg TORCH_INDEX= .   # CUDA; run it with --gpus all

    mkdir out
    run() {{ docker run --rm --read-only --tmpfs /tmp --user "$(id -u)" -v "$PWD/out:/output" "$@"; }}
    run --network none -v /path/to/DATASET:/input:ro cspca infer     # results in out/run
    run --network none -v /path/to/STUDY:/input:ro cspca challenge   # the PI-CAI challenge's folders
    run -e CSPCA_ARCHIVE_USER -e CSPCA_ARCHIVE_PASSWORD cspca watch https://pacs.example.org/dicom-web
"""


def runtime_files(provenance: Provenance) -> dict[str, bytes]:
    """Every member of the export but its bundles."""
    demo = " These weights were trained on phantoms." if provenance.demo else ""
    needed = requirements(["dicom", *provenance.needs])
    texts = {
        "README.md": _INSTRUCTIONS.format(bundle=provenance.bundle, demo=demo),
        "requirements.txt": _lines(needed),
        "constraints.txt": _lines(pins(needed)),
        f"cspca-{version('cspca')}.dist-info/METADATA": _metadata(),
        **container_files(provenance.bundle),
    }
    return {name: text.encode() for name, text in texts.items()} | _code()


def _metadata() -> str:
    """From it the packages read their own version and dependencies."""
    fields = ["Metadata-Version: 2.1", "Name: cspca", f"Version: {version('cspca')}"]
    return _lines([*fields, *(f"Requires-Dist: {line}" for line in requires("cspca") or ())])


def _lines(lines: Iterable[object]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _code() -> dict[str, bytes]:
    packages = [Path(package.__path__[0]) for package in (analysis, cspca)]
    return {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in packages
        for path in package.rglob("*")
        if path.suffix in _CODE_SUFFIXES and not path.is_relative_to(BUNDLES)
    }
