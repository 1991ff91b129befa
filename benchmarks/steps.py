"""Commands run as a user runs them, in a work folder that keeps their inputs for next time.

This imports nothing large, because a command's peak memory is counted from its parent's.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Timing

CSPCA = (Path(sys.executable).with_name("cspca"),)
ANALYSIS = (sys.executable, "-m", "analysis")
INPUTS = (sys.executable, "-m", "benchmarks.inputs")
FIGURES = ("Wall (s)", "CPU (s)", "Peak (MB)")


@dataclass(frozen=True)
class Step:
    out: Path
    """What the command writes. It is removed before the command runs."""
    words: Sequence[object]
    needs: Sequence["Step"] = ()
    success: str = ""
    """Output that means success whatever the exit status."""

    @property
    def log(self) -> Path:
        """There only once the command has succeeded."""
        return self.out.with_name(f"{self.out.name}.log")

    def ensure(self, code: Path | None = None) -> None:
        if not self.log.exists():
            print(f"Making {self.out}", file=sys.stderr)
            self.run(code)

    def run(self, code: Path | None = None) -> Timing:
        """`code` is another checkout, whose packages then take the place of the installed ones."""
        for step in self.needs:
            step.ensure(code)
        self.discard()
        self.out.parent.mkdir(parents=True, exist_ok=True)
        words, start = list(map(str, self.words)), time.perf_counter()
        place = {"cwd": code, "env": os.environ | {"PYTHONPATH": str(code)}} if code else {}
        with subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **place
        ) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status and not (self.success and self.success in output):
            sys.exit(f"{shlex.join(words)} failed:\n{output[-3000:]}")
        self.log.write_text(output)
        return Timing(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)

    def discard(self) -> None:
        self.log.unlink(missing_ok=True)
        if self.out.is_dir():
            shutil.rmtree(self.out)
        self.out.unlink(missing_ok=True)


def figures(timing: Timing) -> list[str]:
    return [f"{timing.seconds:.2f}", f"{timing.cpu_seconds:.2f}", f"{timing.peak_mb:.0f}"]


def init(out: Path) -> Step:
    return Step(out, [*CSPCA, "init", out])


def phantoms(work: Path, count: int, seed: int) -> Step:
    out = work / f"phantoms-{seed}-{count}"
    return Step(out, [*CSPCA, "phantom", out, "--n", count, "--seed", seed])


def index(work: Path, folder: Path, count: int, grid: str = "small") -> Step:
    """The manifest of `count` phantoms of seed 0, from a larger cohort of them if there is one already."""
    made = [int(log.stem.rpartition("-")[2]) for log in work.glob("phantoms-0-*.log")]
    source, layout = phantoms(work, max([count, *made]), seed=0), work / f"picai-{grid}-{count}"
    laid_out = Step(layout, [*INPUTS, "picai_layout", source.out, layout, count, grid], [source])
    manifest = folder / "manifest.csv"
    return Step(manifest, [*CSPCA, "index", layout, "--out", manifest], [laid_out])


def check(out: Path, manifest: Step, count: int, *flags: object, needs: Sequence[Step] = ()) -> Step:
    """A warning about one mask gives a non-zero status too."""
    words = [*CSPCA, "check", manifest.out, "--out", out, *flags]
    return Step(out, words, [manifest, *needs], success=f"Prepared {count} of {count} ")


def bundle_run(out: Path, configs: Sequence[Path], needs: Sequence[Step], **settings: object) -> Step:
    """Unless a `cache_dir` is given, the cache is `out/cache`, and so starts empty."""
    settings = {"output_dir": out, "cache_dir": out / "cache"} | settings
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    files = json.dumps(list(map(str, configs)))
    return Step(out, [sys.executable, "-m", "monai.bundle", "run", "--config_file", files, *flags], needs)


def report(out: Path, run: Step) -> Step:
    return Step(out, [*ANALYSIS, "report", run.out, "--out", out], [run])
