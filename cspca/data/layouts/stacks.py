"""The cases behind the stacks that MONAI Label names."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.manifest import Case, read_manifest
from cspca.data.sources import Source, image_stem
from cspca.data.stacks import stacked_sequences


def stack_cases(paths: list[Path]) -> list[Case]:
    """Each stack with what the manifest beside it knows, such as its patient and gland, but no truth."""
    listed: dict[Path, Case] = {}
    for manifest in {path.parent / "manifest.csv" for path in paths}:
        if manifest.exists():
            listed |= {case.t2w.path.resolve(): case for case in read_manifest(manifest)[0] if case.t2w}
    cases = (listed.get(path.resolve()) or _lone_stack(path) for path in paths)
    return [replace(case, lesion=None, label=None, grade=None) for case in cases]


def _lone_stack(path: Path) -> Case:
    image: Any = nib.load(path)
    names = stacked_sequences(image.header["descrip"].item().decode(errors="replace"))
    if not names:
        raise InputError(
            f"{path}: was not written by `cspca stack`, so the order of its sequences is unknown"
        )
    t2w, hbv, adc = (Source(path) if name in names else None for name in SEQUENCES)
    return Case(str(image_stem(path)), t2w, hbv, adc)
