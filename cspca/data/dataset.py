"""Finding the cases of whatever a user names as a dataset."""

from pathlib import Path

from analysis.errors import InputError
from cspca.data.manifest import Case, read_manifest


def load_dataset(path: Path | str) -> list[Case]:
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    return read_manifest(path / "manifest.csv" if path.is_dir() else path)
