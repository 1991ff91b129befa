"""Time what each further study costs the commands, beside an earlier commit's code on the same phantoms.

    python -m benchmarks.scaling [--work runs/benchmark] [--studies 30 600] [--against COMMIT]

The network is the narrow DynUNet of docs/reference/networks.md, on the demo's field. Each command is run
once. The time for each further study leaves its start out, and is level if work is linear.
"""

import argparse
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from benchmarks import steps
from benchmarks.harness import Timing, print_table
from benchmarks.steps import CSPCA, FIGURES, INPUTS, Step, figures
from tests.releases.earlier_code import unpack

CHECKOUT = Path(__file__).parents[1]
SAME_FIELD = {"recipes#demo#spacing_mm": [4.0, 2.2, 2.2], "recipes#demo#field": [16, 32, 32]}


def pipeline(work: Path, side: str, count: int) -> dict[str, Step]:
    site, cohort = steps.init(work / "scaling" / side / "site"), steps.phantoms(work, 60, seed=1)
    bundle, own = site.out / "bundles/backbone_a2", work / "own.json"
    manual = (CHECKOUT / "docs/reference/networks.md").read_text(encoding="utf-8")
    own.write_text(re.findall(r"```json\n(.*?)```", manual, re.DOTALL)[0])
    settings = {"dataset_dir": cohort.out, "recipe": "demo", "epochs": 6, "learning_rate": 0.005}
    settings["precision"] = "float32"  # In bfloat16, 84dfec1 trains this network to NaN.
    configs = [bundle / "configs/train.json", own]
    trained = steps.bundle_run(site.out / "train", configs, [site, cohort], **settings, **SAME_FIELD)
    folder = work / "scaling" / side / str(count)
    manifest, cache = steps.index(work, folder, count), folder / "check/cache"
    flags = ("--bundle", bundle, "--cache_dir", cache)
    prepared = steps.check(cache.parent, manifest, count, *flags, needs=[trained])
    configs = [bundle / "configs/evaluate.json", own]
    run = steps.bundle_run(folder / "run", configs, [prepared], dataset_dir=manifest.out, cache_dir=cache)
    maps = Step(
        work / f"scaling/maps-{count}", [*INPUTS, "maps", run.out, work / f"scaling/maps-{count}"], [run]
    )
    words = [*CSPCA, "import-maps", manifest.out, maps.out, "--out", folder / "imported"]
    return {
        "Index": manifest,
        "Prepare (`cspca check`)": prepared,
        "Evaluate": run,
        "Report": steps.report(folder / "report", run),
        "`cspca import-maps`": Step(folder / "imported", words, [maps]),
    }


def rows(work: Path, counts: Sequence[int], against: str) -> Iterator[list[object]]:
    unpack(against, earlier := work / f"code-{against}")
    # Today's code goes first, and so makes the phantoms and maps for both.
    sides = {"today": None, against: earlier}
    timings: dict[str, dict[tuple[str, int], Timing]] = {}
    for count in sorted(counts, reverse=True):  # The smaller cohorts are then parts of the largest.
        for side, code in sides.items():
            for name, step in pipeline(work, side, count).items():
                timings.setdefault(name, {})[side, count] = step.run(code)
    for name, timed in timings.items():
        for fewer, more in pairwise(sorted(counts)):
            ours, theirs = (
                1000 * (timed[side, more].seconds - timed[side, fewer].seconds) / (more - fewer)
                for side in sides
            )
            each = (
                f"{ours:.1f}",
                f"{theirs:.1f}",
                f"{theirs / ours:.1f}x" if min(ours, theirs) > 0 else "within noise",
            )
            yield [name, f"{fewer} to {more}", *figures(timed["today", more]), *each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"), help="kept, and used again")
    parser.add_argument("--studies", type=int, nargs="+", default=(30, 600))
    parser.add_argument("--against", default="84dfec1", help="default: the last release")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    columns = ["Step", "Studies", *FIGURES, "Each further study (ms)", f"At {options.against}", "Speed-up"]
    timed = rows(options.work.resolve(), options.studies, options.against)
    print_table("Growing cohorts of phantoms", columns, timed)


if __name__ == "__main__":
    main()
