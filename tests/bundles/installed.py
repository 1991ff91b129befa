"""An environment that has this project's dependencies, and the project only if it is installed into it."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder):
        self.bin = folder / "bin"
        venv.create(folder, symlinks=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        # A folder named in a .pth file has its own .pth files ignored, which hides the editable checkout.
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, source):
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
        self.run("python", "-m", "pip", "install", *options, source, cwd=self.bin)

    def run(self, program, *arguments, cwd):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.bin / program, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr[-3000:]
        return result.stdout


def build_wheel(folder):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def main_command(bundle="p2a_refine"):
    return "python", "-m", "monai.bundle", "run", "--config_file", f"bundles/{bundle}/configs/train.json"
