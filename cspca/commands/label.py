"""`cspca label`: MONAI Label's own bundle app, offline and on this machine only."""

import json
import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from analysis.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("studies", type=Path, help="a folder written by `cspca stack`")
    parser.add_argument("--bundles", type=Path, default=Path("bundles"), help="default: %(default)s")
    parser.add_argument("--app", type=Path, default=Path("runs/label_app"), help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")


def run(arguments: Namespace) -> int:
    template = Path(sys.prefix, "monailabel", "sample-apps", "monaibundle")
    if find_spec("monailabel") is None or not template.is_dir():
        raise InputError(
            "MONAI Label is not installed here. In a new environment that has cspca, run\n"
            '  pip install "cspca[label]" && pip install --no-deps monailabel==0.8.5 pydicom-seg==0.4.1'
        )
    if not any(arguments.studies.glob("*.nii.gz")):
        raise InputError(f"{arguments.studies}: holds no studies; write them with `cspca stack`")
    bundles = sorted(path.parents[1] for path in arguments.bundles.absolute().glob("*/models/model.pt"))
    if not bundles:
        raise InputError(
            f"{arguments.bundles}: holds no bundle with a models/model.pt (no ensemble is served)"
        )
    if not (arguments.app / "main.py").exists():
        shutil.copytree(template, arguments.app, dirs_exist_ok=True)
    for folder in ("model", "logs"):
        (arguments.app / folder).mkdir(exist_ok=True)
    for bundle in bundles:
        link = arguments.app / "model" / bundle.name
        if link.is_symlink():
            link.unlink()
        link.symlink_to(bundle, target_is_directory=True)

    # Without zoo_source the app would ask the model zoo.
    conf = {"models": ",".join(bundle.name for bundle in bundles), "zoo_source": "local", "sam2": "false"}
    os.environ |= {
        "PYTHONPATH": str(arguments.app.resolve()),  # Background training fails without one.
        # With several GPUs, MONAI Label starts `torchrun` by name.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "MONAI_LABEL_APP_DIR": str(arguments.app.resolve()),
        "MONAI_LABEL_STUDIES": str(arguments.studies.resolve()),
        "MONAI_LABEL_SERVER_PORT": str(arguments.port),
        "MONAI_LABEL_APP_CONF": json.dumps(conf),
    }
    _serve(arguments.port)
    return 0


def _serve(port: int) -> None:
    import uvicorn
    from monailabel.config import settings

    # By default any web page open in the user's browser could read the studies. Set through the
    # environment, this crashes MONAI Label's own launcher and its background training.
    settings.MONAI_LABEL_CORS_ORIGINS = [f"http://127.0.0.1:{port}"]
    uvicorn.run("monailabel.app:app", host="127.0.0.1", port=port)
