"""Time `cspca watch` on phantoms in a real Orthanc, and follow its memory.

    python -m benchmarks.watching BUNDLE [--studies 200]

It needs what the tests of the watcher need: Debian's Orthanc, and root or `unshare -rn`.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.harness import print_table
from benchmarks.steps import CSPCA
from cspca.simulator.cohort import write_phantoms
from tests.deploy.orthanc import PASSWORD, USER, running
from tests.deploy.studies import as_dicom, whole
from tests.deploy.watching import Watch

MARKS = 4
"""How many rows to print."""


def rows(bundle: Path, count: int, work: Path) -> Iterator[list[object]]:
    phantoms = sorted(write_phantoms(work / "phantoms", 20, seed=2).parent.glob("phantom-*"))
    account = {"CSPCA_ARCHIVE_USER": USER, "CSPCA_ARCHIVE_PASSWORD": PASSWORD, "no_proxy": "127.0.0.1"}
    with running(work / "orthanc") as orthanc:
        for phantom in islice(cycle(phantoms), count):
            orthanc.send(whole(as_dicom(phantom)))
        words = [*CSPCA, *Watch(orthanc.url, bundle, work / "out").words("--once", "--since", "all")]
        with psutil.Popen(words, env=os.environ | account, stderr=subprocess.PIPE, text=True) as watcher:
            stored = (line for line in watcher.stderr if line.rstrip().endswith("Stored."))
            step, before = count // MARKS, None
            for done, _ in enumerate(stored):
                if done % step == 0 and done < count - 1:  # After the last, the process is gone.
                    now = time.perf_counter(), sum(watcher.cpu_times()[:2])
                    each = [f"{(a - b) / step:.2f}" for a, b in zip(now, before or now, strict=True)]
                    yield [
                        done + 1,
                        f"{watcher.memory_info().rss / 1e6:.0f}",
                        *(each if before else ["", ""]),
                    ]
                    before = now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path, help="a trained one")
    parser.add_argument("--studies", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        timed = rows(options.bundle.resolve(), options.studies + 2, Path(work))
        print_table("The watcher", ["Studies done", "Memory (MB)", "Each study (s)", "CPU (s)"], timed)


if __name__ == "__main__":
    main()
