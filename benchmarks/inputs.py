"""Inputs for the timed commands that no command makes. Run as `python -m benchmarks.inputs NAME ...`."""

import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk

from analysis.files import write_table
from analysis.prepared import PHANTOM_MARK, SEQUENCES
from cspca.data.dataset import load_dataset
from cspca.data.geometry import resampled
from cspca.data.images import read_volume
from cspca.data.preparation import Preparation
from cspca.data.volume import Volume

LARGE_SHAPE, LARGE_PIXEL_MM = (27, 1024, 1024), 0.34
"""PI-CAI's largest T2W."""


def picai_layout(phantoms: str, out: str, count: str, grid: str) -> None:
    """The first phantoms as PI-CAI is laid out: links on the "small" grid, or copies on the "large" one."""
    labels, marksheet = Path(out, "picai_labels"), []
    for number, case in enumerate(load_dataset(phantoms)[: int(count)]):
        patient, study = 10_000 + number, 1_000_000 + number
        name = f"{patient}_{study}"
        paths = {each: Path(out, "images", str(patient), f"{name}_{each}.nii.gz") for each in SEQUENCES}
        paths["gland"] = labels / f"anatomical_delineations/whole_gland/AI/Bosma22b/{name}.nii.gz"
        paths["lesion"] = labels / f"csPCa_lesion_delineations/human_expert/resampled/{name}.nii.gz"
        for kind, source in case.sources.items():
            paths[kind].parent.mkdir(parents=True, exist_ok=True)
            if grid == "large" and kind not in ("hbv", "adc"):
                _enlarge(read_volume(source), paths[kind], noise_seed=number if kind == "t2w" else None)
            else:
                paths[kind].symlink_to(source.path)
        marksheet.append((patient, study, "YES" if case.label else "NO", case.grade, "", "phantom"))
    columns = ["patient_id", "study_id", "case_csPCa", "case_ISUP", "histopath_type", "center"]
    write_table(labels / "clinical_information/marksheet.csv", pd.DataFrame(marksheet, columns=columns))


def _enlarge(volume: Volume, path: Path, noise_seed: int | None) -> None:
    """An image gets noise all over, so that it compresses no better than a scan. A mask gets none."""
    finer = replace(volume.grid, spacing=(LARGE_PIXEL_MM, LARGE_PIXEL_MM, volume.grid.spacing[2]))
    middle = finer.to_indices(volume.grid.corners_lps().mean(axis=0))
    grid = finer.sub_grid(middle.round() - np.floor_divide(LARGE_SHAPE, 2), LARGE_SHAPE)
    array = resampled(volume, grid, nearest=True)
    if noise_seed is not None:
        array += np.random.default_rng(noise_seed).integers(64, size=array.shape, dtype=array.dtype)
    grid.write_nifti(path, array, PHANTOM_MARK)


def maps(run: str, out: str) -> None:
    """A run's probability maps, named as `cspca import-maps` takes them."""
    Path(out).mkdir(parents=True)
    for path in Path(run).glob("*/probability.nii.gz"):
        Path(out, f"{path.parent.name}.nii.gz").symlink_to(path)


def at_papers_field(bundle: str, out: str) -> None:
    """A copy of a trained bundle that prepares studies as the paper does, and so takes as long."""
    from cspca.weights import Weights  # Imports torch, which takes seconds.

    shutil.copytree(bundle, out, ignore=shutil.ignore_patterns("models"))
    weights = Weights(bundle)
    Weights(out).save(weights.state, replace(weights.provenance, preparation=asdict(Preparation())), None)


def challenge_layout(manifest: str, out: str) -> None:
    """The first study as the PI-CAI challenge hands it over."""
    case = load_dataset(manifest)[0]
    for sequence, name in {"t2w": "t2", "hbv": "hbv", "adc": "adc"}.items():
        folder = Path(out, f"images/transverse-{name}-prostate-mri")
        folder.mkdir(parents=True)
        sitk.WriteImage(sitk.ReadImage(case.sources[sequence].path), folder / "scan.mha", useCompression=True)


if __name__ == "__main__":
    makers = (picai_layout, maps, at_papers_field, challenge_layout)
    {each.__name__: each for each in makers}[sys.argv[1]](*sys.argv[2:])
