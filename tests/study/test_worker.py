"""One job in a process of its own, since it takes over the process's output and may end it."""

import subprocess
import sys

from cspca.simulator.cohort import write_phantoms
from tests.study.plans import write_plan

SCRIPT = """
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from cspca.runner.bundles import BUNDLES
from cspca.study.errors import JobFailedError
from cspca.study.jobs import plan_jobs
from cspca.study.plan import read_plan
from cspca.study.store import Store
from cspca.study.worker import Call, run_job

def synchronize():
    if sys.argv[1] == "broken":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
sys.modules["torch"] = SimpleNamespace(cuda=cuda)
store, plan = Store(Path("out").absolute()), read_plan("plan.json")
store.jobs.mkdir(parents=True)
_, train, _ = plan_jobs(replace(plan, dataset=plan.dataset.identified(store.root, store.memo())), BUNDLES)
next(Path("cohort").glob("*/adc.nii.gz")).write_bytes(b"changed")
try:
    run_job(train, Call(store, 0, "token"), None, None)
except JobFailedError as error:
    print(error.args[1].reason)
"""


def run_on_a_cohort_that_changes(folder, cuda):
    write_phantoms(folder / "cohort", 1)
    write_plan(folder, dataset="cohort", analyses={"a": {}})
    return subprocess.run([sys.executable, "-c", SCRIPT, cuda], cwd=folder, capture_output=True, text=True)


def test_a_job_refuses_data_that_changed_after_its_key_was_made(tmp_path):
    done = run_on_a_cohort_that_changes(tmp_path, "sound")
    assert done.returncode == 0, done.stderr
    assert "cohort has changed since the command started" in done.stdout


def test_a_failure_that_leaves_cuda_broken_ends_the_worker_and_is_in_the_log(tmp_path):
    done = run_on_a_cohort_that_changes(tmp_path, "broken")
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "")
    (log,) = tmp_path.glob("out/jobs/**/log.txt")
    assert "has changed since" in log.read_text()
