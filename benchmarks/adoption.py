"""An adopted nnU-Net against `nnUNetv2_predict`, from files to probability map, on the real oblique scans.

python -m benchmarks.adoption RESULTS [--studies 2] [--precision auto]

RESULTS is a folder like nnUNet_results/Dataset001_X/nnUNetTrainer__nnUNetPlans__3d_fullres. It needs
`make nnunet-env`, and CSPCA_TEST_DATA.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import SimpleITK as sitk

from cspca.cli import main as cspca
from cspca.weights import Weights


def timed(command: list[object], **environment: str) -> tuple[float, float]:
    """Wall and CPU seconds, start-up included."""
    before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    subprocess.run(
        list(map(str, command)), env=os.environ | environment, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def write_inputs(studies: list[Path], channels: tuple[str, ...], folder: Path) -> None:
    """Both sides read the same files, which nnU-Net needs on one grid."""
    folder.mkdir()
    rows = []
    for study in studies:
        t2w = sitk.ReadImage(study / "t2w.nii.gz")
        files = {name: folder / f"{study.name}_{number:04}.nii.gz" for number, name in enumerate(channels)}
        for name, file in files.items():
            image = sitk.ReadImage(study / f"{name}.nii.gz", sitk.sitkFloat32)
            sitk.WriteImage(t2w if name == "t2w" else sitk.Resample(image, t2w), file)
        rows.append({"case_id": study.name, **files, "gland": study / "gland.nii.gz"})
    pd.DataFrame(rows).to_csv(folder.parent / "manifest.csv", index=False)


def largest_difference(study: Path, work: Path, lesion: list[int]) -> float:
    ours = sitk.ReadImage(work / "ours" / study.name / "probability.nii.gz")
    gland = sitk.Resample(sitk.ReadImage(study / "gland.nii.gz"), ours, interpolator=sitk.sitkNearestNeighbor)
    theirs = np.load(work / "theirs" / f"{study.name}.npz")["probabilities"][lesion].sum(axis=0)
    return float(np.abs(sitk.GetArrayFromImage(ours) - theirs)[sitk.GetArrayFromImage(gland) > 0].max())


def main(results: Path, count: int, precision: str, work: Path) -> None:
    real = Path(os.environ["CSPCA_TEST_DATA"], "real_studies").resolve()
    studies, bundle = sorted(real.glob("ProstateX-*"))[:count], work / "bundles/backbone_a2"
    if cspca(["init", str(work)]) or cspca(["adopt", str(results), "--bundle", str(bundle)]):
        sys.exit(1)
    design = Weights(bundle).architecture.design  # type: ignore[attr-defined]
    write_inputs(studies, design.intake.channels, work / "inputs")
    trainer, plans, configuration = results.name.split("__")
    folds = ["all" if fold is None else fold for fold in design.folds]
    predict = [Path(os.environ.get("CSPCA_NNUNET_ENV", ".venv-nnunet"), "bin/nnUNetv2_predict")]
    predict += ["-i", work / "inputs", "-o", work / "theirs", "-d", results.parent.name, "-f", *folds]
    predict += ["-tr", trainer, "-p", plans, "-c", configuration, "-device", "cpu", "-npp", 1, "-nps", 1]
    theirs = timed(
        [*predict, "--save_probabilities", "--disable_progress_bar"], nnUNet_results=str(results.parents[1])
    )
    run = [sys.executable, "-m", "monai.bundle", "run", "--config_file", bundle / "configs/inference.json"]
    run += ["--dataset_dir", work, "--output_dir", work / "ours", "--cache_dir", work / "cache"]
    ours = timed([*run, "--device", "cpu", "--precision", precision, "--allow_demo_weights", "true"])
    difference = max(largest_difference(study, work, design.positive) for study in studies)
    print(f"\n{len(studies)} studies, {len(folds)} folds, windows of {design.intake.window}\n")
    print("| | nnUNetv2_predict | cspca | Ratio |\n|---|---|---|---|")
    for name, slow, quick in zip(("Seconds", "CPU seconds"), theirs, ours, strict=True):
        print(f"| {name} | {slow:.1f} | {quick:.1f} | {slow / quick:.1f} |")
    print(f"\nLargest difference in probability within the gland: {difference:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--studies", type=int, default=2)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.results.resolve(), arguments.studies, arguments.precision, Path(folder))
