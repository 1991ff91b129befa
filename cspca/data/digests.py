"""Hashes of content, which do not change when files are moved, renamed or touched."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from analysis import grid, masks, nifti, pictures, prepared, separable
from cspca.data.geometry import upright
from cspca.data.sources import files_below
from cspca.data.volume import Volume

_SAMPLES_PER_ROW = 128
_ANALYSIS_MODULES = (grid, masks, nifti, pictures, prepared, separable)
_LIBRARIES = ("nibabel", "pydicom", "SimpleITK")


def content_digest(path: Path) -> str:
    """The hash of a file's bytes, or of those of all the files in a folder."""
    if path.is_dir():
        return text_digest("".join(sorted(map(content_digest, files_below(path)))))
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@cache
def readers_digest() -> str:
    """The hash of the code that reads and prepares studies, and of its libraries' versions.

    Unlike a version number, it cannot be forgotten when a reader is mended.
    """
    own = [
        *Path(__file__).parent.rglob("*.py"),
        *(Path(str(module.__file__)) for module in _ANALYSIS_MODULES),
    ]
    return _sources_digest(own, *map(version, _LIBRARIES))


@cache
def code_digest() -> str:
    """The hash of all the code that can bear on a result. That of the reports is left out."""
    analysis = Path(str(grid.__file__)).parent
    files = {*Path(__file__).parents[1].rglob("*.py"), *analysis.glob("*.py")}
    return _sources_digest(files)[:12]


def _sources_digest(files: Iterable[Path], *versions: str) -> str:
    digests = sorted(text_digest(file.read_text(encoding="utf-8")) for file in files)
    return text_digest("".join([*digests, *versions]))


def text_digest(text: str) -> str:
    """SHA-256, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()


def scan_digest(t2w: Volume) -> str:
    """The hash of voxels from every slice: the same for one scan in any format, type or axis order."""
    array = upright(t2w).array
    step = max(1, min(array.shape[1:]) // _SAMPLES_PER_ROW)
    return hashlib.sha256(array[:, ::step, ::step].astype(np.float32).tobytes()).hexdigest()[:32]
