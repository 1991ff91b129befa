"""Time a real study from its DICOM zip, with no mask, in a process that has already scored one.

    python -m benchmarks.one_study [--work runs/benchmark]

The studies are those in `prostatex`, in the folder that CSPCA_TEST_DATA names. The weights are the default
recipe's at full size, after one epoch on a few phantoms.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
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


def rows(bundle: Path) -> Iterator[list[str]]:
    jobs = {
        "Findings, from `model.predict`": api,
        "Findings, maps and viewer, from `inference.json`": run_folder,
        "The same with DICOM output": partial(run_folder, dicom_output=True),
    }
    for study in sorted(Path(os.environ["CSPCA_TEST_DATA"], "prostatex").glob("ProstateX-*.zip")):
        timings = compare(*(partial(job, bundle, study.resolve()) for job in jobs.values()))
        yield from ([study.stem, name, *figures(timing)] for name, timing in zip(jobs, timings, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"), help="kept, and used again")
    timed = list(rows(trained_bundle(parser.parse_args().work.resolve())))
    print_table("One real study", ["Study", "Job", *FIGURES], timed)


if __name__ == "__main__":
    main()
