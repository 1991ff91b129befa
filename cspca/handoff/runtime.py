"""What a whole export needs in order to run where cspca is not installed."""

from importlib.metadata import requires, version
from pathlib import Path

import analysis
import cspca
from cspca.runner.bundles import BUNDLES
from cspca.weights.provenance import Provenance

_CODE_SUFFIXES = {".py", ".typed", ".html", ".css", ".js", ".json", ".pt"}
_INSTRUCTIONS = """\
# {bundle}

Research software, not a medical device.{demo} `provenance.json` describes the weights.

In this folder, with Python 3.11 or newer:

    pip install -r requirements.txt
    python -m monai.bundle run --config_file bundles/{bundle}/configs/inference.json --dataset_dir DATASET

`python -m cspca.cli` is the `cspca` command. Before relying on the threshold, evaluate on labelled studies
from your own site and run `python -m cspca.cli calibrate RUN --bundle bundles/{bundle}`.
"""


def runtime_files(provenance: Provenance) -> dict[str, bytes]:
    """Every member of the export but its bundles."""
    demo = " These weights were trained on phantoms." if provenance.demo else ""
    return {"README.md": _INSTRUCTIONS.format(bundle=provenance.bundle, demo=demo).encode()} | _code()


def _code() -> dict[str, bytes]:
    """Both packages, with the metadata from which they read their own version and dependencies."""
    packages = [Path(package.__path__[0]) for package in (analysis, cspca)]
    members = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in packages
        for path in package.rglob("*")
        if path.suffix in _CODE_SUFFIXES and not path.is_relative_to(BUNDLES)
    }
    needed = [line for line in requires("cspca") or () if "extra ==" not in line]
    metadata = ["Metadata-Version: 2.1", "Name: cspca", f"Version: {version('cspca')}"]
    metadata += [f"Requires-Dist: {line}" for line in needed]
    texts = {"requirements.txt": needed, f"cspca-{version('cspca')}.dist-info/METADATA": metadata}
    return members | {name: "".join(f"{line}\n" for line in lines).encode() for name, lines in texts.items()}
