"""The files of an earlier commit of this checkout."""

import io
import subprocess
import tarfile
from pathlib import Path

from tests.needs import require


def unpack(commit, folder):
    archived = subprocess.run(
        ["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    require(not archived.returncode, f"{commit} in this checkout's history")
    with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
        archive.extractall(folder, filter="data")
