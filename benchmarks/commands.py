"""Time every command once, as a process of its own, on phantoms and on one real study.

    python -m benchmarks.commands [--work runs/benchmark] [--only PATTERN] [--studies 300] [--large 5]

The weights have one epoch of the demo recipe, and run on the demo's field unless a row says otherwise.
The real study is ProstateX-0000 with its gland mask, from the folder that CSPCA_TEST_DATA names.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import steps
from benchmarks.harness import print_table
from benchmarks.steps import ANALYSIS, CSPCA, FIGURES, INPUTS, Step, figures

Row = tuple[str, str, Step]
"""The command, what it runs on, and its step."""

BACKBONE, REFINE, EVIDENCE = "backbone_a2", "p2a_refine", "p2b_evidence"
MAMBAS = ("mamba", "migf_mamba")
MAMBA_STUDIES = 15


class Commands:
    def __init__(self, work: Path, studies: int, large: int) -> None:
        self.work, self.studies, self.large = work, studies, large
        self.folder = work / f"commands-{studies}"
        self.scratch = self.folder / "scratch"
        """For large output that no other command reads."""
        self.bundles: dict[str, Path] = {}
        self.trained: dict[str, Step] = {}

    def rows(self) -> Iterator[Row]:
        yield "cspca --help", "", Step(self.scratch, [*CSPCA, "--help"])
        yield "python -m analysis --help", "", Step(self.scratch, [*ANALYSIS, "--help"])
        yield "cspca init", "", steps.init(self.scratch)
        yield "cspca doctor", "", Step(self.scratch, [*CSPCA, "doctor"])
        yield from self.training()
        yield from self.real_study()
        yield from self.cohort(1, "small")
        yield from self.cohort(self.studies, "small")
        yield from self.cohort(1, "large")
        yield from self.cohort(self.large, "large")

    def training(self) -> Iterator[Row]:
        yield "cspca phantom", "1 small", Step(self.scratch, [*CSPCA, "phantom", self.scratch, "--n", 1])
        many, few = (steps.phantoms(self.work, count, seed=1) for count in (self.studies, MAMBA_STUDIES))
        yield "cspca phantom", f"{self.studies} small", many
        site = steps.init(self.folder / "site")
        backbone = self.train(BACKBONE, BACKBONE, site, many)
        yield f"{BACKBONE} train, one epoch, empty cache", f"{self.studies} small", backbone
        for head, settings in ((REFINE, {"false_positive_above": 0.02}), (EVIDENCE, {})):
            step = self.train(head, head, site, many, backbone, cache_dir=backbone.out / "cache", **settings)
            yield f"{head} train, one epoch", f"{self.studies} small", step
        for name in MAMBAS:
            step = self.train(name, BACKBONE, steps.init(self.folder / name), few, backbone=name)
            yield f"{name} train, one epoch, empty cache", f"{MAMBA_STUDIES} small", step

    def train(
        self, name: str, bundle: str, site: Step, cohort: Step, *needs: Step, **settings: object
    ) -> Step:
        self.bundles[name] = site.out / "bundles" / bundle
        settings |= {"dataset_dir": cohort.out, "recipe": "demo", "epochs": 1}
        config = self.bundles[name] / "configs/train.json"
        self.trained[name] = steps.bundle_run(site.out / bundle, [config], [site, cohort, *needs], **settings)
        return self.trained[name]

    def real_study(self) -> Iterator[Row]:
        if not (data := os.environ.get("CSPCA_TEST_DATA")):
            print("CSPCA_TEST_DATA is not set, so the real study is left out.", file=sys.stderr)
            return
        settings = {"dataset_dir": Path(data, "prostatex/ProstateX-0000.zip"), "allow_demo_weights": "true"}
        for name in (REFINE, *MAMBAS):
            out = self.folder / f"papers-field-{name}"
            copy = Step(out, [*INPUTS, "at_papers_field", self.bundles[name], out], [self.trained[name]])
            step = steps.bundle_run(self.scratch, [out / "configs/inference.json"], [copy], **settings)
            yield f"{name} inference, the paper's field, empty cache", "1 real, DICOM", step

    def cohort(self, count: int, grid: str) -> Iterator[Row]:
        on, folder, scratch = f"{count} {grid}", self.folder / f"{grid}-{count}", self.scratch
        manifest = steps.index(self.work, folder, count, grid)
        yield "cspca index", on, manifest
        yield "cspca check, the paper's field", on, steps.check(scratch, manifest, count)
        yield "cspca stack", on, Step(scratch, [*CSPCA, "stack", manifest.out, "--out", scratch], [manifest])
        yield (
            "cspca glands",
            on,
            Step(scratch, [*CSPCA, "glands", manifest.out, "--out", scratch], [manifest]),
        )
        if count == 1:
            given = Step(
                folder / "input", [*INPUTS, "challenge_layout", manifest.out, folder / "input"], [manifest]
            )
            words = [*CSPCA, "challenge", "--bundle", self.bundles[REFINE], "--allow_demo_weights", "true"]
            words += ["--input", given.out, "--output", scratch]
            yield "cspca challenge", on, Step(scratch, words, [given, self.trained[REFINE]])

        def run_of(name: str, config: str, *needs: Step, **settings: object) -> Step:
            configs = [self.bundles[name] / f"configs/{config}.json"]
            out, needs = folder / f"{name}-{config}", (manifest, self.trained[name], *needs)
            return steps.bundle_run(out, configs, needs, dataset_dir=manifest.out, **settings)

        first = run_of(REFINE, "inference")
        yield f"{REFINE} inference, empty cache", on, first
        cached = partial(run_of, cache_dir=first.out / "cache")
        run = cached(REFINE, "evaluate", first)
        yield f"{REFINE} evaluate", on, run
        regions = Step(run.out / "regions.csv", [*ANALYSIS, "regions", run.out], [run])
        yield "python -m analysis regions", on, regions
        page = Step(run.out / "index.html", [*ANALYSIS, "viewer", run.out], [run])
        yield "python -m analysis viewer", on, page
        yield "python -m analysis report", on, steps.report(scratch, run)
        maps = Step(folder / "maps", [*INPUTS, "maps", run.out, folder / "maps"], [run])
        words = [*CSPCA, "import-maps", manifest.out, maps.out, "--out", scratch]
        yield "cspca import-maps", on, Step(scratch, words, [maps])
        if grid == "large":
            return  # The grid costs the other bundles what it costs this one.
        config = "inference" if count == 1 else "evaluate"
        for name in (BACKBONE, EVIDENCE, *(MAMBAS if count > 1 else ())):
            yield f"{name} {config}", on, cached(name, config, first)
        if count > 1:
            yield from self.handoff(on, cached(BACKBONE, config, first))

    def handoff(self, on: str, run: Step) -> Iterator[Row]:
        archive, receiver = self.folder / "export.zip", steps.init(self.folder / "receiver")
        words = [*CSPCA, "export", self.bundles[BACKBONE], "--out", archive]
        exported = Step(archive, words, [self.trained[BACKBONE]])
        yield "cspca export", "", exported
        bundle = receiver.out / "bundles" / BACKBONE
        words = [*CSPCA, "attach", archive, "--bundle", bundle]
        attached = Step(bundle / "models", words, [exported, receiver])
        yield "cspca attach", "", attached
        words = [*CSPCA, "calibrate", run.out, "--bundle", bundle, "--sensitivity", 0.5]
        yield "cspca calibrate", on, Step(self.scratch, words, [run, attached])


def timed(commands: Commands, only: str) -> Iterator[list[str]]:
    for command, studies, step in commands.rows():
        if re.search(only, f"{command} | {studies}"):
            yield [command, studies, *figures(step.run())]
            if step.out == commands.scratch:
                step.discard()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"), help="kept, and used again")
    parser.add_argument("--only", default="", help="a regular expression for rows, such as 'real|large'")
    parser.add_argument("--studies", type=int, default=300, help="in the small-grid cohort; at least 30")
    parser.add_argument("--large", type=int, default=5, help="studies in the large-grid cohort")
    options = parser.parse_args()
    commands = Commands(options.work.resolve(), options.studies, options.large)
    title = "Commands. A small T2W has 176 to 288 pixels a side, and a large one 1024x1024x27"
    print_table(title, ["Command", "Studies", *FIGURES], timed(commands, options.only))


if __name__ == "__main__":
    main()
