"""Time indexing, preparing, evaluating and reporting on growing cohorts of phantoms.

    python -m benchmarks.scaling [--work runs/benchmark] [--studies 15 150 1500]

The network is the narrow DynUNet of docs/reference/networks.md, on the demo's field. Each command is run
once, and its time includes its start. The time for each further study leaves the start out: it is level if
work is linear.
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import steps
from benchmarks.harness import Timing, print_table
from benchmarks.steps import FIGURES, Step, figures

MANUAL = Path(__file__).parents[1] / "docs/reference/networks.md"


def pipeline(work: Path, count: int) -> dict[str, Step]:
    site, cohort = steps.init(work / "scaling/site"), steps.phantoms(work, 60, seed=1)
    bundle, own = site.out / "bundles/backbone_a2", work / "own.json"
    own.write_text(re.findall(r"```json\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[0])
    trained = steps.bundle_run(
        site.out / "train",
        [bundle / "configs/train.json", own],
        [site, cohort],
        dataset_dir=cohort.out,
        recipe="demo",
        epochs=6,
        learning_rate=0.005,
    )
    folder = work / f"scaling/{count}"
    manifest, cache = steps.index(work, folder, count), folder / "check/cache"
    prepared = steps.check(
        cache.parent, manifest, count, "--bundle", bundle, "--cache_dir", cache, needs=[trained]
    )
    configs = [bundle / "configs/evaluate.json", own]
    run = steps.bundle_run(folder / "run", configs, [prepared], dataset_dir=manifest.out, cache_dir=cache)
    return {
        "Index": manifest,
        "Prepare (`cspca check`)": prepared,
        "Evaluate": run,
        "Report": steps.report(folder / "report", run),
    }


def rows(work: Path, counts: Sequence[int]) -> Iterator[list[object]]:
    timings: dict[str, dict[int, Timing]] = {}
    for count in sorted(counts, reverse=True):  # The smaller cohorts are then parts of the largest.
        for name, step in pipeline(work, count).items():
            timings.setdefault(name, {})[count] = step.run()
    for name, by_count in timings.items():
        fewer = None
        for count, timing in sorted(by_count.items()):
            growth = ["", ""]
            if fewer:
                now, before = timing.seconds, by_count[fewer].seconds
                growth = [f"{now / before:.1f}x", f"{1000 * (now - before) / (count - fewer):.1f}"]
            yield [name, count, *figures(timing), *growth]
            fewer = count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"), help="kept, and used again")
    parser.add_argument("--studies", type=int, nargs="+", default=(15, 150, 1500))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    columns = ["Step", "Studies", *FIGURES, "Time over the row above", "Each further study (ms)"]
    print_table("Growing cohorts of phantoms", columns, rows(options.work.resolve(), options.studies))


if __name__ == "__main__":
    main()
