"""A user's folder with its own copy of the bundles, in which tests run the real configs."""

import shutil
import subprocess
import sys
from contextlib import chdir, contextmanager

import monai.bundle
import nibabel as nib
import pandas as pd
import pytest
import torch

from analysis.errors import InputError
from cspca.cli import main

QUICK = {"recipe": "demo", "epochs": 1}
WITHOUT_EPOCHS = ["$@training.start()", "$@selection.consider(0)", "$@training.finish()"]


class Site:
    def __init__(self, folder, copy_of=None):
        self.folder = folder
        if copy_of is not None:
            shutil.copytree(copy_of.folder / "bundles", folder / "bundles")
        elif not (folder / "bundles").exists():
            assert main(["init", str(folder)]) == 0

    def config(self, bundle, name):
        return str(self.folder / "bundles" / bundle / "configs" / f"{name}.json")

    def run(self, bundle, name, **overrides):
        with chdir(self.folder):
            monai.bundle.run(config_file=self.config(bundle, name), **overrides)
        return self.folder / overrides.get("output_dir", f"runs/{bundle}/{name}")

    def command(self, bundle, name, **overrides):
        flags = [str(word) for key, value in overrides.items() for word in (f"--{key}", value)]
        return [
            sys.executable,
            "-m",
            "monai.bundle",
            "run",
            "--config_file",
            self.config(bundle, name),
            *flags,
        ]

    def shell(self, bundle, name, **overrides):
        command = self.command(bundle, name, **overrides)
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def model(self, bundle):
        return self.folder / "bundles" / bundle / "models" / "model.pt"

    def state(self, bundle):
        return torch.load(self.model(bundle), weights_only=True)


@contextmanager
def refused(pattern):
    """Expect an InputError, under however many RuntimeErrors MONAI has put around it."""
    with pytest.raises((InputError, RuntimeError)) as caught:
        yield
    error = caught.value
    while not isinstance(error, InputError) and error.__cause__:
        error = error.__cause__
    with pytest.raises(InputError, match=pattern):
        raise error


def table(path):
    return pd.read_csv(path, dtype={"case_id": str}).set_index("case_id")


def edited_copy(cohort, folder, edit):
    """A copy of a cohort whose manifest is `edit(manifest)`."""
    shutil.copytree(cohort, folder)
    edit(pd.read_csv(folder / "manifest.csv")).to_csv(folder / "manifest.csv", index=False)
    return folder


def passed_off_as_real(cohort, folder):
    shutil.copytree(cohort, folder)
    for path in folder.glob("*/t2w.nii.gz"):
        image = nib.load(path)
        nib.save(nib.Nifti1Image(image.get_fdata(), image.affine), path)
    return folder
