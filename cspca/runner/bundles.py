"""Finding a bundle's folder."""

import json
from pathlib import Path

from analysis.errors import InputError

_PACKAGE = Path(__file__).parents[1]
BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"
"""Those that ship. A wheel has them inside the package, and a checkout beside it."""


def find_bundle(given: Path) -> Path:
    """The folder itself, or the one of that name in `bundles`."""
    for folder in (given, "bundles" / given):
        if (folder / "configs/metadata.json").is_file():
            return folder
    raise InputError(f"{given}: not a bundle, as it holds no configs/metadata.json")


def bundle_name(folder: Path) -> str:
    """Its own name, which stays when the folder is renamed."""
    path = folder / "configs/metadata.json"
    try:
        return json.loads(path.read_bytes())["name"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: does not give the bundle's name ({error})") from error
