"""Time a real study from its DICOM zip, with no mask, in a process that has already scored one.

    python -m benchmarks.one_study [--work runs/benchmark]

The study is ProstateX-0000, from the folder that CSPCA_TEST_DATA names. The weights are the default
recipe's at full size, after one epoch on a few phantoms.
"""

import argparse
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import steps
from benchmarks.harness import Job, compare, print_table
from benchmarks.steps import FIGURES, figures


def trained_bundle(work: Path) -> Path:
    site, cohort = steps.init(work / "one-study"), steps.phantoms(work, 15, seed=1)
    step = site
    for name in ("backbone_a2", "p2a_refine"):
        config = site.out / "bundles" / name / "configs/train.json"
        step = steps.bundle_run(site.out / name, [config], [step, cohort], dataset_dir=cohort.out, epochs=1)
    step.ensure()
    return config.parents[1]


def api(bundle: Path, study: Path) -> Job:
    import cspca

    model = cspca.load(bundle, allow_demo_weights=True)
    return lambda: len(model.predict(study).findings)


def run_folder(bundle: Path, study: Path, **settings: object) -> Job:
    """This loads the model again each time, and starts with an empty cache."""
    import monai.bundle

    settings |= {"config_file": str(bundle / "configs/inference.json"), "allow_demo_weights": True}

    def run() -> None:
        with tempfile.TemporaryDirectory() as out:
            monai.bundle.run(dataset_dir=str(study), output_dir=out, cache_dir=f"{out}/cache", **settings)

    return run


def rows(bundle: Path, data: Path) -> list[list[str]]:
    jobs = {
        "Findings, from `model.predict`": api,
        "Findings, maps and viewer, from `inference.json`": run_folder,
        "The same with DICOM output": partial(run_folder, dicom_output=True),
    }
    with tempfile.TemporaryDirectory() as alone:  # Its masks lie beside it, and would be found.
        study = Path(shutil.copy(data / "prostatex/ProstateX-0000.zip", alone))
        timings = compare(*(partial(job, bundle, study) for job in jobs.values()))
    return [[name, *figures(timing)] for name, timing in zip(jobs, timings, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"), help="kept, and used again")
    work = parser.parse_args().work.resolve()
    if data := os.environ.get("CSPCA_TEST_DATA"):
        print_table("One real study", ["Job", *FIGURES], rows(trained_bundle(work), Path(data)))
    else:
        print("CSPCA_TEST_DATA is not set, so the real study is left out.", file=sys.stderr)


if __name__ == "__main__":
    main()
