"""Running a page of the manual as its reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?```(sh|python|json)\n(.*?)```", re.DOTALL)


def follow(page, folder, skipping=()):
    """Run the page's shell and Python blocks in order, and save each JSON block under the name before it."""
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    }
    printed = ""
    for name, language, text in _BLOCK.findall((DOCS / page).read_text(encoding="utf-8")):
        if language == "json":
            (folder / name).write_text(text)
        elif not any(words in text for words in skipping):
            command = ["bash", "-ec", text] if language == "sh" else [sys.executable, "-c", text]
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, text + done.stdout + done.stderr
            printed += done.stdout
    return printed
